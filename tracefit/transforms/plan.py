"""The choices about a step's memory, as plain data."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

from tracefit.errors import listing
from tracefit.executors.loss.chunks import Chunking
from tracefit.transforms.budget import format_bytes

_LABELS = {
    "recomputed": "made again if backward reads them",
    "cheap": "of those, inside fused kernels",
    "chunkings": "losses in chunks",
    "tiles": "tiles of tokens, at most",
    "head_groups": "groups of heads",
    "updated": "updated in backward",
    "weights_away": "weights on a tier",
    "gradients_away": "gradients on a tier",
    "states_away": "optimizer state on a tier",
    "gathered_before": "gathered again in backward",
    "bucket_bytes": "collectives shared up to",
    "collective_window": "collectives in flight",
    "copy_window": "copies in flight",
    "delivers_early": "adds each gradient to .grad at once",
}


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
        return OffDevice(*(own.union(*rest) for own, *rest in zip(self, *others, strict=True)))


@dataclass(frozen=True)
class Plan:
    """What `lower` carries out. Values go by their names in the joint trace."""

    recomputed: frozenset[str] = frozenset()  # Made again if the backward pass needs them. So are gathered weights.
    cheap: frozenset[str] = frozenset()  # Those of them that each fused region computes for itself.
    offloaded: frozenset[tuple[str, str]] = frozenset()  # Each storage with the name of its tier.
    growth: float = 1  # Of what is offloaded, since the call that was captured.
    chunkings: tuple[tuple[str, Chunking], ...] = ()  # By the first result of each chunked loss.
    tiles: int = 0  # Of the loop with the largest tensors. The others have fewer, in proportion.
    head_groups: int = 0  # In which attention's backward runs.
    kept_gathered: frozenset[str] = frozenset()
    gathered_before: tuple[tuple[str, str], ...] = ()  # A weight, and a result of the backward op that it precedes.
    bucket_bytes: int = 0
    collective_window: int = 0  # The bytes in flight. Any window has room for one collective.
    copy_window: int = 0
    fused_by: str | None = None
    fuses_loss: bool = False
    reuses_buffers: bool = False
    delivers_early: bool = False  # Each gradient is added to an existing `.grad` as soon as it is complete.
    off_device: OffDevice = OffDevice()  # noqa: RUF009
    updated: frozenset[str] = frozenset()  # The parameters that the backward pass updates.

    def as_json(self) -> dict[str, Any]:
        data = {name: sorted(value) if isinstance(value, frozenset) else value for name, value in vars(self).items()}
        chunkings = {name: each._asdict() for name, each in self.chunkings}
        pairs = {name: dict(data[name]) for name in ("offloaded", "gathered_before")}
        del data["off_device"]
        off_device = {f"{kind}_away": sorted(names) for kind, names in self.off_device._asdict().items()}
        return data | pairs | off_device | {"chunkings": chunkings}

    def rows(self) -> Iterator[tuple[str, str]]:
        """Each choice that is made, in short."""
        for name, value in self.as_json().items():
            if isinstance(value, list | dict):
                value = listing(value, 3)
            elif name.endswith(("_bytes", "_window")):
                value = value and (format_bytes(value) if value > 1 else "one at a time")
            if value and name != "growth":
                yield _LABELS.get(name, name.replace("_", " ")), "yes" if value is True else str(value)

    def __str__(self) -> str:
        return "\n".join(map(": ".join, self.rows()))
