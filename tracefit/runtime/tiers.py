"""The tiers (host memory, or folders on disk) that `Offload` and `Fit(offload_to=...)` use, and what goes to each."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tracefit.errors import TracefitError, listing
from tracefit.executors.offload.copier import copier_for
from tracefit.executors.offload.disk import DiskTier
from tracefit.executors.offload.host import free_bytes
from tracefit.executors.offload.pool import Pool, pinned_pool
from tracefit.executors.offload.tier import HOST, HostTier, Tier
from tracefit.materialize.slots import Slot
from tracefit.transforms.budget import format_bytes, parse_bytes
from tracefit.transforms.memory.offload import Route
from tracefit.transforms.requests import Fit, Offload, first_of
from tracefit.transforms.selection import blocks_of, select

_MOST_WEIGHTS = 0.9  # Of a budget. The rest is for what is being loaded.


def check_tier(folder: Path | None, device: torch.device) -> None:
    """Raise if tensors on `device` cannot usefully be offloaded to `folder`. None stands for host memory."""
    if device.type not in ("cpu", "cuda"):
        raise TracefitError(
            f"Offloading works on the CPU and on CUDA, not on {device}. Use Rematerialize or Fit alone."
        )
    if folder is None and device.type == "cpu":
        raise TracefitError(
            "The model is on the CPU, so offloading to host memory would save nothing. "
            'Name a folder, as in Offload(to="scratch") or Fit(budget, offload_to="scratch").'
        )


def open_tier(name: str, folder: Path | None, device: torch.device, pool: Pool) -> Tier:
    """Make the tier that stores tensors in `folder`, or in host memory if that is None."""
    check_tier(folder, device)
    copier = copier_for(device)
    return HostTier(name, copier, pool) if folder is None else DiskTier(name, copier, pool, folder)


class Tiers:
    """One model's tiers, and which activations and parameters `Offload` sends to each.

    `of_parameter` is keyed by the parameter's name, and `spare` is the tier that `Fit` may use.
    """

    def __init__(self, model: nn.Module, requests: Sequence[Any], device: torch.device) -> None:
        offloads = [each for each in requests if isinstance(each, Offload)]
        limits = {parse_bytes(each.pinned_limit, least=0) for each in offloads if each.pinned_limit is not None}
        if len(limits) > 1:
            raise TracefitError(
                "Two Offload transforms have different pinned limits, and they share one pool. Give one."
            )
        self.device, self._limit = device, min(limits, default=None)
        self.on_host = 0  # The bytes that the last call has kept in host memory from step to step.
        self._open: dict[Path | None, Tier] = {}
        self.routes: list[Route] = []
        self.of_parameter: dict[str, Tier] = {}
        for request in offloads:
            self._add(model, request)
        fit = first_of(requests, Fit)
        self.spare = None if fit is None or fit.offload_to is None else self._tier(fit.offload_to).in_trace

    def all(self) -> list[Tier]:
        """Every tier that a request has named, each once."""
        return list(self._open.values())

    def maps(self, tensor: torch.Tensor) -> bool:
        """Whether the tensor's memory belongs to one of the tiers."""
        return any(tier.maps(tensor) for tier in self._open.values())

    def named(self, name: str) -> Tier:
        """The tier that traces refer to by this name."""
        return next(each for each in self._open.values() if each.name == name)

    def capacity(self, name: str) -> int | None:
        """The number of bytes that this rank can keep on the named tier in all, or None if that is unknown.

        It includes the host memory that the rank has taken already, which no longer shows as free.
        """
        if name == HOST:
            return free_bytes() + max([self.on_host, *(each.pool.taken for each in self.all())])
        return tier.capacity() if isinstance(tier := self.named(name), DiskTier) else None

    def beyond(self, budget: int | None, slots: Sequence[Slot], ranks: int) -> dict[str, Tier]:
        """The tier for each frozen weight that must be built there, since not all weights fit the budget.

        The last layers go first, as when `Fit` moves weights. It moves more once it knows the step.
        """
        if budget is None or self.spare is None:
            return {}
        own = [each for each in slots if each.is_parameter and each.name not in self.of_parameter]
        excess, found = sum(each.stored_bytes for each in own) // ranks - _MOST_WEIGHTS * budget, {}
        for each in reversed(own):
            if excess > 0 and each.tensor.is_meta and not each.tensor.requires_grad and each.tensor.dim() > 1:
                found[each.name], excess = self.named(self.spare.name), excess - each.stored_bytes // ranks
        return found

    def check_capacity(self, slots: Sequence[Slot], places: Mapping[str, Tier], ranks: int) -> None:
        """Raise if a tier is too small for this rank's share of the weights that are still to be built there."""
        blanks = [(each.name, each.stored_bytes) for each in slots if each.tensor.is_meta]
        for tier in self.all():
            size = sum(size for name, size in blanks if places.get(name) is tier) // ranks
            if size and (capacity := self.capacity(tier.name)) is not None and size > capacity:
                raise TracefitError(
                    f"The offloaded weights need {format_bytes(size)} of {tier.in_trace.description}, and a rank has "
                    f"{format_bytes(capacity)}. Offload to a folder with more space, or use more hosts."
                )

    def release(self, tensor: torch.Tensor) -> None:
        """Tell the tier that stores this tensor that the host is done with it for now."""
        next(each for each in self._open.values() if each.maps(tensor)).release(tensor)

    def synchronize(self) -> None:
        """Wait for the copies to all tiers, so that the host can read what has been stored."""
        for each in self._open.values():
            each.synchronize()

    def device_of(self, tensor: torch.Tensor) -> torch.device:
        """The device that a tensor counts as being on. A dry run overrides this."""
        return tensor.device

    def _open_tier(self, name: str, folder: Path | None) -> Tier:
        return open_tier(name, folder, self.device, pinned_pool(self, self._limit, self.device))

    def _add(self, model: nn.Module, request: Offload) -> None:
        is_for_weights = request.parameters and request.modules is None and not any(True for _ in blocks_of(model))
        modules: Any = [""] if is_for_weights else request.modules
        tier = self._tier(request.to)
        route = Route(select(model, modules), tier.in_trace)
        for other in self.routes:
            if other.tier is not route.tier and (both := sorted(set(route.modules) & set(other.modules))):
                raise _in_two_places(both)
        self.routes.append(route)
        if request.parameters:
            owners = (module for name, module in model.named_modules() if not request.modules or name in route.modules)
            chosen = {id(parameter) for module in owners for parameter in module.parameters(recurse=False)}
            for name, parameter in model.named_parameters():
                is_chosen = id(parameter) in chosen and parameter.numel()
                if is_chosen and self.of_parameter.setdefault(name, tier) is not tier:
                    raise _in_two_places([name])

    def _tier(self, place: str | os.PathLike[str] | None) -> Tier:
        if isinstance(place, str) and place != "cpu" and re.fullmatch(r"(cpu|cuda)(:\d+)?", place, re.IGNORECASE):
            raise TracefitError(
                f'Tensors cannot be offloaded to {place!r}. Pass "cpu" for host memory, or "./{place}" for a folder.'
            )
        folder = None if place is None or place == "cpu" else Path(place).expanduser().resolve()
        if folder not in self._open:
            name = HOST if folder is None else f"disk{len(self._open) or ''}"
            self._open[folder] = self._open_tier(name, folder)
        return self._open[folder]


def _in_two_places(names: Sequence[str]) -> TracefitError:
    return TracefitError(f"Two Offload transforms send {listing(names, 3)} to different places. Remove one of them.")
