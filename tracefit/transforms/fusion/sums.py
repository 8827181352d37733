"""Accumulating gradients inside the kernels that compute them."""

from collections import Counter
from collections.abc import Iterator

import torch
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from tracefit.executors.aten import operator_for
from tracefit.executors.codegen import take
from tracefit.executors.embedding import add_embedding_gradient
from tracefit.executors.rules.base import Trait, has, kind_of, overload_of
from tracefit.ir import Tag, Tensor, is_view, ops_of, placed_like, rewritten

aten = torch.ops.aten


def fold_sums(backward: TraceCtx) -> TraceCtx:
    """Let a matmul, or an embedding's backward, add its result to the gradient that has been accumulated so far.

    a = mm(dq, wq)          a = mm(dq, wq)
    b = mm(dk, wk)    ->    b = addmm(a, dk, wk)
    dx = add(a, b)          dx = alias(b)
    """
    ops = [[op] for op in ops_of(backward)]
    place = {each.name: at for at, (op,) in enumerate(ops) for each in op.flat_proxy_outs}
    uses = Counter(each.name for op in backward.bound_symbols for each in op.flat_proxy_args)

    def chain(tensor: Tensor) -> Iterator[BoundSymbol]:
        """The op that makes `tensor` and, through views, the ops before it, while each result has one reader."""
        while uses[tensor.name] == 1 and tensor.name in place:
            yield (op := ops[place[tensor.name]][-1])
            if not is_view(op) or not isinstance(tensor := op.args[0], Tensor):
                return

    def matmul_behind(tensor: Tensor) -> BoundSymbol | None:
        """The matmul whose result `tensor` is, or is a reshape of. None if there is none."""
        *views, op = [*chain(tensor)] or [None]
        is_matmul = op is not None and (overload_of(op) is aten.mm.default or _is_folded(op))
        return op if is_matmul and all(has(each, Trait.RESHAPE) for each in views) else None

    for at, (op, *_) in enumerate(ops):
        if Tag.ACCUMULATE not in op.tags or not all(_is_like(each, op.output) for each in op.args):
            continue
        earlier, later = sorted(op.args, key=lambda each: place.get(each.name, -1))
        total, part = matmul_behind(earlier), matmul_behind(later)
        if total and part and kind_of(part) is aten.mm and total.output.sizes == part.output.sizes:
            if place[total.output.name] > place[part.output.name]:
                continue
            added = operator_for(aten.addmm.default).bind(
                (total.output, *part.args), part.output, part.tags | {Tag.ACCUMULATE}
            )
            ops[place[part.output.name]] = [added]
            ops[at] = [operator_for(aten.alias.default).bind([later], op.output, placed_like(op) | {Tag.VIEW})]
        elif (lookup := next(chain(later), None)) and kind_of(lookup) is aten.embedding_dense_backward:
            *_, source = [None, *chain(earlier)]
            if source is not None and not source.tags & {Tag.VIEW, Tag.WAIT} and source.sym is not take.symbol:
                ops[place[later.name]] = []
                ops[at] = [add_embedding_gradient.bind((earlier, *lookup.args), op.output, op.tags - {Tag.ACCUMULATE})]
    return rewritten(backward, (op for each in ops for op in each))


def _is_folded(op: BoundSymbol) -> bool:
    return kind_of(op) is aten.addmm and Tag.ACCUMULATE in op.tags


def _is_like(one: object, other: Tensor) -> bool:
    if not isinstance(one, Tensor) or not (one.is_contiguous() and other.is_contiguous()):
        return False
    return (one.sizes, one.torch_dtype, one.torch_device) == (other.sizes, other.torch_dtype, other.torch_device)
