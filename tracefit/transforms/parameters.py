"""What a plan needs to know of each parameter, to say where it lives and how it is updated."""

from enum import Enum
from typing import NamedTuple

from tracefit.executors.offload.tier import TierName
from tracefit.executors.updates import OptimizerCost
from tracefit.transforms.plan import OffDevice


class Stepping(NamedTuple):
    """How an attached optimizer updates one parameter."""

    optimizer: int  # The index among the model's attached optimizers.
    cost: OptimizerCost
    in_backward: bool = False
    moves_state: bool = True
    host_seconds: float | None = None  # Set if the host updates the parameter once it is there, as that is faster.


class Update(Enum):
    """Where the optimizer's update of a parameter runs, and what must be copied for it."""

    RESIDENT = "all of it is on the device"
    STREAMED = "what lives on a tier is brought to the device, and sent back"
    IN_PLACE = "the host updates it where it lies"


class Parameter(NamedTuple):
    """One parameter's size, storage and optimizer, as the planner sees them.

    `bytes` counts this rank's shard. `tier` is the host memory or disk where the parameter, its gradient and its
    optimizer state are stored if they are not on the device.
    """

    name: str
    bytes: int
    is_trained: bool
    tier: TierName | None
    offloaded_to: TierName | None  # Set if `Offload` has moved it. `gather_weights` then fetches it.
    stepping: Stepping | None
    is_mapped: bool = False  # The device can work on the tier's memory.
    position: int | None = None  # Among the trace's arguments.
    can_move: bool = False  # Whether the weight and its gradient may be offloaded.

    @property
    def has_gradient(self) -> bool:
        """Whether a gradient outlives the backward pass: the parameter is trained, and not updated in that pass."""
        return self.is_trained and not (self.stepping and self.stepping.in_backward)

    def away(self, off_device: OffDevice) -> tuple[int, int, int]:
        """The bytes of the weight, of its gradient and of its optimizer state that are not on the device."""
        state = self.stepping.cost.state if self.stepping else 0
        sizes = self.bytes, self.bytes * self.has_gradient, state
        weight, gradient, state = (size * (self.name in names) for size, names in zip(sizes, off_device, strict=True))
        return weight, gradient, state

    def update(self, off_device: OffDevice) -> Update:
        """How the parameter is updated if `off_device` is what has been offloaded."""
        if self.tier is None or not any(self.away(off_device)):
            return Update.RESIDENT
        is_on_host = self.name in off_device.weights and self.stepping and self.stepping.host_seconds is not None
        return Update.IN_PLACE if self.is_mapped or is_on_host else Update.STREAMED

    def brought(self, off_device: OffDevice) -> int:
        """The number of bytes that are copied to the device for the parameter's update."""
        return sum(self.away(off_device)) if self.update(off_device) is Update.STREAMED else 0

    def working_bytes(self, off_device: OffDevice) -> int:
        """The bytes that the update needs on the device, beside those that are `brought`.

        This allows for the first optimizer state, which is created on the device.
        """
        assert self.stepping is not None
        if self.update(off_device) is not Update.IN_PLACE:
            return self.stepping.cost.scratch
        return (self.stepping.cost.scratch + self.away(off_device)[2]) * self.is_mapped
