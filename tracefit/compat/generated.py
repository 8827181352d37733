"""Works around a leak in Thunder, which keeps the source of each generated function in `linecache` forever."""

import linecache
import weakref
from collections.abc import Callable
from typing import Any

from thunder.core.trace import TraceCtx


def function_of(trace: TraceCtx) -> Callable[..., Any]:
    """Compile a trace to a function without Thunder's decorators. Its source is freed along with its code."""
    function = trace.python_callable(include_decorators=False)
    weakref.finalize(function.__code__, linecache.cache.pop, function.__code__.co_filename, None)
    return function
