"""Programs as users write them give what eager does, under default settings."""

import tempfile
import warnings

import habits
import kiln
import pytest
import reports
import torch
from harness import Counts

CASES = habits.CASES | reports.CASES
# These cannot be replayed, or change before they are. Every other case must run a program.
NOT_REPLAYED = {
    "addbmm_that_resizes",
    "builtin_called_by_native_code",
    "ctypes_function",
    "determinism_inside_the_call",
    "encoder_padding_mask",
    "fill_of_an_expanded_view",
    "imports_probed_before_a_jump_back",
    "lock_tried",
    "native_iterator_in_a_for_loop",
    "native_state_ctypes_value",
    "profile_hook_set_inside_the_call",
    "pybind_method_with_an_effect",
    "tensor_tolist_through_map",
    "unguarded_setting_left_changed",
    "view_of_an_intermediate_is_resized",
    "warning_each_call",
}


def plain(value):
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    return [plain(item) for item in value] if isinstance(value, list | tuple) else value


def assert_same(ours, eagers):
    assert type(ours) is type(eagers)
    if isinstance(ours, list):
        for pair in zip(ours, eagers, strict=True):
            assert_same(*pair)
    elif isinstance(ours, torch.Tensor):
        torch.testing.assert_close(ours, eagers, rtol=1e-4, atol=1e-5, equal_nan=True)
    else:
        assert ours == eagers


def observe(name, compile_):
    torch.manual_seed(0)
    return [plain(seen) for seen in CASES[name](compile_)]


@pytest.mark.own_process
@pytest.mark.parametrize("name", CASES)
def test_case(name, tmp_path):
    tempfile.tempdir = str(tmp_path)
    warnings.simplefilter("ignore")
    expected, before = observe(name, lambda function: function), kiln.stats()
    assert_same(observe(name, kiln.compile), expected)
    counts = Counts.since(before)
    assert bool(counts.compiled_runs) == (name not in NOT_REPLAYED), counts
