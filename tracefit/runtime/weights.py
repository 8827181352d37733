"""How each parameter of a model is stored, and what that means for each argument of its traces."""

import dataclasses
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard

from tracefit.capture.joint import Capture
from tracefit.capture.precision import computed_dtypes
from tracefit.capture.tracing import Input
from tracefit.compat import dtensor
from tracefit.errors import TracefitError, listing
from tracefit.executors.coding import Coding, Weight
from tracefit.executors.collectives import Group, Link
from tracefit.executors.quantized.formats import packing_of
from tracefit.executors.rules.device import Device
from tracefit.integrations import quantized
from tracefit.integrations.peft.layers import earlier_names
from tracefit.ir import Part
from tracefit.materialize.slots import Slot, transposed_parameters
from tracefit.mesh.layout import Layout
from tracefit.runtime.tiers import Tiers
from tracefit.transforms.context_parallel.partition import ContextAxis
from tracefit.transforms.float8.choice import NO_CANDIDATE, Float8Choice, candidates_for, check_device
from tracefit.transforms.matrices import packings_for, stacks_of
from tracefit.transforms.memory.recompute import rematerialized_in
from tracefit.transforms.requests import (
    FSDP,
    ContextParallel,
    ExpertParallel,
    Fit,
    Float8Matmul,
    Materialize,
    Quantize,
    TensorParallel,
    first_of,
)
from tracefit.transforms.sharding.custom import Float8Gather
from tracefit.transforms.sharding.float8 import float8_piece
from tracefit.transforms.sharding.sharding import Groups, Held, Sharding
from tracefit.transforms.tensor_parallel.plan import Placed
from tracefit.transforms.tensor_parallel.survey import plan_for

REPLICAS = "replicas"  # The group of the ranks that hold the same rows.
_CONTEXT = "context_ranks"


