"""The simulated tiers and GPU kernels of a dry run, which plays the first rank, as that has the largest shards."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from tracefit.capture.joint import Capture
from tracefit.compat import dtensor
from tracefit.executors.offload.copier import Copier
from tracefit.executors.offload.pool import Pool
from tracefit.executors.offload.tier import HOST, HostTier, Tier
from tracefit.executors.rules.base import Trait, has
from tracefit.executors.rules.device import Device
from tracefit.ir import Tensor, ops_of, values_of
from tracefit.runtime.tiers import Tiers, check_tier

CPU = torch.device("cpu")
# Only flash attention takes grouped heads on every GPU, and only it pads a head to a multiple of so many bytes.
_WIDEST_FLASH, _ALIGNMENT = 256, 16


class SimulatedTiers(Tiers):
    """Tiers that hold nothing. Every tensor counts as being on the device, apart from offloaded weights."""

    def __init__(self, model: nn.Module, requests: Sequence[Any], profile: Device) -> None:
        super().__init__(model, requests, torch.device(profile.type))
        self._model, self._profile = model, profile

    @functools.cached_property
    def _offloaded(self) -> set[int]:
        chosen = [each for name, each in self._model.named_parameters() if name in self.of_parameter]
        return {*map(id, chosen), *(id(dtensor.local(each)) for each in chosen)}

    def maps(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._offloaded

    def device_of(self, tensor: torch.Tensor) -> torch.device:
        return CPU if self.maps(tensor) else self.device

    def capacity(self, name: str) -> int | None:
        return self._profile.host_memory if name == HOST else None

    def _open_tier(self, name: str, folder: Path | None) -> Tier:
        check_tier(folder, self.device)
        return HostTier(name, Copier(CPU), Pool(0), folder)  # The folder is never made.


class GpuKernels(TorchFunctionMode):
    """Makes a capture on the CPU save what a GPU's attention and dropout kernels would save."""

    def __init__(self) -> None:
        super().__init__()
        self.notes: dict[str, None] = {}
        self._dropout = 0.0

    def restore_dropout(self, captured: Capture) -> None:
        """Put the dropout back into the attention ops, so that the passes see that they cannot shard them."""
        for op in ops_of(captured.trace) if self._dropout else ():
            if has(op, Trait.ATTENTION):
                op.kwargs = {**op.kwargs, "dropout_p": self._dropout}

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        own: Any = {F.scaled_dot_product_attention: self._attention, F.dropout: _dropout}.get(func)
        return (own or func)(*args, **kwargs or {})

    def _attention(
        self, query: Any, key: Any, value: Any, attn_mask: Any = None, dropout_p: float = 0, *args: Any, **kwargs: Any
    ) -> torch.Tensor:
        """Attention by the CPU's fused kernel, which saves what a GPU's does.

        Dropout is left out, since a GPU saves only a seed for it.
        """
        cause = None
        is_flash = query.itemsize == 2 and attn_mask is None and query.size(-1) <= _WIDEST_FLASH
        if query.dim() != 4 or query.dtype is torch.float64:
            self.notes["No fused attention kernel takes this model's inputs, so all its scores are counted."] = None
        elif query.size(1) != key.size(1) and not is_flash:
            cause = "grouped heads in float32, with a mask, or wider than 256"
        elif query.size(-1) * query.itemsize % _ALIGNMENT and not is_flash:
            cause = f"heads of width {query.size(-1)}"
        elif attn_mask is not None and attn_mask.requires_grad:
            cause = "a trained attention bias"
        elif query.size(-1) != value.size(-1):
            cause = "values of another width than the keys"
        else:
            self._dropout = max(self._dropout, dropout_p)
            return F.scaled_dot_product_attention(query, key, value, attn_mask, 0.0, *args, **kwargs)
        if cause is not None:
            note = f"A dry run cannot tell what a GPU's attention saves for {cause}. It counts all the scores."
            self.notes[note] = None
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            return F.scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, *args, **kwargs)


def _dropout(input: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> torch.Tensor:
    """Dropout that saves one byte for each element, as a GPU's does."""
    is_fused = training and not inplace and 0 < p < 1
    return torch.native_dropout(input, p, True)[0] if is_fused else F.dropout(input, p, training, inplace)


def move_to(captured: Capture, device: torch.device) -> None:
    """Mark every tensor as being on `device`, by which the passes choose collectives and count buffers."""
    for each in values_of(captured.trace):
        if isinstance(each, Tensor):
            each.torch_device = device
