"""A step's traces as the planner's graph of ops and storages."""

from collections.abc import Callable, Collection, Mapping

import networkx as nx
from thunder.core.trace import TraceCtx

from tracefit.executors.codegen import take
from tracefit.ir import Tag, Tensor, ops_of
from tracefit.transforms.memory.blocks import Blocks
from tracefit.transforms.memory.costs import Sizes, seconds
from tracefit.transforms.memory.reuse import overwritable, storages_of
from tracefit.transforms.memory.scratch import result_bytes, scratch_bytes
from tracefit.transforms.memory.segment import Op


def describe(
    traces: tuple[TraceCtx, TraceCtx], blocks: Blocks, sizes: Sizes, fixed: Mapping[str, bool], weights: Collection[str]
) -> nx.DiGraph:
    """An op's node is the tuple of its results' names. `fixed` has the choices that are made already, by result.

    Views are folded into their storages. `weights`, gathered or not, are left out: no choice changes them.
    """
    graph = nx.DiGraph()
    graph.add_node((), op=Op(blocks.count - 1, is_backward=True))  # So that even an empty last segment is there.
    base = storages_of(op for trace in traces for op in ops_of(trace))
    for is_backward, trace in enumerate(traces):
        fresh: dict[str, Tensor] = {}
        for op, segment in zip(ops_of(trace), blocks.of(ops_of(trace), bool(is_backward)), strict=True):
            results = [each for each in op.flat_proxy_outs if isinstance(each, Tensor) and each.name not in weights]
            if Tag.VIEW in op.tags or op.sym is take.symbol or not (results or (is_backward and Tag.ASYNC in op.tags)):
                continue
            node = tuple(each.name for each in op.flat_proxy_outs)
            choices = {fixed[name] for name in node if name in fixed}
            overwrites = tuple(base.get(each.name, each.name) for each in overwritable(op, base, fresh))
            cost = 0.0 if is_backward else seconds(op, sizes)
            choice = max(choices, default=None)
            graph.add_node(node, op=Op(segment, bool(is_backward), cost, scratch_bytes(op, sizes), overwrites, choice))
            read = (base.get(each.name, each.name) for each in op.flat_proxy_args)
            graph.add_edges_from([(name, node) for name in read if name in graph])
            for result in results:
                graph.add_node(result.name, bytes=result_bytes(op, result, sizes))
                graph.add_edge(node, result.name)
    return graph


def price_offloads(
    graph: nx.DiGraph, fixed: Collection[str], free: Collection[str], price: Callable[[int], float]
) -> None:
    """A storage that many segments read, such as a mask, would come back early and stay: it is left alone."""
    ops = graph.nodes(data="op")
    for name, size in graph.nodes(data="bytes"):
        if size is not None and len({ops[user].segment for user in graph.succ[name]}) <= 2:
            graph.nodes[name]["offload"] = 0 if name in fixed else price(size) if name in free else None
