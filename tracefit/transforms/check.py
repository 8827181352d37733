"""Verifying a pass's result: as any trace, and its new ops against what their rules say of shapes and dtypes."""

import itertools
import math
from collections.abc import Hashable, Sequence

import torch
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from tracefit.executors.rules.base import Trait, has, kind_of, overload_of, rules_of, tensors_of
from tracefit.executors.rules.sharding import rule_of
from tracefit.ir import Tag, Tensor, normal, ops_of
from tracefit.ir.verify import InvalidTrace, type_of, verify, verify_effects


def verify_all(traces: Sequence[TraceCtx]) -> None:
    """Verify each trace, where each is a pass's result from the one before.

    The first trace's ops have the results that their kernels gave, so only later ops are checked against their rules.
    """
    for trace in traces:
        verify(trace)
    known = {_signature(op) for op in ops_of(traces[0])} if traces[1:] else set()
    for before, after in itertools.pairwise(traces):
        verify_effects(before, after)
        unchanged = set(map(id, ops_of(before)))
        for op in ops_of(after):
            if id(op) not in unchanged and op.flat_proxy_outs and (signature := _signature(op)) not in known:
                known.add(signature)
                if fault := _fault_in(op):
                    types = ", ".join(each.type_string() for each in (*tensors_of(op), *op.flat_proxy_outs))
                    raise InvalidTrace(after, op, f"{fault} ({types})")


def _signature(op: BoundSymbol) -> Hashable:
    return op.sym.name, *map(type_of, op.flat_proxy_args), *map(type_of, op.flat_proxy_outs)


def _fault_in(op: BoundSymbol) -> str | None:
    operands, result = tensors_of(op), op.flat_proxy_outs[0]
    if not operands or not isinstance(result, Tensor):
        return None
    source, rule = operands[0], rule_of(op)
    if kind_of(op) is torch.ops.aten._to_copy:
        dtypes = {op.kwargs.get("dtype") or source.torch_dtype}
    elif overload_of(op) is torch.ops.aten.mm.dtype:
        dtypes = {op.args[2]}
    elif rule is not None and rule.is_matmul and getattr(overload_of(op), "namespace", None) == "aten":
        dtypes = {each.torch_dtype for each in operands if each.torch_dtype.is_floating_point}
    else:
        keeps_dtype = Tag.OVERWRITES in op.tags or (Tag.VIEW in op.tags and rules_of(op).fusion)
        dtypes = {source.torch_dtype} if keeps_dtype else set()
    if dtypes - {result.torch_dtype}:
        return "its result's dtype does not follow from its inputs"
    if has(op, Trait.RESHAPE) and isinstance(more := normal(math.prod(result.sizes) - math.prod(source.sizes)), int):
        return "it changes the number of elements" if more else None
    if rule is None or has(op, Trait.ATTENTION):  # Keys may have fewer heads than queries.
        return None
    lengths: dict[Hashable, int] = {}
    for tensor, factors in zip((*operands, *op.flat_proxy_outs), (*rule.operands, *rule.results), strict=False):
        for size, factor in zip(tensor.sizes, factors or (), strict=False):
            if factor is not None and isinstance(size, int) and lengths.setdefault(factor, size) != size:
                return "its tensors' sizes do not go together"
    return None
