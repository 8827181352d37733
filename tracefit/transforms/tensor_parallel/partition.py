"""The tensor-parallel pass: the SPMD partitioner, started from the weights' shards."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from tracefit.executors.codegen import take
from tracefit.executors.collectives import Group
from tracefit.executors.rules.base import Trait, has, kind_of, tensors_of
from tracefit.executors.rules.sharding import rule_of
from tracefit.ir import Tag, Tensor, halves, must_run, needed_for, results_of, rewritten
from tracefit.transforms.spmd.distributed import DistributedPartitioner
from tracefit.transforms.spmd.placement import PARTIAL, REPLICATE, Placement, Shard, chunked
from tracefit.transforms.spmd.strategy import Strategy, keeps_partial, strategy_for, strategy_giving, uniform
from tracefit.transforms.tensor_parallel.irregular import IrregularOps, append_aligned

aten = torch.ops.aten


class WeightShards(NamedTuple):
    """How a trace's arguments are `stored` on the tensor axis, and where a sharded weight's `features` are needed."""

    group: Group
    stored: Mapping[str, Shard]
    features: Mapping[str, Shard]
    may_stay: Collection[int]  # The outputs that need not be made whole.
    replicas: Collection[int] = ()  # The positions of the parameters that are not sharded.


def shard_features(joint: TraceCtx, given: WeightShards) -> TraceCtx:
    """Run each op on this rank's features, and add the sums and exchanges between them.

    h = mm(x, up)            h = mm(x, up_columns)
    y = mm(h, down)    ->    part = mm(h, down_rows)
    z = add(x, y)            y = wait(all_reduce_sum(part))
                             z = add(x, y)

    Gradients come out as their arguments are stored. Outputs are whole, apart from those in `may_stay` that a DTensor
    can hold as they are.
    """
    results, (forward, backward) = results_of(joint), halves(joint)
    stored = [given.stored.get(each.name, REPLICATE) for each in joint.args]
    needs: dict[str, list[Placement]] = defaultdict(list)
    for gradient, placement in zip(results["gradients"], stored, strict=False):
        if gradient is not None:
            needs[gradient.name].append(placement)
    own = _ByFeatures(joint, given, _wanted(backward, needs))
    args = [own.declare(each, given.stored[each.name]) if each.name in given.stored else each for each in joint.args]

    def local(values: Sequence[Any], placements: Sequence[Placement]) -> tuple[Any, ...]:
        return tuple(
            own.local(x, each) if isinstance(x, Tensor) else x for x, each in zip(values, placements, strict=False)
        )

    for op in forward:
        own.place(op)
    placements = [own.as_output(x) if at in given.may_stay else REPLICATE for at, x in enumerate(results["outputs"])]
    outputs = local(results["outputs"], placements)
    for op in backward:
        if op.sym is take.symbol:
            own.begin(op)
            incoming = (x if x is None else own.declare(x, each) for x, each in zip(op.output, placements, strict=True))
            own.ops.append(op.from_bsym(output=tuple(incoming)))
        else:
            own.place(op)
        for each in (each for each in op.flat_proxy_outs if each.name in needs):
            local([each] * len(needs[each.name]), needs[each.name])
    gradients, written = local(results["gradients"], stored), local(results["written"], [REPLICATE] * len(stored))
    results = {"outputs": outputs, "gradients": gradients, "written": written}
    return rewritten(joint, needed_for(results, own.all_ops()), args=args, results=results)


def _wanted(backward: Sequence[BoundSymbol], needs: Mapping[str, Sequence[Placement]]) -> dict[str, Placement]:
    """The shards in which to compute weights' gradients, from their matmul on, even if its inputs are replicated."""
    wanted: dict[str, Placement] = {name: each[0] for name, each in needs.items() if isinstance(each[0], Shard)}
    for op in reversed(backward):
        name = next((each.name for each in op.flat_proxy_outs if each.name in wanted), None)
        if name and (_is_cheap(op) or kind_of(op) is aten.add) and (found := strategy_giving(op, name, wanted[name])):
            for each, placement in zip(tensors_of(op), found.operands, strict=True):
                if isinstance(placement, Shard):
                    wanted.setdefault(each.name, placement)
    return wanted


