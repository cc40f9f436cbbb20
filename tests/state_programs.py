"""Random programs that read Python state by many routes, and edits of that state.

A program is source text. It returns what it has read, so a stale value cannot hide.
"""

import sys
import types

PRELUDE = """
import collections, contextvars, copy, dataclasses, enum, functools, importlib, inspect, operator
import os, sys, threading, types, weakref
import numpy as np, torch
import helpers

class Plain: pass
class Slotted: __slots__ = ("gain", "other")
class Text(str): pass
class Table(dict): pass
class Pair(tuple): pass
@dataclasses.dataclass
class Record:
    gain: int = 0
"""
HELPERS = """
def read(owner): return owner.gain
def read_named(owner, name): return getattr(owner, name)
def apply(function, *given): return function(*given)
"""

# Each makes an object that can have the attribute `gain`.
OWNERS = {
    "instance": "Plain()",
    "slots": "Slotted()",
    "class": "type('Made', (), {})",
    "namespace": "types.SimpleNamespace()",
    "module": "types.ModuleType('made')",
    "layer": "torch.nn.Identity()",
    "function": "lambda: 0",
    "enum member": "enum.Enum('Mode', 'A B').A",
    "string": "Text('a')",
    "dict": "Table()",
    "ordered dict": "collections.OrderedDict()",
    "tuple": "Pair()",
    "dataclass": "Record()",
    "tensor": "torch.ones(1)",
    "thread-local": "threading.local()",
    "partial": "functools.partial(abs)",
    "exception": "ValueError()",
    "cached function": "functools.cache(lambda: 0)",
}
# How `{v}` keeps the object `{o}`, and how the program finds it.
PLACES = {
    "global": ("{v} = {o}", "{v}"),
    "list": ("{v} = [0, {o}]", "{v}[1]"),
    "dict": ("{v} = {{'k': {o}}}", "{v}['k']"),
    "deque": ("{v} = collections.deque([{o}])", "{v}[0]"),
    "attribute": ("{v} = Plain(); {v}.inner = {o}", "{v}.inner"),
    "module attribute": ("helpers.{v} = {o}", "helpers.{v}"),
    "import": ("helpers.{v} = {o}", "importlib.import_module('helpers').{v}"),
    "sys.modules": ("helpers.{v} = {o}", "sys.modules['helpers'].{v}"),
    "closure": ("{v} = (lambda own: lambda: own)({o})", "{v}()"),
    "default": ("{v} = lambda own={o}: own", "{v}()"),
    "context": ("{v} = contextvars.ContextVar('v'); {v}.set({o})", "{v}.get()"),
    "partial": ("{v} = functools.partial(lambda own: own, {o})", "{v}()"),
    "bound method": ("{v} = {{0: {o}}}.get", "{v}(0)"),
    "cache": ("{v} = functools.lru_cache(4)(lambda: {o}); {v}()", "{v}()"),
    "property": ("{v} = type('P', (), {{'own': property(lambda _, o={o}: o)}})()", "{v}.own"),
    "argument": ("ARGUMENTS['{v}'] = {o}", "given['{v}']"),
}
# Statements that set `got` from the object `{o}`.
ROUTES = (
    "got = {o}.gain",
    "got = getattr({o}, 'gain', -1)",
    "got = hasattr({o}, 'gain')",
    "got = getattr({o}, NAME)",
    "got = getattr({o}, NAME[:2] + 'in')",
    "own = {o}; got = getattr(own, f'ga{{NAME[2:]}}', None if x is None else -1)",
    "got = getattr({o} if NAME else None, NAME)",
    "got = helpers.read({o})",
    "got = helpers.read_named({o}, 'ga' + NAME[2:])",
    "got = helpers.apply(getattr, {o}, NAME)",
    "got = vars({o})[NAME]",
    "got = {o}.__dict__[NAME]",
    "got = {o}.__dict__.get('gain')",
    "got = {o}.__dict__.pop('gain', -1)",
    "own = copy.copy({o}); got = own.__dict__.pop('gain', -1)",
    "got = object.__getattribute__({o}, NAME)",
    "got = {o}.__getattribute__(NAME)",
    "got = operator.attrgetter(NAME)({o})",
    "got = GETTER({o})",
    "got = functools.reduce(getattr, [NAME], {o})",
    "got = TEMPLATE.format({o})",
    "got = NAME in dir({o})",
    "got = getattr(copy.copy({o}), NAME)",
    "got = inspect.getattr_static({o}, NAME, 0) == 3",
    "got = [getattr(own, name) for own in [{o}] for name in [NAME]]",
    "match {o}:\n    case object(gain=got): pass\n    case _: got = None",
)
# State that is no attribute: how it is made, read and given the value `{n}`.
CONTENTS = (
    ("{v} = 0", "{v}", "{v} = {n}"),
    ("{v} = [0]", "sum({v})", "{v}.append({n})"),
    ("{v} = {{0}}", "sorted({v})", "{v} ^= {{{n}}}"),
    ("{v} = bytearray(1)", "{v}[0]", "{v}[0] = {n}"),
    ("{v} = np.zeros(3)", "float({v}.sum())", "{v}[1] = {n}"),
    ("{v} = collections.OrderedDict(a=0, b=0)", "[*{v}]", "{v}.move_to_end('ab'[{n} % 2])"),
    (
        "{v} = collections.defaultdict(int)",
        "{v}.default_factory()",
        "{v}.default_factory = lambda: {n}",
    ),
    ("{v} = Plain()", "type({v}).__name__", "{v}.__class__ = type('C{n}', (), {{}})"),
    (
        "class {v}(Plain): pass",
        "getattr({v}, 'z', 0)",
        "{v}.__bases__ = (type('B', (Plain,), dict(z={n})),)",
    ),
    ("def {v}(a=0): return a", "{v}()", "{v}.__defaults__ = ({n},)"),
    ("def {v}(): return 0", "{v}()", "{v}.__code__ = (lambda: {n}).__code__"),
    ("{v} = Plain()", "bool({v})", "Plain.__bool__ = lambda self: {n} > 4"),
    ("{v} = types.SimpleNamespace()", "repr({v})", "{v}.made_{n} = 0"),
    ("{v} = [Plain()]; {v}_ = weakref.ref({v}[0])", "{v}_() is None", "{v}.clear()"),
    ("{v} = iter(range(999))", "next({v})", "next({v})"),
    ("{v} = np.random.default_rng(0)", "int({v}.integers(99))", "pass"),
    ("{v} = 0", "abs(-3)", "abs = lambda _: {n}"),
)


