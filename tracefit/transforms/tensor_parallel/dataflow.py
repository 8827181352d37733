"""Following each projection's output features through a forward trace, to the projections that take them in.

A matmul of a replicated tensor and a weight is a column (a column-parallel layer): its features get new labels.
Features that an op needs together, as attention does a head's or a norm all of them, are united into a group. A matmul
that sums over labelled features is a row (a row-parallel layer).
"""

import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum

import numpy
import torch
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from tracefit.executors.rules.base import Factors, ShardingRule, Trait, arguments_of, has, kind_of, tensors_of
from tracefit.executors.rules.sharding import GROUP_ENDS, dims_of, rule_of
from tracefit.ir import Tag, Tensor, ops_of
from tracefit.transforms.tensor_parallel.features import Features, Labels, compact, reshaped_labels, varying, widened

aten = torch.ops.aten


class Role(Enum):
    """The part that a weight plays in tensor parallelism. Each value is the words that reports use for it."""

    ROW = "as a row"
    COLUMN = "as a column"
    TABLE = "by vocabulary"
    BIAS = "with its column"
    SCALE = "with its features"


@dataclass(frozen=True)
class Use:
    """How a weight could be sharded: in this role and along `dim`, whose indices have these labels."""

    role: Role
    dim: int
    labels: Labels


@dataclass(frozen=True)
class Stop:
    """An op at which sharding must end, because it needs so many features together that too few groups are left.

    `label` is one of those features, and `groups` the number of groups, which is less than that of the ranks.
    """

    label: int
    groups: int
    op: BoundSymbol
    is_low_rank: bool = False


@dataclass(frozen=True)
class _View:
    """A weight, or a view or cast of one."""

    weight: str
    dims: tuple[int | None, ...]  # The weight's dimension that each of its own is.


