"""A forked test is isolated, and cannot fail unseen."""

import builtins
import os
import signal
import sys

import forking
import pytest
import torch
from forking import run_forked
from harness import randn


def meddle(word):
    assert torch.get_default_dtype() == torch.float32 and not hasattr(builtins, "meddled")
    torch.set_default_dtype(torch.float64)
    builtins.meddled = True
    print(word, os.environ.get("GIVEN"), os.environ.get("INHERITED"))
    print("aside", file=sys.stderr)


def test_children_share_only_the_present_environment(monkeypatch):
    assert run_forked(meddle, "first", GIVEN="1").stdout == "first 1 None\n"
    monkeypatch.setenv("INHERITED", "2")
    done = run_forked(meddle, "second")
    assert (done.returncode, done.stdout, done.stderr) == (0, "second None 2\n", "aside\n")
    assert not hasattr(builtins, "meddled")


def fail():
    with pytest.raises(KeyError):
        pass


def test_failures_crashes_and_hangs_show(monkeypatch):
    done = run_forked(fail)
    assert done.returncode == 1 and "DID NOT RAISE" in done.stderr
    assert run_forked(signal.raise_signal, signal.SIGTERM).returncode == -signal.SIGTERM
    monkeypatch.setattr(forking, "TIMEOUT", 0.5)
    assert run_forked(signal.pause).returncode == -signal.SIGKILL


@pytest.mark.own_process
def test_the_mark_gives_a_process_with_the_fixtures(machine, tmp_path):
    assert os.getsid(0) == os.getpid() and tmp_path.is_dir()
    machine.check(lambda x: x.sin() + 1, randn(9), kernels=1)
