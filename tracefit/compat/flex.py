"""torch's `flex_attention` and `create_block_mask`. They compile their callbacks, for real tensors."""

import functools
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch

_MODULE = "torch.nn.attention.flex_attention"


def functions() -> dict[Any, Callable[..., Any]]:
    """What a trace calls in the place of each, if the model can have imported them."""
    module = sys.modules.get(_MODULE)
    return {} if module is None else {module.flex_attention: attend, module.create_block_mask: make_mask}


@functools.cache
def _compiled(name: str) -> Callable[..., Any]:
    return torch.compile(getattr(sys.modules[_MODULE], name))


def attend(query: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Unless it is compiled, it holds all scores at once. A CPU may have no compiler."""
    if not query.is_cpu:
        return _compiled("flex_attention")(query, *args, **kwargs)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "flex_attention called without torch.compile")
        return sys.modules[_MODULE].flex_attention(query, *args, **kwargs)


def make_mask(*args: Any, _compile: bool = False, **kwargs: Any) -> Any:
    device = kwargs.get("device", args[5] if args[5:] else None) or torch.accelerator.current_accelerator(True) or "cpu"
    is_plain = torch.device(device).type == "cpu"
    return (sys.modules[_MODULE].create_block_mask if is_plain else _compiled("create_block_mask"))(*args, **kwargs)


def with_scores(work: Any, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A call's `Work` in each pass, with what no dispatch mode sees: the products, and on a CPU the scores."""
    if function is not attend:
        return work
    query, key, value = (*args, *(kwargs[x] for x in ("query", "key", "value") if x in kwargs))[:3]
    count = query.size(0) * query.size(1) * query.size(2) * key.size(2)
    count = count if isinstance(count, int) else count.node.expr
    flops, scratch = 2 * (int(query.size(3)) + int(value.size(3))) * count, 5 * 4 * count * int(query.is_cpu)
    return tuple(
        x._replace(flops=flops * times, scratch=x.scratch + scratch) for x, times in zip(work, (1, 2), strict=True)
    )
