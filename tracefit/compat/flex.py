"""torch's `flex_attention` and `create_block_mask`. They compile their callbacks, for real tensors."""

import functools
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch

from tracefit.compat.functional import replaced

PLANNED = "tracefit::flex_attention"  # The operator of a dry run, which has no kernel.
CPU_BYTES_PER_SCORE = 5 * 4
_MODULE = "torch.nn.attention.flex_attention"


def functions() -> dict[Any, Callable[..., Any]]:
    """What a trace calls in the place of each, if the model can have imported them."""
    module = sys.modules.get(_MODULE)
    return {} if module is None else {module.flex_attention: attend, module.create_block_mask: make_mask}


def planned_functions() -> dict[Any, Callable[..., Any]]:
    """The same for a dry run. These work on fake tensors alone."""
    _planned_operator()
    return dict(zip(functions(), (_planned_attention, _planned_mask), strict=False))


def _call_flex_attention(*args: Any, **kwargs: Any) -> Any:
    """Dynamo keeps compiled code by function, and the model's own `torch.compile(flex_attention)` donates buffers."""
    return torch.nn.attention.flex_attention.flex_attention(*args, **kwargs)


def _without_donation(graph: Any, inputs: Any) -> Any:
    """A backward kernel must not write over what was saved, since that belongs to the trace, which may run it twice."""
    from torch._functorch._aot_autograd import graph_compile
    from torch._inductor.compile_fx import compile_fx

    with (
        torch._functorch.config.patch(enable_autograd_cache=False),
        replaced(graph_compile, "collect_bw_donated_buffer_idxs", lambda *_: []),
    ):
        return compile_fx(graph, inputs)


@functools.cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, backend=_without_donation)


def attend(query: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Unless it is compiled, it holds all scores at once. A CPU may have no compiler."""
    if not query.is_cpu:
        return _compiled(_call_flex_attention)(query, *args, **kwargs)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "flex_attention called without torch.compile")
        return sys.modules[_MODULE].flex_attention(query, *args, **kwargs)


def make_mask(*args: Any, _compile: bool = False, **kwargs: Any) -> Any:
    device = kwargs.get("device", args[5] if args[5:] else None) or torch.accelerator.current_accelerator(True) or "cpu"
    is_plain = torch.device(device).type == "cpu"
    usual = sys.modules[_MODULE].create_block_mask
    return (usual if is_plain else _compiled(usual))(*args, **kwargs)


def flops_of(scores: Any, key_width: int, value_width: int) -> Any:
    """Of the forward pass."""
    return 2 * (key_width + value_width) * scores


def with_scores(work: Any, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A call's `Work` in each pass, with what no dispatch mode sees: the products, and on a CPU the scores."""
    if function is not attend:
        return work
    query, key, value = (*args, *(kwargs[x] for x in ("query", "key", "value") if x in kwargs))[:3]
    count = query.size(0) * query.size(1) * query.size(2) * key.size(2)
    count = count if isinstance(count, int) else count.node.expr
    flops = flops_of(count, int(query.size(3)), int(value.size(3)))
    scratch = CPU_BYTES_PER_SCORE * count * int(query.is_cpu)
    return tuple(
        x._replace(flops=flops * times, scratch=x.scratch + scratch) for x, times in zip(work, (1, 2), strict=True)
    )


@functools.cache
def _planned_operator() -> Callable[..., Any]:
    """It saves what the real kernel saves: its operands, its result, and each row's log-sum-exp."""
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
        return result, sys.modules[_MODULE].AuxOutput(**asked)
    return (result, statistics) if return_lse or any(args[4:5]) else result


def _planned_mask(mask_mod: Any, B: Any, H: Any, Q_LEN: int, KV_LEN: int, *_: Any, **options: Any) -> Any:
    """With a single block, since only `_planned_attention` reads it."""
    counts = torch.ones(B or 1, H or 1, 1, dtype=torch.int32, device="cpu")
    return sys.modules[_MODULE].BlockMask.from_kv_blocks(
        counts, counts[..., None], mask_mod=mask_mod, seq_lengths=(Q_LEN, KV_LEN), compute_q_blocks=False
    )
