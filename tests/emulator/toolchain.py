"""Builds generated CUDA source twice: with NVRTC, and for the emulator, which then runs it."""

import functools
import os
import re
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import build_cache
from kiln import _native

HERE = Path(__file__).parent
# It holds the options that NVRTC is given.
NVRTC_CALLER = HERE.parents[1] / "src/targets/cuda/nvrtc.cpp"
COMPILER = os.environ.get("CXX", "c++")
# A vector access that a GPU would refuse as misaligned traps here too.
FLAGS = (
    "-std=c++17 -O1 -w -shared -fPIC -ffp-contract=off -fno-strict-aliasing "
    "-fsanitize=alignment -fsanitize-undefined-trap-on-error"
)


@functools.cache
def identity():
    files = [
        path.read_bytes() for path in (*sorted(HERE.glob("*.h")), Path(__file__), NVRTC_CALLER)
    ]
    return build_cache.digest(build_cache.identify(COMPILER), _native.identify_nvrtc(), files)


def build(source, kernels):
    if not build_cache.root():
        return build_anew(source, kernels)
    return build_cache.recall((identity(), source, kernels), lambda: build_anew(source, kernels))


def build_anew(source, kernels):
    lines = ['#include "simt.h"', '#include "tensor_cores.h"']
    is_for_hopper = "KILN_MULTIPLY" in source
    lines += ['#include "warpgroups.h"'] * is_for_hopper
    lines += [f"#define {name} {name}_device" for name, _ in kernels]
    lines.append(source)
    for name, threads in kernels:
        [cluster] = re.findall(rf"__cluster_dims__\((\d+)\).* {name}\(", source) or [1]
        lines.append(f"#undef {name}\nKILN_EMULATE({name}_device, {threads}, {cluster})")
        lines.append(f'extern "C" int {name}() __attribute__((alias("{name}_device_emulated")));')
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as pool:
        cubin = pool.submit(_native.compile_cuda, source, 90, is_for_hopper)
        library = Path(folder) / "emulated.so"
        command = [COMPILER, *FLAGS.split(), f"-I{HERE}", "-xc++", "-", "-o", library]
        done = subprocess.run(
            command, input="\n".join(lines), text=True, capture_output=True, check=False
        )
        assert cubin.result().startswith(b"\x7fELF")
        assert done.returncode == 0, done.stderr[:4000]
        return library.read_bytes()
