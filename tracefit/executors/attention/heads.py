"""The ops that repeat the heads of keys and values, so that more ranks can each take some."""

import torch

from tracefit.executors.rules.base import Rules, ShardingRule
from tracefit.executors.symbols import Operator


def _repeat(tensor: torch.Tensor, times: int) -> torch.Tensor:
    batch, heads, tokens, width = tensor.shape
    result = tensor.new_empty(batch, tokens, heads, times, width)
    return result.copy_(tensor.transpose(1, 2).unsqueeze(3)).flatten(2, 3).transpose(1, 2)


def _sum(gradient: torch.Tensor, times: int) -> torch.Tensor:
    return gradient.transpose(1, 2).unflatten(2, (-1, times)).sum(3).contiguous().transpose(1, 2)


# Both take and give [batch, heads, tokens, features], and their results have the tokens outermost in memory.
_FACTORS = "row", None, "token", None
_RULES = Rules(sharding=lambda op: ShardingRule([_FACTORS], [_FACTORS]))
repeat_heads, sum_heads = Operator("repeat_heads", _repeat, rules=_RULES), Operator("sum_heads", _sum, rules=_RULES)
