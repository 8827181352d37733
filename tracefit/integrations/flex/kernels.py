"""Running and costing torch's `flex_attention` and `create_block_mask`.

They compile their callbacks for real tensors.
"""

import functools
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch

from tracefit.patching import replaced

CPU_BYTES_PER_SCORE = 5 * 4
_MODULE = "torch.nn.attention.flex_attention"


def functions() -> dict[Any, Callable[..., Any]]:
    """Map both torch functions to what a trace calls in their place. It is empty until their module is imported."""
    module = sys.modules.get(_MODULE)
    return {} if module is None else {module.flex_attention: attend, module.create_block_mask: make_mask}


def _call_flex_attention(*args: Any, **kwargs: Any) -> Any:
    """Call `flex_attention` from a function of our own, so that it gets a separate entry in Dynamo's cache.

    Dynamo caches compiled code by function, and the model's own `torch.compile(flex_attention)` donates buffers.
    """
    return torch.nn.attention.flex_attention.flex_attention(*args, **kwargs)


def _without_donation(graph: Any, inputs: Any) -> Any:
    """Compile a graph with Inductor, without letting its backward kernel overwrite the saved tensors.

    Those belong to the trace, which may run the backward twice.
    """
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
    """Run `flex_attention`: compiled on a GPU, and eagerly on a CPU, where there may be no compiler.

    The eager version holds all attention scores at once.
    """
    if not query.is_cpu:
        return _compiled(_call_flex_attention)(query, *args, **kwargs)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "flex_attention called without torch.compile")
        return sys.modules[_MODULE].flex_attention(query, *args, **kwargs)


def make_mask(*args: Any, _compile: bool = False, **kwargs: Any) -> Any:
    """Run `create_block_mask`: compiled for a GPU and eagerly for a CPU, whatever `_compile` says."""
    device = kwargs.get("device", args[5] if args[5:] else None) or torch.accelerator.current_accelerator(True) or "cpu"
    is_plain = torch.device(device).type == "cpu"
    usual = sys.modules[_MODULE].create_block_mask
    return (usual if is_plain else _compiled(usual))(*args, **kwargs)


def flops_of(scores: Any, key_width: int, value_width: int) -> Any:
    """Return the FLOPs of attention's forward pass, given the number of scores and the head dimensions."""
    return 2 * (key_width + value_width) * scores


def with_scores(work: Any, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Add the costs that no dispatch mode sees to the forward and backward `Work` of a call of `attend`.

    These are the matmuls' FLOPs, and on a CPU the memory of the scores. Other functions' `work` is returned as it is.
    """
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
