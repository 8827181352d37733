"""Finding the sequence: among the dimensions of a projection's rows, the one that an op mixes first."""

import itertools
from collections.abc import Collection, Sequence

import torch
from thunder.core.symbol import BoundSymbol

from tracefit.executors.rules.base import Trait, has, kind_of, rules_of, tensors_of
from tracefit.executors.rules.dimensions import GROUP_ENDS
from tracefit.ir import Random, Tensor, producers, tag_of
from tracefit.mesh.placement import PARTIAL
from tracefit.transforms.context.ways import Dealt, Way, results_in, way_for
from tracefit.transforms.tiles.cuts import rule_for

aten = torch.ops.aten


class Sequences:
    """`forward` has a trace's forward ops. `any_found` counts one that is too short to deal out, from two tokens on."""

    def __init__(self, forward: Sequence[BoundSymbol], weights: Collection[str], ranks: int) -> None:
        self._ops, self._weights, self._ranks = forward, weights, ranks
        self._makers, self._position = producers(forward), {id(op): at for at, op in enumerate(forward)}
        self.any_found = False

    def is_long(self, dealt: Dealt) -> bool:
        return not isinstance(dealt.axis.size, int) or dealt.axis.size >= self._ranks

    def rows_of(self, op: BoundSymbol) -> Tensor | None:
        """If it multiplies them by a weight."""
        matrices = [each for each in tensors_of(op) if each.ndim > 1]
        if not (rules_of(op).has_workspace and any(each.name in self._weights for each in matrices)):
            return None
        return next((each for each in matrices if each.name not in self._weights), None)

    def way_to_start(self, op: BoundSymbol) -> Way | None:
        """For a projection whose rows are whole."""
        if (rows := self.rows_of(op)) is None:
            return None
        is_grouped = rules_of(op).rows and (rule := rule_for(op)) and (GROUP_ENDS,) in rule.operands
        dealt = Dealt.along(rows, 0) if is_grouped else self._sequence_in(rows)
        way = dealt and self.is_long(dealt) and way_for(op, [*map(id, tensors_of(op))].index(id(rows)), dealt)
        return way if way and isinstance(way.results[0], Dealt) else None

    def _sequence_in(self, rows: Tensor) -> Dealt | None:
        """Rows that were flattened get their dimensions back first."""
        source, moves = rows, list[BoundSymbol]()
        while source.ndim == 2 and (op := self._makers.get(source.name)) and _only_moves(op):
            source, moves = op.args[0], [op, *moves]
        source, moves = (source, moves) if source.ndim > 2 and source.sizes[-1] == rows.sizes[-1] else (rows, [])
        dealt = self._first_mixed(source)
        for op in moves:
            way = dealt and way_for(op, 0, dealt)
            dealt = way.results[0] if way and isinstance(way.results[0], Dealt) else None
        self.any_found |= dealt is not None
        return dealt

    def _first_mixed(self, tensor: Tensor) -> Dealt | None:
        """By default the last before the features. Without that, only attention tells a sequence from a batch."""
        dims = [dim for dim in reversed(range(tensor.ndim - 1)) if tensor.shape[dim] > 1]
        followed = {dim: {tensor.name: Dealt.along(tensor, dim)} for dim in dims}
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


def _mixes(op: BoundSymbol, followed: dict[str, Dealt]) -> bool:
    """If not, its results are `followed` too."""
    given = [(at, followed[each.name]) for at, each in enumerate(tensors_of(op)) if each.name in followed]
    if not given or has(op, Trait.BLIND):
        return False
    if has(op, Trait.ATTENTION) or tag_of(op, Random) is not None:
        followed[op.flat_proxy_outs[0].name] = given[0][1]
        return has(op, Trait.ATTENTION) and any(dealt.dim == 2 for _, dealt in given)
    way, *others = (way_for(op, *each) for each in given)
    if way is None or PARTIAL in way.results or any(each != way for each in others):
        return True
    followed.update((x.name, each) for x, each in zip(results_in(op), way.results, strict=True) if type(each) is Dealt)
    return False
