"""Calling torch's fused attention kernels, with the layouts that they assume without checking.

Eager's autograd hands a backward kernel exactly what the forward kernel made. A trace may hand it a group of heads or a
range of tokens, and it chose the kernel by the strides of fake tensors.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

Arguments = dict[str, Any]  # Those of an attention op, by their names.
Kernel = Callable[[Arguments], Any]

_KERNELS = {
    "cpu": "_scaled_dot_product_flash_attention_for_cpu",
    "flash": "_scaled_dot_product_flash_attention",
    "efficient": "_scaled_dot_product_efficient_attention",
    "cudnn": "_scaled_dot_product_cudnn_attention",
}
_OVERLOADS = {
    (kernel, is_backward): getattr(torch.ops.aten, name + "_backward" * is_backward).default
    for kernel, name in _KERNELS.items()
    for is_backward in (False, True)
}
NAMES = {overload: key for key, overload in _OVERLOADS.items()}
# The kernels' own names for the attention op's arguments, and their arguments that the op leaves out.
ALIASES = {"attn_mask": "mask", "attn_bias": "mask", "grad_out_": "grad_out"}
IMPLIED = "max_q", "max_k", "return_debug_mask"
_ALIGNMENT = 8  # Of the rows of a GPU's attention bias, in elements.


def _with_dense_rows(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.stride(-1) <= 1 else tensor.contiguous()


def _with_aligned_rows(bias: Any) -> Any:
    if bias is None or not any(n > 1 and x % _ALIGNMENT for n, x in zip(bias.shape[:-1], bias.stride(), strict=False)):
        return bias
    stored = bias[tuple(slice(None if step else 1) for step in bias.stride()[:-1])].contiguous()
    return torch.constant_pad_nd(stored, [0, -bias.size(-1) % _ALIGNMENT])[..., : bias.size(-1)].expand(bias.shape)


def with_tokens_outermost(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor of [batch, heads, tokens, features] that lies in memory as [batch, tokens, heads, features]."""
    return tensor.transpose(1, 2).contiguous().transpose(1, 2)


@functools.cache
def kernel_for(kernel: str, is_backward: bool) -> Kernel:
    """A function that calls the named kernel, after copying each operand whose layout the kernel would misread."""
    fixes: dict[str, Any] = dict.fromkeys(("query", "key", "value", "out"), _with_dense_rows)
    if kernel != "cpu":  # The flash and cuDNN kernels ignore the strides of the log-sum-exp.
        fixes |= {"mask": _with_aligned_rows, "logsumexp": torch.Tensor.contiguous}
    if kernel == "efficient":  # It takes a token's stride to be heads x width.
        fixes["out"] = with_tokens_outermost
    overload = _OVERLOADS[kernel, is_backward]
    names = {each.name: ALIASES.get(each.name, each.name) for each in overload._schema.arguments}

    def run(arguments: Arguments) -> Any:
        implied = dict(zip(IMPLIED, (arguments["query"].size(-2), arguments["key"].size(-2), False), strict=True))
        given = arguments | implied | {name: fix(arguments[name]) for name, fix in fixes.items() if name in arguments}
        return overload._op(**{own: given.get(name) for own, name in names.items()})

    return run
