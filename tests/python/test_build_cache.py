"""The tests' cache of builds never gives a stale one."""

import ctypes
import os
import subprocess

import build_cache
import pytest


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch, uncached_compilers):
    monkeypatch.setenv("KILN_TEST_BUILDS", str(tmp_path / "builds"))
    return tmp_path / "builds"


def test_the_c_compiler_runs_for_each_new_source_or_flag(tmp_path, monkeypatch):
    log, source, logging = tmp_path / "log", tmp_path / "kernels.c", tmp_path / "cc"
    logging.write_text(f'#!/bin/sh\necho "$*" >> {log}\nexec cc "$@"\n')
    logging.chmod(0o700)
    monkeypatch.setenv("CC", str(logging))
    environment = os.environ | build_cache.environment()

    def answer(name, term, flag):
        source.write_text(f"int answer(void) {{ return FLAG + {term}; }}")
        library = tmp_path / f"{name}.so"
        command = [environment["CC"], source, "-o", library, f"-DFLAG={flag}", "-shared", "-lm"]
        subprocess.run(command, env=environment, check=True)
        return ctypes.CDLL(library).answer(), log.read_text().count("-shared")

    cases = [(1, 10), (1, 10), (2, 10), (2, 20)]
    answers = [answer(name, *case) for name, case in enumerate(cases)]
    assert answers == [(11, 1), (11, 1), (12, 2), (22, 3)]
    for _ in range(2):
        with pytest.raises(subprocess.CalledProcessError):
            answer("broken", "undeclared", 0)


def test_another_compiler_has_another_folder(monkeypatch):
    usual = build_cache.environment()["KILN_TEST_CC_FOLDER"]
    monkeypatch.setenv("CC", "cc -O1")
    assert build_cache.environment()["KILN_TEST_CC_FOLDER"] != usual


def test_entries_read_longest_ago_are_trimmed(root, monkeypatch):
    for age, key in enumerate("ab"):
        assert build_cache.recall(key, lambda: b"old") == b"old"
        os.utime(root / "emulator" / build_cache.digest(key), (1000 - age, 0))
    monkeypatch.setattr(build_cache, "MOST_BYTES", 5)
    build_cache.trim()
    assert [build_cache.recall(key, lambda: b"new") for key in "ab"] == [b"old", b"new"]
