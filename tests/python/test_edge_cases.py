import functools

import kiln
import pytest
import torch
from edge_cases import CASES
from forking import run_forked
from harness import Counts, observe

# These are about what eager does on the CPU, make CPU tensors, or would stop the GPU.
CPU_ONLY = {
    "complex_constant_broadcast_is_real_only",
    "constant_subgraph_that_evaluates_to_nan",
    "full_precision_island_inside_autocast",
    "raises_index_add_negative_index",
    "std_at_extreme_scales_and_offsets",
}
# Some releases of PyTorch get these wrong before any back end sees them, and one of them leaves
# the thread's dispatcher broken. So a process of its own asks the installed release first.
IN_SOME_RELEASES = {
    "function_forward_finishes_its_result_in_place",
    "function_given_one_tensor_in_two_slots",
    "per_sample_hessians",
}


def check_without_kiln(name):
    function, [args] = CASES[name][0]()
    compiled = torch.compile(function, backend="eager", fullgraph=True)
    torch.testing.assert_close(*(observe(f, args) for f in (function, compiled)))


@functools.cache
def pytorch_can_trace(name):
    return run_forked(check_without_kiln, name).returncode == 0


@pytest.mark.parametrize("route", ["compile", "capture"])
@pytest.mark.parametrize("name", CASES)
@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True)
def test_edge_case(machine, name, route):
    if route == "compile" and name in IN_SOME_RELEASES and not pytorch_can_trace(name):
        pytest.xfail("it fails with backend='eager' too")
    if name in CPU_ONLY and machine.name == "cuda":
        pytest.skip("only for the CPU")
    build, raises_on_call = CASES[name]
    function, calls = build()
    compiled = getattr(machine, route)(function, fullgraph=False)
    for _ in range(3):
        before = kiln.stats()
        for number, args in enumerate(calls):
            if number == raises_on_call:
                with pytest.raises((RuntimeError, IndexError)):
                    compiled(*machine.place(args))
            else:
                actual, expected = (observe(f, machine.place(args)) for f in (compiled, function))
                torch.testing.assert_close(actual, expected, equal_nan=True)
    assert Counts.since(before).compiled_runs >= len(calls) - (raises_on_call is not None)
