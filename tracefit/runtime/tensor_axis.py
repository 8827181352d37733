"""A model's tensor-parallel axis: its plan, its outputs that stay split, and keeping its ranks' inputs the same."""

import functools
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from thunder.core.trace import TraceCtx
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.utils._pytree import tree_leaves

from tracefit.capture.joint import Capture
from tracefit.compat import dtensor
from tracefit.errors import TracefitError
from tracefit.executors.collectives import Link, as_bytes
from tracefit.executors.rng import default_generator
from tracefit.executors.rules.base import overload_of
from tracefit.ir import Random, contiguous_strides, ops_of, origin_of, results_of
from tracefit.mesh.layout import Layout
from tracefit.mesh.placement import Split, chunks
from tracefit.mesh.ranks import Ranks
from tracefit.transforms.parallel.plan import Placed
from tracefit.transforms.parallel.propagate import Splits

_EXACT_BYTES, _ROW = 2**20, 2**10
Wrappers = dict[int, Callable[[torch.Tensor], torch.Tensor]]


class TensorAxis:
    """The ranks that split each layer, and how each weight is cut among them."""

    def __init__(self, plan: Mapping[str, Placed], layout: Layout) -> None:
        self.plan, self.layout = plan, layout
        group = layout.tensor_group
        self.link = None if group is None or group.size() == 1 else Link("tensor_ranks", group)
        self._ranks = Ranks(group)

    def splits_of(self, captured: Capture, model: nn.Module) -> Splits | None:
        if self.link is None:
            return None
        names = {id(each): name for name, each in model.named_parameters()}
        splits, features = {}, {}
        for each in captured.inputs:
            if (dim := self.layout.split_of(each.real)) is not None:
                if not isinstance(each.proxy.sizes[dim], int):
                    raise TracefitError(f"{each.path} changes its size where it is split. Pass its full_tensor().")
                splits[each.proxy.name] = Split(dim, stored := chunks(each.real.size(dim), self._ranks.count))
                if placed := self.plan.get(names.get(id(each.real), "")):
                    features[each.proxy.name] = (placed.dim == dim and placed.features) or stored
        return Splits(self.link.in_trace, splits, features, captured.cached_outputs)

    def wrappers(self, captured: TraceCtx, own: TraceCtx) -> Wrappers:
        """What makes DTensors of the outputs that are smaller in this rank's `own` trace."""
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

    def describe(self, tensors: Iterable[tuple[str, torch.Tensor]], others: Any = ()) -> Iterator[str]:
        """Lines that differ between ranks that were given different values."""
        if self.link is not None:
            for path, tensor in tensors:
                values = "" if isinstance(tensor, DTensor) else f" and the checksum {_checksum(tensor):08x}"
                yield f"{path} of the shape {list(tensor.shape)}{values}"
            args, kwargs = others or ((), {})
            for name, given in (*enumerate(args), *sorted(kwargs.items())):
                if plain := [each for each in tree_leaves(given) if isinstance(each, int | float | str)]:
                    yield f"the argument [{name!r}]={', '.join(map(repr, plain))}"

    def constants(self, captured: Capture) -> list[str]:
        """The numbers and arrays that the model's code has put into a trace, apart from sizes."""
        lines: dict[str, None] = {}
        for op in ops_of(captured.trace) if self.link is not None else ():
            is_arithmetic = torch.Tag.pointwise in getattr(overload_of(op), "tags", ())
            where = f"in {origin_of(op).module or 'the model'}"
            for value in tree_leaves((op.args, op.kwargs)):
                if isinstance(value, torch.Tensor):
                    lines[f"a constant with the checksum {_checksum(value):08x} {where}"] = None
                elif type(value) is float or (
                    type(value) is int and is_arithmetic and op.flat_proxy_outs[0].torch_dtype.is_floating_point
                ):
                    lines[f"the number {value!r} {where}"] = None
        return [*lines]

    def share_generators(self, draws: Iterable[Random]) -> None:
        """The ranks take the first one's states, so that what is whole stays the same on all of them."""
        if self.link is not None and (generators := [x.generator or default_generator(x.device) for x in draws]):
            states = self._ranks.from_first([each.get_state().numpy() for each in generators])
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(torch.from_numpy(state))


def _checksum(tensor: torch.Tensor) -> int:
    """A large tensor is first summed where it lies, in short rows."""
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous()
    data = as_bytes(flat.as_strided([flat.numel()], [1]))
    if len(data) > _EXACT_BYTES:
        rows, rest = (data.clone() if data.storage_offset() % 8 else data).tensor_split([len(data) // _ROW * _ROW])
        data = torch.cat([as_bytes(rows.view(-1, _ROW).view(torch.int64).sum(1)), rest])
    return zlib.crc32(data.cpu().numpy().data)
