"""Where the planner cuts a GPU program into CUDA graphs. No GPU is needed."""

import functools

import torch
from harness import Machine, randn
from kiln._base.options import Options
from kiln._programs.compiler import ProgramCompiler
from random_programs.generate import generate
from recorded_programs import RecordedProgram


def program_of(function, *args, dynamic=False):
    compiler = ProgramCompiler(Options(), Machine("emulator").compiler)
    return RecordedProgram(compiler, function, args, dynamic).program


def segments(function, *args):
    """For each segment, whether it can be captured, and its steps."""
    program = program_of(function, *args, dynamic=True)
    names = ["kernel" if is_kernel else name.split(".")[1] for name, is_kernel in program.steps()]
    return [(capturable, names[begin:end]) for begin, end, capturable, _ in program.segments()]


def test_kernels_and_libraries_share_a_graph():
    found = segments(lambda x: ((x + 1) @ x).sort()[0].exp(), randn(6, 6))
    assert found == [(True, ["kernel", "mm", "sort", "kernel"])]


def test_draws_reads_and_sizes_from_data_cut_it():
    def function(x):
        y = (x @ x).relu()
        y = (y + torch.rand_like(y)) @ x
        y = (y * y.sum().item()) @ x
        return (y > 0).nonzero() + 1

    assert segments(function, randn(6, 6)) == [
        (True, ["mm", "kernel"]),
        (False, ["rand_like"]),
        (True, ["kernel", "mm", "kernel"]),
        (False, ["read"]),
        (True, ["kernel", "mm", "kernel"]),
        (False, ["nonzero", "kernel"]),
    ]


def test_random_programs_are_cut_only_where_they_must_be():
    def twice(function, *args):
        first = function(*args)
        return first, function(
            *(x + (torch.rand(()) * first[0].sum() > 9).to(x.dtype) for x in args)
        )

    seen = set()
    for program in map(generate, range(10)):
        function = functools.partial(twice, program.function())
        found = segments(
            lambda *args, f=function: f(*args), *(x.clone() for x in program.arguments())
        )
        for capturable, steps in found:
            seen.add(capturable)
            if capturable:
                assert len(steps) >= 2 and set(steps) <= {"kernel", "mm", "bmm", "sort"}
            else:
                assert "kernel kernel" not in " ".join(steps)
    assert seen == {False, True}


def test_dying_operand_is_overwritten():
    program = program_of(lambda x: (x @ x).softmax(1) @ x, randn(6, 6))
    assert str(program).count(" scratch ") == 1


def test_very_large_temporaries_stay_outside():
    found = segments(lambda x: ((x @ x.T).amax(0) @ x).exp() @ x.T @ x, randn(8192, 8))
    assert [capturable for capturable, _ in found] == [False, True]
    assert found[0][1] == ["mm", "kernel"]


def test_narrow_value_is_kept_rather_than_its_widened_copy():
    x = randn(8, 64, 64, 64).bfloat16()
    program = str(program_of(lambda x: torch.max_pool2d(x.exp(), 3, 1), x))
    assert " scratch bf16" in program and " f32[" not in program
