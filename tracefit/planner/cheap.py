"""The values that a fused backward pass never needs saved, since it can compute them as it reads their inputs."""

from collections import defaultdict
from collections.abc import Collection
from typing import Any

import networkx as nx
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from tracefit.executors.rules.base import Fusion, rules_of, tensors_of
from tracefit.ir import Tensor, ops_of, proxies_in, results_of, storages_of, values_of
from tracefit.transforms.blocks import Blocks
from tracefit.transforms.fusion.fuser import Fuser
from tracefit.transforms.fusion.marks import chooses

_SOURCE, _SINK = ("source",), ("sink",)


def cheap_values(
    forward: TraceCtx, backward: TraceCtx, blocks: Blocks, fuser: Fuser, pinned: Collection[str]
) -> frozenset[str]:
    """The names of the forward values that are cheaper to recompute inside fused backward kernels than to save.

    In each segment, they lie behind the minimum cut, in bytes, between other kernels' results and what backward reads.
    So a norm saves its input and its statistics, and a gated activation its two inputs. The `pinned` values are never
    cheap.
    """
    ops, base = ops_of(forward), storages_of(ops_of(forward))

    def storages(values: object) -> list[Any]:
        return [base(each) for each in proxies_in(values) if isinstance(each, Tensor)]

    segments = blocks.of(ops, is_backward=False)
    made_in = {each.name: segment for op, segment in zip(ops, segments, strict=True) for each in op.flat_proxy_outs}
    stored = {*pinned, *storages(results_of(forward)[0])}
    stored.update(storages([op.flat_proxy_args for op in ops_of(backward) if chooses(op)]))
    by_segment: dict[int, list[BoundSymbol]] = defaultdict(list)
    for op, segment in zip(ops, segments, strict=True):
        stored.update(name for name in storages(op.flat_proxy_args) if made_in.get(name, segment) != segment)
        if rules_of(op).fusion not in (Fusion.VIEW, Fusion.REDUCING) and fuser.takes(op) and not chooses(op):
            by_segment[segment].append(op)

    tensors = {each.name: each for each in values_of(forward)}
    read = set(storages([op.flat_proxy_args for op in ops_of(backward)]))
    found: set[str] = set()
    for own in by_segment.values():
        inputs = {
            each.name: storages(op.flat_proxy_args)
            for op in own
            for each in op.flat_proxy_outs
            if each.name not in stored and not _is_statistic(each, op)
        }
        found |= _behind_cut(inputs, read, {name: tensors[name].example_bytes for name in _names(inputs)})
    return frozenset(found)


def _is_statistic(result: Tensor, op: BoundSymbol) -> bool:
    return rules_of(op).fusion is Fusion.ROWWISE and result.sizes != tensors_of(op)[0].sizes


def _names(inputs: dict[str, list[str]]) -> list[str]:
    return [*dict.fromkeys([*inputs, *(name for names in inputs.values() for name in names)])]


def _behind_cut(inputs: dict[str, list[str]], read: Collection[str], sizes: dict[str, int]) -> set[str]:
    """The values on the sink's side of the minimum cut, which are recomputed.

    Of equal cuts, networkx gives the one nearest to the sink, which recomputes least.
    """
    graph = nx.DiGraph()
    graph.add_nodes_from([_SOURCE, _SINK])
    for name, size in sizes.items():
        graph.add_edge((name, "made"), (name, "saved"), capacity=size)
        graph.add_edges_from(((each, "saved"), (name, "made")) for each in inputs.get(name, ()))
        graph.add_edges_from([(_SOURCE, (name, "made"))] * (name not in inputs))
        graph.add_edges_from([((name, "saved"), _SINK)] * (name in read))
    _, (_, behind) = nx.minimum_cut(graph, _SOURCE, _SINK)
    return {name for name in inputs if (name, "made") in behind}