class Dataflow:
    """Labels the features of a forward trace. `uses` then says how each weight could be sharded, and `stops` why not.

    `weights` gives the parameters' names by trace argument, `asked` is the user's plan by parameter, and the `banned`
    weights must not become columns.
    """

    def __init__(
        self,
        forward: TraceCtx,
        weights: Mapping[str, str],
        ranks: int,
        asked: Mapping[str, str],
        banned: Collection[str],
    ) -> None:
        self.features = Features()
        self.uses: dict[str, Use] = {}
        self.stops: list[Stop] = []
        self.multiplied: set[str] = set()
        self._ranks, self._asked, self._banned = ranks, asked, banned
        self._labels: dict[str, Labels] = {}
        self._untouched: set[str] = set()  # The results of columns, and their views.
        self._views = {x.name: _View(weights[x.name], tuple(range(x.ndim))) for x in forward.args if x.name in weights}
        for op in ops_of(forward):
            if any(each.name in self._labels or each.name in self._views for each in op.flat_proxy_args):
                self._visit(op)

    def _visit(self, op: BoundSymbol) -> None:
        operands, rule, kind = tensors_of(op), rule_of(op), kind_of(op)
        if has(op, Trait.METADATA_ONLY) or not all(
            math.prod(each.shape) for each in op.flat_proxy_outs if hasattr(each, "shape")
        ):
            return
        is_copy = Tag.VIEW in op.tags or kind in (aten._to_copy, aten.clone)
        if is_copy and operands[0].name in self._views:
            return self._follow_weight(op, rule)
        if is_copy and operands[0].name in self._untouched:
            self._untouched.update(each.name for each in op.flat_proxy_outs)
        labels = [self._current(each, op) for each in operands]
        if kind is aten.embedding and operands[0].name in self._views:
            return self._look_up(op, self._views[operands[0].name])
        if rule is not None and rule.is_matmul and self._project(op, rule, labels):
            return
        if all(each is None for each in labels) or self._rearrange(op, labels):
            return
        # A vocabulary needs no more than a sum over the ranks, and a few features picked out can be sent to all.
        if kind is aten._log_softmax or (kind is aten.index and op.output.example_bytes < operands[0].example_bytes):
            return
        if has(op, Trait.ATTENTION) and rule is None:  # With dropout.
            heads = [tuple("head" if dim == 1 else None for dim in range(each.ndim)) for each in operands]
            rule = ShardingRule(heads, heads[:1])
        elif kind is aten.native_dropout:
            rule = ShardingRule([tuple(range(operands[0].ndim))], [tuple(range(operands[0].ndim))])
        self._combine(op, rule or ShardingRule([(None,) * each.ndim for each in operands], []), labels)

    def _current(self, tensor: Tensor, op: BoundSymbol) -> Labels | None:
        labels = self._labels.get(tensor.name)
        return None if labels is None else self._if_enough(compact(self.features.groups(labels)), op)

    def _if_enough(self, labels: Labels, op: BoundSymbol) -> Labels | None:
        if (groups := len(numpy.unique(labels))) >= self._ranks:
            return labels
        self.stops.append(Stop(int(labels.flat[0]), groups, op))
        return None

    def _follow_weight(self, op: BoundSymbol, rule: ShardingRule | None) -> None:
        source = op.args[0]
        view = self._views[source.name]
        for index, result in enumerate(op.flat_proxy_outs):
            places: Sequence[Factors | None]
            if has(op, Trait.RESHAPE):
                places = [tuple(math.prod(each.shape[:dim]) for dim in range(each.ndim)) for each in (source, result)]
            else:
                places = [rule.operands[0], rule.results[index]] if rule else [(), None]
            known = dict(zip(zip(places[0] or (), source.shape, strict=False), view.dims, strict=False))
            pairs = zip(places[1] or (None,) * result.ndim, result.shape, strict=True)
            dims = tuple(None if place is None else known.get((place, size)) for place, size in pairs)
            self._views[result.name] = _View(view.weight, dims)

    def _use(self, view: _View, role: Role, dim: int, labels: Labels | None, size: int) -> Labels | None:
        """Record that a weight is used along `dim`. Return its labels there, or None if it cannot be sharded so.

        The first use of a weight decides. A later use of the same dimension shares its features.
        """
        if (own := view.dims[dim]) is None or self._asked.get(view.weight) == "replicate":
            return None
        if view.weight not in self.uses:
            self.uses[view.weight] = Use(role, own, self.features.new(size) if labels is None else labels.ravel())
        if (use := self.uses[view.weight]).dim != own:
            return None
        if labels is not None:
            self.features.unite(use.labels, labels.ravel())
        return use.labels

    def _look_up(self, op: BoundSymbol, view: _View) -> None:
        self.multiplied.add(view.weight)
        if self._asked.get(view.weight) != "column":
            self._use(view, Role.TABLE, 0, None, op.args[0].shape[0])
        elif (labels := self._use(view, Role.COLUMN, 1, None, op.args[0].shape[1])) is not None:
            self._labels[op.output.name] = labels.reshape(*[1] * (op.output.ndim - 1), -1)

    def _project(self, op: BoundSymbol, rule: ShardingRule, labels: Sequence[Labels | None]) -> bool:
        """Record `op` as a column or a row if it is a matmul of a tensor and a weight. Return whether it is one."""
        operands, result = tensors_of(op), rule.results[0] or ()
        pair = [index for index, factors in enumerate(rule.operands) if set(factors) - {None, GROUP_ENDS, *result}]
        if len(pair) != 2 or sum(operands[index].name in self._views for index in pair) != 1:
            return False
        given, at = sorted(pair, key=lambda index: operands[index].name in self._views)
        view, own, shape = self._views[operands[at].name], rule.operands[at], operands[at].shape
        summed = next(dim for dim, factor in enumerate(own) if factor not in (None, *result))
        free = next(dim for dim, factor in enumerate(own) if factor not in (None, *rule.operands[given]))
        asked, incoming = self._asked.get(view.weight), labels[given]
        self.multiplied.add(view.weight)

        is_row = incoming is not None and [rule.operands[given][dim] for dim in varying(incoming)] == [own[summed]]
        if is_row and not asked and operands[given].name in self._untouched and shape[summed] < shape[free]:
            # The two halves of a low-rank matrix. Splitting the narrow middle would cost an all-reduce and save little.
            assert incoming is not None
            self.stops.append(Stop(int(self.features.unite_along(incoming, varying(incoming)).flat[0]), 1, op, True))
            is_row, incoming = False, None
        if asked == "row" or (is_row and asked != "column"):
            self._use(view, Role.ROW, summed, incoming if is_row else None, shape[summed])
            return True
        if (incoming is not None and not asked) or view.weight in self._banned:
            return False
        if (made := self._use(view, Role.COLUMN, free, None, shape[free])) is not None:
            self._labels[op.output.name] = made.reshape([-1 if factor == own[free] else 1 for factor in result])
            self._untouched.add(op.output.name)
            self._bind_others(op, rule, {own[free]: made}, Role.BIAS, pair)
        return True

    def _bind_others(
        self,
        op: BoundSymbol,
        rule: ShardingRule,
        along: Mapping[Hashable, Labels],
        role: Role,
        apart_from: Collection[int] = (),
    ) -> None:
        for index, (tensor, factors) in enumerate(zip(tensors_of(op), rule.operands, strict=True)):
            for dim, factor in enumerate(factors):
                is_weight = index not in apart_from and tensor.name in self._views
                if is_weight and factor in along and along[factor].size == tensor.shape[dim]:
                    self._use(self._views[tensor.name], role, dim, along[factor], tensor.shape[dim])

    def _rearrange(self, op: BoundSymbol, labels: Sequence[Labels | None]) -> bool:
        """Pass the labels through a reshape, slice or concatenation. Return whether `op` was handled as one.

        Ops that only move features about keep them apart.
        """
        kind, first, source = kind_of(op), labels[0], tensors_of(op)[0]
        if has(op, Trait.RESHAPE) and first is not None:
            self._labels[op.output.name] = reshaped_labels(first, source.shape, op.output.shape)
            return True
        if kind not in (aten.slice, aten.split, aten.split_with_sizes, aten.select, aten.unbind, aten.cat):
            return False
        (dim,), arguments = dims_of(op), arguments_of(op)
        present = [each for each in labels if each is not None]
        if len(present) < len(labels) or all(each.shape[dim] == 1 for each in present):
            return False
        parts = [widened(each, dim, x.shape[dim]) for each, x in zip(present, tensors_of(op), strict=True)]
        if kind is aten.cat:
            others = numpy.broadcast_shapes(*(each.take([0], dim).shape for each in parts))
            parts = [numpy.broadcast_to(x, (*others[:dim], x.shape[dim], *others[dim + 1 :])) for x in parts]
            results = [numpy.concatenate(parts, dim)]
        elif kind in (aten.select, aten.unbind):
            results = [parts[0].take(x, dim) for x in ([op.args[2]] if kind is aten.select else range(len(op.output)))]
        elif kind is aten.slice:
            results = [parts[0][(slice(None),) * dim + (slice(*map(arguments.get, ("start", "end", "step"))),)]]
        else:
            results = numpy.split(parts[0], numpy.cumsum([each.shape[dim] for each in op.output])[:-1], dim)
        self._labels.update((x.name, compact(each)) for x, each in zip(op.flat_proxy_outs, results, strict=True))
        return True

    def _combine(self, op: BoundSymbol, rule: ShardingRule, labels: Sequence[Labels | None]) -> None:
        """Unite the features that `op` needs together, and label its results.

        Features stay apart only along the factors that the result and all labelled operands have.
        """
        result = (rule.results[0] if rule.results else None) or ()
        live = {index: each for index, each in enumerate(labels) if each is not None}
        kept = set(result) - {None}

        def restrict(index: int, factors: Collection[Hashable]) -> None:
            dims = [dim for dim, factor in enumerate(rule.operands[index]) if factor not in factors]
            if (left := self._if_enough(self.features.unite_along(live.pop(index), dims), op)) is not None:
                live[index] = left

        for index in list(live):
            restrict(index, kept)
        for index in sorted(live, reverse=True):  # If one of them must become whole, it is the last: the values.
            restrict(index, kept.intersection(*(rule.operands[each] for each in live)))
        united = None
        for index, each in live.items():
            each = _arranged(each, rule.operands[index], result)
            for dim in varying(each):  # A key head stands for all of its query heads.
                each = widened(each, dim, op.flat_proxy_outs[0].shape[dim])
            united = each if united is None else self.features.unite(united, each)
        if united is None:
            return
        for tensor, factors in zip(op.flat_proxy_outs, rule.results, strict=False):
            if factors is not None and {result[dim] for dim in varying(united)} <= set(factors):
                self._labels[tensor.name] = _arranged(united, result, factors)
        if len(dims := varying(united)) == 1:
            self._bind_others(op, rule, {result[dims[0]]: united}, Role.SCALE)


def _arranged(labels: Labels, old: Factors, new: Factors) -> Labels:
    """The labels with each varying dimension moved to where `new` has the factor that it has in `old`."""
    dims = sorted(varying(labels), key=lambda dim: new.index(old[dim]))
    sizes = {new.index(old[dim]): labels.shape[dim] for dim in dims}
    order = [*dims, *(dim for dim in range(labels.ndim) if dim not in dims)]
    return labels.transpose(order).reshape([sizes.get(dim, 1) for dim in range(len(new))])
