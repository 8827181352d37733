"""The rematerialization pass: describe the trace to the planner, then carry out its choice."""

from collections.abc import Collection
from dataclasses import dataclass

import networkx as nx
from thunder.core.proxies import Proxy
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx
from torch._ops import OpOverload

from tracefit.executors import rng
from tracefit.executors.aten import overload_of
from tracefit.ir import (
    Call,
    Names,
    Random,
    Tag,
    Tensor,
    map_proxies,
    needed_for,
    ops_of,
    origin_of,
    producers,
    results_of,
    rewritten,
    tag_of,
    with_inputs,
)
from tracefit.transforms.memory.plan import Node, choose_recomputed


@dataclass(frozen=True)
class Region:
    """Recompute what these modules make, apart from the results of the ops in `keep`."""

    modules: Collection[str]
    keep: Collection[OpOverload]


def _describe(joint: TraceCtx, regions: Collection[Region]) -> nx.DiGraph:
    graph = nx.DiGraph()
    graph.add_nodes_from((arg.name for arg in joint.args), value=Node(pinned=True))
    for op in ops_of(joint):
        if Tag.BACKWARD in op.tags:
            continue
        call, keep = _outermost_selected(op, regions)
        inputs = op.flat_proxy_args
        for result in op.flat_proxy_outs:
            is_tensor = isinstance(result, Tensor)
            is_copy = is_tensor and len(inputs) == 1 and getattr(inputs[0], "sizes", None) == result.sizes
            node = Node(
                region=call,
                view_of=inputs[0].name if Tag.VIEW in op.tags and isinstance(op.args[0], Proxy) else None,
                pinned=not is_tensor or Tag.EFFECT in op.tags or overload_of(op) in keep,
                transient=Tag.TRANSIENT in op.tags,
                copy_of=inputs[0].name if is_copy else None,
            )
            # A gathered weight that is to stay must not be gathered again by the region around it.
            graph.add_node(result.name, value=Node(pinned=True) if Tag.WAIT in op.tags and not node.transient else node)
            graph.add_edges_from((proxy.name, result.name) for proxy in inputs if is_tensor)
    return graph


def _outermost_selected(op: BoundSymbol, regions: Collection[Region]) -> tuple[Call | None, Collection[OpOverload]]:
    for call in origin_of(op).calls:
        for region in regions:
            if call.module in region.modules:
                return call, region.keep
    return None, ()


def rematerialize(joint: TraceCtx, regions: Collection[Region]) -> TraceCtx:
    """Make the planner's choice of values again, each just before the backward op that first needs it.

    h = dropout(x)                state = save_generator()
    ...                           h = dropout(x)
    dw = mm(g, h)         ->      ...
                                  h_again = replay_dropout(state, x)
                                  dw = mm(g, h_again)
    """
    recomputed = choose_recomputed(_describe(joint, regions))
    forward = [op for op in ops_of(joint) if Tag.BACKWARD not in op.tags]
    made_by = producers(forward)
    order = {id(op): index for index, op in enumerate(forward)}
    names = Names(joint)
    again: dict[str, Proxy] = {}
    saves: dict[int, BoundSymbol] = {}

    def missing_for(user: BoundSymbol) -> list[BoundSymbol]:
        found: dict[int, BoundSymbol] = {}
        pending = [user]
        while pending:
            for proxy in pending.pop().flat_proxy_args:
                if proxy.name in recomputed and proxy.name not in again and id(made_by[proxy.name]) not in found:
                    found[id(made_by[proxy.name])] = made_by[proxy.name]
                    pending.append(made_by[proxy.name])
        return sorted(found.values(), key=lambda op: order[id(op)])

    def repeat(op: BoundSymbol) -> BoundSymbol:
        output = map_proxies(lambda proxy: proxy.renamed(names.like(f"{proxy.name}_again")), op.output)
        copy = with_inputs(op, again).from_bsym(output=output, tags=op.tags | {Tag.BACKWARD, Tag.RECOMPUTED})
        pairs = zip(op.flat_proxy_outs, copy.flat_proxy_outs, strict=True)
        again.update((old.name, new) for old, new in pairs if old.name in recomputed)
        if (random := tag_of(op, Random)) is None:
            return copy
        saves[id(op)] = rng.save_before(op, random, names.numbered("state"))
        return rng.replayed(copy, saves[id(op)].output)

    backward: list[BoundSymbol] = []
    for op in ops_of(joint):
        if Tag.BACKWARD in op.tags:
            backward += map(repeat, missing_for(op))
            backward.append(with_inputs(op, again))
    forward = [each for op in forward for each in (saves.get(id(op)), op) if each is not None]
    return rewritten(joint, "tracefit's rematerialize", needed_for(results_of(joint), [*forward, *backward]))
