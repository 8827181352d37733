"""A step's traces as the planner's graph of ops and storages."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence

import networkx as nx
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from tracefit.executors.codegen import take
from tracefit.executors.costs import scratch_bytes, time_of
from tracefit.executors.reshard import hold
from tracefit.executors.rules.base import Fusion, Sizes, kernel_time, rules_of
from tracefit.ir import Payload, Tag, Tensor, ops_of, storages_of, tag_of
from tracefit.planner.segment import Op, Variant
from tracefit.transforms.blocks import Blocks
from tracefit.transforms.memory.reuse import overwritable

_CONTENTION = 0.02  # The share of its time for which a copy keeps the device's memory busy.


def describe(
    traces: tuple[TraceCtx, TraceCtx],
    blocks: Blocks,
    sizes: Sizes,
    fixed: Mapping[str, bool],
    weights: Collection[str],
    fused: Mapping[str, bool],
    forms: Mapping[str, Sequence[BoundSymbol]],
) -> nx.DiGraph:
    """Build the graph that `segment.py` describes from a forward and a backward trace.

    An op's node is the tuple of its results' names. `fixed` has the choices that are made already, by result.

    Views are folded into their storages. `weights`, gathered or not, are left out: no choice changes them. `fused` says
    of each result that a region computes whether it is stored. One that is not is left out too, and its users read its
    inputs. `forms` has the variants of an op, by its first result.
    """
    graph = nx.DiGraph()
    graph.add_node((), op=Op(blocks.count - 1, is_backward=True))  # So that even an empty last segment is there.
    base = storages_of(op for trace in traces for op in ops_of(trace))
    sources: dict[str, list[str]] = {}
    for is_backward, trace in enumerate(traces):
        fresh: dict[str, Tensor] = {}
        for op, segment in zip(ops_of(trace), blocks.of(ops_of(trace), bool(is_backward)), strict=True):
            results = [each for each in op.flat_proxy_outs if isinstance(each, Tensor) and each.name not in weights]
            is_repeated = op.tags >= {Tag.ASYNC, Tag.TRANSIENT} and not tag_of(op, Payload)  # An exchange of tokens.
            counts = results or is_repeated or (is_backward and (Tag.ASYNC in op.tags or op.sym is hold.symbol))
            if Tag.VIEW in op.tags or op.sym is take.symbol or not counts:
                continue
            node = tuple(each.name for each in op.flat_proxy_outs)
            storages = map(base, op.flat_proxy_args)
            read = [*dict.fromkeys(x for name in storages for x in sources.get(name, [name]) if x in graph)]
            if is_repeated or not any(fused.get(name, True) for name in node):
                sources |= dict.fromkeys(node, read)
                continue
            made = {each.name: rules_of(op).result_bytes(op, each, sizes) for each in results}
            if node[0] in fused:
                inputs = {name: graph.nodes[name]["bytes"] for name in read}
                cost, scratch = kernel_time(sizes.profile, sum([*inputs.values(), *made.values()])).seconds, 0
                is_elementwise = rules_of(op).fusion is Fusion.ELEMENTWISE
                overwrites = [x for x in read if is_elementwise and x in fresh and inputs[x] == made.get(node[0])]
                fresh |= {each.name: each for each in results}
            else:
                cost, scratch = 0.0 if is_backward else time_of(op, sizes).seconds, scratch_bytes(op, sizes)
                overwrites = [x for each in overwritable(op, base, fresh) if (x := base(each)) in read]
            choice = max((fixed[name] for name in node if name in fixed), default=None)
            variants = _variants(forms.get(node[0], ()), sizes)
            graph.add_node(node, op=Op(segment, bool(is_backward), cost, scratch, tuple(overwrites), choice, variants))
            graph.add_edges_from((name, node) for name in read)
            for name, size in made.items():
                graph.add_node(name, bytes=size)
                graph.add_edge(node, name)
    return graph


def _variants(forms: Sequence[BoundSymbol], sizes: Sizes) -> tuple[Variant, ...]:
    seconds = [time_of(op, sizes).seconds for op in forms]
    results = [{each.name: sizes.bytes(each) for each in op.flat_proxy_outs} for op in forms]
    return tuple(Variant(seconds[i] - seconds[0], scratch_bytes(op, sizes), results[i]) for i, op in enumerate(forms))


def shrink(graph: nx.DiGraph, names: Collection[str], count: int) -> None:
    """Divide the sizes of the named storages by `count`, since only one tile of each exists at a time.

    Their ops are marked as recomputed, because saving such a storage would make it whole.
    """
    for name in filter(graph.__contains__, names):
        graph.nodes[name].update(bytes=graph.nodes[name]["bytes"] // count, is_tile=True)
        for node in graph.pred[name]:
            op = graph.nodes[node]["op"]
            graph.nodes[node]["op"] = dataclasses.replace(op, recomputed=True, scratch=op.scratch // count)


def price_offloads(
    graph: nx.DiGraph,
    fixed: Collection[str],
    free: Collection[str],
    price: Callable[[int], tuple[float, float]],
    surcharge: float,
    idle: float,
) -> None:
    """Annotate the graph's storages with the cost of offloading them.

    The `fixed` storages must be offloaded, and the `free` ones may be. A storage that many segments read, such as a
    mask, would come back early and stay, so it is left alone.

    `price` gives the seconds to start the copies of so many bytes, and to make them. The link is `idle` for this share
    of the time. The `surcharge` counts even where computing hides a copy.
    """
    ops, graph.graph["idle"] = graph.nodes(data="op"), idle
    for name, size in graph.nodes(data="bytes"):
        if size is not None and len({ops[user].segment for user in graph.succ[name]}) <= 2:
            starting, copying = price(size)
            own = starting + copying * (surcharge + _CONTENTION), copying * (1 - _CONTENTION)
            is_free = name in free and "is_tile" not in graph.nodes[name]
            cost, link = (0, 0) if name in fixed else own if is_free else (None, 0)
            graph.nodes[name].update(offload=cost, link=link)
