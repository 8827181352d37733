"""The passes for weights that `Fit` has offloaded to host memory or disk, and for those that backward updates."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from tracefit.executors import coding, updates
from tracefit.executors.channels import awaited
from tracefit.executors.codegen import take
from tracefit.executors.offload.ops import fetch
from tracefit.executors.offload.tier import TierName
from tracefit.executors.updates import OPTIMIZERS, OptimizerCost
from tracefit.ir import (
    Names,
    Payload,
    Tag,
    Tensor,
    Value,
    halves,
    ops_of,
    origin_of,
    placed_like,
    proxies_in,
    results_of,
    rewritten,
    storages_of,
    substitute,
    with_inputs,
)
from tracefit.transforms.deliver import with_gradients
from tracefit.transforms.split import INPUTS


class Moved(NamedTuple):
    """A weight that `Fit` has offloaded: the parameter's name, and the tier that stores it."""

    name: str
    tier: TierName


class Updated(NamedTuple):
    """A weight that the backward pass updates. `brought` counts its and its state's bytes that come from `tier`."""

    name: str
    cost: OptimizerCost
    brought: int = 0
    tier: TierName | None = None


def fetch_weights(joint: TraceCtx, moved: Mapping[int, Moved]) -> TraceCtx:
    """Copy the offloaded weights at these argument positions to the device, before their first use in each pass.

    y = mm(x, w)    ->    w_here = wait(fetch(w, host))
                          y = mm(x, w_here)

    `rematerialize` has already made the backward pass take its views of them anew.
    """
    names, off_device = Names(joint), {joint.args[at].name: each for at, each in moved.items()}
    ops, results = list[BoundSymbol](), results_of(joint)

    def fetched(used: Iterable[Any], here: dict[str, Tensor], op: BoundSymbol) -> Iterator[BoundSymbol]:
        for each in used:
            if each.name in off_device and each.name not in here:
                (name, tier), here[each.name] = off_device[each.name], each.renamed(names.like(f"{each.name}_here"))
                payload = Payload((name,), origin_of(op).block, each.example_bytes)
                yield from awaited(fetch, (each, tier), here[each.name], names, placed_like(op), payload)

    for key, half in zip(("outputs", "written"), halves(joint), strict=True):
        here: dict[str, Tensor] = {}
        for op in half:
            ops += [*fetched(op.flat_proxy_args, here, op), with_inputs(op, here)]
        ops += fetched(proxies_in(results[key]), here, (half or joint.bound_symbols)[-1])
        results = results | {key: substitute(results[key], here)}
    return rewritten(joint, ops, results=results)


def aliases_in(trace: TraceCtx, known: Mapping[str, int]) -> dict[str, int]:
    """Extend `known`, which maps values to argument positions, by the values that may share their memory.

    A pending transfer that reads that memory counts too.
    """
    found = dict(known)
    for op in ops_of(trace):
        may_alias = op.tags & {Tag.VIEW, Tag.ASYNC} or op.sym in (coding.encode.symbol, coding.decode.symbol)
        if may_alias and (source := next((x.name for x in proxies_in(op.args[:1]) if x.name in found), None)):
            found |= {each.name: found[source] for each in op.flat_proxy_outs}
    return found


def update_weights(backward: TraceCtx, wanted: Mapping[int, Updated], aliases: Mapping[str, int]) -> TraceCtx:
    """Run the optimizer on each of these weights once its gradient is complete, and no later op reads either.

    dw = mm(g, x)          dw = mm(g, x)
    dx = mm(g, w)    ->    dx = mm(g, w)
                           update_weight(dw, inputs, 3)

    This comes after every pass that moves ops. `aliases` maps a value to the position of the argument whose memory it
    may share.
    """
    ops, gradients, names = ops_of(backward), [*results_of(backward)["gradients"]], Names(backward)
    aliases, base = aliases_in(backward, aliases), storages_of(ops)
    lent = {op.output.name: base(op.args[0]) for op in ops if Tag.ASYNC in op.tags}
    last: dict[str | int, int] = {}  # By a storage, and by the position of a weight.
    for at, op in enumerate(ops):
        values = (*op.flat_proxy_args, *op.flat_proxy_outs)
        last |= {key: at for each in values for key in (base(each), lent.get(each.name, base(each)))}
        last |= {aliases[each.name]: at for each in op.flat_proxy_args if each.name in aliases}
    shared = _shared(backward, ops, base)

    after: dict[int, list[BoundSymbol]] = defaultdict(list)
    for index, (name, cost, size, tier) in wanted.items():
        if (gradient := gradients[index]) is None:
            continue
        op, gradients[index] = ops[max(last[base(gradient)], last.get(index, 0))], None
        is_shared, tags, own = base(gradient) in shared, placed_like(op), after[id(op)]
        cost = cost._replace(
            scratch=cost.scratch + gradient.example_bytes * (is_shared or not gradient.is_contiguous())
        )
        brought = Value(names.like(f"{gradient.name}_state"), "state") if size else None
        payload = Payload((name,), origin_of(op).block, size)
        if brought is not None:
            own += awaited(updates.fetch_state, (INPUTS, index, OPTIMIZERS, tier), brought, names, tags, payload)
        own.append(updates.update.bind((gradient, brought, INPUTS, index, is_shared, OPTIMIZERS), None, tags | {cost}))
        if brought is not None:
            sent = Value(names.like(f"{brought.name}_sent"), "none")
            own += awaited(updates.send, (brought, tier), sent, names, tags, payload)
    return with_gradients(backward, after, gradients)


def _shared(backward: TraceCtx, ops: Sequence[BoundSymbol], base: Any) -> Collection[str]:
    """The storages that an optimizer must not write to: the caller's, and those of several results."""
    counts = Counter(map(base, proxies_in(results_of(backward))))
    given = (each.name for op in ops if op.sym is take.symbol for each in op.flat_proxy_outs)
    own = {base(op.output) for op in ops if Tag.OVERWRITES in op.tags}
    return {name for name, count in counts.items() if count > 1}.union(set(given) - own)
