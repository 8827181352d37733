"""The placeholders that a dry run calls for `flex_attention` and `create_block_mask`, which need real tensors."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from tracefit.integrations.flex import kernels as flex

PLANNED = "tracefit::flex_attention"  # It has no kernel.


def functions() -> dict[Any, Callable[..., Any]]:
    """Map both torch functions to their placeholders, and register the operator that those use."""
    _planned_operator()
    return dict(zip(flex.functions(), (_planned_attention, _planned_mask), strict=False))


@functools.cache
def _planned_operator() -> Callable[..., Any]:
    """Define and return a fake-only attention operator that saves the same tensors as the real kernel.

    These are its operands, its result, and each row's log-sum-exp.
    """
    inputs = "Tensor query, Tensor key, Tensor value"
    torch.library.define(PLANNED, f"({inputs}) -> (Tensor, Tensor)")
    torch.library.define(f"{PLANNED}_backward", f"({inputs}, Tensor[] others) -> (Tensor, Tensor, Tensor)")

    def forward(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        batch, heads, tokens, _ = query.shape
        result = query.new_empty(batch, tokens, heads, value.size(3)).transpose(1, 2)
        return result, query.new_empty(batch, heads, tokens, dtype=torch.float32)

    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        query, key, value, *results = ctx.saved_tensors
        return torch.ops.tracefit.flex_attention_backward(query, key, value, [*results, *gradients])

    torch.library.register_fake(PLANNED, forward)
    torch.library.register_fake(f"{PLANNED}_backward", lambda *args: tuple(map(torch.empty_like, args[:3])))
    torch.library.register_autograd(
        PLANNED, backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs, *output)
    )
    return torch.ops.tracefit.flex_attention


def _planned_attention(
    query: Any, key: Any, value: Any, *args: Any, return_lse: bool = False, return_aux: Any = None, **_: Any
) -> Any:
    result, statistics = _planned_operator()(query, key, value)
    if return_aux is not None:
        asked = {name: statistics for name, is_asked in return_aux._asdict().items() if is_asked}
        return result, torch.nn.attention.flex_attention.AuxOutput(**asked)
    return (result, statistics) if return_lse or any(args[4:5]) else result


def _planned_mask(mask_mod: Any, B: Any, H: Any, Q_LEN: int, KV_LEN: int, *_: Any, **options: Any) -> Any:
    """Return a `BlockMask` with a single block, which is enough since only `_planned_attention` receives it."""
    counts = torch.ones(B or 1, H or 1, 1, dtype=torch.int32, device="cpu")
    return torch.nn.attention.flex_attention.BlockMask.from_kv_blocks(
        counts, counts[..., None], mask_mod=mask_mod, seq_lengths=(Q_LEN, KV_LEN), compute_q_blocks=False
    )
