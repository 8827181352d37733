"""The Thunder executor that owns tracefit's symbols, and how their lines are printed."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from thunder.core.codeutils import prettyprint
from thunder.core.proxies import Proxy
from thunder.core.symbol import BoundSymbol, Symbol
from thunder.extend import Executor, FusionExecutor, OperatorExecutor, register_executor

from tracefit.compat.bound import Bound
from tracefit.compat.interpreter import operations
from tracefit.errors import printable
from tracefit.executors.rules.base import Rules
from tracefit.ir import Loop, Region, Tag, is_view, origin_of, tag_of

executor = OperatorExecutor("tracefit")
register_executor(executor)


class Named:
    """A constant argument of an op, which the printed trace refers to by its `name`."""

    def __init__(self, name: str) -> None:
        self.name = name

    def signature(self, is_whole: bool) -> object:
        """A value that is equal for the constants of two captures that do the same.

        Unless `is_whole` is set, sizes may be left out.
        """
        return vars(self)


class _Symbol(Symbol):
    """A Thunder symbol that can also carry an op's rules, for which Thunder's own class has no slot."""


class Operator:
    """The definition of an op: a Thunder symbol that calls `function`, with its `rules`.

    `tags` go on each op that `bind` makes. An operator that runs a region belongs to the executor that `compiled` it.
    """

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        tags: Iterable[object] = (),
        *,
        rules: Rules | None = None,
        overload: Any = None,
        printer: Callable[..., str] | None = None,
        compiled: Executor | None = None,
    ) -> None:
        self.function, self.rules = function, rules or Rules()
        self.symbol = _Symbol(
            name,
            meta=overload and functools.partial(operations.on_proxies, overload),
            id=f"tracefit.{name}",
            is_prim=True,
            is_fusion=isinstance(compiled, FusionExecutor),
            executor=compiled or executor,
            python_printer=printer or _print_call,
        )
        self._tags = frozenset(tags)
        self._context = {name: function}
        object.__setattr__(self.symbol, "rules", self.rules)
        object.__setattr__(self.symbol, "overload", overload)
        if compiled is None:
            executor.opmap[name] = self.symbol

    def bind(
        self, args: Sequence[Any], output: Any, tags: Iterable[object] = (), kwargs: Mapping[str, Any] | None = None
    ) -> BoundSymbol:
        """An op for a trace that calls this operator on `args` and `kwargs`, and defines `output`."""
        context = self._context | {arg.name: arg for arg in args if isinstance(arg, Named)}
        return Bound(self.symbol, tuple(args), dict(kwargs or {}), output, tags={*self._tags, *tags}, _call_ctx=context)


def comment(op: BoundSymbol) -> str:
    """The comment that ends the op's printed line: its type, its region's ops, its module, and if it is recomputed."""
    notes = [op.output.type_string()] if isinstance(op.output, Proxy) else []
    if fused := tag_of(op, Region) or tag_of(op, Loop):
        notes.append(" ".join(each.sym.name.removeprefix("aten_") for each in fused.ops if not is_view(each)))
    if module := origin_of(op).module:
        notes.append(f"in {printable(module)}")
    if Tag.RECOMPUTED in op.tags:
        notes.append("recomputed")
    return f"  # {', '.join(notes)}" if notes else ""


def _print_call(op: BoundSymbol, outputs: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
    texts = [_print_value(value, shown) for value, shown in zip(op.args, args, strict=True)]
    texts += [f"{name}={_print_value(value, kwargs[name])}" for name, value in op.kwargs.items()]
    target = f"{prettyprint(outputs, literals_as_underscores=True)} = " if op.flat_proxy_outs else ""
    return f"{target}{op.sym.name}({', '.join(texts)}){comment(op)}"


def _print_value(value: Any, shown: Any) -> str:
    if isinstance(value, Named):
        return value.name
    return str(value) if isinstance(value, torch.memory_format) else prettyprint(shown)
