"""Which weights, gradients and optimizer state go to the tier, if no plan fits with them on the device."""

import bisect
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from tracefit.transforms.parameters import Parameter
from tracefit.transforms.plan import OffDevice

_WEIGHT, _GRADIENT, _STATE = range(3)


class Move(NamedTuple):
    """The offloading of some of one parameter's tensors, which frees at most `bytes` on the device.

    `kinds` are indices into `OffDevice`: the weight, the gradient, the optimizer state.
    """

    name: str
    kinds: tuple[int, ...]
    bytes: int


def orders_of(parameters: Sequence[Parameter], off_device: OffDevice) -> list[list[Move]]:
    """The orders of offloading that are worth comparing.

    Each ends with all that can move, and a weight takes its gradient and its state along. Frozen weights lead, as they
    are only copied in one direction. The last layers come first, since their gradients are held longest.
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
    """What is off the device once the `moves` are added to `off_device`."""
    return off_device.union(
        OffDevice(*(frozenset(each.name for each in moves if kind in each.kinds) for kind in range(3)))
    )


def fewest(off_device: OffDevice, moves: Sequence[Move], excess: Callable[[OffDevice], int]) -> OffDevice | None:
    """What is off the device after a short prefix of `moves` that leaves no `excess`, or None if none does.

    Each move frees at most its bytes, so the search counts up from the bytes that are in excess.
    """
    before, count = [0, *itertools.accumulate(each.bytes for each in moves)], 0
    for tries in itertools.count():
        if (over := excess(found := after(off_device, moves[:count]))) <= 0:
            return found
        if count == len(moves):
            break
        wanted = before[count] + over * 2 ** max(0, tries - 1)  # If the peak lies elsewhere, they free less.
        count = min(len(moves), bisect.bisect_left(before, wanted))
    return None
