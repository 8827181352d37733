"""Arithmetic on symbolic sizes, printed into the trace as plain Python."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import sympy
import torch
from thunder.core.symbol import BoundSymbol

from tracefit.compat.symbolic import python_expression
from tracefit.errors import TracefitError
from tracefit.executors.rules.elementwise import VIEW
from tracefit.executors.symbols import Operator
from tracefit.ir import Tag, Value


def _print_expression(op: BoundSymbol, *_: Any) -> str:
    return f"{op.output.name} = {op.args[0]}"


def _require(holds: bool, condition: str) -> None:
    if not holds:
        raise TracefitError(
            f"The model's own check `{condition}` failed for these inputs, on a value or size that it computed. "
            "Run the original module eagerly to see its message."
        )


# Its line is the expression itself, so all that it needs bound is the module that expressions use.
arithmetic = Operator("math", math, rules=VIEW, printer=_print_expression)  # type: ignore[arg-type]
size = Operator("size", torch.Tensor.size)
same = Operator("same", lambda number: number)
require = Operator("require", _require, [Tag.EFFECT])


def evaluate(expression: sympy.Basic, symbols: Mapping[str, Value], name: str, tags: Iterable[object]) -> BoundSymbol:
    """An op that computes `expression` from the `symbols`, and is printed like `name = 2*s0 + 1`."""
    used = [symbols[symbol] for symbol in sorted(map(str, expression.free_symbols))]
    return arithmetic.bind((python_expression(expression), *used), Value(name, "number", expression), tags)


def is_arithmetic(op: BoundSymbol) -> bool:
    """Whether the op only computes an expression of sizes, or checks a condition on them."""
    return op.sym in (arithmetic.symbol, require.symbol)


def predicate(conditions: Iterable[sympy.Basic], symbols: Sequence[str]) -> Callable[..., bool]:
    """A function of the symbols' values that tells whether all `conditions` hold."""
    body = " and ".join(dict.fromkeys(f"({python_expression(condition)})" for condition in conditions))
    return eval(f"lambda {', '.join(symbols)}: {body or True}", {"math": math, "torch": torch})
