"""The choices about a step's memory, as plain data."""

from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

from tracefit.executors.loss.chunks import Chunking


class InFlight(Enum):
    """How many collectives and copies may run beside the computation."""

    NONE = "none, and no buckets"
    ONE = "one at a time"
    WINDOW = "as many as the device's window holds"


class OffDevice(NamedTuple):
    """The parameters, by name, whose own values, gradients and optimizer state live on a tier."""

    weights: frozenset[str] = frozenset()
    gradients: frozenset[str] = frozenset()
    states: frozenset[str] = frozenset()

    def union(self, *others: "OffDevice") -> "OffDevice":
        """All that is off the device here or in any of `others`."""
        return OffDevice(*(own.union(*rest) for own, *rest in zip(self, *others, strict=True)))


@dataclass(frozen=True)
class Plan:
    """The choices that `lower` carries out. Values go by their names in the joint trace, and parameters by theirs."""

    recomputed: frozenset[str] = frozenset()  # Values to recompute, or weights to gather again, if backward reads them.
    cheap: frozenset[str] = frozenset()  # The recomputed values that each fused region computes for itself.
    offloaded: frozenset[tuple[str, str]] = frozenset()  # Each storage with the name of its tier.
    growth: float = 1  # The factor by which the offloaded tensors have grown since the call that was captured.
    chunkings: tuple[tuple[str, Chunking], ...] = ()  # Keyed by the first result of each chunked loss.
    tiles: int = 0  # The iterations of the loop with the largest tensors. Other loops have fewer, in proportion.
    head_groups: int = 0  # The number of groups of heads in which attention's backward runs.
    kept_gathered: frozenset[str] = frozenset()
    gathered_before: tuple[tuple[str, str], ...] = ()  # A weight, and a result of the backward op that it precedes.
    bucket_bytes: int = 0
    collective_window: int = 0  # The bytes in flight. Any window holds at least one collective.
    copy_window: int = 0
    fused_by: str | None = None
    fuses_loss: bool = False
    reuses_buffers: bool = False
    delivers_early: bool = False  # Each gradient is added to an existing `.grad` as soon as it is complete.
    off_device: OffDevice = OffDevice()  # noqa: RUF009
    updated: frozenset[str] = frozenset()  # The parameters that the backward pass updates.

    def as_json(self) -> dict[str, Any]:
        """The plan as it stands under `plan` in a JSON report."""
        data = {name: sorted(value) if isinstance(value, frozenset) else value for name, value in vars(self).items()}
        chunkings = {name: each._asdict() for name, each in self.chunkings}
        pairs = {name: dict(data[name]) for name in ("offloaded", "gathered_before")}
        del data["off_device"]
        off_device = {f"{kind}_away": sorted(names) for kind, names in self.off_device._asdict().items()}
        return data | pairs | off_device | {"chunkings": chunkings}
