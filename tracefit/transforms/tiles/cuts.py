"""How one op's tensors are cut, if one of them is cut into tiles. This follows from the op's dimension rules."""

import functools
import math
from collections.abc import Collection, Hashable, Sequence
from enum import Enum
from typing import Any, NamedTuple

import sympy
from thunder.core.symbol import BoundSymbol

from tracefit.executors.rules.base import Dimensions, Trait, has, rules_of, tensors_of
from tracefit.executors.rules.dimensions import GROUP_ENDS, dimensions_of
from tracefit.ir import Size, Tag, Tensor, normal


class Length(NamedTuple):
    """A size, with its value in the call that was captured."""

    size: Size = 1
    example: int = 1

    @staticmethod
    def of(tensor: Tensor, dims: slice) -> "Length":
        return Length(_product(tensor.sizes[dims]), math.prod(tensor.shape[dims]))

    def times(self, other: "Length") -> "Length":
        return Length(_product((self.size, other.size)), self.example * other.example)

    def over(self, other: "Length") -> "Length | None":
        """None unless it divides at all sizes."""
        quotient = None if self.example % other.example else _quotient(self.size, other.size)
        return None if quotient is None else Length(quotient, self.example // other.example)


@functools.lru_cache(maxsize=4096)
def _product(sizes: tuple[Size, ...]) -> Size:
    return normal(math.prod(sizes))


@functools.lru_cache(maxsize=4096)
def _quotient(size: Size, other: Size) -> Size | None:
    quotient = sympy.cancel(sympy.sympify(size) / other)
    return normal(quotient) if sympy.denom(sympy.together(quotient)) == 1 else None


class Cut(NamedTuple):
    """The dimension `dim` is the product of `outer`, the loop's axis, and a rest. A tile is a stretch of the axis."""

    dim: int
    outer: Length = Length()


class Uncut(Enum):
    WHOLE = "every tile has all of it"
    SUM = "each tile gives a term of it"
    ENDS = "it says where groups of rows end, so each tile counts from its own first row"


Role = Cut | Uncut


class Narrowed(NamedTuple):
    """The part of an axis that an op can follow. `outer` is what then stands before it."""

    outer: Length
    axis: Length


class Roles(NamedTuple):
    operands: Sequence[Role]
    results: Sequence[Role]


def shared_part(outer: Length, axis: Length, other_outer: Length, other_axis: Length) -> Narrowed | None:
    """Of two factors of one size, seen from the first. Rows of a batch's tokens and rows of its sequences share one."""
    starts, ends = (outer, other_outer), (outer.times(axis), other_outer.times(other_axis))
    start, end = max(starts, key=lambda each: each.example), min(ends, key=lambda each: each.example)
    if end.example <= start.example or not all([*map(start.over, starts), *(each.over(end) for each in ends)]):
        return None
    before, part = start.over(outer), end.over(start)
    return Narrowed(before, part) if before and part else None


def can_tile(op: BoundSymbol) -> bool:
    """A draw has no rule, and so runs whole. What leads to a choice must round alike in both passes."""
    values = op.flat_proxy_outs
    if op.tags & {Tag.EXACT, Tag.EFFECT} or not values or not all(isinstance(each, Tensor) for each in values):
        return False
    if not has(op, Trait.ATTENTION) and any(0 in each.shape for each in (*tensors_of(op), *values)):
        return False
    return has(op, Trait.RESHAPE) or rule_for(op) is not None


def rule_for(op: BoundSymbol) -> Dimensions | None:
    return rows(op) if (rows := rules_of(op).rows) else dimensions_of(op)


def reshaped(source: Tensor, cut: Cut, axis: Length, target: Tensor) -> tuple[Cut, Narrowed] | None:
    """Where the axis comes to lie in several dimensions, the longest of them is left."""
    outer, found = Length.of(source, slice(cut.dim)).times(cut.outer), []
    for dim in reversed(range(target.ndim)):
        before = Length.of(target, slice(dim))
        if part := shared_part(outer, axis, before, Length.of(target, slice(dim, dim + 1))):
            own = outer.times(part.outer).over(before)
            assert own is not None
            found.append((Cut(dim, own), part))
    return max(found, key=lambda each: each[1].axis.example, default=None)


def roles_along(
    op: BoundSymbol, rule: Dimensions, factor: Hashable, outer: Length, weights: Collection[str]
) -> Roles | None:
    """If the op runs on a part of this factor. No weight is cut."""
    operands = tensors_of(op)
    if factor in (None, GROUP_ENDS) or (len(operands), len(op.flat_proxy_outs)) != tuple(map(len, rule[:2])):
        return None
    sizes = set()

    def role(tensor: Tensor, factors: Any, otherwise: Uncut) -> Role:
        if factors is None or factor not in factors:
            return Uncut.WHOLE if factors is None else Uncut.ENDS if GROUP_ENDS in factors else otherwise
        sizes.add(tensor.sizes[dim := factors.index(factor)])
        return Cut(dim, outer)

    given = [role(each, factors, Uncut.WHOLE) for each, factors in zip(operands, rule.operands, strict=True)]
    made = [role(each, factors, Uncut.SUM) for each, factors in zip(op.flat_proxy_outs, rule.results, strict=True)]
    if any(isinstance(x, Cut) and each.name in weights for each, x in zip(operands, given, strict=True)):
        return None
    is_added_again = rule.is_product and made == [Uncut.SUM] and Uncut.WHOLE in given  # As a bias would be.
    is_interleaved = Uncut.ENDS in given and (outer.example > 1 or factor != "m")
    if is_added_again or is_interleaved or (len(sizes) != 1 and not has(op, Trait.ATTENTION)):
        return None
    return Roles(given, made)


def first_roles(op: BoundSymbol, weights: Collection[str]) -> tuple[Roles, Length] | None:
    """For an op that starts a loop: along its longest dimension, apart from that of the features."""
    rule, operands = rule_for(op), tensors_of(op)
    if rule is None or has(op, Trait.ATTENTION) or all(each.name in weights for each in operands):
        return None
    tensor, factors = op.flat_proxy_outs[0], rule.results[0]
    if not tensor.torch_dtype.is_floating_point:
        return None
    if not rule.is_product:
        tensor, factors = max(zip(operands, rule.operands, strict=False), key=lambda each: math.prod(each[0].shape))
    elif tensor.ndim == 2 and not any(each.name in weights for each in operands):  # It is a weight's gradient.
        return None
    for dim in sorted(range(tensor.ndim - 1), key=lambda dim: (tensor.shape[dim], dim), reverse=True):
        roles = roles_along(op, rule, (factors or ())[dim], Length(), weights) if tensor.shape[dim] > 1 else None
        if roles and isinstance(roles.results[0], Cut):
            return roles, Length.of(tensor, slice(dim, dim + 1))
    return None


def head_roles(op: BoundSymbol) -> tuple[Roles, Length] | None:
    """For attention, along the keys' heads. A single one serves every group of the queries' heads."""
    rule = dimensions_of(op)
    if rule is None or not (roles := roles_along(op, rule, "head", Length(), ())):
        return None
    pairs = zip(tensors_of(op), roles.operands, strict=True)
    counts = [each.sizes[role.dim] for each, role in pairs if isinstance(role, Cut)]
    if not counts or not all(isinstance(each, int) for each in counts):
        return None
    return roles, Length(count := math.gcd(*counts), count)
