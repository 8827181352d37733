"""The device mesh of a model, and which part of each parameter each rank holds."""

import itertools
import math
import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from tracefit.compat.simulated_mesh import SimulatedGroup, SimulatedMesh
from tracefit.errors import TracefitError
from tracefit.mesh.groups import new_group, use
from tracefit.mesh.ranks import Ranks
from tracefit.mesh.shards import Box, rows_by_rank

TENSOR_AXIS = "tracefit_tensor"  # The name by which a mesh shows that its first dimension is tensor-parallel.
Placements = Sequence[Placement]

_groups: "weakref.WeakKeyDictionary[dist.ProcessGroup, dict[Any, Any]]" = weakref.WeakKeyDictionary()


def _group_of(mesh: DeviceMesh, first_dim: int = 0) -> Any:
    """The process group of the ranks that share this rank's coordinates in the dimensions before `first_dim`."""
    if first_dim == mesh.ndim - 1:
        return mesh.get_group(first_dim)
    if isinstance(mesh, SimulatedMesh):
        return SimulatedGroup(math.prod(mesh.shape[first_dim:]))
    members = tuple(sorted(mesh.mesh[tuple(mesh.get_coordinate() or ())[:first_dim]].flatten().tolist()))
    if len(members) == dist.get_world_size():
        return dist.group.WORLD
    known = _groups.setdefault(mesh.get_group(0), {})
    if members not in known:
        known[members] = new_group(members, mesh.get_group(first_dim))
    return known[members]


def joined_mesh(tensor: DeviceMesh, data: DeviceMesh | None) -> DeviceMesh:
    """One mesh whose first dimension is the tensor-parallel axis, followed by FSDP's dimensions if there are any.

    With the tensor axis first, a weight that both axes shard by rows has two plain `Shard(0)` placements.
    """
    if data is None:
        return DeviceMesh.from_group(tensor.get_group(), tensor.device_type, mesh_dim_names=(TENSOR_AXIS,))
    grid = tensor.mesh.view(-1, *[1] * data.ndim) + data.mesh - dist.get_rank()
    names = TENSOR_AXIS, *("replicate", "shard")[-data.ndim :]
    return DeviceMesh.from_group(
        [tensor.get_group(), *data.get_all_groups()], tensor.device_type, grid, mesh_dim_names=names
    )


def with_replicas(replicas: DeviceMesh, shards: DeviceMesh) -> DeviceMesh:
    """The 2-D mesh ("replicate", "shard") of hybrid sharding (HSDP), from a 1-D mesh for each dimension."""
    grid = replicas.mesh.view(-1, 1) + shards.mesh - dist.get_rank()
    return DeviceMesh.from_group(
        [replicas.get_group(), shards.get_group()], shards.device_type, grid, mesh_dim_names=("replicate", "shard")
    )


