"""Given how one of an op's tensors is dealt out among the ranks, how all the others must be."""

import functools
import math
from collections.abc import Collection, Sequence
from enum import Enum
from typing import NamedTuple, TypeAlias

import torch
from thunder.core.symbol import BoundSymbol

from tracefit.executors.rules.base import Dimensions, Trait, arguments_of, has, kind_of, rules_of, tensors_of
from tracefit.executors.rules.dimensions import GROUP_ENDS, has_constant_tensor
from tracefit.ir import Random, Size, Tag, Tensor, normal, tag_of
from tracefit.mesh.placement import PARTIAL, WHOLE, Spread, quotient
from tracefit.transforms.tiles.cuts import Length, rule_for

aten = torch.ops.aten
_LINEAR = aten.sum, aten.neg, aten.clone, aten.slice_backward, aten.select_backward, aten.cat, aten.stack


class Dealt(NamedTuple):
    """The dimension `dim` is the product of `outer`, the `axis` and a rest. Each rank has a stretch of the axis."""

    dim: int
    axis: Length
    outer: Size = 1

    @staticmethod
    def along(tensor: Tensor, dim: int) -> "Dealt":
        return Dealt(dim, Length(tensor.sizes[dim], tensor.shape[dim]))

    def inner(self, sizes: Sequence[Size]) -> Size | None:
        return quotient(sizes[self.dim], self.outer * self.axis.size)

    def is_all_of(self, tensor: Tensor) -> bool:
        return tensor.sizes[self.dim] == self.axis.size


class Ends(Enum):
    ENDS = "it says where groups of rows end, so each rank counts from its own first row"


Placement: TypeAlias = Dealt | Spread | Ends


class Way(NamedTuple):
    """Its `results` are for the op's tensors alone."""

    operands: Sequence[Placement]
    results: Sequence[Placement]


def results_in(op: BoundSymbol) -> list[Tensor]:
    return [each for each in op.flat_proxy_outs if isinstance(each, Tensor)]


def uniform(op: BoundSymbol, placement: Placement) -> Way:
    return Way([placement] * len(tensors_of(op)), [placement] * len(results_in(op)))


def copied_by(op: BoundSymbol) -> Tensor | None:
    """The operand that is all of its result: that of a slice of everything, or what is joined to an empty cache."""
    if kind_of(op) not in (aten.slice, aten.slice_backward, aten.cat) or has_constant_tensor(op):
        return None
    given = [each for each in tensors_of(op) if 0 not in each.sizes]
    is_same = len(given) == 1 and (given[0].sizes, given[0].torch_dtype) == (op.output.sizes, op.output.torch_dtype)
    return given[0] if is_same else None


@functools.lru_cache(maxsize=4096)
def _reshaped(dealt: Dealt, old: tuple[Size, ...], new: tuple[Size, ...]) -> Dealt | None:
    """None if the axis comes to lie in several dimensions, or if the sizes' expressions do not show where."""
    if (inner := dealt.inner(old)) is None or 0 in new or normal(math.prod(old) - math.prod(new)) != 0:
        return None
    before, after = math.prod(old[: dealt.dim]) * dealt.outer, inner * math.prod(old[dealt.dim + 1 :])
    for dim in range(len(new)):
        outer = quotient(before, math.prod(new[:dim]))
        if outer is not None and quotient(after, math.prod(new[dim + 1 :])) is not None:
            return Dealt(dim, dealt.axis, outer)
    return None


def _rule_for(op: BoundSymbol) -> Dimensions | None:
    if tag_of(op, Random) or has_constant_tensor(op) or len(results_in(op)) != len(op.flat_proxy_outs):
        return None
    return own(op) if (own := rules_of(op).tokens) else rule_for(op)


def way_for(op: BoundSymbol, position: int, dealt: Dealt) -> Way | None:
    """`position` counts through the operands and then the results. None if the op mixes what is dealt out."""
    operands, results = tensors_of(op), results_in(op)
    tensors, count = [*operands, *results], len(operands)
    if (source := copied_by(op)) is not None:
        return Way([dealt if each is source else WHOLE for each in operands], [dealt])
    if has(op, Trait.RESHAPE) and count:
        other = _reshaped(dealt, tensors[position].sizes, tensors[1 - position].sizes)
        return None if other is None else Way([other], [dealt]) if position else Way([dealt], [other])
    if (rule := _rule_for(op)) is None or (count, len(results)) != (len(rule.operands), len(rule.results)):
        return None
    factors = [*rule.operands, *rule.results]
    if (own := factors[position]) is None or (factor := own[dealt.dim]) in (None, GROUP_ENDS):
        return None
    placements: list[Placement] = []
    for at, (tensor, each) in enumerate(zip(tensors, factors, strict=True)):
        if each is not None and factor in each:
            if tensor.sizes[dim := each.index(factor)] != tensors[position].sizes[dealt.dim]:
                return None
            placements.append(dealt._replace(dim=dim))
        elif at < count and GROUP_ENDS in (each or ()):
            if not dealt.is_all_of(tensors[position]):
                return None
            placements.append(Ends.ENDS)
        else:
            placements.append(WHOLE if at < count or each is None else PARTIAL)
    way = Way(placements[:count], placements[count:])
    is_added_again = rule.is_product and way.results == [PARTIAL] and WHOLE in way.operands  # As a bias would be.
    return None if is_added_again else way


def way_of_terms(op: BoundSymbol, placements: Sequence[Placement], dealt_sizes: Collection[object]) -> Way | None:
    """For a linear op, which can run on each rank's term of a sum. The weights' gradients are summed only at the end.

    A product with another tensor is not put off for a tensor of the `dealt_sizes`, which is an activation's gradient.
    """
    kind, operands, results = kind_of(op), tensors_of(op), results_in(op)
    if has_constant_tensor(op) or not results or not {PARTIAL, WHOLE}.issuperset(placements):
        return None
    if kind in (aten.add, aten.sub):
        is_linear = len(operands) == 2 and (WHOLE not in placements or Tag.ACCUMULATE in op.tags)
        return uniform(op, PARTIAL) if is_linear and results[0].torch_dtype.is_floating_point else None
    if has(op, Trait.RESHAPE) or (Tag.VIEW in op.tags and _rule_for(op) is not None):
        return uniform(op, PARTIAL)
    if Tag.BACKWARD not in op.tags or not all(each.torch_dtype.is_floating_point for each in (*operands, *results)):
        return None
    if kind in _LINEAR or (kind is aten._to_copy and results[0].torch_device == operands[0].torch_device):
        return None if WHOLE in placements else uniform(op, PARTIAL)
    is_quotient = kind is aten.div and op.args[0] is operands[0] and not arguments_of(op).get("rounding_mode")
    if placements.count(PARTIAL) != 1 or not (has(op, Trait.PRODUCT) or (is_quotient and placements[0] is PARTIAL)):
        return None
    is_scaled = sum(bool(each.ndim) for each in operands) < 2 and results[0].ndim == operands[0].ndim
    is_activation = operands[placements.index(PARTIAL)].sizes in dealt_sizes
    return Way(placements, [PARTIAL]) if is_scaled or not is_activation else None
