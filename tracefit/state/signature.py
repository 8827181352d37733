"""What a trace assumes of a tensor apart from its sizes, and of torch's global switches."""

from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.nn.modules import module as torch_module

from tracefit.compat import engine
from tracefit.compat.fake import is_plain, storage_id
from tracefit.integrations import quantized

_GLOBAL_HOOKS = ("forward_pre_hooks", "forward_hooks", "backward_pre_hooks", "backward_hooks")


def is_traceable(tensor: torch.Tensor) -> bool:
    """Whether this is a dense tensor, or a shard of one, whose class does not override how ops compute."""
    if isinstance(tensor, DTensor):
        return True
    cls = type(tensor)
    plain = cls is torch.nn.Parameter or cls is torch.Tensor or quantized.is_4bit_class(cls) or is_plain(tensor)
    return plain and tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)


def memory_order(tensor: torch.Tensor) -> tuple[int, ...] | None:
    """The dimensions from outermost to innermost, for a permuted tensor without gaps. None for any other."""
    if tensor.is_contiguous():
        return None
    order = tuple(sorted(range(tensor.dim()), key=tensor.stride().__getitem__, reverse=True))
    step = 1
    for dim in reversed(order):
        if tensor.size(dim) != 1 and tensor.stride(dim) != step:
            return None
        step *= tensor.size(dim)
    return order


def gaps(tensor: torch.Tensor) -> tuple[int, ...] | None:
    """The strides of a slice or an expanded tensor. None for any other."""
    return None if tensor.is_contiguous() or memory_order(tensor) else tensor.stride()


def as_captured(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor as a capture sees it: a contiguous copy if it has gaps, so that its strides cause no recompilation."""
    return tensor.contiguous() if gaps(tensor) else tensor


def tensor_signature(tensor: torch.Tensor) -> tuple[Any, ...]:
    """What a guard compares of a tensor: class, dtype, device, number of dimensions, autograd flags and layout."""
    if not is_traceable(tensor):
        return type(tensor), tensor.layout
    layout = (tensor.device_mesh, tensor.placements) if isinstance(tensor, DTensor) else memory_order(tensor)
    return type(tensor), tensor.dtype, tensor.device, tensor.dim(), tensor.requires_grad, tensor.is_leaf, layout


def overlap(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Whether writing to one may change the other."""
    if storage_id(one) != storage_id(other):
        return False
    (start, end), (other_start, other_end) = _extent(one), _extent(other)
    return start < other_end and other_start < end


def _extent(tensor: torch.Tensor) -> tuple[int, int]:
    first = int(tensor.storage_offset())
    last = first + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return first * tensor.itemsize, (last + 1 if tensor.numel() else first) * tensor.itemsize


def global_hooks() -> tuple[dict[int, Any], ...]:
    """torch's live tables of the forward and backward hooks that apply to all modules."""
    return tuple(getattr(torch_module, f"_global_{kind}") for kind in _GLOBAL_HOOKS)


def switches() -> dict[str, Any]:
    """The global settings that decide which ops a module's code turns into."""
    backends = torch.backends
    return {
        "grad mode": torch.is_grad_enabled(),
        "autocast": [
            (torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device), torch.is_autocast_cache_enabled())
            for device in ("cpu", "cuda")
        ],
        "the default dtype": torch.get_default_dtype(),
        "the default device": engine.default_device(),
        "deterministic mode": torch.are_deterministic_algorithms_enabled(),
        "the enabled backends": (backends.cudnn.enabled, backends.mkldnn.enabled, backends.mha.get_fastpath_enabled()),
        "the attention kernels": (
            backends.cuda.flash_sdp_enabled(),
            backends.cuda.mem_efficient_sdp_enabled(),
            backends.cuda.math_sdp_enabled(),
            backends.cuda.cudnn_sdp_enabled(),
        ),
        "the validation of distributions": torch.distributions.Distribution._validate_args,
        "the global module hooks": [tuple(hooks) for hooks in global_hooks()],
    }
