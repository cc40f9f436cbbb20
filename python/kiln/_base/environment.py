"""The environment variables, which are read at each compile, and warnings that come once."""

import functools
import logging
import os
import warnings
from pathlib import Path

log = logging.getLogger("kiln")

if _level := os.environ.get("KILN_LOG"):
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.DEBUG if _level.lower() == "debug" else logging.INFO)


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=2)


def cache_folder() -> str:
    if chosen := os.environ.get("KILN_CACHE_DIR"):
        return os.path.abspath(os.path.expanduser(chosen))
    shared = os.environ.get("XDG_CACHE_HOME", "")
    return os.path.join(shared if os.path.isabs(shared) else os.path.expanduser("~/.cache"), "kiln")


def cache_bytes() -> int:
    text = os.environ.get("KILN_CACHE_MB") or "2048"
    if not text.strip().isdecimal():
        raise ValueError(f"KILN_CACHE_MB must be a whole number of mebibytes, not {text!r}")
    return min(int(text) << 20, 1 << 62)


def dump_prefix(program_number: int) -> str:
    folder = os.environ.get("KILN_DUMP_DIR")
    if not folder:
        return ""
    Path(folder).mkdir(parents=True, exist_ok=True)
    return str(Path(folder) / f"{os.getpid()}-program{program_number}-")
