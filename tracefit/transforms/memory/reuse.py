"""Writing an elementwise result over an input that nothing reads afterwards."""

import math
from collections.abc import Iterable, Sequence

import torch
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from tracefit.executors.aten import WRITES_TO, overload_of, writing_operator
from tracefit.ir import Tag, Tensor, ops_of, proxies_in, results_of, rewritten

aten = torch.ops.aten
_FRESH = {aten.mm.default, aten.addmm.default, aten.bmm.default, *WRITES_TO}  # Their results are surely their own.


def storages_of(ops: Iterable[BoundSymbol]) -> dict[str, str]:
    """For each view, the value whose storage it shares."""
    base: dict[str, str] = {}
    for op in ops:
        if Tag.VIEW in op.tags and isinstance(op.args[0], Tensor):
            source: str = op.args[0].name
            base.update((each.name, base.get(source, source)) for each in op.flat_proxy_outs)
    return base


def overwritable(op: BoundSymbol, base: dict[str, str], fresh: dict[str, Tensor]) -> list[Tensor]:
    """The inputs that could hold the result. `fresh` notes, from op to op, the storages that may be written to."""
    overload, result = overload_of(op), op.output
    found = []
    if overload in WRITES_TO:
        storages = [base.get(each.name, each.name) for each in op.flat_proxy_args]
        for each, storage in zip(op.flat_proxy_args, storages, strict=True):
            is_alike = storage in fresh and each.torch_dtype == result.torch_dtype and each.sizes == result.sizes
            is_whole = (
                is_alike and math.prod(each.shape) == math.prod(fresh[storage].shape) and each.strides == result.strides
            )
            if is_whole and storages.count(storage) == 1 and each.ndim:
                found.append(each)
    if overload in _FRESH:
        fresh[result.name] = result
    return found


def reuse_buffers(trace: TraceCtx) -> TraceCtx:
    """Only what the trace itself has made is overwritten, so a second backward pass still finds what was saved.

    y = mul(a, b)    ->    y = mul_into(b, a, b)
    del b
    """
    ops: Sequence[BoundSymbol] = ops_of(trace)
    base = storages_of(ops)
    last = {base.get(each.name, each.name): index for index, op in enumerate(ops) for each in op.flat_proxy_args}
    lent = (each for op in ops if Tag.ASYNC in op.tags for each in op.flat_proxy_args)
    last.update((base.get(each.name, each.name), len(ops)) for each in (*proxies_in(results_of(trace)), *lent))

    fresh: dict[str, Tensor] = {}
    new = []
    for index, op in enumerate(ops):
        dying = [each for each in overwritable(op, base, fresh) if last[base.get(each.name, each.name)] == index]
        if dying:
            operator = writing_operator(overload_of(op))
            op = operator.bind((dying[0], *op.args), op.output, op.tags | {Tag.VIEW, Tag.OVERWRITES}, op.kwargs)
        new.append(op)
    return rewritten(trace, "tracefit's reuse_buffers", new)
