"""Borrowing Python's profile hook, of which a thread has one, and which is silent at a debugger's prompt."""

import sys
from collections.abc import Callable
from typing import Any


def run_with(hook: Callable[..., None], function: Callable[[], Any]) -> Any:
    """A profiler that has the hook misses this call, and goes on afterwards."""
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
    """Python calls no hook from inside another."""
    events: list[str] = []
    _hooked(lambda frame, event, argument: events.append(event), lambda: None)
    return bool(events)
