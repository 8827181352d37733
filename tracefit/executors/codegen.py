"""From a finished trace to a Python function."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from thunder.core.trace import TraceCtx

from tracefit.compat import private
from tracefit.compat.generated import function_of
from tracefit.executors.rules.elementwise import VIEW
from tracefit.executors.symbols import Operator


def _take(values: list[Any]) -> tuple[Any, ...]:
    taken = tuple(values)
    values.clear()
    return taken


# A caller holds its arguments until the call returns. Emptying a list instead lets `del` free each value.
take = Operator("take", _take, rules=VIEW)


@contextlib.contextmanager
def as_written() -> Iterator[None]:
    """Run a trace exactly as it is written: with autocast off, and with grad mode on.

    A trace spells out its casts, so autocast must leave it alone. Its inputs are detached, so grad mode records
    nothing. Grad mode is on for the kernels, such as oneDNN's LSTM, that otherwise leave out what their backward needs.
    """
    with torch.enable_grad(), private.without_autocast():
        yield


def to_function(trace: TraceCtx, bindings: Mapping[str, object] | None = None) -> Callable[..., Any]:
    """Compile the trace into a Python function that runs under `as_written`.

    `bindings` has, by name, the live objects that replace placeholders in the trace, such as its groups and tiers.
    """
    # Thunder's own decorator would put back the autocast state of compile time after each call.
    function = function_of(trace)
    function.__globals__.update(bindings or {})
    return as_written()(function)
