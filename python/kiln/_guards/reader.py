"""Tells a State what each piece of code that starts can read."""

import inspect
import operator
import sys
import types
from typing import Any

import torch

from kiln._base import places
from kiln._base.errors import Refusal
from kiln._guards import natives, reflection, rules
from kiln._guards.branches import Doubts
from kiln._guards.bytecode import Kind, instructions
from kiln._guards.changes import ABSENT
from kiln._guards.expressions import UNKNOWN, evaluate
from kiln._guards.outsiders import NATIVE_CALLABLES, Outsiders
from kiln._guards.set_aside import SetAside
from kiln._guards.state import State
from kiln._guards.uses import Chain, Import, Uses, uses_of
from kiln._private import natives as pytorch
from kiln._private.registrations import calling_ops, find_kernel

# What they lead to is beyond the guards' reach.
_LEAD_OUTSIDE = frozenset(("__globals__", "next_functions", "f_back", "f_globals", "f_locals"))
_PARTS_OF_FUNCTIONS = ("__closure__", "__defaults__", "__kwdefaults__")
_MAKES_MODULE = torch.nn.Module.__init__.__code__
_OUTPUT_STREAMS = frozenset(("stdout", "stderr"))


class CodeReader:
    def __init__(self, state: State) -> None:
        self.state, self.outsiders, self.doubts = state, Outsiders(state), Doubts()
        self.set_aside = SetAside(state)
        # For the code that has started, by its globals: what depends on the frame's variables.
        self._chains_with_keys: dict[tuple[types.CodeType, int], list[Chain]] = {}
        self._kernels: set[tuple[types.CodeType, tuple[str, ...]]] = set()

    def enter(self, frame: types.FrameType) -> bool:
        """Says whether it must be told of each later start of that code too."""
        code = frame.f_code
        if code is _MAKES_MODULE and not self.state.survey.has_reached(frame.f_locals["self"]):
            # It names a dozen tables, which would then be guarded in every other module.
            self.state.read_names(["call_super_init"])
            return True
        uses, is_kernel = uses_of(code), self._watch_kernel(frame)
        key = code, id(frame.f_globals)
        if key not in self._chains_with_keys:
            self._chains_with_keys[key] = [
                chain
                for chain in uses.chains
                if any(one and one.kind is Kind.VARIABLE for one in chain.operands)
            ]
            self._read(frame, uses)
        for chain in self._chains_with_keys[key]:
            self._follow(chain, frame)
        for owner, name in uses.computed:
            reflection.read_attribute(
                self.state, evaluate(owner, frame), evaluate(name, frame), frame
            )
        reads_functions = not uses.names.isdisjoint(_PARTS_OF_FUNCTIONS)
        if reads_functions:
            reflection.open_functions(self.state, frame)
        is_import = reflection.note_import(self.state, frame)
        self.meet_new_objects()
        depends_on_frame = uses.computed or self._chains_with_keys[key] or reads_functions
        is_followed = self.doubts.follow(frame) | self.set_aside.follow(frame)
        return is_followed or bool(depends_on_frame or is_import or is_kernel)

    def meet_new_objects(self) -> None:
        self.outsiders.meet_new()
        self.state.meet_new_objects()

    def _watch_kernel(self, frame: types.FrameType) -> bool:
        """Says whether it is a kernel of an op, which only the dispatcher may hold."""
        code = frame.f_code
        if not places.is_the_users(code.co_filename) or not (names := calling_ops(frame)):
            return False
        if (code, names) not in self._kernels and (kernel := find_kernel(code, names)):
            self.state.ask_again(kernel.registration)
            for function in kernel.functions:
                self.state.watch(function)
        self._kernels.add((code, names))
        return True

    def _read(self, frame: types.FrameType, uses: Uses) -> None:
        state, code = self.state, frame.f_code
        reads, file = state.reads, code.co_filename
        is_new = code not in reads.names and code not in reads.inner_code
        is_held_natively = is_new and not state.survey.has_function_of(code)
        reads.inner_code.update(c for c in code.co_consts if isinstance(c, types.CodeType))
        reads.called |= uses.called
        reads.passed |= uses.passed
        self.set_aside.note_code(code, uses.names)
        names = uses.names - self.set_aside.names - pytorch.NAMED_IN_VAIN.get(code, frozenset())
        state.read_names([code, *names])
        for chain in uses.chains:
            self._follow(chain, frame)
        if uses.matches_classes:
            for cls in [x for x in state.survey.objects if isinstance(x, type)]:
                state.read_names(["__match_args__", *getattr(cls, "__match_args__", ())])
        if places.is_the_users(file):
            reads.users_code[code] = None
            self._read_users_code(frame, uses)
        if is_held_natively:
            self._read_unreached(frame)

    def _read_users_code(self, frame: types.FrameType, uses: Uses) -> None:
        """PyTorch's own code uses these only for its checks and its messages."""
        code = frame.f_code
        for name in uses.names.intersection(pytorch.TENSOR_FACTS):
            is_own = name in uses.names_of_self and not issubclass(
                type(frame.f_locals.get(code.co_varnames[0])), pytorch.TensorBase
            )
            if not is_own or code.co_varnames[0] != "self":
                self.state.hold_for_tensors(pytorch.TENSOR_FACTS[name])
        for name in uses.names & _LEAD_OUTSIDE:
            raise Refusal(f"it reads {name}, which leads beyond what Kiln can guard")

    def _read_unreached(self, frame: types.FrameType) -> None:
        """Only native code holds the function, as the dispatcher does a custom op's backward."""
        code = frame.f_code
        if places.is_the_users(code.co_filename) and not places.is_in_numpy(code.co_filename):
            if code.co_flags & inspect.CO_GENERATOR:
                raise Refusal("it advances a generator")
            raise Refusal(f"native code calls {code.co_qualname}, which Kiln cannot trace back")
        if not places.is_checkpointing(code.co_filename):
            for name in code.co_freevars:
                self.state.watch(frame.f_locals.get(name))

    def _follow(self, chain: Chain, frame: types.FrameType) -> None:
        try:
            self._watch_along(chain, frame)
        except Refusal as refusal:
            steps = instructions(frame.f_code)
            starts = (x.offset for x in steps if x.kind is Kind.GLOBAL and x.value == chain.root)
            self.doubts.add(frame.f_code, next(starts, 0), refusal)

    def _watch_along(self, chain: Chain, frame: types.FrameType) -> None:
        state, names = self.state, list(chain.attributes)
        if isinstance(chain.root, Import):
            module = state.watch_import(chain.root, frame.f_globals.get("__package__"))
            if not names or not _is_plain_module(module):
                if module is not ABSENT and (names or chain.is_passed):
                    state.watch(module)
                return
            entries, name = vars(module), names.pop(0)
        else:
            entries, name = frame.f_globals, chain.root
            if name not in entries:
                state.watch_entry(entries, name, False)
                entries = frame.f_builtins
        while True:
            value = entries.get(name, ABSENT)
            if value is ABSENT and "__getattr__" in entries:
                state.watch_entry(entries, "__getattr__", True)
            if not (names and _is_plain_module(value) and names[0] != "__dict__"):
                break
            state.watch_entry(entries, name, False)
            entries, name = vars(value), names.pop(0)
        if state.is_shadowed(entries, name):
            return
        if entries is vars(sys) and name in _OUTPUT_STREAMS:
            return  # Only their methods write to them, and those calls are seen.
        is_judged_here = isinstance(value, NATIVE_CALLABLES) or (
            isinstance(value, type) and not rules.is_written_in_python(value)
        )
        is_probed = _is_plain_module(value) and not (chain.is_passed or names)
        state.watch_entry(entries, name, not (is_judged_here or is_probed or value is sys.modules))
        if value is sys.modules:
            reflection.look_up_module(state, evaluate((*chain.operands, None)[0], frame), frame)
        elif value is operator.attrgetter or value is operator.methodcaller:
            given = [evaluate(operand, frame) for operand in chain.operands] or [UNKNOWN]
            reflection.read_dotted(state, given[:1] if value is operator.methodcaller else given)
        elif is_judged_here:
            is_called = chain.is_called and not names
            self.outsiders.judge(value, is_called, chain.is_passed and not names)
            if isinstance(value, NATIVE_CALLABLES) and natives.is_method(value):
                state.watch(getattr(value, "__self__", None))
        if value is not type or (chain.is_called and not names):
            scope = frame.f_globals if entries is frame.f_builtins else entries
            state.offer(scope, name, value, frame.f_code.co_filename)


def _is_plain_module(value: Any) -> bool:
    """A module of another class may run code of its own for any attribute."""
    return type(value) is types.ModuleType
