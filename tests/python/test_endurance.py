"""Long use, and recovery from what goes wrong."""

import ctypes
import gc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import kiln
import pytest
import torch
from harness import THREADS, Counts, randn, run_python


def block(x, weight):
    return (x @ weight).softmax(1) @ weight + x


def memory_in_use(device):
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * 4096
    return resident + (torch.cuda.memory_reserved() if device == "cuda" else 0)


@pytest.mark.parametrize("route", ["compile", "capture"])
def test_sixteen_threads_call_200_times_each(real_machine, route):
    # Dynamo's fullgraph is not safe on threads: see docs/numerics.md.
    before, compiled = (
        kiln.stats(),
        getattr(real_machine, route)(block, fullgraph=route == "capture"),
    )
    weight, *inputs = real_machine.place([randn(48, 48) for _ in range(17)])

    if route == "compile":
        compiled(inputs[0], weight)  # Dynamo would compile for every thread that it finds waiting

    def work(x):
        expected = block(x, weight)
        return all(torch.allclose(compiled(x, weight), expected, atol=1e-4) for _ in range(200))

    with ThreadPoolExecutor(THREADS) as pool:
        assert all(pool.map(work, inputs))
    counts = Counts.since(before)
    assert counts.compiled_runs and counts.compiled_runs + counts.eager_runs >= 16 * 200, counts


def test_memory_is_flat_over_10000_calls(real_machine):
    compiled = real_machine.compile(block)
    x, weight = real_machine.place((randn(32, 32), randn(32, 32, grad=True)))

    def train(steps):
        for _ in range(steps):
            compiled(x, weight).sum().backward()
        return memory_in_use(real_machine.device)

    settled = train(500)
    assert train(10_000) - settled < 2 << 20


@torch.no_grad()
def test_memory_is_flat_over_300_shapes(real_machine):
    compiled = real_machine.compile(block, dynamic=True)
    weight = randn(256, 256).to(real_machine.device)

    def visit(sizes):
        for rows in sizes:
            compiled(weight.new_ones(rows, 256), weight)
        return memory_in_use(real_machine.device)

    settled = visit([900] * 5 + list(range(600, 900, 10)))
    assert visit(range(599, 299, -1)) - settled < 16 << 20


def test_out_of_memory_leaves_the_program_usable(real_machine):
    def outer(x):
        return (x @ x.T).amax(1)

    compiled = real_machine.compile(outer, dynamic=True)
    small, huge = real_machine.place((randn(9, 2), randn(8_000_000, 2)))
    for _ in range(4):
        torch.testing.assert_close(compiled(small), outer(small))
        with pytest.raises(RuntimeError, match="memory"):
            compiled(huge)


def test_ctrl_c_during_a_compile(tmp_path):
    interrupting = tmp_path / "cc"
    interrupting.write_text(
        '#!/bin/sh\ncase "$*" in *-shared*) kill -INT 0 ;; esac\nexec cc "$@"\n'
    )
    interrupting.chmod(0o700)
    source = """
        import os, signal, torch
        signal.signal(signal.SIGINT, signal.default_int_handler)
        compiled = torch.compile(lambda x: x.exp() * 3, backend="kiln")
        try:
            compiled(torch.zeros(2))
        except KeyboardInterrupt:
            del os.environ["CC"]
            compiled(torch.zeros(2))
            print(compiled(torch.zeros(2)).tolist(), __import__("kiln").stats()["compiled_runs"])
    """
    done = run_python(source, CC=str(interrupting))
    assert done.stdout.strip() == "[3.0, 3.0] 1", done.stderr


def test_ctrl_c_while_nvrtc_compiles(any_gpu, tmp_path, uncached_compilers):
    source = f"""
        import glob, os, signal, threading, time, kiln, torch
        from harness import Machine
        machine, is_noticed = Machine({any_gpu.name!r}), threading.Event()

        def notice_once(*_):
            if not is_noticed.is_set():
                is_noticed.set()
                raise KeyboardInterrupt

        signal.signal(signal.SIGINT, notice_once)

        def interrupt():
            # The source is dumped just before it is compiled, which takes a good part of a second.
            while not glob.glob({str(tmp_path / "*kernels.cu")!r}):
                time.sleep(0.001)
            while not is_noticed.wait(0.002):
                os.kill(os.getpid(), signal.SIGINT)

        def function(x):
            for k in range(2, 14):
                x = x.repeat(2)[k:].cumsum(0).sin().lgamma().tanh()[: 100 + k]
            return x

        x, compiled = torch.rand(100, device=machine.device).double(), machine.compile(function)
        threading.Thread(target=interrupt).start()
        try:
            compiled(x)
        except KeyboardInterrupt:
            before = kiln.stats()["compiled_runs"]
            for _ in range(2):
                torch.testing.assert_close(compiled(x), function(x), rtol=1e-4, atol=1e-4)
            print(before, kiln.stats()["compiled_runs"])
    """
    done = run_python(source, KILN_DUMP_DIR=str(tmp_path))
    assert done.stdout.strip() == "0 1", done.stderr


def test_forked_loader_workers_call_a_program_that_has_used_threads():
    source = """
        import kiln, torch
        torch.set_num_threads(2)
        weight = torch.randn(300, 300)
        project = lambda x: (x @ weight).relu()
        compiled = kiln.compile(project)
        batches = torch.randn(6, 200, 300)
        for _ in range(3):
            compiled(batches[0].clone())

        def collate(rows):
            return compiled(rows[0].clone()), kiln.stats()["compiled_runs"]

        loader = torch.utils.data.DataLoader(
            batches, collate_fn=collate, num_workers=2, multiprocessing_context="fork", timeout=120
        )
        results, runs = zip(*loader)
        torch.testing.assert_close(torch.stack(results), project(batches), atol=1e-3, rtol=1e-4)
        assert runs[-1] > kiln.stats()["compiled_runs"]
    """
    done = run_python(source)
    assert done.returncode == 0, done.stderr