class WeightPolicy:
    """How one model's weights are sharded, cast, encoded and offloaded.

    It holds no tensor. It is made for a real or a simulated model, before any weight is touched. Making one checks the
    requests against the model, and probes the custom gather on each weight that the gather applies to.

    `placed` is how the tensor axis shards each weight, as a capture on the device `survey_on` shows. In a dry run, that
    is not the device of the tiers. `packings` has the formats of the weights that are or will be quantized.
    """

    def __init__(
        self, model: nn.Module, requests: Sequence[Any], layout: Layout, tiers: Tiers, survey_on: torch.device
    ) -> None:
        self._data_group, self._probed_on = layout.data_group, None if survey_on == tiers.device else survey_on
        for kind in (FSDP, TensorParallel, ContextParallel, ExpertParallel, Materialize, Quantize, Float8Matmul, Fit):
            if sum(isinstance(each, kind) for each in requests) > 1:
                raise TracefitError(f"`transforms` has more than one {kind.__name__}. Keep one.")
        self.rematerialized, self.placed = rematerialized_in(model, requests), {}
        if (parallel := first_of(requests, TensorParallel)) is not None:
            self.placed = plan_for(parallel, model, layout.tensor_group.size() if layout.mesh else 1, survey_on)
        self.packings = {name: packing for name, x in model.named_parameters() if (packing := packing_of(x))}
        if (quantize := first_of(requests, Quantize)) is not None:
            self.packings |= packings_for(quantize, model)
        for name, packing in self.packings.items():
            dim, ndim = getattr(self.placed.get(name), "dim", None), model.get_parameter(name).dim()
            if dim is not None and layout.mesh and not packing.can_shard(ndim, dim, layout.tensor_group.size()):
                self.placed[name] = Placed("its quantized blocks do not divide among the ranks")
        splits = {name: each.dim for name, each in self.placed.items() if each.dim is not None}
        self._request = request = first_of(requests, FSDP) or FSDP()
        tied = frozenset(name for pair in transposed_parameters(model).items() for name in pair)
        if moved := sorted(tied & {*splits, *tiers.of_parameter}):
            raise TracefitError(
                f"{listing(moved, 2)} share their memory with another parameter, so they cannot be split or offloaded. "
                "Use FSDP() alone, or build the model without that tie."
            )
        replicated, has_experts = tied, first_of(requests, ExpertParallel) is not None
        if has_experts and not (stacks := stacks_of(model)):
            raise TracefitError(
                f"ExpertParallel needs experts whose weights are stacked in one tensor, and {type(model).__name__} has "
                "none. Use FSDP() alone."
            )
        if has_experts and first_of(requests, FSDP) is None:
            replicated = frozenset(name for name, _ in model.named_parameters() if name not in stacks)
        self.layout, self.tiers = dataclasses.replace(layout, splits=splits, replicated=replicated), tiers
        self.moves_tokens = has_experts and layout.shard_group is not None and layout.shard_group.size() > 1
        self._float8 = first_of(requests, Float8Matmul)
        self._in_float8 = {} if self._float8 is None else candidates_for(self._float8, model)
        self._is_rowwise = self._float8 is None or self._float8.scaling == "rowwise"
        self.links: dict[str, Link] = {}
        self._groups, self._context = self._linked(), None
        if (group := layout.context_group) is not None and group.size() > 1:
            self._context = self.links[_CONTEXT] = Link(_CONTEXT, group)
        self._codings: dict[Weight, Coding] = {}
        self._encoded = self._chosen(model)
        dtypes = computed_dtypes(model, request.param_dtype)
        for name, parameter in model.named_parameters():
            if name in self._encoded:
                self._coding(name, parameter, dtypes.get(id(parameter), parameter.dtype), survey_on)

    def mark_packed(self, slots: Sequence[Slot]) -> None:
        """Tell the slots of the weights that are to be quantized."""
        for each in slots:
            each.packing = self.packings.get(each.name) if each.is_parameter else None

    def describe(self) -> tuple[list[str], list[str]]:
        """Two lists of lines for a `Claim`: the settings that all ranks must share, and those for FSDP's axes alone."""
        request, mesh = self._request, self.layout.mesh
        lines = [
            f"{name}={getattr(request, name)}" for name in ("reshard_after_forward", "param_dtype", "reduce_dtype")
        ]
        lines += [f"a mesh of the shape {mesh and mesh.shape}", f"gather={type(request.gather).__name__}"]
        lines += (f"a custom gather for {name}" for name in sorted(self._encoded))
        lines += (
            f"{name} in {self._float8.scaling} float8"
            for name, left in self._in_float8.items()
            if self._float8 and not left
        )
        lines += sorted(
            f"Rematerialize of {name or 'the model'} with keep={sorted(map(str, each.keep))}"
            for each in self.rematerialized
            for name in each.modules
        )
        return lines, [f"a custom gather of the pieces {each.pieces}" for each in self._codings.values()]

    def sharding_of(self, captured: Capture, model: nn.Module) -> Sharding | None:
        """How a capture's weights are gathered and their gradients reduced, or None if there is nothing to do.

        It raises for an input that the policy cannot handle, such as a DTensor of another model.
        """
        names = {id(parameter): name for name, parameter in model.named_parameters()}
        held, earlier = {}, earlier_names(model, self._encoded)
        for each in captured.inputs:
            real, name = each.real, names.get(id(each.real), each.path)
            is_packed = packing_of(real) is not None
            is_encoded, is_cast = id(real) in earlier and not is_packed, real.dtype != each.proxy.torch_dtype
            coding = (
                self._coding(earlier[id(real)], real, each.proxy.torch_dtype, each.proxy.torch_device)
                if is_encoded
                else None
            )
            self._check(each) if is_packed else None
            place = tier.in_trace if (tier := self.tiers.of_parameter.get(name)) else None
            if isinstance(real, DTensor) and not each.is_parameter():
                self._check_argument(each)
            elif isinstance(real, DTensor) or coding or tier or (is_cast and not is_packed):
                self._check(each)
                is_split = isinstance(real, DTensor) and self.layout.data_dims and real.placements[-1].is_shard()
                rows = len(dtensor.local(real)) if is_split else None
                device = self.tiers.device_of(real) if tier else each.proxy.torch_device
                held[each.proxy.name] = Held(
                    name, rows, real.dtype, device, coding, place, type(self._request.gather) is Float8Gather
                )
            is_trained = each.gradient is not None and each.belongs_to_model()
            if self.layout.mesh is not None and is_trained and not isinstance(real, DTensor):
                raise TracefitError(
                    f"{each.path} needs a gradient but is not sharded, so the ranks would drift apart. "
                    "Register it as a parameter of the model before thunder.jit."
                )
        groups, request = self._groups, self._request
        return Sharding(held, groups, request.reshard_after_forward, request.reduce_dtype) if held or groups else None

    def float8_choice_of(
        self, captured: Capture, model: nn.Module, profile: Device, device: torch.device | None
    ) -> Float8Choice | None:
        """What the float8 pass must know of a capture's inputs, or None without `Float8Matmul`."""
        if self._float8 is None:
            return None
        names, weights = earlier_names(model, self._in_float8), dict[str, str | None]()
        for each in filter(Input.is_parameter, captured.inputs):
            reason = self._in_float8.get(names.get(id(each.real), ""), NO_CANDIDATE)
            if each.proxy.ndim == 3 and (self.moves_tokens or packing_of(each.real)):
                reason = "its experts are quantized or expert-parallel"
            weights[each.proxy.name] = reason
        return Float8Choice(self._is_rowwise, weights, profile, check_device(profile, device))

    def context_axis_of(self, captured: Capture, is_planned: bool) -> ContextAxis | None:
        """What the context-parallel pass must know of a capture's inputs, or None without context parallelism."""
        if self._context is None:
            return None
        inputs = captured.inputs
        own = {x.proxy.name for x in inputs if x.is_parameter() or x.path.startswith("self.")}
        parameters = {x.proxy.name for x in inputs if x.is_parameter() and isinstance(x.real, DTensor)}
        given = [f"{x.path} of the shape {[*x.real.shape]}" for x in inputs if x.proxy.name not in own]
        # A submodule, such as a head, may be called on its own.
        return ContextAxis(self._context.in_trace, parameters, own, given if captured.is_of_root else None, is_planned)

    def needs_other_shards(self, part: Part) -> bool:
        """Whether this is a piece of a weight whose one float8 scale comes from all ranks. `sent_of` cannot make it."""
        return isinstance(part.piece, str) and len(part.shape) == 2 and not self._is_rowwise

    def sent_of(self, parameter: torch.Tensor, part: Part) -> torch.Tensor:
        """The tensor that this rank sends to a gather of `part`, cast or encoded as a trace would do it."""
        shard = dtensor.local(parameter).detach().to(self.tiers.device)
        if part.piece is None:
            return shard.to(part.dtype)
        computed = self._request.param_dtype or parameter.dtype
        if isinstance(part.piece, str):
            return float8_piece(shard.to(computed), part)
        return self._coding(part.weight, parameter, computed, shard.device).encode(shard)[part.piece]

    def zero_gradient(self, name: str, parameter: torch.Tensor) -> torch.Tensor:
        """A gradient of zeros, with the shape and dtype that it has before a reduction. It takes no memory."""
        zero = torch.zeros((), dtype=self._request.reduce_dtype or parameter.dtype, device=self.tiers.device)
        return zero.expand(self._gathered_shape(name, parameter))

    def _gathered_shape(self, name: str, parameter: torch.Tensor) -> tuple[int, ...]:
        layout = self.layout
        box = layout.box(parameter.shape, layout.placements_of(name, parameter)[: layout.data_dims.start])
        return tuple(map(len, box) if box else parameter.shape)

    def _check(self, each: Input) -> None:
        if isinstance(each.real, DTensor) and not self.layout.has_placed(each.real):
            raise TracefitError(
                f"{each.path} is sharded, but not by this jitted model's FSDP or TensorParallel. Call the model "
                "that thunder.jit returned with those, or start again from an unsharded module."
            )
        if each.is_written():
            raise TracefitError(
                f"The model writes to its parameter {each.path}, of which it sees only a copy or a part. "
                "Make it a buffer, or change it outside forward."
            )

    def _check_argument(self, each: Input) -> None:
        """Raise unless a DTensor argument is one that the model could have returned, and is only read.

        Only a tensor-parallel model returns DTensors, in its cache.
        """
        real: Any = each.real
        first, *others = real.placements
        is_own = self.layout.tensor_group is not None and real.device_mesh == self.layout.mesh
        if not (is_own and type(first) in (Shard, Replicate) and all(x.is_replicate() for x in others)):
            raise TracefitError(f"{each.path} is a DTensor that this model has not returned. Pass its full_tensor().")
        if each.is_written():
            raise TracefitError(f"The model writes to the DTensor {each.path}. Pass its full_tensor().")

    def _linked(self) -> Groups | None:
        layout, mesh, dims = self.layout, self.layout.mesh, tuple(self.layout.data_dims)
        if mesh is None or not dims:
            return None

        def link(name: str, group: Any) -> Group:
            return self.links.setdefault(name, Link(name, group)).in_trace

        shards = link("ranks", layout.shard_group)
        if len(dims) == 1 or mesh.size(dims[0]) == 1:
            return Groups(shards, None, shards)
        return Groups(shards, link(REPLICAS, mesh.get_group(dims[0])), link("all_ranks", self._data_group))

    def _chosen(self, model: nn.Module) -> set[str]:
        if (gather := self._request.gather) is None:
            return set()
        first_names, chosen = {id(each): name for name, each in model.named_parameters()}, set()
        for name, each in model.named_parameters(remove_duplicate=False):
            if each.is_floating_point() and each.dim() and each.numel() and not quantized.is_packed(each):
                blank = torch.empty(each.shape, dtype=each.dtype, device="meta", requires_grad=each.requires_grad)
                if gather.applies_to(name, blank):
                    chosen.add(first_names[id(each)])
        if not chosen:
            raise TracefitError(
                f"{type(gather).__name__} applies to none of the model's parameters, "
                f"which are {listing(first_names.values(), 4)}. Choose some, or leave `gather` out."
            )
        names = [name for name, _ in model.named_parameters(remove_duplicate=False)]
        for glob in gather.names if isinstance(gather, Float8Gather) else ():
            if not any(fnmatchcase(name, glob) for name in names):
                raise TracefitError(
                    f"No parameter matches {glob!r}. A glob must match a whole name: {listing(names, 3)}."
                )
        return chosen

    def _coding(self, name: str, parameter: torch.Tensor, dtype: torch.dtype, device: torch.device) -> Coding:
        layout = self.layout
        placements = layout.placements_of(name, parameter)
        group = layout.shard_group if layout.data_dims and placements[-1].is_shard() else None
        rank, ranks = (0, 1) if group is None else (group.rank(), group.size())
        device = self._probed_on or device
        weight = Weight(self._gathered_shape(name, parameter), parameter.dtype, dtype, device, rank, ranks)
        if weight not in self._codings:
            self._codings[weight] = Coding(f"coding{len(self._codings)}", self._request.gather, weight)
        return self._codings[weight]