def _is_cheap(op: BoundSymbol) -> bool:
    is_cheap = Tag.VIEW in op.tags or kind_of(op) is aten._to_copy or has(op, Trait.METADATA_ONLY)
    return is_cheap and len(tensors_of(op)) == 1 and not must_run(op)


class _ByFeatures(DistributedPartitioner):
    """The partitioner that propagates the weights' shards to the features of the activations."""

    def __init__(self, joint: TraceCtx, given: WeightShards, wanted: Mapping[str, Placement]) -> None:
        super().__init__(joint, given.group)
        self._wanted, self._features, self._irregular = wanted, dict(given.features), IrregularOps(self, wanted)

    def repeats(self, op: BoundSymbol, tensor: Tensor, strategy: Strategy) -> bool:
        """Whether `op` is cheap enough to run again, as a view or a cast is.

        A view is taken anew from its base, so that all views of a tensor share one collective.
        """
        return _is_cheap(op)

    def append(self, op: BoundSymbol, strategy: Strategy) -> None:
        """Add an op that has been localized, and pad a grouped matmul's shards if its kernel needs that."""
        if not (kind_of(op) is aten._grouped_mm and append_aligned(self, op, strategy)):
            super().append(op, strategy)

    def choose(self, op: BoundSymbol, placements: Sequence[Placement]) -> None:
        """Emit `op` unchanged if nothing about it is sharded, or else under the best strategy that it has."""
        is_whole = all(self.made_in(each) is REPLICATE for each in tensors_of(op))
        if is_whole and not any(each.name in self._wanted for each in op.flat_proxy_outs):
            self.ops.append(op)
        elif not self._irregular.place(op):
            strategy = next(filter(None, self._strategies(op, placements)), None) or uniform(op, REPLICATE)
            self.run(op, strategy)
            self._follow_features(op, strategy)

    def as_output(self, output: Tensor) -> Placement:
        """The placement in which to return an output: its shard if DTensor can express that, or else `REPLICATE`."""
        shard = self.placement_of(output)
        if not isinstance(shard, Shard) or not isinstance(size := output.sizes[shard.dim], int):
            return REPLICATE
        return shard if shard.reaches(self.ranks) and shard == chunked(shard.dim, size, self.ranks) else REPLICATE

    def _strategies(self, op: BoundSymbol, placements: Sequence[Placement]) -> Iterator[Strategy | None]:
        """The candidate strategies for `op`, the best first. One that does not exist is None."""
        for each in op.flat_proxy_outs:
            if each.name in self._wanted:
                yield strategy_giving(op, each.name, self._wanted[each.name])
        if keeps_partial(op, placements):
            yield uniform(op, PARTIAL)
        # In a matmul the weight stays where it is stored. Elsewhere it is the smaller operand, and so the one to move.
        operands, is_matmul = tensors_of(op), _is_matmul(op)
        shards = [(at, each) for at, each in enumerate(placements) if isinstance(each, Shard)]
        shards.sort(key=lambda each: ((operands[each[0]].name in self._features) != is_matmul, -operands[each[0]].ndim))
        yield from (strategy_for(op, *each) for each in shards)

    def _follow_features(self, op: BoundSymbol, strategy: Strategy) -> None:
        """Direct the result of a matmul by a sharded weight to the ranks that need those features."""
        for weight, stored in zip(tensors_of(op), strategy.operands, strict=True):
            if (
                weight.name not in self._features
                or not isinstance(stored, Shard)
                or stored != self.placement_of(weight)
            ):
                continue
            for result, shard in zip(op.flat_proxy_outs, strategy.results, strict=True):
                if not isinstance(shard, Shard) or (shard[1:], shard.inner(result)) != (
                    stored[1:],
                    stored.inner(weight),
                ):
                    continue
                if _is_cheap(op):
                    self._features[result.name] = self._features[weight.name]
                elif _is_matmul(op) and result.name not in self._wanted:
                    self.placements[result.name] = self._features[weight.name]._replace(dim=shard.dim)


def _is_matmul(op: BoundSymbol) -> bool:
    return (rule := rule_of(op)) is not None and rule.is_matmul
