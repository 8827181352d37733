"""Finding the sequence: among the dimensions of a projection's rows, the one that an op mixes first."""

import itertools
from collections.abc import Collection, Sequence

import torch
from thunder.core.symbol import BoundSymbol

from tracefit.errors import listing, printable
from tracefit.executors.rules.base import Trait, has, kind_of, name_of, rules_of, tensors_of
from tracefit.executors.rules.sharding import GROUP_ENDS, rule_of
from tracefit.ir import Random, Tensor, origin_of, producers, tag_of
from tracefit.transforms.spmd.placement import PARTIAL, Shard
from tracefit.transforms.spmd.strategy import Strategy, results_in, strategy_for

aten = torch.ops.aten


class Sequences:
    """Finds the sequence dimension in the inputs of the linear layers among a trace's `forward` ops.

    `any_found` says whether there was one. A sequence that is too short to shard counts too, from two tokens on.
    """

    def __init__(self, forward: Sequence[BoundSymbol], weights: Collection[str], ranks: int) -> None:
        self._ops, self._weights, self._ranks = forward, weights, ranks
        self._makers, self._position = producers(forward), {id(op): at for at, op in enumerate(forward)}
        self.any_found = False

    def is_long(self, shard: Shard) -> bool:
        """Whether the shard's axis is symbolic, or has at least one token for each rank."""
        return not isinstance(shard.axis.size, int) or shard.axis.size >= self._ranks

    def _rows_of(self, op: BoundSymbol) -> Tensor | None:
        """The activation that `op` multiplies by a weight, or None if it is not such an op."""
        matrices = [each for each in tensors_of(op) if each.ndim > 1]
        if not (rules_of(op).has_workspace and any(each.name in self._weights for each in matrices)):
            return None
        return next((each for each in matrices if each.name not in self._weights), None)

    def first_strategy(self, op: BoundSymbol) -> Strategy | None:
        """The strategy that shards a projection's replicated input along the sequence, or None if there is none."""
        if (rows := self._rows_of(op)) is None:
            return None
        is_grouped = (rule := rule_of(op)) and (GROUP_ENDS,) in rule.operands
        shard = Shard.along(rows, 0) if is_grouped else self._sequence_in(rows)
        strategy = shard and self.is_long(shard) and strategy_for(op, [*map(id, tensors_of(op))].index(id(rows)), shard)
        return strategy if strategy and isinstance(strategy.results[0], Shard) else None

    def why_none(self, inputs: Sequence[str]) -> str:
        """The message for a call with these inputs in which no sequence was found."""
        reason = "No linear layer takes them"
        if op := next((op for op in self._ops if self._rows_of(op) is not None), None):
            where, shape = printable(origin_of(op).module or "the model"), getattr(self._rows_of(op), "shape", ())
            reason = f"The first matmul with a weight, {name_of(op)} in {where}, takes a batch of {[*shape]}"
        return (
            f"ContextParallel finds no sequence to split in {listing(inputs, 3) or 'this call'}. {reason}. It needs "
            "one that takes [batch, tokens, features]. To split a batch, give each rank its own, and use FSDP() alone."
        )

    def _sequence_in(self, rows: Tensor) -> Shard | None:
        """The shard of a projection's input along its sequence. Flattened rows are first traced to their source."""
        source, moves = rows, list[BoundSymbol]()
        while source.ndim == 2 and (op := self._makers.get(source.name)) and _only_moves(op):
            source, moves = op.args[0], [op, *moves]
        source, moves = (source, moves) if source.ndim > 2 and source.sizes[-1] == rows.sizes[-1] else (rows, [])
        shard = self._first_mixed(source)
        for op in moves:
            strategy = shard and strategy_for(op, 0, shard)
            shard = strategy.results[0] if strategy and isinstance(strategy.results[0], Shard) else None
        self.any_found |= shard is not None
        return shard

    def _first_mixed(self, tensor: Tensor) -> Shard | None:
        """The shard along the dimension that a later op mixes first, by default the last before the features.

        Without such a default, only attention tells a sequence from a batch.
        """
        dims = [dim for dim in reversed(range(tensor.ndim - 1)) if tensor.shape[dim] > 1]
        followed = {dim: {tensor.name: Shard.along(tensor, dim)} for dim in dims}
        has_default = tensor.ndim > 2 and tensor.ndim - 2 in dims
        start = self._position[id(maker)] + 1 if (maker := self._makers.get(tensor.name)) else 0
        for op in itertools.islice(self._ops, start, None) if len(dims) > has_default else ():
            if (mixed := next((dim for dim in dims if _mixes(op, followed[dim])), None)) is not None:
                is_attention = has(op, Trait.ATTENTION) or kind_of(op) in (aten.bmm, aten.baddbmm)
                return followed[mixed][tensor.name] if has_default or is_attention else None
        return followed[dims[0]][tensor.name] if has_default else None


def _only_moves(op: BoundSymbol) -> bool:
    is_move = has(op, Trait.RESHAPE) or kind_of(op) in (aten.permute, aten.clone, aten._to_copy)
    return is_move and isinstance(op.args[0], Tensor)


def _mixes(op: BoundSymbol, followed: dict[str, Shard]) -> bool:
    """Whether `op` mixes the shards of the `followed` tensors. If not, its results are added to `followed`."""
    given = [(at, followed[each.name]) for at, each in enumerate(tensors_of(op)) if each.name in followed]
    if not given or has(op, Trait.METADATA_ONLY):
        return False
    if has(op, Trait.ATTENTION) or tag_of(op, Random) is not None:
        followed[op.flat_proxy_outs[0].name] = given[0][1]
        return has(op, Trait.ATTENTION) and any(shard.dim == 2 for _, shard in given)
    strategy, *others = (strategy_for(op, *each) for each in given)
    if strategy is None or PARTIAL in strategy.results or any(each != strategy for each in others):
        return True
    followed.update(
        (x.name, each) for x, each in zip(results_in(op), strategy.results, strict=True) if type(each) is Shard
    )
    return False
