"""Thunder's symbols in a user's pass: running one as torch's code, and seeing whether the pass reads a size."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from thunder.core.langctxs import Languages, langctx
from thunder.core.prims import PrimIDs
from thunder.core.proxies import TensorProxy
from thunder.core.symbol import BoundSymbol, Symbol
from thunder.core.trace import TraceCtx
from thunder.executors.passes import transform_for_execution
from thunder.extend import get_always_executors

from tracefit.compat.functional import all_replaced
from tracefit.compat.proxies import QuickTensorProxy
from tracefit.compat.trees import leaves_in, map_leaves

_SIZES = frozenset(("shape", "_shape", "_numel", "strides"))


def plain(tree: Any) -> Any:
    """Thunder's symbols refuse a subclass of its proxy."""

    def twin(proxy: TensorProxy) -> TensorProxy:
        vars(new := object.__new__(TensorProxy)).update(vars(proxy))
        return new

    return map_leaves(QuickTensorProxy, twin, tree) if leaves_in(QuickTensorProxy, tree) else tree


@contextlib.contextmanager
def reading_sizes() -> Iterator[list[Any]]:
    """The list gets each proxy whose sizes are read as numbers, other than by a symbol that only makes tensors."""
    read: list[Any] = []
    call, depth = Symbol.__call__, 0

    def get(proxy: Any, name: str) -> Any:
        if name in _SIZES and not depth:
            read.append(proxy)
        return object.__getattribute__(proxy, name)

    def inside(symbol: Symbol, /, *args: Any, **kwargs: Any) -> Any:
        nonlocal depth
        depth += 1
        try:
            result = call(symbol, *plain(args), **plain(kwargs))
        finally:
            depth -= 1
        if not (depth or leaves_in(TensorProxy, result)):
            read.extend(leaves_in(TensorProxy, (args, kwargs)))
        return result

    with all_replaced((TensorProxy, "__getattribute__", get), (Symbol, "__call__", inside)), langctx(Languages.TORCH):
        yield read


def is_one_call(op: BoundSymbol) -> bool:
    """Otherwise it runs as its parts, whose arguments may hold the sizes of the call that was captured."""
    return op.sym.executor is not None or any(op.sym.id in each.implmap for each in get_always_executors())


def writes(op: BoundSymbol) -> bool:
    return op.sym.id is PrimIDs.COPY_ or any(map(writes, op.subsymbols))


def as_function(trace: TraceCtx, taken: Sequence[str]) -> Callable[..., Any]:
    """New proxies get none of the `taken` names."""
    trace.names.update(taken)
    return transform_for_execution(trace, get_always_executors()).python_callable(include_decorators=False)
