"""What the FSDP passes know of a trace's arguments and of the ranks."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from tracefit.executors.coding import Coding
from tracefit.executors.collectives import Group
from tracefit.executors.offload.tier import TierName
from tracefit.ir import Tensor


@dataclass(frozen=True)
class Held:
    """How this rank stores a parameter: its rows, dtype and device, and any custom gather or offload tier."""

    name: str
    rows: int | None  # None if it has all of them.
    dtype: torch.dtype
    device: torch.device
    coding: Coding | None
    tier: TierName | None
    is_sent_in_float8: bool = False  # Its `coding` is that of a plain `Float8Gather`.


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

    def is_local(self, name: str, used: Tensor) -> bool:
        """Whether the trace uses only this rank's rows of a parameter, as expert parallelism does.

        `used` is the trace's argument or its gradient.
        """
        is_sharded = self.groups is not None and self.groups.shards.size > 1 and name in self.held
        return is_sharded and (self.held[name].rows,) == tuple(used.shape[:1])

    def held_as(self, name: str, used: Tensor) -> Held | None:
        """How a parameter is stored, where one that `is_local` counts as whole and is sent in no format."""
        held = self.held.get(name)
        return replace(held, rows=None, coding=None) if held and self.is_local(name, used) else held