class World:
    """Two that are made from equal draws, and given equal edits, must behave alike."""

    def __init__(self, draw):
        self._helpers = types.ModuleType("helpers")
        exec(HELPERS, vars(self._helpers))
        self._names = {"__name__": "program", "ARGUMENTS": {}}
        self.log, self._edits, body = [], [], []
        self.run(PRELUDE, is_logged=False)
        self.run("NAME, GETTER, TEMPLATE = 'gain', operator.attrgetter('gain'), '{0.gain}'")
        for k in range(draw.randint(1, 3)):
            add = self._add_contents if draw.random() < 0.25 else self._add_attribute
            reading = add(draw, f"v{k}").replace("\n", "\n        ")
            body.append(
                f"    try:\n        {reading}\n    except (AttributeError, KeyError, TypeError):"
            )
            body.append("        got = 'failed'\n    seen.append(got)")
        lines = ["def program(x, given):", "    seen = []", *body, "    return x + 1, seen"]
        self.run("\n".join(lines))
        self.function = self._names["program"]

    def _add_contents(self, draw, variable):
        make, read, edit = draw.choice(CONTENTS)
        self.run(make.format(v=variable))
        self._edits.append(lambda n: edit.format(v=variable, n=n))
        return "got = " + read.format(v=variable)

    def _add_attribute(self, draw, variable):
        owner, (keep, find) = draw.choice([*OWNERS.values()]), draw.choice([*PLACES.values()])
        own = f"OWN_{variable}"
        made = f"{own} = {owner}\n{own}.gain = {{n}}\n" + keep.format(v=variable, o=own).replace(
            "{", "{{"
        ).replace("}", "}}")
        made = made.replace("(), {})", "(), {{}})")
        self.run(made.format(n=0))
        self._edits += [
            lambda n: f"{own}.gain = {n}",
            lambda n: f"{own}.gain = {n}",
            lambda n: f"{own}.other = {n}",
            lambda n: f"{own}.gain = 0; del {own}.gain",
            lambda n: made.format(n=n),
        ]
        return draw.choice(ROUTES).format(o=find.format(v=variable))

    def run(self, source, is_logged=True):
        self.log += [source] * is_logged
        sys.modules["helpers"] = self._helpers
        exec(compile(source, "<program>", "exec"), self._names)

    def edit(self, draw):
        self.run(draw.choice(self._edits)(draw.randint(1, 9)))

    def call(self, function, x):
        sys.modules["helpers"] = self._helpers
        return function(x, self._names["ARGUMENTS"])
