"""How each parameter of a model is held, and what that means for each argument of its traces."""

from fnmatch import fnmatchcase

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from tracefit.capture.joint import Capture
from tracefit.capture.precision import computed_dtypes
from tracefit.capture.tracing import Input
from tracefit.compat import dtensor
from tracefit.errors import TracefitError, listing
from tracefit.executors.coding import Coding, Weight
from tracefit.executors.collectives import Link
from tracefit.transforms.requests import FSDP
from tracefit.transforms.sharding.custom import Float8Gather
from tracefit.transforms.sharding.layout import Layout
from tracefit.transforms.sharding.sharding import Held, Links, Sharding
from tracefit.transforms.tiers import Tiers


class Policy:
    """Holds no tensor. Making one tries out the custom gather on all that it chooses."""

    def __init__(self, request: FSDP, model: nn.Module, layout: Layout, tiers: Tiers) -> None:
        self._request, self._layout, self.tiers = request, layout, tiers
        self._codings: dict[Weight, Coding] = {}
        self._encoded = self._chosen(model)
        dtypes = computed_dtypes(model, request.param_dtype)
        for name, parameter in model.named_parameters():
            if name in self._encoded:
                self._coding(parameter, dtypes.get(id(parameter), parameter.dtype), tiers.device)

    def describe(self) -> list[str]:
        """What must be the same on all ranks."""
        request, mesh = self._request, self._layout.mesh
        lines = [
            f"{name}={getattr(request, name)}" for name in ("reshard_after_forward", "param_dtype", "reduce_dtype")
        ]
        lines += [f"a mesh of the shape {mesh and mesh.shape}", f"gather={type(request.gather).__name__}"]
        lines += (f"a custom gather for {name}" for name in sorted(self._encoded))
        return lines + [f"a custom gather of the pieces {each.pieces}" for each in self._codings.values()]

    def sharding_of(self, captured: Capture, model: nn.Module) -> Sharding | None:
        names = {id(parameter): name for name, parameter in model.named_parameters()}
        held = {}
        for each in captured.inputs:
            real, name = each.real, names.get(id(each.real), each.path)
            coding = (
                self._coding(real, each.proxy.torch_dtype, each.proxy.torch_device) if name in self._encoded else None
            )
            tier = self.tiers.of_parameter.get(name)
            if isinstance(real, DTensor) or coding or tier or real.dtype != each.proxy.torch_dtype:
                self._check(each)
                is_split = isinstance(real, DTensor) and self._layout.own_rows(real.shape)
                rows = len(dtensor.local(real)) if is_split else None
                held[each.proxy.name] = Held(name, rows, real.dtype, real.device, coding, tier)
            is_trained = each.gradient is not None and each.is_models_own()
            if self._layout.mesh is not None and is_trained and not isinstance(real, DTensor):
                raise TracefitError(
                    f"{each.path} needs a gradient but is not sharded, so the ranks would drift apart. "
                    "Register it as a parameter of the model before thunder.jit."
                )
        links, request = self._links(), self._request
        return Sharding(held, links, request.reshard_after_forward, request.reduce_dtype) if held or links else None

    def _check(self, each: Input) -> None:
        if isinstance(each.real, DTensor) and not self._layout.has_placed(each.real):
            raise TracefitError(
                f"{each.path} is sharded, but not by this jitted model's FSDP. Call the model that thunder.jit "
                "returned with FSDP(), or start again from an unsharded module."
            )
        if each.written_as is not None or each.written_in_backward is not None:
            raise TracefitError(
                f"The model writes to its parameter {each.path}, of which it sees only a gathered copy. "
                "Make it a buffer, or change it outside forward."
            )

    def _links(self) -> Links | None:
        layout, mesh = self._layout, self._layout.mesh
        if mesh is None or layout.ranks.group is None:
            return None
        shards, dims = Link("ranks", layout.shard_group), tuple(range(mesh.ndim))
        if mesh.size() == shards.group.size():
            return Links(shards, None, shards, dims)
        return Links(shards, Link("replicas", mesh.get_group(0)), Link("all_ranks", layout.ranks.group), dims)

    def _chosen(self, model: nn.Module) -> set[str]:
        if (gather := self._request.gather) is None:
            return set()
        first_names, chosen = {id(each): name for name, each in model.named_parameters()}, set()
        for name, each in model.named_parameters(remove_duplicate=False):
            if each.is_floating_point() and each.dim() and each.numel():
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

    def _coding(self, parameter: torch.Tensor, dtype: torch.dtype, device: torch.device) -> Coding:
        group = self._layout.shard_group if self._layout.own_rows(parameter.shape) else None
        rank, ranks = (0, 1) if group is None else (group.rank(), group.size())
        weight = Weight(tuple(parameter.shape), parameter.dtype, dtype, device, rank, ranks)
        if weight not in self._codings:
            self._codings[weight] = Coding(f"coding{len(self._codings)}", self._request.gather, weight)
        return self._codings[weight]
