"""What the memory of a call depends on, beside its trace."""

import dataclasses
from dataclasses import dataclass

import torch

from tracefit.executors.rules.base import Sizes
from tracefit.executors.rules.device import Device
from tracefit.executors.unsynced import Sync
from tracefit.executors.updates import OptimizerCost
from tracefit.transforms.plan import OffDevice


@dataclass(frozen=True)
class ResidentBytes:
    """The bytes that are in use before a call.

    `accumulating` has the indices of the inputs whose new gradient is added in place.
    """

    weights: int
    inputs: int
    gradients: int = 0
    accumulating: frozenset[int] = frozenset()
    optimizer_state: int = 0
    optimizer_step: OptimizerCost | None = None
    optimizer_copies: float = 0  # The seconds of its step that the link and the host work beside the device.
    away: tuple[tuple[str, str, int], ...] = ()  # What stays off the device: a tier's name, a kind, and its bytes.
    others: int = 0  # Tensors that are not the step's, where the budget is the whole device.
    shared: int = 0  # What a plan reserves if it can, such as an earlier call's saved tensors.
    unsynced: tuple[tuple[int, int], ...] = ()  # The inputs whose gradients are whole, each with its bytes.


@dataclass(frozen=True)
class CallSizes:
    """All that the planner knows of one call: its symbolic sizes' values, its device, and what is resident.

    It is hashable, and equal calls share a plan.
    """

    symbols: tuple[tuple[str, int], ...]
    device: torch.device
    resident: ResidentBytes
    sync: Sync
    profile: Device = dataclasses.field(compare=False)
    off_device: OffDevice = OffDevice()  # noqa: RUF009

    def sizes(self) -> Sizes:
        """The object with which ops' rules evaluate shapes, bytes and times for this call."""
        return Sizes(dict(self.symbols), self.profile)
