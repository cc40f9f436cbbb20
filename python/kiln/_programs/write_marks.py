"""Shows whether a tensor may have been written, without reading it.

A version misses writes through `.data`, to an inference tensor, and to a batch norm's statistics.
But every writer asks the storage for a writable address, which ends its being copy-on-write.
"""

import itertools
import weakref
from collections.abc import Sequence

import torch

from kiln import _native
from kiln._base import locks
from kiln._private import core, eager
from kiln._programs import host

Stamp = tuple[int | None, int | torch.SymInt, int]

_lock = locks.new_lock()
_numbers = itertools.count()
# By the storage's address. Programs that share a weight all see it marked anew.
_latest_marks: dict[int, int] = {}
_watched_tensors: set[int] = set()


def stamps(tensors: Sequence[torch.Tensor]) -> list[Stamp]:
    """They equal what `mark` gave for as long as nothing has been written."""
    is_marked, address, version = core.is_copy_on_write, core.storage_address, eager.version_of
    return [
        (_latest_marks.get(address(x)) if is_marked(x) else None, x.storage_offset(), version(x))
        for x in tensors
    ]


def mark(tensors: Sequence[torch.Tensor]) -> list[Stamp] | None:
    """None if a write to one of them could not be seen."""
    with _lock:
        if not all(map(_mark, tensors)):
            return None
    made = stamps(tensors)
    return None if any(number is None for number, *_ in made) else made


def _mark(tensor: torch.Tensor) -> bool:
    storage, address = tensor.untyped_storage(), core.storage_address(tensor)
    # An array of NumPy's keeps the address that it was given. Making one fixes the storage's size.
    if not (storage.resizable() or core.is_only_user(tensor)):
        return False
    if not _native.watch_tensor(tensor, core.impl_address(tensor), host):
        return False
    if id(tensor) not in _watched_tensors:
        _watched_tensors.add(id(tensor))
        weakref.finalize(tensor, _forget, id(tensor)).atexit = False
    if address in _latest_marks and core.is_copy_on_write(tensor):
        return True
    if address not in _latest_marks:
        weakref.finalize(storage, _latest_marks.pop, address).atexit = False
    _latest_marks[address] = next(_numbers)
    return core.make_copy_on_write(tensor)


def _forget(tensor_id: int) -> None:
    _watched_tensors.remove(tensor_id)
    _native.forget_tensor(tensor_id)
