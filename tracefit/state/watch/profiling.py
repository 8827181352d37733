"""Borrowing Python's profile hook. A thread has only one, and Python does not call it at a debugger's prompt."""

import sys
from collections.abc import Callable
from typing import Any


def run_with(hook: Callable[..., None], function: Callable[[], Any]) -> Any:
    """Call `function` with `hook` as the profile hook, even at a debugger's prompt, and return its result.

    A profiler that had the hook misses this call, and continues afterwards.
    """
    profiler: Any = sys.getprofile()
    try:
        if _is_live():
            return _hooked(hook, function)
        debugger = sys.gettrace()
        sys.settrace(None)
        try:
            return sys.call_tracing(_hooked, (hook, function))
        finally:
            sys.settrace(debugger)
    finally:
        # cProfile's object cannot be called, and puts itself back.
        sys.setprofile(profiler) if profiler is None or callable(profiler) else profiler.enable()


def _hooked(hook: Callable[..., None], function: Callable[[], Any]) -> Any:
    sys.setprofile(hook)
    try:
        return function()
    finally:
        sys.setprofile(None)


def _is_live() -> bool:
    """Whether Python would call a profile hook now. It calls none from inside another hook, such as a debugger's."""
    events: list[str] = []
    _hooked(lambda frame, event, argument: events.append(event), lambda: None)
    return bool(events)
