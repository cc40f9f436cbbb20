"""Seeded random programs: views, broadcasts, writes through aliases, reductions and indexing.

A program is built by running it in eager, so each line is valid. Inputs are small multiples of a
half, which keeps most results exact; a value that is not goes only into continuous functions.
"""

import random
import re
from dataclasses import dataclass

import torch
import torch.nn.functional as F

SIZES = (0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 6, 8, 8, 16, 17, 33, 64, 130)
FLOATS = (torch.float32, torch.float32, torch.float64, torch.bfloat16, torch.float16)
DTYPES = (*FLOATS, torch.float32, torch.int64, torch.int32, torch.uint8, torch.int8, torch.bool)
MOST_ELEMENTS = 20_000


@dataclass(frozen=True)
class Input:
    shape: tuple
    dtype: torch.dtype
    order: tuple
    gap: int

    def make(self, seed, sizes=None):
        shape = [(sizes or {}).get(size, size) for size in self.shape]
        outer = [shape[dim] for dim in self.order]
        generator = torch.Generator().manual_seed(seed)
        values = torch.randint(-6, 7, (*outer, self.gap), generator=generator)
        values = (
            values > 0
            if self.dtype == torch.bool
            else values / 2
            if self.dtype.is_floating_point
            else values
        )
        return values.to(self.dtype)[..., -1].permute(
            [self.order.index(dim) for dim in range(len(shape))]
        )


@dataclass(frozen=True)
class Program:
    inputs: tuple
    lines: tuple
    results: tuple
    inexact: frozenset
    dynamic: bool

    def source(self):
        parameters = ", ".join(f"v{k}" for k in range(len(self.inputs)))
        body = [*self.lines, f"return [{', '.join(self.results)}]"]
        return f"def program({parameters}):\n" + "".join(f"    {line}\n" for line in body)

    def function(self):
        scope = {"torch": torch, "F": F}
        exec(self.source(), scope)
        return scope["program"]

    def arguments(self, sizes=None):
        return [spec.make(seed, sizes) for seed, spec in enumerate(self.inputs)]

    def __str__(self):
        return "\n".join([f"dynamic={self.dynamic}", *map(str, self.inputs), self.source()])


def names_in(line):
    return re.findall(r"\bv\d+\b", line)


