"""Holds a random program to eager, and shrinks one that fails."""

import dataclasses
import re
import warnings

import kiln
import torch
from harness import duplicate
from random_programs.generate import SIZES, names_in

TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
OTHER_SIZES = {size: size * 2 + 6 for size in SIZES if size > 1}


def compare(program, function, reference, arguments, device):
    ours, eagers = ([duplicate(x, device) for x in arguments] for _ in range(2))
    results, expected = function(*ours), reference(*eagers)
    for name, result, wanted in zip(program.results, results, expected, strict=True):
        tolerance = TOLERANCES[wanted.dtype] if name in program.inexact else 0
        torch.testing.assert_close(result, wanted, rtol=tolerance, atol=tolerance, equal_nan=True)
    torch.testing.assert_close(ours, eagers, rtol=0, atol=0, equal_nan=True)
    return [
        [
            (s, t.untyped_storage().data_ptr() in {x.untyped_storage().data_ptr() for x in given})
            for t in tensors
            if t.numel()
            for s, n in zip(t.stride(), t.shape, strict=True)
            if n > 1
        ]
        for tensors, given in ((results, ours), (expected, eagers))
    ]


def through_dynamo(program, machine):
    """Kiln's version, and PyTorch's own."""
    torch.compiler.reset()
    ours, theirs = (
        torch.compile(program.function(), backend=backend, dynamic=program.dynamic, fullgraph=True)
        for backend in (machine.backend, "eager")
    )
    return second_call(ours, machine), theirs


def through_capture(program, machine):
    """Eager itself is the only peer, so every failure is Kiln's."""
    compiled = machine.capture(program.function(), dynamic=program.dynamic, cache=False)

    def ours(*arguments):
        before = kiln.stats()["compiled_runs"]
        results = second_call(compiled, machine)(*arguments)
        assert kiln.stats()["compiled_runs"] > before, "it was not compiled"
        return results

    return ours, program.function()


def second_call(compiled, machine):
    """The first one may be recorded."""

    def call(*arguments):
        compiled(*machine.place(arguments))
        return compiled(*arguments)

    return call


def failure(program, machine, route):
    """What Kiln does wrong, or None. Raises LookupError if PyTorch cannot trace it rightly."""
    eager = program.function()
    try:
        ours, theirs = route(program, machine)
    except Exception as error:
        raise LookupError from error
    for sizes in (None, OTHER_SIZES) if program.dynamic else (None,):
        if sizes and any(
            torch.Size([sizes.get(n, n) for n in x.shape]).numel() > 50_000 for x in program.inputs
        ):
            break
        arguments = program.arguments(sizes)
        try:
            layouts, eagers = compare(program, ours, eager, arguments, machine.device)
            assert layouts == eagers, f"strides and aliasing are {layouts}, not {eagers}"
        except Exception as error:
            try:
                layouts, eagers = compare(program, theirs, eager, arguments, machine.device)
                assert layouts == eagers
            except Exception:
                if sizes:
                    return None
                raise LookupError from error
            return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
    return None


def smaller_programs(program):
    for name in program.results if len(program.results) > 1 else ():
        yield dataclasses.replace(program, results=tuple(r for r in program.results if r != name))
    for k, line in reversed(list(enumerate(program.lines))):
        lines, results = [*program.lines[:k], *program.lines[k + 1 :]], program.results
        if " = " in line:
            # Whatever used the line's value uses its first operand instead.
            name, operand = names_in(line)[:2]
            lines = [re.sub(rf"\b{name}\b", operand, other) for other in lines]
            results = tuple(operand if r == name else r for r in results)
        yield dataclasses.replace(program, lines=tuple(lines), results=results)
    if program.dynamic:
        yield dataclasses.replace(program, dynamic=False)


def shrink(program, fails):
    """A program that still fails, from which no single line or result can go."""
    while smaller := next(filter(fails, smaller_programs(program)), None):
        program = smaller
    return program


def report(program, machine, route):
    """The shrunk failure as text, or None."""

    def fails(candidate):
        try:
            return failure(candidate, machine, route)
        except LookupError:
            return None

    with warnings.catch_warnings(action="ignore"):
        if not failure(program, machine, route):
            return None
        smallest = shrink(program, fails)
        return f"{smallest}{fails(smallest)}"
