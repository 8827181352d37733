"""The step of an attached optimizer: the pieces that it runs in, and what they take in bytes and in time."""

from collections.abc import Iterable, Sequence

from tracefit.executors.costs import rate_of
from tracefit.executors.rules.device import Device
from tracefit.executors.updates import OptimizerCost
from tracefit.transforms.parameters import Parameter, Update
from tracefit.transforms.plan import OffDevice

_FEWEST_PIECES, _BUCKETS = 16, 8  # A piece's bytes are at most this share of all, and so many of the device's buckets.
_PIECE_LAUNCHES = 5
_COUNTER_BYTES = 16  # The bytes of a state's scalars, which stay on the device.


def pieces_of(parameters: Iterable[Parameter], off_device: OffDevice, profile: Device) -> list[list[Parameter]]:
    """Partition the parameters of attached optimizers into the pieces that are updated together, in their order.

    The device's pieces come first, so that it works while the host does. A step without temporaries is one piece.
    """
    keys = {
        x.name: (x.stepping.optimizer, [*Update].index(x.update(off_device)), id(x.tier))
        for x in parameters
        if x.stepping
    }
    ordered = sorted((each for each in parameters if each.name in keys), key=lambda each: keys[each.name][:2])
    loads = {each.name: each.working_bytes(off_device) + sum(each.away(off_device)) for each in ordered}
    most = min(sum(loads.values()) // _FEWEST_PIECES, _BUCKETS * profile.bucket)
    pieces: list[list[Parameter]] = []
    load = 0
    for each in ordered:
        if not pieces or keys[each.name] != keys[pieces[-1][0].name] or load + loads[each.name] > most:
            pieces.append([])
            load = 0
        pieces[-1].append(each)
        load += loads[each.name]
    return pieces


def step_cost(parameters: Sequence[Parameter], off_device: OffDevice, profile: Device) -> tuple[OptimizerCost, float]:
    """The cost of the attached optimizers' step on the device, and the seconds of its copies and the host's updates.

    While one piece is updated, the pieces before and after it are in flight, and count as scratch.
    """
    trained = [
        (each, each.stepping) for each in parameters if each.stepping and (each.is_trained or each.stepping.cost.state)
    ]
    state = sum(
        profile.rounded(_COUNTER_BYTES) if x.name in off_device.states else own.cost.state for x, own in trained
    )
    stepping = {each.name: own for each, own in trained if not own.in_backward}
    pieces = pieces_of([each for each, _ in trained if each.name in stepping], off_device, profile)
    brought = [0, *(sum(each.brought(off_device) for each in piece) for piece in pieces), 0]
    scratch = (
        sum(brought[at : at + 3]) + sum(x.working_bytes(off_device) for x in own) for at, own in enumerate(pieces)
    )
    moved, launches, seconds = 0, 0.0, 0.0
    for piece in pieces:
        costs = [stepping[each.name].cost for each in piece]
        if piece[0].update(off_device) is Update.IN_PLACE and not piece[0].is_mapped:
            seconds += sum(stepping[each.name].host_seconds or 0 for each in piece)
        else:
            moved += sum(each.moved for each in costs)
            launches += _PIECE_LAUNCHES + max(each.launches for each in costs) + len(piece) / 2
            seconds += sum(streaming_seconds(each, off_device, profile) for each in piece)
    return OptimizerCost(state, max(scratch, default=0), moved, launches), seconds


def streaming_seconds(parameter: Parameter, off_device: OffDevice, profile: Device) -> float:
    """The seconds of the copies for one parameter's update.

    The gradient is only fetched, and the rest also sent back.
    """
    weight, gradient, state = parameter.away(off_device)
    return (2 * weight + gradient + 2 * state) / rate_of(parameter.tier, profile)
