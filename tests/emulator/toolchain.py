"""Builds generated CUDA source twice: with NVRTC, and for the emulator, which then runs it."""

import os
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kiln import _native

# A vector access that a GPU would refuse as misaligned traps here too.
FLAGS = (
    "-std=c++17 -O1 -w -shared -fPIC -ffp-contract=off -fno-strict-aliasing "
    "-fsanitize=alignment -fsanitize-undefined-trap-on-error"
)


def build(source, kernels):
    lines = ['#include "simt.h"', '#include "tensor_cores.h"']
    lines += [f"#define {name} {name}_device" for name, _ in kernels]
    lines.append(source)
    for name, threads in kernels:
        lines.append(f"#undef {name}\nKILN_EMULATE({name}_device, {threads})")
        lines.append(f'extern "C" int {name}() __attribute__((alias("{name}_device_emulated")));')
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as pool:
        cubin = pool.submit(_native.compile_cuda, source, 90)
        library = Path(folder) / "emulated.so"
        command = [
            os.environ.get("CXX", "c++"),
            *FLAGS.split(),
            f"-I{Path(__file__).parent}",
            "-xc++",
            "-",
            "-o",
            library,
        ]
        done = subprocess.run(
            command, input="\n".join(lines), text=True, capture_output=True, check=False
        )
        assert cubin.result().startswith(b"\x7fELF")
        assert done.returncode == 0, done.stderr[:4000]
        return library.read_bytes()
