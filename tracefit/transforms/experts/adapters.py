"""The pass that keeps low-rank adapters on experts apart from their weights."""

from typing import Any, NamedTuple

import torch
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from tracefit.executors.low_rank import grouped_addmm
from tracefit.executors.rules.base import kind_of, overload_of, tensors_of
from tracefit.ir import Tensor, ops_of
from tracefit.transforms.experts.stacks import Source, Writer, is_grouped, source_of
from tracefit.transforms.graph import is_number

aten = torch.ops.aten


def unmerge_adapters(joint: TraceCtx) -> TraceCtx:
    """Multiply rows by the factors of a low-rank product in turn, where the model adds that product to a stack.

    merged = baddbmm(w, a, b)            y = grouped_mm(x, w, ends)
    y = grouped_mm(x, merged, ends)  ->  y = grouped_addmm(y, grouped_mm(x, a, ends), b, ends)

    The factors' gradients are reassociated likewise, so neither the merged stack nor its gradient is made.
    """
    if not (any(is_grouped(op, 3) for op in ops_of(joint)) and any(map(_is_product, ops_of(joint)))):
        return joint
    return (unmerging := _Unmerging(joint)).rewrite(unmerging.replace)


def _is_product(op: BoundSymbol) -> bool:
    return overload_of(op) in (aten.bmm.default, aten.baddbmm.default)


class _Term(NamedTuple):
    """One addend of a stack: `scale` times the product of one or two `factors`."""

    factors: tuple[Source, ...]
    scale: float


class _Unmerging(Writer):
    """Rewrites the matmuls by merged stacks, and the products with their gradients."""

    def __init__(self, joint: TraceCtx) -> None:
        super().__init__(joint)
        self._narrow: dict[Any, Tensor] = {}  # Each product of rows and a factor serves both passes.

    def replace(self, op: BoundSymbol) -> bool:
        """Write the ops that stand for `op`, and return whether there are any."""
        if is_grouped(op, 3) and op.output.is_contiguous():
            terms = self._terms(op.args[1])
            return any(len(each.factors) > 1 for each in terms) and self._by_terms(op, terms)
        if overload_of(op) is aten.bmm.default and len(tensors_of(op)) == 2 and op.output.is_contiguous():
            return self._by_gradient(op, 0) or self._by_gradient(op, 1)
        return False

    def _terms(self, stack: Tensor) -> list[_Term]:
        source = source_of(stack, self.graph)
        op, terms = self.graph.maker(source.tensor), [_Term((Source(source.tensor),), 1)]
        given, alpha = (tensors_of(op), op.kwargs.get("alpha", 1)) if op else ([], 1)
        if op is not None and len(given) == len(op.args) and type(alpha) in (int, float):
            is_sum = kind_of(op) is aten.add and given[0].sizes == given[1].sizes
            if (
                _is_product(op)
                and is_number(op.kwargs.get("beta", 1), 1)
                and (len(given) == 2 or given[0].sizes == op.output.sizes)
            ):
                terms = [*(self._terms(given[0]) if len(given) == 3 else ()), _Term((*map(Source, given[-2:]),), alpha)]
            elif is_sum:
                terms = self._terms(given[0]) + [x._replace(scale=x.scale * alpha) for x in self._terms(given[1])]
        step = -1 if source.is_transposed else 1
        return [
            _Term(tuple(each.flipped(source.is_transposed) for each in factors[::step]), scale * source.scale)
            for factors, scale in terms
        ]

    def _by_terms(self, op: BoundSymbol, terms: list[_Term]) -> bool:
        (rows, _, ends), total = op.args, None
        for (*first, last), scale in terms:
            left = self._times_factor(rows, first[0], ends) if first else rows
            stack = self._operand(last, rows.torch_dtype)
            if total is None:
                total = self.scaled(self.multiplied(left, stack, ends), scale)
            else:
                result = total.renamed(self.names.numbered("t"))
                total = self.emit(grouped_addmm, (total, left, stack, ends), result, alpha=scale)
        return self.rename_last(op.output)

    def _by_gradient(self, op: BoundSymbol, side: int) -> bool:
        """Rewrite a product whose operand on this `side` is a stack of the groups' `left.T @ right`."""
        source = source_of(op.args[side], self.graph)
        if (maker := self.graph.maker(source.tensor)) is None or not is_grouped(maker, 2):
            return False
        columns, right, ends = maker.args
        if (left := self.graph.transposed_from(columns)) is None:
            left = self.transposed(columns)
        left, right = (right, left) if source.is_transposed else (left, right)
        if side == 0:
            right = self._times_factor(right, Source(op.args[1]), ends)
        else:
            left = self._times_factor(left, Source(op.args[0], True), ends)
        product = self.multiplied(self.transposed(left), right, ends)
        self.scaled(self.in_dtype(product, op.output.torch_dtype), source.scale)
        return self.rename_last(op.output)

    def _times_factor(self, rows: Tensor, factor: Source, ends: Tensor) -> Tensor:
        first = source_of(factor.tensor, self.graph).flipped(factor.is_transposed)
        key = self.graph.source(rows).name, ends.name, first.tensor.name, *first[1:]
        if key not in self._narrow:
            self._narrow[key] = self.multiplied(rows, self._operand(factor, rows.torch_dtype), ends)
        return self._narrow[key]

    def _operand(self, factor: Source, dtype: torch.dtype) -> Tensor:
        stack = self.in_dtype(factor.tensor, dtype)
        return self.transposed(stack) if factor.is_transposed else stack
