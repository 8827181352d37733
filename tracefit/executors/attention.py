"""Giving torch's fused attention kernels the layouts that they assume without checking.

Eager's autograd hands a backward kernel exactly what the forward kernel made. A trace may hand it a group of heads or a
range of tokens, and it chose the kernel by the strides of fake tensors.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload

aten = torch.ops.aten
_ALIGNMENT = 8  # Of the rows of a GPU's attention bias, in elements.


def _with_dense_rows(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.stride(-1) <= 1 else tensor.contiguous()


def _with_aligned_rows(bias: Any) -> Any:
    if bias is None or not any(n > 1 and x % _ALIGNMENT for n, x in zip(bias.shape[:-1], bias.stride(), strict=False)):
        return bias
    stored = bias[tuple(slice(None if step else 1) for step in bias.stride()[:-1])].contiguous()
    return torch.constant_pad_nd(stored, [0, -bias.size(-1) % _ALIGNMENT])[..., : bias.size(-1)].expand(bias.shape)


def _with_tokens_outermost(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.transpose(1, 2).contiguous().transpose(1, 2)


def _fixes_for(kernel: OpOverload) -> dict[str, Callable[[Any], Any]]:
    """By the name of an argument."""
    fixes = {**dict.fromkeys(("query", "key", "value", "out"), _with_dense_rows), "attn_bias": _with_aligned_rows}
    if kernel is not aten._scaled_dot_product_flash_attention_for_cpu_backward.default:
        fixes["logsumexp"] = torch.Tensor.contiguous  # The flash and cuDNN kernels ignore its strides.
    if kernel is aten._scaled_dot_product_efficient_attention_backward.default:
        fixes["out"] = _with_tokens_outermost  # It takes a token's stride to be heads x width.
    return fixes


def checking_strides(kernel: OpOverload) -> Callable[..., Any]:
    """The kernel as a function that first copies each operand which it would misread."""
    fixes = _fixes_for(kernel)
    own = [(at, each.name, fixes[each.name]) for at, each in enumerate(kernel._schema.arguments) if each.name in fixes]

    def attend(*args: Any, **kwargs: Any) -> Any:
        given = [*args]
        for at, name, fix in own:
            if at < len(given):
                given[at] = fix(given[at])
            else:
                kwargs[name] = fix(kwargs[name])
        return kernel._op(*given, **kwargs)

    return attend
