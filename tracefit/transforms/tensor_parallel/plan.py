"""Deciding, from the dataflow, along which dimension each weight is split and which rank computes each feature."""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase

import numpy
import torch
from thunder.core.trace import TraceCtx
from torch import nn

from tracefit.errors import TracefitError, listing
from tracefit.executors.rules.base import Trait, has, kind_of, tensors_of
from tracefit.ir import origin_of
from tracefit.mesh.shards import rows_by_rank
from tracefit.transforms.spmd.placement import Shard, chunked
from tracefit.transforms.tensor_parallel.dataflow import Dataflow, Role, Stop, Use
from tracefit.transforms.tensor_parallel.features import Labels

# A weight that needs a collective of its own is split if it has this share of the model, or this many elements.
_SHARE, _ELEMENTS = 0.01, 2**20


@dataclass(frozen=True)
class Placed:
    """The decision for one weight: it is stored in even chunks along `dim`, or replicated if that is None.

    `features` says which rank needs each of its features, so that no head is split. `note` explains the decision.
    """

    note: str
    dim: int | None = None
    features: Shard | None = None


def asked_for(model: nn.Module, plan: Mapping[str, str]) -> dict[str, str]:
    """Resolve the user's `plan` of globs to "column", "row" or "replicate" by parameter name.

    A glob names parameters, or the modules that hold them, and a later one overrides an earlier.
    """
    first_names = {id(each): name for name, each in model.named_parameters()}
    named = dict(model.named_parameters(remove_duplicate=False))
    asked: dict[str, str] = {}
    for glob, strategy in plan.items():
        found = [x for name, x in named.items() if fnmatchcase(name, glob) or fnmatchcase(name, f"{glob}.*")]
        if not found:
            close = [name for name in named if fnmatchcase(name, f"*{glob}*")] or difflib.get_close_matches(glob, named)
            raise TracefitError(
                f"The plan's {glob!r} matches no module or parameter. "
                f"A glob must match a whole name, such as {listing(close or named, 3)}."
            )
        found = [each for each in found if strategy == "replicate" or each.dim() > 1]
        if not found:
            raise TracefitError(f"The plan's {glob!r} selects no matrix, so it has no {strategy}s. Leave it out.")
        asked |= {first_names[id(each)]: strategy for each in found}
    return asked


def plan_weights(
    forward: TraceCtx, weights: Mapping[str, str], model: nn.Module, ranks: int, asked: Mapping[str, str]
) -> dict[str, Placed]:
    """Decide how each of the model's parameters is sharded, by name. It is an error if none can be.

    `weights` gives the parameters' names by trace argument, and `asked` is the result of `asked_for`.
    """
    banned: dict[str, Placed] = {}
    while True:
        assignment = _Assignment(Dataflow(forward, weights, ranks, asked, banned), model, ranks, asked)
        # A column that turns out whole, as one into a normalised stream does, has made false rows of later columns.
        if not (misleading := assignment.misleading()):
            break
        banned |= misleading
    plan = assignment.plan()
    plan |= {name: each for name, each in banned.items() if plan[name].dim is None}
    if all(each.dim is None for each in plan.values()):
        reasons = [f"{name} stays {plan[name].note}" for name, each in model.named_parameters() if each.dim() > 1]
        raise TracefitError(
            f"TensorParallel finds nothing to split over {ranks} ranks in {type(model).__name__}: "
            f"{listing(reasons, 2) or 'it has no matrix'}. Use FSDP instead, or name layers in `plan`."
        )
    return plan


