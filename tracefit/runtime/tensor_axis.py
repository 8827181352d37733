"""A model's tensor-parallel axis: its plan, and its outputs that stay sharded."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from thunder.core.trace import TraceCtx
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard

from tracefit.capture.joint import Capture
from tracefit.compat import dtensor
from tracefit.errors import TracefitError
from tracefit.executors.collectives import Link
from tracefit.integrations.peft.layers import earlier_names
from tracefit.ir import contiguous_strides, results_of
from tracefit.mesh.layout import Layout
from tracefit.transforms.spmd.placement import chunked
from tracefit.transforms.tensor_parallel.partition import WeightShards
from tracefit.transforms.tensor_parallel.plan import Placed

Wrappers = dict[int, Callable[[torch.Tensor], torch.Tensor]]


class TensorAxis:
    """The ranks that split each layer, and how each weight is sharded among them."""

    def __init__(self, plan: Mapping[str, Placed], layout: Layout) -> None:
        self.plan, self.layout = plan, layout
        group = layout.tensor_group
        self.link = None if group is None or group.size() == 1 else Link("tensor_ranks", group)

    def splits_of(self, captured: Capture, model: nn.Module) -> WeightShards | None:
        """How a capture's inputs are sharded on this axis, or None without tensor parallelism."""
        if self.link is None:
            return None
        names = earlier_names(model, self.plan)
        splits, features = {}, {}
        for each in captured.inputs:
            if (dim := self.layout.split_of(each.real)) is not None:
                if not isinstance(each.proxy.sizes[dim], int):
                    raise TracefitError(f"{each.path} changes its size where it is split. Pass its full_tensor().")
                splits[each.proxy.name] = stored = chunked(dim, each.proxy.shape[dim], self.link.in_trace.size)
                if placed := self.plan.get(names.get(id(each.real), "")):
                    features[each.proxy.name] = (placed.dim == dim and placed.features) or stored
        replicas = [at for at, x in enumerate(captured.inputs) if x.is_parameter() and x.proxy.name not in splits]
        return WeightShards(self.link.in_trace, splits, features, captured.cached_outputs, frozenset(replicas))

    def wrappers(self, captured: TraceCtx, own: TraceCtx) -> Wrappers:
        """A function that makes a DTensor, for the index of each output that is smaller in this rank's `own` trace."""
        pairs = enumerate(zip(results_of(captured)["outputs"], results_of(own)["outputs"], strict=True))
        return {
            index: functools.partial(self._wrap, dim, whole.sizes[dim])
            for index, (whole, part) in pairs
            for dim in range(getattr(whole, "ndim", 0))
            if whole.sizes[dim] != part.sizes[dim]
        }

    def _wrap(self, dim: int, size: int, part: torch.Tensor) -> DTensor:
        mesh: Any = self.layout.mesh
        placements = Shard(dim), *[Replicate()] * (mesh.ndim - 1)
        shape = *part.shape[:dim], size, *part.shape[dim + 1 :]
        if part.requires_grad:
            return DTensor.from_local(part, mesh, placements, shape=torch.Size(shape), stride=contiguous_strides(shape))
        return dtensor.wrap(part, mesh, placements, shape)
