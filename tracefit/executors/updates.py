"""Updating a weight inside the backward trace. What of it lives on a tier is brought before, and sent back after."""

from typing import Any, NamedTuple

from thunder.core.symbol import BoundSymbol

from tracefit.executors.channels import asynchronous
from tracefit.executors.rules.base import Footprint, Rules, Sizes, Time, kernel_time
from tracefit.executors.rules.device import Device
from tracefit.executors.symbols import Named, Operator
from tracefit.ir import Payload, Tag, tag_of

OPTIMIZERS = Named("optimizers")  # Stands for the model's `InBackward`.
_EFFICIENCY = 0.8  # Against a plain copy.


class OptimizerCost(NamedTuple):
    """The bytes of its state, those that a step needs beyond that, those that it moves, and its work for the host."""

    state: int = 0
    scratch: int = 0
    moved: int = 0
    launches: float = 0

    def time(self, profile: Device) -> Time:
        return kernel_time(profile, self.moved / _EFFICIENCY, 0, self.launches)


def _cost_of(op: BoundSymbol) -> Any:
    return tag_of(op, OptimizerCost)


def _brought(op: BoundSymbol, sizes: Sizes, input_bytes: int) -> Footprint:
    payload: Any = tag_of(op, Payload)
    return Footprint(payload.bytes)


bring = asynchronous(
    "bring_state", lambda inputs, at, own, tier: own.bring(inputs[at], tier), Rules(footprint=_brought)
)
update = Operator(
    "update_weight",
    lambda gradient, brought, inputs, at, is_shared, own: own.update(inputs[at], gradient, brought, is_shared),
    [Tag.EFFECT],
    rules=Rules(lambda op, sizes: _cost_of(op).time(sizes.profile), lambda op, sizes: _cost_of(op).scratch),
)
send = asynchronous(
    "send_state", lambda brought, tier: brought.send(), Rules(footprint=lambda *_: Footprint(0, holds_input=True))
)
