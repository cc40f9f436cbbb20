"""Checks all that Kiln needs of a machine, and says how to fix what is wrong."""

import os
import re
from collections.abc import Callable

import torch

from kiln import _native
from kiln._base import environment
from kiln._base.errors import KilnError
from kiln._compile.api import Recipe

_OLDEST_PYTORCH = (2, 11)


def _run_a_kernel(device: str) -> None:
    """With a compiler that has no kernels yet."""
    native, x = _native.Compiler(), torch.arange(64.0, device=device)
    compiled = Recipe(True, None, "default", {"cache": False}, native).apply(lambda y: y * 2 + 1)
    compiled(x)
    if not compiled(x).equal(x * 2 + 1) or not native.counts[0]:
        raise KilnError("a test kernel did not give the right result. Please report it.")


def _pytorch() -> str:
    # A build from source, such as 2.11.0a0, counts as its release.
    if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < _OLDEST_PYTORCH:
        raise KilnError(f"{torch.__version__} is too old. Run: pip install --upgrade torch")
    return f"{torch.__version__}, with {torch.get_num_threads()} threads"


def _c_compiler() -> str:
    _run_a_kernel("cpu")
    return f"'{os.environ.get('CC', '').strip() or 'cc'}' built a kernel, which ran"


def _driver() -> str:
    if torch.version.cuda and torch.cuda.is_available():
        return f"CUDA {torch.version.cuda} on {torch.cuda.get_device_name()}"
    if not os.path.exists("/dev/nvidiactl") or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return "no NVIDIA GPU is in sight, so only the CPU is used"
    if not torch.version.cuda:
        raise KilnError("there is a GPU, but PyTorch has no CUDA. Install a CUDA wheel of PyTorch.")
    raise KilnError(
        f"PyTorch cannot use the GPU. Install a driver that supports CUDA {torch.version.cuda}, "
        "or a wheel of PyTorch for the CUDA version that nvidia-smi shows."
    )


def _nvrtc() -> str:
    if not (torch.version.cuda and torch.cuda.is_available()):
        return "not needed without a GPU"
    _run_a_kernel("cuda")
    return f"{_native.identify_nvrtc()} built a kernel, which ran"


def _cache() -> str:
    folder = environment.cache_folder()
    if not environment.cache_bytes():
        return "turned off by KILN_CACHE_MB"
    entries, _, warning = _native.survey_cache(folder, False)
    if warning or not os.access(folder, os.W_OK):
        raise KilnError(warning or f"{folder} is read-only. Set KILN_CACHE_DIR to a writable one.")
    return f"{folder} holds {entries} entries"


_CHECKS: dict[str, Callable[[], str]] = {
    "PyTorch": _pytorch,
    "C compiler": _c_compiler,
    "GPU driver": _driver,
    "NVRTC": _nvrtc,
    "Cache": _cache,
}


def examine() -> None:
    failed = []
    for name, check in _CHECKS.items():
        try:
            print(f"ok    {name}: {check()}")
        except (RuntimeError, OSError, ValueError) as error:
            print(f"FAIL  {name}: {error}")
            failed.append(name)
    if failed:
        raise KilnError(f"to fix: {', '.join(failed)}")