class _Assignment:
    """Assigns the groups of features that a `Dataflow` has found to ranks, and so decides on each weight."""

    def __init__(self, flow: Dataflow, model: nn.Module, ranks: int, asked: Mapping[str, str]) -> None:
        self._flow, self._ranks, self._asked = flow, ranks, asked
        self._parameters = dict(model.named_parameters())
        self._large = min(_ELEMENTS, _SHARE * sum(each.numel() for each in self._parameters.values()))
        self._groups = {name: flow.features.groups(use.labels) for name, use in flow.uses.items()}
        self._owners = numpy.full(flow.features.count, -1, numpy.int16)
        self._in_row = numpy.zeros(flow.features.count, bool)
        for name, use in flow.uses.items():
            self._in_row[self._groups[name]] |= use.role is Role.ROW
        self._stops: dict[int, Stop] = {}
        for stop in flow.stops:
            self._stops.setdefault(int(flow.features.groups(numpy.array([stop.label]))[0]), stop)

    def misleading(self) -> dict[str, Placed]:
        """The columns that must stay replicated, but whose features have made later layers look like rows."""
        return {
            name: self._too_few(name)
            for name, use in self._flow.uses.items()
            if use.role is Role.COLUMN and name not in self._asked and self._in_row[self._groups[name]].any()
            if len(numpy.unique(self._groups[name])) < self._ranks
        }

    def plan(self) -> dict[str, Placed]:
        """The decision for every parameter.

        Rows are placed first, as their features are exactly those that the ranks compute separately.
        """
        uses = self._flow.uses
        order = list(Role)
        plan = {name: self._place(name, uses[name]) for name in sorted(uses, key=lambda x: order.index(uses[x].role))}
        return {name: plan.get(name) or self._unused(name) for name in self._parameters}

    def _unused(self, name: str) -> Placed:
        if self._asked.get(name) == "replicate":
            return Placed("whole, as the plan asks")
        if name in self._asked:
            raise TracefitError(
                f"The plan asks to split {name}, but the example inputs never multiply by it or look it up. "
                "Leave it out of the plan, or give inputs that use it."
            )
        if name in self._flow.multiplied:
            return Placed("whole, because all of it is applied to each head or part")
        is_matrix = self._parameters[name].dim() > 1
        return Placed("whole, because the example inputs use it in no matmul" if is_matrix else "whole")

    def _place(self, name: str, use: Use) -> Placed:
        groups, ranks, is_asked = self._groups[name], self._ranks, name in self._asked
        if not all(rows_by_rank(len(groups), ranks)):
            if is_asked:
                raise TracefitError(
                    f"The plan asks to split {name}, but its {len(groups)} features leave some of the {ranks} ranks "
                    'none. Give it "replicate".'
                )
            return Placed(f"whole, because its {len(groups)} features would leave a rank none")
        stored = chunked(use.dim, len(groups), ranks)
        if len(numpy.unique(groups)) < ranks and use.role is not Role.TABLE:
            if not is_asked:
                return self._too_few(name)
            self._check_no_head_is_split(name, use)
            return Placed(f"{use.role.value}, by the plan", use.dim, stored)
        is_paired = use.role is Role.ROW or self._in_row[groups].any()
        if use.role in (Role.BIAS, Role.SCALE):
            if (self._owners[groups] < 0).any():
                return Placed("whole, like its features")
        elif not (is_paired or is_asked or self._parameters[name].numel() >= self._large):
            return Placed("whole, because it is too small to pay for a collective of its own")
        features = Shard.of(use.dim, self._assign(groups, stored))
        if not features.reaches(ranks):
            features = stored
        if use.role is Role.SCALE and features != stored:
            return Placed("whole, because that is cheaper than sending it to its features")
        moved = ", and its features are sent on to the ranks that need them" * (features != stored)
        return Placed(use.role.value + ", by the plan" * is_asked + moved, use.dim, features)

    def _assign(self, groups: Labels, stored: Shard) -> Labels:
        distinct, firsts = numpy.unique(groups, return_index=True)
        free = self._owners[distinct] < 0
        if free.all() and len(distinct) >= self._ranks:
            counts = rows_by_rank(len(distinct), self._ranks)
            if not all(counts):
                counts = [len(part) for part in numpy.array_split(distinct, self._ranks)]
            self._owners[distinct[firsts.argsort()]] = numpy.repeat(numpy.arange(self._ranks), counts)
        else:
            self._owners[distinct[free]] = stored.owners(len(groups))[firsts[free]]
        return self._owners[groups]

    def _stop_of(self, name: str) -> Stop | None:
        return next((self._stops[x] for x in numpy.unique(self._groups[name]).tolist() if x in self._stops), None)

    def _too_few(self, name: str) -> Placed:
        stop, count = self._stop_of(name), len(numpy.unique(self._groups[name]))
        if stop is None:
            return Placed(f"whole, because its features form only {count} groups")
        if stop.is_low_rank:
            return Placed("whole, because it is the narrow half of a low-rank pair of matmuls")
        where = f"{stop.op.sym.name.removeprefix('aten_').lstrip('_')} in {origin_of(stop.op).module or 'the model'}"
        if _is_about_heads(stop):
            return Placed(f"whole, because it has {count} head{'s' * (count > 1)} for {self._ranks} ranks ({where})")
        return Placed(f"whole, because {where} needs its features together")

    def _check_no_head_is_split(self, name: str, use: Use) -> None:
        if use.role is Role.COLUMN and (stop := self._stop_of(name)) and _is_about_heads(stop):
            raise TracefitError(
                f"The plan would split a head of {name}, which has {stop.groups} for {self._ranks} ranks. "
                'Leave it out of the plan, or give it "replicate".'
            )


def _is_about_heads(stop: Stop) -> bool:
    """Whether sharding ended for lack of heads: in attention, or in a norm of each head on the way there."""
    shape = tensors_of(stop.op)[0].shape
    is_attention = has(stop.op, Trait.ATTENTION) or kind_of(stop.op) is torch.ops.aten.bmm
    return is_attention or (len(shape) > 3 and stop.groups in shape[1:-1])
