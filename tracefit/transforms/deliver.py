"""Adding each gradient to its parameter's `.grad` as soon as it is complete."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from tracefit.executors import unsynced
from tracefit.executors.channels import awaited
from tracefit.executors.gradients import deliver, store
from tracefit.executors.offload.tier import TierName
from tracefit.ir import Names, Payload, Tensor, ops_of, origin_of, placed_like, results_of, rewritten
from tracefit.transforms.split import INPUTS


def finished_gradients(backward: TraceCtx) -> Iterator[tuple[BoundSymbol, Tensor, int]]:
    """For each returned gradient, in trace order: the op that completes it, the gradient, and its input's index."""
    owners = defaultdict(list)
    for index, gradient in enumerate(results_of(backward)["gradients"]):
        if gradient is not None:
            owners[gradient.name].append(index)
    for op in ops_of(backward):
        for gradient in op.flat_proxy_outs:
            yield from ((op, gradient, index) for index in owners.get(gradient.name, ()))


def deliver_gradients(backward: TraceCtx, tiers: Mapping[int, TierName], updated: Collection[int]) -> TraceCtx:
    """Add each gradient to the existing `.grad`, if there is one, right after the op that completes it.

    dw = mm(g, x)    ->    dw = mm(g, x)
                           dw_left = deliver(dw, inputs, 3)    # None, if it was added to inputs[3].grad

    Autograd would get all gradients at the end, so during gradient accumulation there would be two copies of each. The
    gradients of the inputs in `tiers` are offloaded there instead. Those of the `updated` inputs are left alone.
    """
    names, gradients = Names(backward), list(results_of(backward)["gradients"])
    after: dict[int, list[BoundSymbol]] = defaultdict(list)
    for op, gradient, index in finished_gradients(backward):
        if op.sym is unsynced.keep.symbol or index in updated:
            continue
        args, left = (gradient, INPUTS, index), gradient.renamed(names.like(f"{gradient.name}_left"))
        if index in tiers:
            payload = Payload((), origin_of(op).block, gradient.example_bytes)
            after[id(op)] += awaited(store, (*args, tiers[index]), left, names, placed_like(op), payload)
        else:
            after[id(op)].append(deliver.bind(args, left, placed_like(op)))
        gradients[index] = left
    return with_gradients(backward, after, gradients)


def with_gradients(backward: TraceCtx, after: Mapping[int, Any], gradients: Iterable[Tensor | None]) -> TraceCtx:
    """The trace with other `gradients` as its results. `after` maps an op's id to the new ops that go after it."""
    ops = (each for op in ops_of(backward) for each in (op, *after.get(id(op), ())))
    return rewritten(backward, ops, results=results_of(backward) | {"gradients": tuple(gradients)})
