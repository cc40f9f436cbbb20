import kiln
import pytest
import torch
from edge_cases import CASES
from harness import Counts, observe

IN_AOT_AUTOGRAD = {
    "gappy_input_keeps_its_layout_after_mutation",
    "unused_draw_still_advances_the_generator",
}
# These are about what eager does on the CPU, or would stop the GPU.
CPU_ONLY = {"raises_index_add_negative_index", "std_at_extreme_scales_and_offsets", "full_precision_island_inside_autocast"}


@pytest.mark.parametrize("name", CASES)
@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True)
def test_edge_case(machine, name, request):
    if name in IN_AOT_AUTOGRAD:
        request.applymarker(pytest.mark.xfail(reason="AOTAutograd's graph is already wrong"))
    if name in CPU_ONLY and machine.name == "cuda":
        pytest.skip("only for the CPU")
    build, raises_on_call = CASES[name]
    function, calls = build()
    before = kiln.stats()
    compiled = machine.compile(function, fullgraph=False)
    for number, args in enumerate(calls):
        if number == raises_on_call:
            with pytest.raises(RuntimeError):
                compiled(*machine.place(args))
        else:
            actual, expected = (observe(f, machine.place(args)) for f in (compiled, function))
            torch.testing.assert_close(actual, expected, equal_nan=True)
    assert Counts.since(before).compiled_runs >= len(calls) - (raises_on_call is not None)
