"""Works around torch's `nn.TransformerEncoder`, whose padded inference path uses untraceable nested tensors.

That path cannot simply be turned off, since it shows in the results: the padded positions come out as zeros.
"""

import contextlib
from typing import Any, NoReturn

import torch
from torch import nn

from tracefit.patching import all_replaced


class _Nests(Exception):
    """Raised where torch would build a nested tensor. Its argument is the mask of the tokens that are not padding."""


def _nest(source: torch.Tensor, is_token: torch.Tensor, mask_check: bool = True) -> NoReturn:
    raise _Nests(is_token)


def _is_left_aligned(source: torch.Tensor, is_token: torch.Tensor) -> bool:
    return not (is_token[:, 1:] & ~is_token[:, :-1]).any()


def dense_fast_path() -> contextlib.AbstractContextManager[None]:
    """In this block, the encoder's fast path runs on dense tensors. torch's own code decides whether to take it."""
    usual = nn.TransformerEncoder.forward

    def forward(self: nn.TransformerEncoder, src: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        checks = (
            (torch, "_nested_tensor_from_mask", _nest),
            (torch, "_nested_tensor_from_mask_left_aligned", _is_left_aligned),
        )
        try:
            with all_replaced(*checks):
                return usual(self, src, *args, **kwargs)
        except _Nests as nests:
            is_padding = torch.arange(src.size(1), device=src.device) >= nests.args[0].sum(1, keepdim=True)
        for layer in self.layers:
            src = layer(src, src_mask=None, is_causal=False, src_key_padding_mask=is_padding)
        src = src.masked_fill(is_padding[..., None], 0)
        return src if self.norm is None else self.norm(src)

    return all_replaced((nn.TransformerEncoder, "forward", forward))
