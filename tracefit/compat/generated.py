"""Thunder keeps the source of each function that it writes in `linecache`, for as long as the process lives."""

import linecache
import weakref
from collections.abc import Callable
from typing import Any

from thunder.core.trace import TraceCtx


def function_of(trace: TraceCtx) -> Callable[..., Any]:
    """The trace as a function, without Thunder's decorators. Its source is forgotten with it."""
    function = trace.python_callable(include_decorators=False)
    weakref.finalize(function.__code__, linecache.cache.pop, function.__code__.co_filename, None)
    return function
