"""A forked child goes on with what its parent has compiled or loaded."""

import kiln
import torch
from harness import run_python
from packages import Tally

PRELUDE = """
        import os, signal, threading, torch
        torch.set_num_threads(2)
        # Eager does this on one thread, and Kiln on two.
        function, x = lambda x: (x * 2 + 1) / (x * x + 3) * x - x, torch.randn(30_000)

        def in_a_child(work):
            if (child := os.fork()) == 0:
                signal.alarm(120)
                work()
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0

        def check(compiled):
            runs = kiln.stats()["compiled_runs"]
            assert torch.allclose(compiled(x), function(x), atol=1e-5)
            assert kiln.stats()["compiled_runs"] == runs + 1
            assert len(os.listdir("/proc/self/task")) > 1
"""


def test_children_and_grandchildren_run_a_function_on_threads():
    source = """
        import kiln
        compiled = kiln.compile(function)
        compiled(x), check(compiled)
        in_a_child(lambda: (check(compiled), in_a_child(lambda: check(compiled))))
        check(compiled)
    """
    done = run_python(PRELUDE + source)
    assert done.returncode == 0, done.stderr


def test_a_child_imports_kiln_after_its_parent_has_used_threads():
    source = """
        def work():
            global kiln
            import kiln
            compiled = kiln.compile(function)
            compiled(x), check(compiled)

        torch.ones(1 << 20).sin()
        in_a_child(work)
    """
    done = run_python(PRELUDE + source)
    assert done.returncode == 0, done.stderr


def test_a_child_runs_a_package_that_another_thread_was_running(tmp_path):
    kiln.export(Tally(), torch.ones(2, 4), path=tmp_path / "model.kiln")
    source = f"""
        import kiln
        loaded = kiln.load("{tmp_path}/model.kiln")
        holder = threading.Thread(target=loaded._runner._turn.acquire)
        holder.start(), holder.join()
        in_a_child(lambda: (loaded(torch.ones(2, 4)), print(kiln.stats()["compiled_runs"])))
    """
    done = run_python(PRELUDE + source, PYTHONUNBUFFERED="1")
    assert done.stdout == "1\n", done.stderr
