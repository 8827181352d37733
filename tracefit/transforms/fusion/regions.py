"""Which ops are fused: runs that stand together in a finished trace.

Nothing moves, apart from views. So a region cannot cross a collective or a copy, or change what is saved.
"""

from collections.abc import Collection, Iterator, Sequence

import torch
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from tracefit.executors.aten import kind_of, pure_op
from tracefit.ir import Fused, Tag, Tensor, is_view, needed_for, ops_of, placed_like, proxies_in, results_of, rewritten
from tracefit.transforms.fusion.kernels import Kernels
from tracefit.transforms.memory.simulate import Timeline

aten = torch.ops.aten
Spans = tuple[range, ...]
_STEPS = {aten.round, aten.floor, aten.ceil, aten.trunc, aten.sign, aten.floor_divide, aten.remainder, aten.fmod}


def mark_exact(joint: TraceCtx, recomputed: Collection[str]) -> TraceCtx:
    """A choice that is made twice, such as of experts, must come out the same. Two kernels may round differently."""
    ops = [op for op in ops_of(joint) if any(each.name in recomputed for each in op.flat_proxy_outs)]
    exact = set(map(id, needed_for((), ops, keep=_chooses)))
    marked = (op.from_bsym(tags=op.tags | {Tag.EXACT}) if id(op) in exact else op for op in ops_of(joint))
    return rewritten(joint, "tracefit's mark_exact", marked)


def _chooses(op: BoundSymbol) -> bool:
    inputs, outputs = (
        [each.torch_dtype.is_floating_point for each in proxies if isinstance(each, Tensor) and each.ndim]
        for proxies in (op.flat_proxy_args, op.flat_proxy_outs)
    )
    return any(inputs) and (not all(outputs) or kind_of(op) in _STEPS)


def choose_spans(timeline: Timeline, kernels: Kernels, budget: int | None) -> tuple[Spans, Spans]:
    """For forward and backward. Each leaves room in the budget for all its inputs and all its ops' results at once."""
    ceiling = float("inf") if budget is None else timeline.highest_peak_within(budget)
    rooms = [ceiling - each for each in timeline.live]
    return (
        tuple(_spans(timeline.forward_ops, rooms, timeline, kernels)),
        tuple(_spans(timeline.backward_ops, rooms[len(timeline.forward_ops) :], timeline, kernels)),
    )


def _spans(ops: Sequence[BoundSymbol], rooms: Sequence[float], timeline: Timeline, kernels: Kernels) -> Iterator[range]:
    if any("as_strided" in op.sym.name for op in (*timeline.forward_ops, *timeline.backward_ops)):
        return  # It may read a storage beyond the tensor that it is given.
    at = 0
    while at < len(ops):
        first, end, count, room, made = at, at + 1, 0, rooms[at], set[str]()
        for at in range(first, len(ops)):
            op = ops[at]
            if is_view(op) and made and made.isdisjoint(each.name for each in op.flat_proxy_args):
                continue  # It will stand before the region.
            if (is_view(op) and not made) or not kernels.takes(op):
                break
            if not is_view(op):
                room -= timeline.sizes.bytes(op.output)
                if room < 0 or (Tag.RECOMPUTED in op.tags) != (Tag.RECOMPUTED in ops[first].tags):
                    break
                end, count = at + 1, count + 1
            made.add(op.output.name)
        if count >= kernels.least_ops:
            yield range(first, end)
        at = end


def fuse(trace: TraceCtx, spans: Spans, kernels: Kernels) -> TraceCtx:
    """
    a = mul(x, y)
    b = view(a)      ->    (a, c) = TorchCompile0(x, y)
    c = tanh(b)            b = view(a)
    """
    ops = ops_of(trace)
    last_use = {each.name: at for at, op in enumerate(ops) for each in op.flat_proxy_args}
    last_use |= {each.name: len(ops) for each in proxies_in(results_of(trace))}
    new, done = [], 0
    for span in spans:
        run = ops[span.start : span.stop]
        wanted = [each for op in run for each in op.flat_proxy_outs if last_use.get(each.name, 0) >= span.stop]
        new += [*ops[done : span.start], *(_fused(run, wanted, kernels) or run)]
        done = span.stop
    return rewritten(trace, f"tracefit's fuse, for {kernels}", [*new, *ops[done:]])


def _fused(run: Sequence[BoundSymbol], wanted: Sequence[Tensor], kernels: Kernels) -> list[BoundSymbol] | None:
    before, inside, made = [], [], set[str]()
    for op in run:
        if is_view(op) and made.isdisjoint(each.name for each in op.flat_proxy_args):
            before.append(op)
        else:
            inside.append(pure_op(op))
            made.add(op.output.name)
    after = needed_for(wanted, [op for op in inside if is_view(op)])
    names = {each.name for each in proxies_in([wanted, [op.args for op in after]])}
    outputs = [op.output for op in inside if not is_view(op) and op.output.name in names]
    inside = needed_for(outputs, inside)
    tags = {Fused(inside), *placed_like(run[-1]), *(run[-1].tags & {Tag.RECOMPUTED})}
    region = kernels.bind(inside, outputs, tags) if outputs else None
    return None if region is None else [*before, region, *after]
