"""What the FSDP passes know of a trace's arguments and of the ranks."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from tracefit.executors.coding import Coding
from tracefit.executors.collectives import Link
from tracefit.executors.offload.tier import Tier


@dataclass(frozen=True)
class Held:
    """How this rank holds a parameter."""

    name: str
    rows: int | None  # None if it has all of them.
    dtype: torch.dtype
    device: torch.device
    coding: Coding | None
    tier: Tier | None


@dataclass(frozen=True)
class Links:
    """The ranks that share a weight's rows, those that hold the same rows, and all of both."""

    shards: Link
    replicas: Link | None
    everyone: Link
    dims: tuple[int, ...]  # Of the mesh.


@dataclass(frozen=True)
class Sharding:
    """`held` is keyed by trace argument. Without `links` there is one rank, which casts, encodes or fetches."""

    held: Mapping[str, Held]
    links: Links | None
    reshard_after_forward: bool
    reduce_dtype: torch.dtype | None
