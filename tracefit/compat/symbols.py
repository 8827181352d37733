"""Support for Thunder's symbols in a user's pass, which Thunder has no public interface for.

It runs a symbol as torch code, lets torch's functions take proxies, and detects whether the pass reads a size.
"""

import contextlib
import functools
import re
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from thunder.core.langctxs import Languages, langctx
from thunder.core.prims import PrimIDs
from thunder.core.proxies import NumberProxy, TensorProxy
from thunder.core.symbol import BoundSymbol, Symbol
from thunder.core.trace import TraceCtx, get_tracectx
from thunder.executors.passes import transform_for_execution
from thunder.extend import get_always_executors

from tracefit.compat.generated import function_of
from tracefit.compat.interpreter import operations
from tracefit.compat.proxies import QuickTensorProxy
from tracefit.patching import all_replaced
from tracefit.trees import leaves_in, map_leaves

_SIZES = frozenset(("shape", "_shape", "_numel", "strides"))


def plain(tree: Any) -> Any:
    """Replace each `QuickTensorProxy` in `tree` by a plain `TensorProxy`, since Thunder's symbols reject subclasses."""

    def as_plain(proxy: TensorProxy) -> TensorProxy:
        vars(new := object.__new__(TensorProxy)).update(vars(proxy))
        return new

    return map_leaves(QuickTensorProxy, as_plain, tree) if leaves_in(QuickTensorProxy, tree) else tree


class _TorchCall(Symbol):
    """A symbol that calls a torch function. It stores that `function`, for which Thunder's `Symbol` has no field."""


def _as_symbol(_: type, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    name = re.sub(r"\W", "_", getattr(function, "__name__", "function"))
    symbol = _TorchCall(name, functools.partial(operations.on_proxies, function), id=f"torch.{name}", is_prim=True)
    object.__setattr__(symbol, "function", function)
    return symbol(*args, **kwargs or {})


@contextlib.contextmanager
def in_users_pass() -> Iterator[list[Any]]:
    """Let torch's functions take proxies in this block, and yield a list of the proxies whose sizes the pass reads.

    A size counts as read if the pass gets it from an attribute or from a symbol.
    """
    read: list[Any] = []
    call, depth = Symbol.__call__, 0

    def get(proxy: Any, name: str) -> Any:
        if not depth and (name in _SIZES or (name == "sizes" and not _is_ours(sys._getframe(1)))):
            read.append(proxy)
        return object.__getattribute__(proxy, name)

    def inside(symbol: Symbol, /, *args: Any, **kwargs: Any) -> Any:
        nonlocal depth
        depth += 1
        try:
            result = call(symbol, *plain(args), **plain(kwargs))
        finally:
            depth -= 1
        if not depth and leaves_in((int, NumberProxy), result):
            read.extend(leaves_in(TensorProxy, (args, kwargs)))
        return result

    with (
        all_replaced((TensorProxy, "__getattribute__", get), (Symbol, "__call__", inside)),
        all_replaced((TensorProxy, "__torch_function__", classmethod(_as_symbol))),
        langctx(Languages.TORCH),
    ):
        yield read


def _is_ours(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").startswith("tracefit.")


@contextlib.contextmanager
def noting_calls(called: list[Symbol]) -> Iterator[None]:
    """In this block, append each symbol called outside a trace to `called`.

    It raises, but its caller may catch that.
    """
    call = Symbol.__call__

    def noted(symbol: Symbol, /, *args: Any, **kwargs: Any) -> Any:
        called.extend([symbol] * (get_tracectx() is None))
        return call(symbol, *args, **kwargs)

    with all_replaced((Symbol, "__call__", noted)):
        yield


def is_one_call(op: BoundSymbol) -> bool:
    """Whether `op` executes as a single call.

    Otherwise it runs as its subsymbols, whose arguments may hold the sizes of the captured call.
    """
    is_torchs = op.sym.executor is not None or isinstance(op.sym, _TorchCall)
    return is_torchs or any(op.sym.id in each.implmap for each in get_always_executors())


def writes(op: BoundSymbol) -> bool:
    """Whether `op` or any of its subsymbols writes to a tensor in place."""
    return op.sym.id is PrimIDs.COPY_ or any(map(writes, op.subsymbols))


def as_function(trace: TraceCtx) -> Callable[..., Any]:
    """Compile a trace of Thunder's symbols to a function, with only the executors that Thunder always enables."""
    pending = [*trace.bound_symbols]
    while pending:  # New proxies must not get the names of these.
        pending += (op := pending.pop()).subsymbols
        trace.names.update(each.name for each in (*op.flat_proxy_args, *op.flat_proxy_outs))
    return function_of(transform_for_execution(trace, get_always_executors()))
