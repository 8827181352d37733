"""Which weights, gradients and optimizer state go to the tier, if no plan fits with them on the device."""

import bisect
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from tracefit.transforms.parameters import Parameter
from tracefit.transforms.plan import OffDevice

_WEIGHT, _GRADIENT, _STATE = range(3)


class Move(NamedTuple):
    name: str
    kinds: tuple[int, ...]
    bytes: int


def orders_of(parameters: Sequence[Parameter], off_device: OffDevice) -> list[list[Move]]:
    """The orders that are worth comparing. Each ends with all that can move, and a weight takes the rest along.

    Frozen weights lead, as they only travel one way. The last layers come first, whose gradients are held longest.
    """
    own = [each for each in reversed(parameters) if each.tier is not None and each.bytes]
    trained = [each for each in own if each.is_trained and each.stepping and each.stepping.moves_state]
    movable = [each for each in trained if each.can_move]
    frozen = [(each, (_WEIGHT, _GRADIENT, _STATE)) for each in own if each.can_move and not each.is_trained]
    states, gradients = [(each, (_STATE,)) for each in trained], [(each, (_GRADIENT,)) for each in movable]
    wholes = [(each, (_WEIGHT, _GRADIENT, _STATE)) for each in movable]
    orders = (
        [*frozen, *states, *gradients, *wholes],
        [*frozen, *gradients, *states, *wholes],
        [*frozen, *wholes, *states],
    )
    return [*map(list, dict.fromkeys(tuple(_moves(each, off_device)) for each in orders))]


def _moves(wanted: Iterable[tuple[Parameter, tuple[int, ...]]], off_device: OffDevice) -> Iterable[Move]:
    done = [*map(set, off_device)]
    for each, kinds in wanted:
        sizes = each.away(OffDevice(*[frozenset([each.name])] * 3))
        if size := sum(sizes[kind] for kind in kinds if each.name not in done[kind]):
            yield Move(each.name, kinds, size)
            for kind in kinds:
                done[kind].add(each.name)


def after(off_device: OffDevice, moves: Sequence[Move]) -> OffDevice:
    return off_device.union(
        OffDevice(*(frozenset(each.name for each in moves if kind in each.kinds) for kind in range(3)))
    )


def fewest(off_device: OffDevice, moves: Sequence[Move], excess: Callable[[OffDevice], int]) -> OffDevice | None:
    """The first of the `moves`, until there is no `excess`. Each frees at most its bytes, so this counts up."""
    before, count = [0, *itertools.accumulate(each.bytes for each in moves)], 0
    for tries in itertools.count():
        if (over := excess(found := after(off_device, moves[:count]))) <= 0:
            return found
        if count == len(moves):
            break
        wanted = before[count] + over * 2 ** max(0, tries - 1)  # If the peak lies elsewhere, they free less.
        count = min(len(moves), bisect.bisect_left(before, wanted))
    return None
