"""What a plan needs to know of each parameter, to say where it lives and how it is updated."""

from enum import Enum
from typing import NamedTuple

from tracefit.executors.offload.tier import TierName
from tracefit.executors.updates import OptimizerCost
from tracefit.transforms.plan import OffDevice


class Stepping(NamedTuple):
    """How an attached optimizer updates one parameter."""

    optimizer: int  # Which of the model's.
    cost: OptimizerCost
    in_backward: bool = False
    moves_state: bool = True
    host_seconds: float | None = None  # If the host updates it once it lives there, because that is faster.


class Update(Enum):
    RESIDENT = "all of it is on the device"
    STREAMED = "what lives on a tier is brought to the device, and sent back"
    IN_PLACE = "the host updates it where it lies"


class Parameter(NamedTuple):
    """`bytes` are this rank's. `tier` is where it, its gradient and its state are if they are not on the device."""

    name: str
    bytes: int
    is_trained: bool
    tier: TierName | None
    offloaded_to: TierName | None  # By `Offload`, whose pass fetches it.
    stepping: Stepping | None
    is_mapped: bool = False  # The device can work on the tier's memory.
    position: int | None = None  # Among the trace's arguments.
    can_move: bool = False  # Its values and its gradient.

    @property
    def has_gradient(self) -> bool:
        return self.is_trained and not (self.stepping and self.stepping.in_backward)

    def away(self, off_device: OffDevice) -> tuple[int, int, int]:
        """The bytes of its values, of its gradient and of its state that are not on the device."""
        state = self.stepping.cost.state if self.stepping else 0
        sizes = self.bytes, self.bytes * self.has_gradient, state
        weight, gradient, state = (size * (self.name in names) for size, names in zip(sizes, off_device, strict=True))
        return weight, gradient, state

    def update(self, off_device: OffDevice) -> Update:
        if self.tier is None or not any(self.away(off_device)):
            return Update.RESIDENT
        is_on_host = self.name in off_device.weights and self.stepping and self.stepping.host_seconds is not None
        return Update.IN_PLACE if self.is_mapped or is_on_host else Update.STREAMED

    def brought(self, off_device: OffDevice) -> int:
        return sum(self.away(off_device)) if self.update(off_device) is Update.STREAMED else 0

    def working_bytes(self, off_device: OffDevice) -> int:
        """What its update needs on the device, beside what is `brought`. Its first state is made there."""
        assert self.stepping is not None
        if self.update(off_device) is not Update.IN_PLACE:
            return self.stepping.cost.scratch
        return (self.stepping.cost.scratch + self.away(off_device)[2]) * self.is_mapped
