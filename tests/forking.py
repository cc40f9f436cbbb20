"""Runs a function in a process of its own, which is forked from one that has imported PyTorch."""

import gc
import multiprocessing
import os
import subprocess
import tempfile
from pathlib import Path

import torch

# The server only imports, so no test has changed it. Most of these would load on the first compile.
multiprocessing.set_forkserver_preload(["kiln._backend", "pytest", "torch._dynamo"])
TIMEOUT = 600


def run_forked(function, *args, **environment):
    """As run_python, for a function at the top of a module and arguments that can be pickled.

    What reads its variables on import does not see `environment`, and exit handlers do not run.
    """
    # Merely asking for a GPU, as an import may, keeps a forked process from using it.
    context = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
    with tempfile.TemporaryDirectory() as folder:
        streams = [Path(folder, name) for name in ("stdout", "stderr")]
        for stream in streams:
            stream.touch()
        child = context.Process(
            target=_enter, args=(function, args, os.environ | environment, streams)
        )
        child.start()
        try:
            child.join(TIMEOUT)
        finally:
            if child.is_alive():
                child.kill()
                child.join()
        outputs = [stream.read_text() for stream in streams]
    return subprocess.CompletedProcess(function, child.exitcode, *outputs)


def _enter(function, args, environment, streams):
    os.setsid()
    for descriptor, stream in enumerate(streams, 1):
        with stream.open("a") as file:
            os.dup2(file.fileno(), descriptor)
    os.environ.clear()
    os.environ.update(environment)
    multiprocessing.set_start_method(None, force=True)  # Its own children start as usual.
    gc.freeze()  # A collection would copy every page that it shares with the server.
    torch.manual_seed(0)
    function(*args)
