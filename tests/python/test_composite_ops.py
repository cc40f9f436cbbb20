"""Ops whose kernel is Python code that calls other ops, as torchao's are."""

import kiln
import pytest
import torch
from harness import Counts, randn

KEY = "CompositeImplicitAutograd"


def scaling(factors):
    def kernel(x):
        return x.sin() * factors[0]

    return kernel


@pytest.fixture
def op():
    library = torch.library.Library("kiln_composites", "FRAGMENT")
    library.define("scale(Tensor x) -> Tensor")
    yield torch.ops.kiln_composites.scale
    library._destroy()


def registered(kernel, **options):
    library = torch.library.Library("kiln_composites", "FRAGMENT")
    library.impl("scale", kernel, KEY, **options)
    return library


def assert_replayed(compiled, op):
    x = randn(5)
    compiled(x)
    before = kiln.stats()
    torch.testing.assert_close(compiled(x), op(x) + 1)
    counts = Counts.since(before)
    assert counts.compiled_runs == 1 and not counts.fallbacks, counts


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.filterwarnings("ignore:.*Overriding a previously registered kernel")
def test_its_state_and_its_registration_are_guarded(op, mode):
    factors, compiled = [2.0], kiln.compile(lambda x: op(x) + 1, fullgraph=True)
    first = registered(scaling(factors))
    with mode():
        assert_replayed(compiled, op)
        factors[0] = 3.0
        assert_replayed(compiled, op)
        first._destroy()
        second = registered(scaling([4.0]))
        assert_replayed(compiled, op)
        third = registered(lambda x: x.cos(), allow_override=True)
        assert_replayed(compiled, op)
    third._destroy()
    second._destroy()


def test_a_kernel_with_hidden_arguments_is_not_replayed(op):
    class Scaler:
        factor = 2.0

        def kernel(self, x):
            return x * self.factor

    scaler, x = Scaler(), randn(5)
    library, compiled = registered(scaler.kernel), kiln.compile(lambda x: op(x))
    with pytest.warns(UserWarning, match="cannot trace back"):
        compiled(x)
    scaler.factor = 5.0
    assert compiled(x).equal(x * 5)
    library._destroy()
