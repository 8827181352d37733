"""Which ranks there are, and which rows of a parameter each of them holds."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from tracefit.compat import dtensor
from tracefit.errors import TracefitError
from tracefit.executors.collectives import rows_by_rank
from tracefit.materialize.slots import Slot
from tracefit.ranks import Ranks, lost_contact

_whole_groups: "weakref.WeakKeyDictionary[dist.ProcessGroup, dict[Any, Any]]" = weakref.WeakKeyDictionary()


def _group_of(mesh: DeviceMesh) -> Any:
    """Of all its ranks."""
    if mesh.ndim == 1:
        return mesh.get_group()
    if mesh.size() == dist.get_world_size():
        return dist.group.WORLD
    known, members = _whole_groups.setdefault(mesh.get_group(0), {}), tuple(sorted(mesh.mesh.flatten().tolist()))
    if members not in known:
        with lost_contact():
            known[members] = dist.new_group(list(members), use_local_synchronization=True)
    return known[members]


@dataclass(frozen=True)
class Layout:
    """Rows are dealt along the mesh's last dimension. Without a mesh, the model is whole on this one rank."""

    ranks: Ranks
    mesh: DeviceMesh | None = None

    @classmethod
    def on(cls, mesh: DeviceMesh | None) -> "Layout":
        return cls(Ranks() if mesh is None else Ranks(_group_of(mesh), mesh.get_all_groups()), mesh)

    @classmethod
    def of(cls, model: nn.Module) -> "Layout":
        """As the model's parameters show it."""
        sharded = [each for each in model.parameters() if isinstance(each, DTensor)]
        layout = cls.on(sharded[0].device_mesh if sharded else None)
        if not all(map(layout.has_placed, sharded)):
            raise TracefitError("The model is sharded by something other than tracefit. Use that library's tools.")
        return layout

    @property
    def is_first(self) -> bool:
        return self.ranks.rank == 0

    @property
    def shard_group(self) -> Any:
        return None if self.mesh is None else self.mesh.get_group(self.mesh.ndim - 1)

    def has_placed(self, tensor: DTensor) -> bool:
        return tensor.device_mesh == self.mesh and tensor.placements == self._placements(self.own_rows(tensor.shape))

    def own_rows(self, shape: torch.Size) -> range | None:
        """None if this rank holds all of it.

        A parameter is replicated when some rank would get no row: `clip_grad_norm_` fails on an empty shard.
        """
        if self.mesh is None or not shape or not shape.numel():
            return None
        group = self.shard_group
        counts, rank = rows_by_rank(shape[0], group.size()), group.rank()
        return range(rank * counts[0], rank * counts[0] + counts[rank]) if all(counts) else None

    def rows_of(self, slot: Slot) -> range | None:
        return self.own_rows(slot.tensor.shape) if slot.is_parameter else None

    def wrap(self, local: torch.Tensor, shape: Sequence[int], rows: range | None) -> DTensor:
        return dtensor.wrap(local, self.mesh, self._placements(rows), shape)

    def as_parameter(self, local: torch.Tensor, shape: torch.Size, requires_grad: bool) -> nn.Parameter:
        if self.mesh is None:
            return nn.Parameter(local, requires_grad)
        return dtensor.as_parameter(self.wrap(local, shape, self.own_rows(shape)), requires_grad)

    def _placements(self, rows: range | None) -> tuple[Placement, ...]:
        assert self.mesh is not None
        return *[Replicate()] * (self.mesh.ndim - 1), Replicate() if rows is None else Shard(0)
