"""Which ranks there are, and which rows of a parameter each of them holds."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from tracefit.capture.joint import Capture
from tracefit.compat import dtensor
from tracefit.errors import TracefitError
from tracefit.executors.collectives import Link, rows_by_rank
from tracefit.materialize.slots import Slot
from tracefit.ranks import Ranks
from tracefit.transforms.sharding.gather import Sharding


@dataclass(frozen=True)
class Layout:
    """Without a mesh, the model is whole on this one rank."""

    ranks: Ranks
    mesh: DeviceMesh | None = None
    reshard_after_forward: bool = True

    @classmethod
    def of(cls, model: nn.Module) -> "Layout":
        """As the model's parameters show it."""
        mesh = next((each.device_mesh for each in model.parameters() if isinstance(each, DTensor)), None)
        if mesh is not None and mesh.ndim > 1:
            raise TracefitError("The model is sharded by something other than tracefit. Use that library's tools.")
        return cls(Ranks(None if mesh is None else mesh.get_group()), mesh)

    @property
    def is_first(self) -> bool:
        return self.mesh is None or self.mesh.get_local_rank() == 0

    @property
    def group(self) -> dist.ProcessGroup | None:
        return None if self.mesh is None else self.mesh.get_group()

    def own_rows(self, shape: torch.Size) -> range | None:
        """None if this rank holds all of it.

        A parameter is replicated when some rank would get no row: `clip_grad_norm_` fails on an empty shard.
        """
        if self.mesh is None or not shape or not shape.numel():
            return None
        counts, rank = rows_by_rank(shape[0], self.mesh.size()), self.mesh.get_local_rank()
        return range(rank * counts[0], rank * counts[0] + counts[rank]) if all(counts) else None

    def rows_of(self, slot: Slot) -> range | None:
        return self.own_rows(slot.tensor.shape) if slot.is_parameter else None

    def as_parameter(self, local: torch.Tensor, shape: torch.Size, requires_grad: bool) -> nn.Parameter:
        if self.mesh is None:
            return nn.Parameter(local, requires_grad)
        placement = Replicate() if self.own_rows(shape) is None else Shard(0)
        return dtensor.parameter(local, self.mesh, placement, shape, requires_grad)

    def sharding_of(self, captured: Capture) -> Sharding | None:
        """What the FSDP passes need to know of a trace's arguments."""
        rows: dict[str, int | None] = {}
        for each in captured.inputs:
            if isinstance(each.real, DTensor):
                if each.real.device_mesh != self.mesh or each.real.placements[0] not in (Shard(0), Replicate()):
                    raise TracefitError(
                        f"{each.path} is sharded, but not by this jitted model's FSDP. Call the model that thunder.jit "
                        "returned with FSDP(), or start again from an unsharded module."
                    )
                if each.written_as is not None or each.written_in_backward is not None:
                    raise TracefitError(
                        f"The model writes to its parameter {each.path}, and each rank would write something else. "
                        "Make it a buffer, or change it outside forward."
                    )
                rows[each.proxy.name] = len(dtensor.local(each.real)) if each.real.placements[0].is_shard() else None
            elif self.mesh is not None and each.gradient is not None and each.is_models_own():
                raise TracefitError(
                    f"{each.path} needs a gradient but is not sharded, so the ranks would drift apart. "
                    "Register it as a parameter of the model before thunder.jit."
                )
        return None if self.group is None else Sharding(Link(self.group), rows, self.reshard_after_forward)
