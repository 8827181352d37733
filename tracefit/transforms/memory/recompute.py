"""The rematerialization pass: describe the trace's values as plain data, then carry out the choice."""

import functools
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import networkx as nx
from thunder.core.proxies import Proxy
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx
from torch import nn
from torch._ops import OpOverload

from tracefit.errors import TracefitError, listing
from tracefit.executors import rng
from tracefit.executors.rules.base import overload_of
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
from tracefit.transforms.memory.recomputed import Node, choose_recomputed
from tracefit.transforms.requests import Rematerialize
from tracefit.transforms.selection import select


@dataclass(frozen=True)
class Rematerialized:
    """Recompute what these modules make, apart from the results of the ops in `keep`."""

    modules: Collection[str]
    keep: Collection[OpOverload]


def rematerialized_in(model: nn.Module, requests: Sequence[Any]) -> list[Rematerialized]:
    regions = [
        Rematerialized(select(model, request.modules), frozenset(request.keep))  # type: ignore[arg-type]
        for request in requests
        if isinstance(request, Rematerialize)
    ]
    for index, region in enumerate(regions):
        for other in regions[:index]:
            if region.keep != other.keep and (both := sorted(set(region.modules) & set(other.modules))):
                raise TracefitError(
                    f"Two Rematerialize transforms with different `keep` select {listing(both, 3)}. Let one of them go."
                )
    return regions


class ForwardValues:
    """The forward values of a joint trace, and what `Rematerialize` and `FSDP` ask of them."""

    def __init__(self, joint: TraceCtx, regions: Collection[Rematerialized]) -> None:
        self._graph = graph = _describe(joint, regions)
        self.recomputed = functools.lru_cache(16)(lambda *choices: frozenset(choose_recomputed(graph, *choices)))

    def transient(self) -> set[str]:
        """Gathered weights, with their views and casts."""
        found: set[str] = set()
        for name, node in self._graph.nodes(data="value"):
            if node.transient or node.view_of in found or (node.copy_of in found and not node.pinned):
                found.add(name)
        return found

    def fixed(self) -> dict[str, bool]:
        """Whether a value is recomputed, where that is not for `Fit` to choose."""
        pinned = {name: False for name, node in self._graph.nodes(data="value") if node.pinned}
        return pinned | dict.fromkeys(self.recomputed(), True)


def _describe(joint: TraceCtx, regions: Collection[Rematerialized]) -> nx.DiGraph:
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


def _outermost_selected(
    op: BoundSymbol, regions: Collection[Rematerialized]
) -> tuple[Call | None, Collection[OpOverload]]:
    for call in origin_of(op).calls:
        for region in regions:
            if call.module in region.modules:
                return call, region.keep
    return None, ()


def rematerialize(joint: TraceCtx, recomputed: Collection[str], early: Sequence[tuple[str, str]] = ()) -> TraceCtx:
    """Make these values again, each just before the backward op that first needs it, or that `early` pairs it with.

    h = dropout(x)                state = save_generator()
    ...                           h = dropout(x)
    dw = mm(g, h)         ->      ...
                                  h_again = replay_dropout(state, x)
                                  dw = mm(g, h_again)
    """
    earlier: dict[str, list[str]] = {}
    for value, result in early:
        earlier.setdefault(result, []).append(value)
    forward = [op for op in ops_of(joint) if Tag.BACKWARD not in op.tags]
    made_by = producers(forward)
    order = {id(op): index for index, op in enumerate(forward)}
    names = Names(joint)
    again: dict[str, Proxy] = {}
    saves: dict[int, BoundSymbol] = {}

    def missing_for(values: Iterable[str]) -> list[BoundSymbol]:
        found: dict[int, BoundSymbol] = {}
        pending = list(values)
        while pending:
            name = pending.pop()
            if name in recomputed and name not in again and id(made_by[name]) not in found:
                found[id(made_by[name])] = made_by[name]
                pending += (proxy.name for proxy in made_by[name].flat_proxy_args)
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
            for result in op.flat_proxy_outs[:1]:
                backward += map(repeat, missing_for(earlier.get(result.name, ())))
            backward += map(repeat, missing_for(proxy.name for proxy in op.flat_proxy_args))
            backward.append(with_inputs(op, again))
    forward = [each for op in forward for each in (saves.get(id(op)), op) if each is not None]
    return rewritten(joint, "tracefit's rematerialize", needed_for(results_of(joint), [*forward, *backward]))
