"""What the FSDP passes know of a trace's arguments and of the ranks."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from tracefit.executors.coding import Coding
from tracefit.executors.collectives import Group
from tracefit.executors.offload.tier import TierName


@dataclass(frozen=True)
class Held:
    """How this rank holds a parameter."""

    name: str
    rows: int | None  # None if it has all of them.
    dtype: torch.dtype
    device: torch.device
    coding: Coding | None
    tier: TierName | None


@dataclass(frozen=True)
class Groups:
    """The ranks that share a weight's rows, those that hold the same rows, and all of both."""

    shards: Group
    replicas: Group | None
    everyone: Group


@dataclass(frozen=True)
class Sharding:
    """`held` is keyed by trace argument. Without `groups` there is one rank, which casts, encodes or fetches."""

    held: Mapping[str, Held]
    groups: Groups | None
    reshard_after_forward: bool
    reduce_dtype: torch.dtype | None
