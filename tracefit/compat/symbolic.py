"""Wraps torch's symbolic sizes (`ShapeEnv` and `SymNode`), which have no public interface."""

import contextlib
import functools
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from types import CodeType
from typing import Any

import sympy
import torch
from torch._decomp import decompositions
from torch._dynamo.source import ConstantSource
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import DimDynamic, GuardOnDataDependentSymNode, ShapeEnv
from torch.utils._sympy import functions
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.printers import PythonPrinter

from tracefit.patching import all_replaced

Symbolic = torch.SymInt | torch.SymFloat | torch.SymBool
FloorDiv, Max = functions.FloorDiv, functions.Max
DataDependent = GuardOnDataDependentSymNode

_printer = PythonPrinter()


def rounded_up(size: Any, multiple: int) -> Any:
    """The least multiple of a number that is not below `size`, which is an int or an expression."""
    return (
        -(-size // multiple) * multiple
        if isinstance(size, int)
        else sympy.expand(multiple * FloorDiv(size + multiple - 1, multiple))
    )


def python_expression(expression: sympy.Basic) -> str:
    """Print a sympy expression as Python source, which may refer to `math` and `torch`."""
    return _printer.doprint(expression)


@functools.lru_cache(maxsize=4096)
def _code_for(expression: sympy.Basic) -> CodeType:
    return compile(python_expression(expression), "<size>", "eval")


def evaluated(size: Any, values: Mapping[str, Any]) -> Any:
    """Evaluate an int or a size expression. `values` maps symbol names to numbers, which may be symbolic too."""
    return size if isinstance(size, int) else eval(_code_for(size), {"math": math, "torch": torch}, values)


def expression_of(value: Symbolic) -> sympy.Basic:
    """Return the sympy expression behind a `SymInt`, `SymFloat` or `SymBool`."""
    return value.node.expr


def example_of(size: int | torch.SymInt) -> int:
    """Return the size in the call being captured, or 0 if it depends on data. Unlike `int()`, this adds no guard."""
    return size if isinstance(size, int) else size.node.hint or 0


_ARITHMETIC = ("_add", "_sub", "_mul", "_eq", "_ne", "_lt", "_le", "_gt", "_ge", "_and_", "_or_", "_sym_max")


@contextlib.contextmanager
def remembered_arithmetic() -> Iterator[None]:
    """Memoize the arithmetic on symbolic sizes that adds no guard, in this block.

    Each fake op recomputes its strides with the same few additions and multiplications.
    """

    def remembering(compute: Callable[[SymNode, SymNode], SymNode]) -> Callable[[SymNode, SymNode], SymNode]:
        known: dict[tuple[object, ...], SymNode] = {}

        def look_up(one: SymNode, other: SymNode) -> SymNode:
            key = id(one.shape_env), one.pytype, one._expr, other.pytype, other._expr
            if (result := known.get(key)) is None:
                result = known[key] = compute(one, other)
            return result

        return look_up

    with all_replaced(*((SymNode, name, remembering(getattr(SymNode, name))) for name in _ARITHMETIC)):
        yield


@contextlib.contextmanager
def matmul_for_any_size(has_symbols: bool) -> Iterator[None]:
    """In this block, keep the sizes of `matmul` symbolic, which its kernel specializes before torch 2.13.

    torch's Python decomposition, which replaces the kernel, runs the same ops.
    """
    if not has_symbols or torch.__version__ >= "2.13":
        yield
        return
    with torch.library._scoped_library("aten", "IMPL") as library:
        for key in ("AutogradCPU", "AutogradCUDA"):
            library.impl("matmul", decompositions.matmul, key)
        yield


def noting_fixed_sizes(note: Callable[[int], None]) -> contextlib.AbstractContextManager[None]:
    """In this block, call `note(value)` whenever a symbolic size is specialized to an int, as in `range(size)`."""
    usual = SymNode.guard_int

    def guard_int(node: SymNode, *where: Any) -> int:
        if node.hint is not None and node.expr.free_symbols:
            note(int(node.hint))
        return usual(node, *where)

    return all_replaced((SymNode, "guard_int", guard_int))


class Symbols:
    """The size symbols of one capture, and what the model's code has assumed about them."""

    def __init__(self) -> None:
        self.env = ShapeEnv(duck_shape=False)
        self.inputs: list[sympy.Symbol] = []
        self._sizes: dict[str, Any] = {}

    def new_size(self, example: int) -> torch.SymInt:
        """Create an input symbol for a tensor size, whose value in the captured call is `example`."""
        return self._new(example, self.env.create_symbol)

    def new_number(self, example: int) -> torch.SymInt:
        """Create an input symbol for an integer which, unlike a size, may be 0, 1 or negative."""
        return self._new(example, self.env.create_unspecified_symbol)

    def _new(self, example: int, create: Callable[..., Any]) -> torch.SymInt:
        source = ConstantSource(f"size{len(self.inputs)}")
        symbol = create(example, source, DimDynamic.DYNAMIC)
        self.inputs.append(symbol)
        size = self.env.create_symintnode(symbol, hint=example, source=source)
        assert isinstance(size, torch.SymInt)
        self._sizes[symbol.name] = size
        return size

    def value_of(self, expression: Any, instead: Mapping[str, Any] | None = None) -> Any:
        """Turn an expression back into a symbolic value. `instead` overrides the values of symbols by name."""
        for symbol in getattr(expression, "free_symbols", ()):
            if symbol.name not in self._sizes:  # It depends on data.
                self._sizes[symbol.name] = self.env.create_symintnode(symbol, hint=None)
        return evaluated(expression, {**self._sizes, **instead} if instead else self._sizes)

    def current(self, size: Any) -> Any:
        """Simplify a size expression with the equalities known so far, to an int if it has become constant."""
        return size if isinstance(size, int) else int(x) if (x := self.env.replace(size)).is_Integer else x

    def example(self, symbol: sympy.Symbol, otherwise: int) -> int:
        """Return a symbol's value in the captured call.

        A data-dependent one gets `otherwise`, clamped to its bounds.
        """
        if symbol in self.inputs:
            return self._sizes[symbol.name].node.hint
        bounds = self.env.var_to_range[symbol]
        return int(max(bounds.lower, min(bounds.upper, otherwise)))

    def fix(self, symbols: Collection[sympy.Symbol]) -> bool:
        """Specialize `symbols` to their current values and return True, or return False if one depends on data."""
        if are_known := all(each in self.inputs for each in symbols):
            for each in symbols:
                int(self._sizes[each.name])
        return are_known

    def has_bound(self, symbol: sympy.Symbol) -> bool:
        """Whether a meaningful upper bound, below 2**48, is known for `symbol`."""
        upper = self.env.var_to_range[symbol].upper
        return bool(upper.is_Integer and upper < 2**48)

    def take_unbacked_symbols(self) -> list[sympy.Symbol]:
        """Return and clear the data-dependent (unbacked) symbols that the last op has created."""
        new = list(self.env.pending_fresh_unbacked_symbols)
        self.env.pending_fresh_unbacked_symbols.clear()
        return new

    def guards(self) -> Iterator[sympy.Basic]:
        """Yield the conditions on the input sizes. The ranges come first, since later guards may divide by a size."""
        for symbol in self.inputs:
            bounds = self.env.var_to_range[symbol]
            if bounds.lower != -int_oo:
                yield sympy.Ge(symbol, bounds.lower, evaluate=False)
            if bounds.upper != int_oo:
                yield sympy.Le(symbol, bounds.upper, evaluate=False)
        yield from (guard.expr for guard in self.env.guards)

    def equalities(self, names: Collection[str]) -> dict[sympy.Symbol, sympy.Expr]:
        """Map each input symbol to its equal in terms of the symbols called `names`, where the guards imply one."""
        pairs = ((each, self.env.replace(each)) for each in self.inputs)
        return {old: new for old, new in pairs if all(each.name in names for each in new.free_symbols)}

    def bounds(self) -> dict[str, int]:
        """Return the upper bound of each data-dependent symbol that has one, by the symbol's name."""
        ranges = self.env.var_to_range.items()
        return {
            symbol.name: int(x.upper) for symbol, x in ranges if symbol not in self.inputs and self.has_bound(symbol)
        }

    def assertions(self) -> list[sympy.Basic]:
        """Return the assumptions about data-dependent values, which can be checked only while the trace runs."""
        return [check.expr for checks in self.env.deferred_runtime_asserts.values() for check in checks]
