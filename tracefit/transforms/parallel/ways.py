"""What a rule means for placements: given how one of an op's tensors is split, how all the others must be."""

from collections.abc import Sequence
from typing import NamedTuple

from thunder.core.symbol import BoundSymbol

from tracefit.executors.rules.base import Trait, has, tensors_of
from tracefit.executors.rules.dimensions import dimensions_of
from tracefit.mesh.placement import PARTIAL, WHOLE, Placement, Split, reshaped


class Way(NamedTuple):
    operands: Sequence[Placement]
    results: Sequence[Placement]


def uniform(op: BoundSymbol, placement: Placement) -> Way:
    return Way([placement] * len(tensors_of(op)), [placement] * len(op.flat_proxy_outs))


def way_for(op: BoundSymbol, position: int, split: Split) -> Way | None:
    """`position` counts through the operands and then the results. None if the op cannot run on such a part."""
    count = len(tensors_of(op))
    tensors = [*tensors_of(op), *op.flat_proxy_outs]
    if has(op, Trait.RESHAPE) and count:
        other = reshaped(split, tensors[position].sizes, tensors[1 - position].sizes)
        return None if other is None else Way([other], [split]) if position else Way([split], [other])
    if (rule := dimensions_of(op)) is None:
        return None
    factors = [*rule.operands, *rule.results]
    if (own := factors[position]) is None or own[split.dim] is None:
        return None
    placements: list[Placement] = []
    for index, (tensor, each) in enumerate(zip(tensors, factors, strict=True)):
        if each is None or own[split.dim] not in each:
            placements.append(WHOLE if index < count or each is None else PARTIAL)
            continue
        dim = each.index(own[split.dim])
        if (pattern := split.pattern.resized(tensors[position].sizes[split.dim], tensor.sizes[dim])) is None:
            return None
        placements.append(Split(dim, pattern))
    return Way(placements[:count], placements[count:])


def way_to(op: BoundSymbol, name: str, placement: Placement) -> Way | None:
    """The one in which the result `name` comes out so."""
    if not isinstance(placement, Split):
        return uniform(op, WHOLE) if placement is WHOLE else None
    return way_for(op, len(tensors_of(op)) + [each.name for each in op.flat_proxy_outs].index(name), placement)