class Writer:
    """Each `op_` method proposes a line about the value named `x`. Eager may still reject it."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.pick = self.random.choice
        self.sizes = [self.pick(SIZES) for _ in range(4)]
        self.inputs = [self.input() for _ in range(self.random.randint(1, 3))]
        self.values = {f"v{k}": spec.make(k) for k, spec in enumerate(self.inputs)}
        self.lines, self.inexact = [], set()

    def input(self):
        shape = self.sizes[self.random.randint(0, 4) :]
        shape = [1 if self.random.random() < 0.15 else size for size in shape]
        while torch.Size(shape).numel() > MOST_ELEMENTS:
            shape = shape[1:]
        order = list(range(len(shape)))
        if self.random.random() < 0.3:
            self.random.shuffle(order)
        return Input(tuple(shape), self.pick(DTYPES), tuple(order), self.pick((1, 1, 1, 1, 2)))

    def exact(self):
        return self.pick([name for name in self.values if name not in self.inexact])

    def dim(self, x):
        rank = max(self.values[x].dim(), 1)
        return self.random.randrange(-rank, rank)

    def operand(self):
        return self.pick((self.exact(), self.exact(), self.exact(), "2", "-1", "0.5", "0", "1"))

    def subscript(self, x):
        parts = ("0", "-1", ":", ":", "1:", ":-1", "::2", "1::3", "-3:", "2:2", "None")
        return ", ".join(
            self.pick(parts) for _ in range(self.random.randint(1, max(self.values[x].dim(), 1)))
        )

    def positions(self, x, dim):
        source = self.exact()
        return f"({source}.flatten()[:7].long() % {x}.shape[{dim}])"

    def op_view(self, x):
        a, b = self.dim(x), self.dim(x)
        return self.pick(
            (
                f"{x}.transpose({a}, {b})",
                f"{x}[{self.subscript(x)}]",
                f"{x}[{self.subscript(x)}]",
                f"{x}.unsqueeze({a})",
                f"{x}.squeeze({a})",
                f"{x}.flatten({a}, {b})",
                f"{x}.reshape(-1)",
                f"{x}.unflatten({a}, (2, -1))",
                f"{x}.reshape(-1, {self.pick((2, 3, 4))})",
                f"{x}.expand(3, *{x}.shape)",
                f"{x}.diagonal({self.pick((0, 1, -2))}, {a}, {b})",
                f"{x}.unfold({a}, 2, {self.pick((1, 2, 3))})",
                f"{x}.chunk(2, {a})[-1]",
                f"{x}.movedim({a}, {b})",
            )
        )

    def op_move(self, x):
        a, y = self.dim(x), self.exact()
        amounts = tuple(self.random.randint(-1, 3) for _ in range(self.pick((2, 4))))
        return self.pick(
            (
                f"torch.cat(({x}, {y}, {x}), {a})",
                f"torch.cat(({x}, {x}.flip({a})), {a})",
                f"torch.stack(({x}, {y}), {a})",
                f"torch.cat([{x}] * 9, {a})",
                f"{x}.flip({a})",
                f"{x}.roll({self.pick((1, -2, 5))}, {a})",
                f"{x}.clone()",
                f"{x}.contiguous()",
                f"F.pad({x}, {amounts}, value=1)",
                f"F.pad({x}, {amounts}, {self.pick(('reflect', 'replicate'))!r})",
                f"{x}.tril(1)",
                f"{x}.repeat_interleave(2, {a})",
                f"{x}.repeat(*[1] * {x}.dim(), 2)",
            )
        )

    def op_pointwise(self, x):
        y = self.operand()
        operator = self.pick(("+", "+", "-", "*", "*", "<", "==", ">=", "&", "|", "^"))
        return self.pick(
            (
                f"{x} {operator} {y}",
                f"{x} {operator} {y}",
                f"{x} {operator} {y}",
                f"{x}.{self.pick(('abs', 'neg', 'relu', 'floor', 'sign', 'round'))}()",
                f"torch.where({self.exact()} > 0, {x}, {y})",
                f"torch.maximum({x}, {self.exact()})",
                f"{x}.clamp(-1, 2)",
                f"{x} {self.pick(('//', '%', '/'))} {self.pick(('2', '4', '-2'))}",
                f"{x}.to({self.pick(DTYPES)})",
                f"{x} + {x}.shape[{self.dim(x)}]",
                f"{x} * torch.arange({x}.shape[-1], device={x}.device)",
            )
        )

    def op_reduce(self, x):
        a, keep = self.dim(x), self.pick((True, False))
        name = self.pick(("sum", "sum", "amax", "amin", "any", "all", "argmax", "argmin"))
        return self.pick(
            (
                f"{x}.{name}({a}, {keep})",
                f"{x}.{name}({a}, {keep})",
                f"{x}.{name}()",
                f"{x}.sum(({a}, {self.dim(x)}), {keep})",
                f"{x} - {x}.amax({a}, True)",
                f"{x} * {x}.sum({a}, True)",
                f"{x}.cumsum({a})",
                f"{x}.cummax({a})[1]",
                f"F.max_pool2d({x}, 3, 2, 1)",
                f"{x} @ {x}.mT",
                f"{x}.sort(dim={a})[0]",
            )
        )

    def op_index(self, x):
        a = self.dim(x)
        at, spread = self.positions(x, a), f"({x}.long() % {x}.shape[{a}])"
        return self.pick(
            (
                f"{x}.index_select({a}, {at})",
                f"{x}[{self.positions(x, 0)} - 1]",
                f"{x}[..., {self.positions(x, -1)}]",
                f"{x}.gather({a}, {spread})",
                f"{x}.scatter_add({a}, {spread}, {x})",
                f"{x}.scatter({a}, {spread}, 3)",
                f"{x}.scatter_reduce({a}, {spread}, {x}, 'amax', include_self=False)",
                f"{x}.index_fill({a}, {at}, 2)",
                f"{x}.index_add({a}, {at}, {x}.index_select({a}, {at}))",
            )
        )

    def op_write(self, x):
        y, part = self.operand(), f"{x}[{self.subscript(x)}]"
        return self.pick(
            (
                f"{x}.add_({y})",
                f"{x}.mul_({y})",
                f"{part}.fill_(2)",
                f"{part}.neg_()",
                f"{part}.copy_({self.exact()}.clone())",
                f"{x}.copy_({x}.flip({self.dim(x)}))",
                f"{x}.sub_({x}.amax({self.dim(x)}, True))",
                f"{x}.masked_fill_({self.exact()} > 0, 1)",
                f"{x}.index_fill_(0, {self.positions(x, 0)}, -1)",
            )
        )

    def op_continuous(self, x):
        a = self.dim(x)
        return self.pick(
            (
                f"{x}.softmax({a})",
                f"{x}.tanh()",
                f"{x}.sigmoid() * {x}",
                f"{x}.mean({a})",
                f"{x}.var({a}, correction=0)",
                f"F.layer_norm({x}, {x}.shape[-1:], eps=0.1)",
                f"F.avg_pool2d({x}, 2, 1, 1)",
                f"{x}.logsumexp({a}, True)",
            )
        )

    def is_repeatable(self, line, operands):
        """Whether eager's answer is the only right one."""
        tensors = [self.values[name] for name in operands]
        if any(t.is_floating_point() and ((t.double() * 16) % 1 != 0).any() for t in tensors):
            return False
        if any(t.numel() and t.double().abs().max() > 100 for t in tensors):
            return False
        if re.search(r"_add|cumsum|@", line) and tensors[0].dtype in (
            torch.bfloat16,
            torch.float16,
        ):
            return False
        # A negative float has no defined value as an unsigned integer.
        return not ("uint8" in line and tensors[0].is_floating_point())

    def may_write(self, operands):
        target, *others = (self.values[name] for name in operands)
        # A tensor that overlaps itself, or an operand, is written in an unspecified order.
        aliases = {
            name
            for name, t in self.values.items()
            if t.untyped_storage()._cdata == target.untyped_storage()._cdata
        }
        reach = 1
        for stride, size in sorted(zip(target.stride(), target.shape, strict=True)):
            if size > 1 and stride < reach:
                return False
            reach += stride * (size - 1)
        narrows = target.dtype == torch.uint8 and any(t.is_floating_point() for t in others)
        return (
            not narrows
            and not (aliases - {operands[0]}) & set(operands)
            and not aliases & self.inexact
        )

    def add_line(self):
        kind = self.pick(
            (
                "view",
                "view",
                "move",
                "pointwise",
                "pointwise",
                "reduce",
                "index",
                "write",
                "continuous",
            )
        )
        recent = list(self.values)[-3:] if self.random.random() < 0.7 else list(self.values)
        x = self.pick(recent)
        text = getattr(self, f"op_{kind}")(x)
        operands = [x, *(name for name in names_in(text) if name != x)]
        if x in self.inexact:
            if kind not in ("view", "continuous") or self.values[x].element_size() < 4:
                return
        elif kind != "view" and not self.is_repeatable(text, operands):
            return
        if kind == "write" and not self.may_write(operands):
            return
        try:
            if (
                kind == "pointwise"
                and torch.Size(
                    torch.broadcast_shapes(*(self.values[n].shape for n in operands))
                ).numel()
                > MOST_ELEMENTS
            ):
                return
            value = eval(text, {"torch": torch, "F": F}, self.values)
        except (RuntimeError, IndexError, TypeError, ValueError, AssertionError):
            return
        if kind == "write":
            self.lines.append(text)
        elif value.numel() <= MOST_ELEMENTS and value.dim() <= 6:
            name = f"v{len(self.values)}"
            self.values[name] = value
            self.lines.append(f"{name} = {text}")
            if kind == "continuous" or x in self.inexact:
                self.inexact.add(name)


def generate(seed):
    writer = Writer(seed)
    wanted = writer.random.randint(2, 9)
    for _ in range(60):
        if len(writer.lines) < wanted:
            writer.add_line()
    names = list(writer.values)
    results = tuple(dict.fromkeys([names[-1], *writer.random.sample(names, min(2, len(names)))]))
    return Program(
        tuple(writer.inputs),
        tuple(writer.lines),
        results,
        frozenset(writer.inexact),
        dynamic=seed % 5 == 0,
    )
