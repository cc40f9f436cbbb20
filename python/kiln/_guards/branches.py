"""Forgives code for what it would have done, had it not returned first."""

import dis
from types import CodeType, FrameType

from kiln._base import places
from kiln._base.errors import Refusal


def _lowest_reached_from(code: CodeType, start: int) -> int:
    """No instruction before it can run after the one at `start`."""
    bytecode = dis.Bytecode(code)
    jumps = [(step.offset, step.argval) for step in bytecode if step.opcode in dis.hasjrel]
    jumps += [(entry.end, entry.target) for entry in bytecode.exception_entries]  # type: ignore[attr-defined]
    while (lowest := min((to for at, to in jumps if at >= start), default=start)) < start:
        start = lowest
    return start


def _users_line(code: CodeType, offset: int) -> str:
    if not places.is_the_users(code.co_filename):
        return places.current_line()
    number = next(number for _, end, number in code.co_lines() if end > offset and number)
    return f"{code.co_filename}:{number}"


class Doubts:
    """Each is about one instruction and all after it. A frame tells where it has ended."""

    def __init__(self) -> None:
        self._by_code: dict[CodeType, tuple[int, str, str]] = {}  # offset, reason and line
        self._frames: set[FrameType] = set()

    def add(self, code: CodeType, offset: int, refusal: Refusal) -> None:
        lowest = _lowest_reached_from(code, offset)
        if code not in self._by_code or lowest < self._by_code[code][0]:
            self._by_code[code] = lowest, str(refusal), _users_line(code, offset)

    def follow(self, frame: FrameType) -> bool:
        """Of one that starts. Says whether its code is in doubt."""
        if frame.f_code not in self._by_code:
            return False
        # A frame keeps its tensors alive, so each is judged as soon as may be.
        self.judge(self._frames.difference(places.frames()))
        self._frames.add(frame)
        return True

    def judge(self, ended: set[FrameType] | None = None) -> None:
        """By default, all have ended."""
        ended = self._frames if ended is None else ended
        self._frames = self._frames - ended
        for frame in ended:
            lowest, reason, line = self._by_code[frame.f_code]
            last = dis.opname[frame.f_code.co_code[frame.f_lasti]]
            if frame.f_lasti >= lowest or not last.startswith("RETURN"):
                raise Refusal(reason, line=line)
