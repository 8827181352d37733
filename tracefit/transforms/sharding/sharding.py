"""What the FSDP passes know of a trace's arguments and of the ranks."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from tracefit.executors.coding import Coding
from tracefit.executors.collectives import Group
from tracefit.executors.offload.tier import TierName


@dataclass(frozen=True)
class Held:
    """How this rank stores a parameter: its rows, dtype and device, and any custom gather or offload tier."""

    name: str
    rows: int | None  # None if it has all of them.
    dtype: torch.dtype
    device: torch.device
    coding: Coding | None
    tier: TierName | None


@dataclass(frozen=True)
class Groups:
    """The process groups of FSDP: the ranks that share a weight's rows, those that hold the same rows, and all."""

    shards: Group
    replicas: Group | None
    everyone: Group


@dataclass(frozen=True)
class Sharding:
    """The FSDP configuration of one trace. `held` says how each parameter is stored, by its name as an argument.

    Without `groups` there is only one rank, and gathering a weight just casts, encodes or fetches it.
    """

    held: Mapping[str, Held]
    groups: Groups | None
    reshard_after_forward: bool
    reduce_dtype: torch.dtype | None
