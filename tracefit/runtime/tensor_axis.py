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
from tracefit.executors.collectives import Link
from tracefit.executors.rng import default_generator
from tracefit.executors.rules.base import overload_of
from tracefit.ir import Random, contiguous_strides, ops_of, origin_of, results_of
from tracefit.mesh.layout import Layout
from tracefit.mesh.placement import Split, chunks
from tracefit.mesh.ranks import Ranks, Vote
from tracefit.runtime.checksums import Checksums, checksum
from tracefit.transforms.parallel.plan import Placed
from tracefit.transforms.parallel.propagate import Splits

Wrappers = dict[int, Callable[[torch.Tensor], torch.Tensor]]


class TensorAxis:
    """The ranks that split each layer, and how each weight is cut among them."""

    def __init__(self, plan: Mapping[str, Placed], layout: Layout) -> None:
        self.plan, self.layout = plan, layout
        group = layout.tensor_group
        self.link = None if group is None or group.size() == 1 else Link("tensor_ranks", group)
        self._ranks, self._checksums = Ranks(group), Checksums()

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
        replicas = [at for at, x in enumerate(captured.inputs) if x.is_parameter() and x.proxy.name not in splits]
        return Splits(self.link.in_trace, splits, features, captured.cached_outputs, frozenset(replicas))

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

    def describe_gradients(self, gradients: Iterable[tuple[str, torch.Tensor]]) -> list[str]:
        return [] if self.link is None else self._checksums.lines(gradients, are_exact=False)

    def describe(self, tensors: Iterable[tuple[str, torch.Tensor]], args: Any, kwargs: Any) -> Iterator[str]:
        """Lines that differ between ranks that were given different values."""
        if self.link is not None:
            yield from self._checksums.lines(tensors, are_exact=True)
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
                    lines[f"a constant with the checksum {checksum(value):08x} {where}"] = None
                elif type(value) is float or (
                    type(value) is int and is_arithmetic and op.flat_proxy_outs[0].torch_dtype.is_floating_point
                ):
                    lines[f"the number {value!r} {where}"] = None
        return [*lines]

    def generators(self, draws: Iterable[Random]) -> int:
        """A digest of their states."""
        own = (x.generator or default_generator(x.device) for x in draws) if self.link is not None else ()
        return zlib.crc32(b"".join(each.get_state().numpy().tobytes() for each in own))

    def share_if_different(self, draws: Iterable[Random], vote: Vote) -> None:
        if len({vote.rows[rank].generators for rank in self.layout.ranks.tensor_team if vote.rows}) > 1:
            self.share_generators(draws)

    def share_generators(self, draws: Iterable[Random]) -> None:
        """The ranks take the first one's states, so that what is whole stays the same on all of them."""
        if self.link is not None and (generators := [x.generator or default_generator(x.device) for x in draws]):
            states = self._ranks.from_first([each.get_state().numpy() for each in generators])
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(torch.from_numpy(state))
