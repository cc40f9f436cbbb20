"""The guards find each name that code reads, however the compiler lays out its instructions."""

import types

import kiln
import pytest
import torch
from harness import Counts

# With this many constants, the later instructions need a prefix.
LONG_START = "".join(f"    unused = {k}.5\n" for k in range(300))
READS = [
    "getattr(owner, 'first' if no else 'second')",
    "getattr(owner, 'second' if name else 'first')",
    "getattr(owner, name or 'first')",
    "getattr(owner, name or 'first', 0.25)",
    "getattr(owner, 'first' if no else 'second', 0.25)",
    "getattr(dict(key=owner)['key'], name)",
    "owner.__dict__.get('first' if no else 'second')",
    "owner.__dict__.get(name or 'first', 0.25)",
    "owner.__getattribute__('first' if no else 'second')",
    "object.__getattribute__(owner, 'first' if no else 'second')",
    "object.__getattribute__(owner, name or 'first')",
]


class Owner:
    def __init__(self):
        self.first, self.second = 2.0, 3.0


@pytest.mark.parametrize("start", ["", LONG_START], ids=["short", "long"])
@pytest.mark.parametrize("read", READS)
def test_a_name_that_a_branch_picks_is_guarded(read, start):
    owner, module = Owner(), types.ModuleType("reads")
    vars(module).update(owner=owner, no=False, name="second")
    exec(f"def read():\n{start}    return {read}\ndef scale(x): return x * read()", vars(module))
    compiled, x = kiln.compile(module.scale), torch.ones(2)
    before = kiln.stats()
    for owner.second in (3.0, 3.0, 3.0, 4.0, 4.0):
        assert torch.equal(compiled(x), x * owner.second)
    assert Counts.since(before).compiled_runs
