"""Which Python code runs during a capture."""

import concurrent.futures
import contextlib
import sys
import threading
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from thunder.core import interpreter

_HOOKS: tuple[tuple[Any, Any], ...] = (sys.gettrace, sys.settrace), (sys.getprofile, sys.setprofile)  # Cheaper first.
# The hook sees one thread. These are how code starts work on another, or waits for its result.
_HANDOVERS = frozenset(
    each.__code__
    for each in (
        threading.Thread.start,
        threading.Thread.join,
        threading.Event.wait,
        threading.Condition.wait,
        threading.Condition.notify,
        concurrent.futures.Future.result,
    )
)
# Thunder's interpreter runs each function through this one, whose argument `frame` has the function's code.
_INTERPRETS = getattr(getattr(interpreter, "_run_frame", None), "__code__", None)


class Executed:
    """`code` is all that ran, natively or in Thunder's interpreter. It is None unless that is known for sure."""

    def __init__(self, interpreted: bool) -> None:
        self.code: frozenset[CodeType] | None = None
        self._interpreted = interpreted

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Uses whichever of Python's two hooks is free, so a debugger, a profiler or coverage goes on working."""
        seen: dict[int, CodeType] = {}  # Hashing code is slow.
        interpreted: list[CodeType | None] = []

        def note(frame: FrameType, event: str, _: Any) -> None:
            code = frame.f_code
            seen[id(code)] = code
            if code is _INTERPRETS and event == "call":
                interpreted.append(getattr(frame.f_locals.get("frame"), "code", None))

        free = [(get, put) for get, put in _HOOKS if get() is None]
        if not free:
            yield
            return
        get, put = free[0]
        put(note)
        try:
            _probe()
            yield
        finally:
            if undisturbed := get() is note:  # A `breakpoint()` takes the hook over.
                put(None)
        code = frozenset([*seen.values(), *filter(None, interpreted)])
        saw_interpreter = bool(interpreted) and all(interpreted)
        if undisturbed and _is_complete(code, put.__name__) and (saw_interpreter or not self._interpreted):
            self.code = code


def _probe() -> None:
    """Python calls no hook from inside another, as at a debugger's prompt. Then this call goes unseen."""


def _is_complete(code: frozenset[CodeType], setter: str) -> bool:
    """Code that names the hook's `setter` may have taken it away for a while, and `torch.compile` inlines calls."""
    hides_calls = (setter in each.co_names or each.co_name == "compile_wrapper" for each in code)
    return _probe.__code__ in code and code.isdisjoint(_HANDOVERS) and not any(hides_calls)