@dataclass(frozen=True)
class Layout:
    """How a model is distributed: its ranks, its mesh, and the placements of its parameters.

    FSDP (ZeRO-3) shards rows along the mesh's last dimension. Without a mesh, the model is whole on this one rank.

    `splits` has, by a parameter's name, the dimension along which tensor parallelism shards it. FSDP does not shard the
    parameters named in `replicated`, nor any parameter if the layout `replicates`. The ranks of the `context_group`
    take one batch, and are among those of FSDP's dimensions, which average their gradients. If the user has sliced the
    mesh from a larger one, `left_out` counts that parent's other ranks.
    """

    ranks: Ranks
    mesh: DeviceMesh | None = None
    splits: Mapping[str, int] = field(default_factory=dict)
    replicated: frozenset[str] = frozenset()
    context_group: Any = None
    replicates: bool = False
    left_out: int = 0

    @classmethod
    def on(cls, mesh: DeviceMesh | None) -> "Layout":
        """The layout of all ranks of `mesh`, or of this process alone if it is None."""
        if mesh is None:
            return cls(Ranks())
        group, rows = _group_of(mesh), mesh.mesh.reshape(mesh.size(0) if _has_tensor_axis(mesh) else 1, -1).tolist()
        grid = [[dist.get_group_rank(group, rank) for rank in row] for row in rows]
        return cls(Ranks(group, mesh.get_all_groups(), grid), mesh)

    @classmethod
    def of(cls, model: nn.Module) -> "Layout":
        """The layout on the mesh of the model's parameters. It raises if another library has sharded them."""
        sharded = [each for each in model.parameters() if isinstance(each, DTensor)]
        layout = cls.on(sharded[0].device_mesh if sharded else None)
        if not all(map(layout.has_placed, sharded)):
            raise TracefitError("The model is sharded by something other than tracefit. Use that library's tools.")
        return layout

    def with_context(self, group: Any, replicates: bool) -> "Layout":
        """A copy with a context-parallel `group`. It also records in `ranks` that the group shares a batch."""
        if self.ranks.group is not None:
            self.ranks.share_batches(
                [dist.get_group_rank(self.ranks.group, x) for x in dist.get_process_group_ranks(group)]
            )
            use([group])
        return replace(self, context_group=group, replicates=replicates)

    def check_averaged(self, parameters: Iterable[torch.Tensor | None]) -> None:
        """Raise if one of these parameters needs a gradient that the `left_out` ranks would not average.

        It is called before a backward pass. Replicas that only compute results need no averaging.
        """
        if self.left_out and any(each is not None and each.requires_grad for each in parameters):
            raise TracefitError(
                f"This model is on {self.ranks.count} of its parent mesh's {self.ranks.count + self.left_out} ranks, "
                "and nothing averages its gradients with the others', so their weights would drift apart. Give FSDP "
                'the other dimensions too: FSDP(mesh["dp"]) beside TensorParallel(mesh["tp"]), or FSDP(mesh). For a '
                'model that is meant to train apart, pass DeviceMesh.from_group(mesh["x"].get_group(), device_type).'
            )

    @property
    def is_first(self) -> bool:
        """Whether this process is rank 0 of the model's ranks."""
        return self.ranks.rank == 0

    @property
    def data_dims(self) -> range:
        """The mesh's dimensions that are FSDP's."""
        return range(0) if self.mesh is None else range(_has_tensor_axis(self.mesh), self.mesh.ndim)

    @property
    def tensor_group(self) -> Any:
        """The process group of the tensor-parallel axis, or None without one."""
        return self.mesh.get_group(0) if self.mesh is not None and _has_tensor_axis(self.mesh) else None

    @property
    def data_group(self) -> Any:
        """The process group that spans all of FSDP's dimensions, replicas included, or None without any."""
        return _group_of(self.mesh, self.data_dims[0]) if self.mesh is not None and self.data_dims else None

    @property
    def shard_group(self) -> Any:
        """The process group over which FSDP shards a parameter's rows, or None without FSDP's dimensions."""
        return self.mesh.get_group(self.data_dims[-1]) if self.mesh is not None and self.data_dims else None

    @property
    def groups(self) -> list[Any]:
        """The process groups of the model's collectives, in an order in which all ranks can go through theirs."""
        if self.mesh is None:
            return []
        roles = *self.mesh.get_all_groups(), self.data_group, self.context_group, self.ranks.group
        return [*dict.fromkeys(each for each in roles if each is not None)]

    def split_of(self, tensor: torch.Tensor) -> int | None:
        """The dimension of `tensor` that the tensor-parallel axis shards, or None."""
        is_split = isinstance(tensor, DTensor) and _has_tensor_axis(tensor.device_mesh)
        return getattr(tensor.placements[0], "dim", None) if is_split else None  # type: ignore[attr-defined]

    def has_placed(self, tensor: DTensor) -> bool:
        """Whether the tensor is on this mesh, with placements that this layout could have given it."""
        is_on_mesh = tensor.device_mesh == self.mesh
        candidates = (tensor.shape, self.split_of(tensor)), (torch.Size(), self.split_of(tensor))
        return is_on_mesh and tensor.placements in [self.placements(*each) for each in candidates]

    def placements(self, shape: torch.Size, split: int | None) -> tuple[Placement, ...]:
        """The DTensor placements for a parameter of this shape, whose dimension `split` is tensor-parallel.

        FSDP replicates a parameter when some rank would get no row: `clip_grad_norm_` fails on an empty shard.
        """
        if self.mesh is None:
            return ()
        placements: list[Placement] = [Replicate()] * self.mesh.ndim
        if split is not None:
            placements[0] = Shard(split)
        if self.data_dims and not self.replicates and shape and shape.numel():
            rows = rows_by_rank(shape[0], self.mesh.size(0)) if split == 0 else [shape[0]]
            if all(itertools.chain(*(rows_by_rank(each, self.mesh.size(self.data_dims[-1])) for each in rows))):
                placements[-1] = Shard(0)
        return tuple(placements)

    def box(self, shape: Sequence[int], placements: Placements) -> Box | None:
        """The range of indices that this rank holds in each dimension of a tensor, or None if it holds all of it.

        `placements` may be those of the mesh's first dimensions alone.
        """
        if self.mesh is None or not any(isinstance(each, Shard) for each in placements):
            return None
        box = [*map(range, shape)]
        for axis, placement in enumerate(placements):
            if isinstance(placement, Shard):
                rank = self.mesh.get_group(axis).rank()  # Collectives go by this, also where a mesh's ranks descend.
                most = rows_by_rank(len(box[placement.dim]), self.mesh.size(axis))[0]
                box[placement.dim] = box[placement.dim][rank * most : (rank + 1) * most]
        return tuple(box)

    def placements_of(self, name: str, parameter: torch.Tensor) -> Placements:
        """The DTensor placements for the parameter of this name, given `splits` and `replicated`."""
        return self.placements(torch.Size() if name in self.replicated else parameter.shape, self.splits.get(name))


def _has_tensor_axis(mesh: DeviceMesh) -> bool:
    return (mesh.mesh_dim_names or ("",))[0] == TENSOR_AXIS
