"""Removing redundant views.

Each view costs the host about a third of a kernel's launch, and a step has more views than kernels.
"""

import torch
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from tracefit.executors.rules.base import overload_of
from tracefit.ir import Tensor, is_view, must_run, needed_for, ops_of, proxies_in, results_of, rewritten, with_inputs

aten = torch.ops.aten
_RESHAPES = aten.view.default, aten._unsafe_view.default


def merge_views(trace: TraceCtx) -> TraceCtx:
    """Drop the views that undo or repeat earlier ones, and those that nothing reads.

    a = view(x, [8, 512, 576])
    b = view(a, [4096, 576])      ->    y = mm(x, w)
    y = mm(b, t(t(w)))

    What the trace returns keeps its ops, since the caller may tell two tensors apart.
    """
    returned = {each.name for each in proxies_in(results_of(trace))}
    same: dict[str, Tensor] = {}
    makers: dict[str, BoundSymbol] = {}
    taken: dict[object, Tensor] = {}
    ops = []
    for op in ops_of(trace):
        op = with_inputs(op, same)
        overload = overload_of(op)
        if overload is aten.t.default or overload in _RESHAPES:
            earlier = makers.get(op.args[0].name)
            if overload in _RESHAPES and earlier is not None and overload_of(earlier) in _RESHAPES:
                op = op.from_bsym(args=(earlier.args[0], *op.args[1:]))
            source, result = op.args[0], op.output
            key = overload is aten.t.default, source.name, result.sizes
            if overload in _RESHAPES:
                equal = source if source.sizes == result.sizes else taken.get(key)
            else:
                equal = earlier.args[0] if earlier is not None and overload_of(earlier) is overload else taken.get(key)
            if equal is not None and result.name not in returned:
                same[result.name] = equal
                continue
            makers[result.name], taken[key] = op, result
        ops.append(op)
    kept = needed_for(results_of(trace), ops, keep=lambda op: must_run(op) or not is_view(op))
    return rewritten(trace, kept, "tracefit's merge_views")
