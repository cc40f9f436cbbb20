"""Puts stand-ins in the places of what varies, for the length of one recording."""

import struct
import types
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from kiln import _native
from kiln._base import places
from kiln._guards import caches, rules
from kiln._guards.variation import Found
from kiln._private import autograd, natives
from kiln._private.settings import Change
from kiln._symbolic import composites, flex_attention, numbers, rewrites
from kiln._symbolic.logs import Log
from kiln._symbolic.shadows import SHADOWS
from kiln._symbolic.shells import Shells

_ABSENT = object()


def _held(holder: Any, key: Any) -> Any:
    if isinstance(holder, types.CellType):
        return getattr(holder, "cell_contents", _ABSENT)
    if isinstance(holder, dict | type):
        return dict.get(
            _native.attributes_of(holder) if isinstance(holder, type) else holder, key, _ABSENT
        )
    return holder[key] if key < len(holder) else _ABSENT


def with_items(old: tuple[Any, ...], items: Iterable[Any]) -> Any:
    """A tuple of the same class."""
    new: Any = rules.native_base(type(old)).__new__
    return new(type(old), list(items))


def _replaced(old: Any, indices: Sequence[int], value: Any) -> Any:
    if not indices:
        return value
    items = list(old)
    items[indices[0]] = _replaced(items[indices[0]], indices[1:], value)
    return with_items(old, items)


def _token(number: float) -> int:
    return struct.unpack("q", struct.pack("d", number))[0] if type(number) is float else int(number)


class StandIns:
    def __init__(self, recorder: _native.Recorder, found: Sequence[Found]) -> None:
        self.following, self.shells = recorder.following, Shells(recorder.shells)
        self.logs: list[Log] = []
        self.checkpointing = rewrites.Checkpointing()
        # By the id of the original, those that only this recording has.
        self.own_shadows: dict[int, Any] = {}
        # For Opened.
        self.loose: list[tuple[int, list[int]]] = []
        # By id: each stand-in's original, and the stand-in of each tensor and log.
        self.originals: dict[int, Any] = {}
        self.by_original: dict[int, Any] = {}
        # By the holder's id and the key: the holder, the original and what takes its place.
        self.places: dict[tuple[int, Any], tuple[Any, Any, Any]] = {}
        self._shadowed: set[tuple[int, Any]] = set()
        self._sizes: dict[tuple[int, int], _native.Number] = {}
        self._edits = _native.Edits()
        _native.call_within([(self.following.start, self.following.stop)], self._make, (found,), {})

    def _make(self, found: Sequence[Found]) -> None:
        for own in {own.slot: own for own in found}.values():
            self._place(own, self._stand_in_for(own))

    def _stand_in_for(self, found: Found) -> Any:
        value = found.value
        if type(value) in (int, float):
            self.loose.append((found.slot, [_token(value)]))
            kind: Any = numbers.Int if type(value) is int else numbers.Float
            return kind(self.following.given_number(value))
        if type(value) is caches.Cached:
            return rewrites.Uncached(value, self._is_new_shell)
        if id(value) not in self.by_original:
            is_tensor = type(value) is torch.Tensor
            made = self.by_original[id(value)] = self._shell_for(found) if is_tensor else Log(value)
            self.originals[id(made)] = value
            self.logs += [made] if isinstance(made, Log) else []
        return self.by_original[id(value)]

    def _is_new_shell(self, value: Any) -> bool:
        return value in self.shells and id(value) not in self.originals

    def _size(self, value: int, first: int) -> _native.Number:
        """Sizes that have always been equal are taken to stay so."""
        if (value, first) not in self._sizes:
            self._sizes[value, first] = self.following.given_size(value)
        return self._sizes[value, first]

    def _shell_for(self, found: Found) -> torch.Tensor:
        """Another object, since other threads may be using the caller's."""
        tensor, dims = found.value, range(found.value.dim())
        sizes = [
            self._size(size, found.first[2 * dim]) if found.varying >> 2 * dim & 1 else size
            for dim, size in enumerate(tensor.shape)
        ]
        strides = [bool(found.varying >> 2 * dim + 1 & 1) for dim in dims]
        geometry = self.following.given_tensor(
            sizes, tensor.stride(), tensor.storage_offset(), strides
        )
        self.loose.append(
            (id(tensor), [n for dim in dims for n in (tensor.size(dim), tensor.stride(dim))])
        )
        shell = tensor.detach()
        self.shells.add(shell, geometry, tensor)
        self.shells.show_symbols([shell])
        if tensor.requires_grad:
            # A node checks its gradients against the sizes that its result had when it was made.
            with torch.enable_grad():
                shell = _Enter.apply(tensor, [shell])
        shell.__dict__ = vars(tensor)
        return shell  # type: ignore[no-any-return]

    def _place(self, found: Found, stand_in: Any) -> None:
        (holder, key), *within = found.chain
        _, original, so_far = self.places.get((id(holder), key)) or (
            None,
            *[_held(holder, key)] * 2,
        )
        self.originals.pop(id(so_far), None)
        value = _replaced(so_far, [index for _, index in within], stand_in)
        self.places[id(holder), key] = holder, original, value
        self.originals[id(value)] = original

    def _shadow_for(self, value: Any, file: str) -> Any:
        if rewrites.is_reentrant_checkpoint(value):
            return self.checkpointing if places.is_checkpointing(file) else None
        if places.is_the_users(file) or (value is not type and places.is_pytorchs(file)):
            shadow = SHADOWS.get(id(value)) or self.own_shadows.get(id(value))
            return shadow or rewrites.source_of(value) or flex_attention.source_of(value)
        return None

    def shadow(self, entries: dict[str, Any], name: str, value: Any, file: str) -> Any:
        """Of what code in this file is about to find under this name. Gives the shadow, or None."""
        shadow = None if (id(entries), name) in self.places else self._shadow_for(value, file)
        if shadow is not None:
            self.places[id(entries), name] = entries, _held(entries, name), shadow
            self._shadowed.add((id(entries), name))
            if not natives.scripted_from(value):
                self.originals[id(shadow)] = value
            self._edits.put(entries, name, shadow)
        return shadow

    def is_own_change(self, container: Any, key: Any) -> bool:
        is_patch = key == "__init__" and any(
            container is _native.attributes_of(cls) for cls in (torch.SymInt, torch.SymFloat)
        )
        return is_patch or (id(container), key) in self._shadowed

    def overwritten(self) -> list[tuple[Any, Any, Any]]:
        """While they are in place: each holder and key that has lost its own, and the original."""
        return [
            (holder, key, original)
            for (_, key), (holder, original, value) in self.places.items()
            if _held(holder, key) is not value
        ]

    def _put_in_place(self) -> None:
        for (_, key), (holder, original, value) in self.places.items():
            if _held(holder, key) is original:
                self._edits.put(holder, key, value)

    def in_place(self) -> list[Change]:
        """For _native.call_within."""
        return [
            (self.following.start, self.following.stop),
            *numbers.AS_STAND_INS,
            composites.overrides().turned_on,
            (tuple, self._edits.undo),
            (self._put_in_place, tuple),
        ]


class _Enter(torch.autograd.Function):
    """Hangs a shell on its original's history."""

    @staticmethod
    def forward(ctx: Any, original: torch.Tensor, shells: list[torch.Tensor]) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        return shells[0]

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        return gradient, None


def is_entry(node: Any) -> bool:
    return autograd.function_of(node) is _Enter
