"""Keeps what compilers make of generated source, for other workers and later runs.

It lies below Kiln's own cache, so Kiln still generates every kernel and counts it as compiled.
Nothing is kept unless KILN_TEST_BUILDS names a folder.
"""

import hashlib
import os
import platform
import subprocess
import uuid
from pathlib import Path

MOST_BYTES = 2 << 30


def root():
    return os.environ.get("KILN_TEST_BUILDS")


def digest(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def identify(compiler):
    """The macros give each instruction set that -march=native turns on."""
    command = f"{compiler} --version && {compiler} -march=native -E -dM -xc /dev/null | sort"
    return digest(compiler, platform.libc_ver(), subprocess.check_output(command, shell=True))


def folder(name):
    path = Path(root(), name).absolute()
    path.mkdir(parents=True, exist_ok=True)
    return path


def recall(key, build):
    """The bytes that `build` gives. `key` must cover all that they depend on."""
    entry = folder("emulator") / digest(key)
    if entry.exists():
        return entry.read_bytes()
    content, unfinished = build(), entry.with_suffix(f".{uuid.uuid4().hex}")
    unfinished.write_bytes(content)
    unfinished.rename(entry)
    return content


def environment():
    """The variables that put caching_cc between Kiln and the C compiler."""
    if not root():
        return {}
    compiler = os.environ.get("CC") or "cc"
    script = Path(__file__).with_name("caching_cc")
    own = folder(f"cc-{digest(identify(compiler), script.read_text())}")
    return {"CC": str(script), "KILN_TEST_CC": compiler, "KILN_TEST_CC_FOLDER": str(own)}


def trim():
    """Removes the entries that were read longest ago. No test may be running."""
    entries = [(path.stat(), path) for path in Path(root()).glob("*/*")] if root() else []
    total = 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_atime):
        total += status.st_size
        if total > MOST_BYTES:
            path.unlink()
