"""Compiling Triton kernels in parallel threads, while Inductor generates the next ones.

Inductor's process pool takes seconds to start, and waits for each graph's kernels before it looks at the next graph.
Threads are enough, since Triton's passes and ptxas run without the GIL.
"""

import contextlib
import contextvars
import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from tracefit.patching import replaced

_MAX_THREADS = 8
_started: "weakref.WeakKeyDictionary[Any, Future[None]]" = weakref.WeakKeyDictionary()  # Graphs may share a kernel.


@functools.cache
def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(_MAX_THREADS, os.cpu_count() or 1), "tracefit-triton")


@contextlib.contextmanager
def compiling_in_background() -> Iterator[Callable[[], None]]:
    """In this block, loading Inductor's code only starts to compile its Triton kernels, in other threads.

    It yields a function that waits for the kernels and loads them onto the GPU, or raises what Triton has raised.
    """
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    usual, caller, kernels = CachingAutotuner.precompile, threading.get_ident(), list[Any]()

    def start(kernel: Any, *args: Any, **kwargs: Any) -> None:
        if threading.get_ident() != caller:
            return usual(kernel, *args, **kwargs)
        if kernel not in _started:
            _started[kernel] = _threads().submit(contextvars.copy_context().run, usual, kernel, warm_cache_only=True)
        kernels.append(kernel)

    def finish() -> None:
        while kernels:
            _started[kernels[-1]].result()
            usual(kernels.pop())

    with replaced(CachingAutotuner, "precompile", start):
        yield finish
