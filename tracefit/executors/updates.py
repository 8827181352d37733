"""The ops that run the optimizer's step for a weight inside the backward trace.

What the step needs from a tier is fetched before it, and sent back after it.
"""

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
    """The cost of an optimizer's step.

    `state` is the bytes of the optimizer's state, `scratch` the bytes that a step needs beyond that, and `moved` the
    bytes that it reads and writes. `launches` counts the kernels that the host starts.
    """

    state: int = 0
    scratch: int = 0
    moved: int = 0
    launches: float = 0

    def time(self, profile: Device) -> Time:
        """The step's estimated time on a device with this profile."""
        return kernel_time(profile, self.moved / _EFFICIENCY, 0, self.launches)


def _cost_of(op: BoundSymbol) -> Any:
    return tag_of(op, OptimizerCost)


def _fetched_footprint(op: BoundSymbol, sizes: Sizes, input_bytes: int) -> Footprint:
    payload: Any = tag_of(op, Payload)
    return Footprint(payload.bytes)


fetch_state = asynchronous(
    "fetch_state", lambda inputs, at, own, tier: own.fetch_state(inputs[at], tier), Rules(footprint=_fetched_footprint)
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
