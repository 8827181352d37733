"""Masked attention in blocks of queries, each against only the keys that it can see. It serves any mask and device.

A block runs through one of torch's fused kernels if the model called one, and otherwise through matmuls and a softmax.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from tracefit.executors.attention.kernels import Arguments, kernel_for, with_tokens_outermost
from tracefit.executors.attention.visible import VisibleKeys
from tracefit.executors.loss.formula import summed_dtype
from tracefit.executors.rules.attention import WRITTEN_OUT, most_scores
from tracefit.mesh.shards import even_range

_BY_QUERY, _BY_KEY = ("query", "sinks", "out", "logsumexp", "grad_out"), ("key", "value")
_PADDED_ROWS = 32  # The efficient kernel's log-sum-exp has a multiple of so many.


class _Block:
    """The arguments of an attention op, cut to some of its `rows` and `keys`. `queries` are those rows in the mask."""

    def __init__(self, whole: Arguments, visible: VisibleKeys, rows: slice, queries: slice, keys: slice) -> None:
        self.rows, self.keys, self._visible, self._queries = rows, keys, visible, queries
        parts = {name: part for names, part in ((_BY_QUERY, rows), (_BY_KEY, keys)) for name in names}
        self._own = whole | {name: whole[name][:, :, part] for name, part in parts.items() if name in whole}
        self._groups = whole["query"].size(1) // whole["key"].size(1)

    def forward(self) -> Sequence[Any]:
        """The block's result, and its log-sum-exp if its backward needs one."""
        if self._own["kernel"] == WRITTEN_OUT:
            return self._written_out(*self._inputs()), None
        out, logsumexp, *_ = self._fused(False)
        return out, logsumexp[:, :, : out.size(2)]

    def backward(self) -> Sequence[torch.Tensor]:
        """The gradients of the block's queries, keys and values, and of its sinks if it has any."""
        if self._own["kernel"] == WRITTEN_OUT:
            with torch.enable_grad():
                inputs = [each.detach().requires_grad_() for each in self._inputs()]
                return torch.autograd.grad(self._written_out(*inputs), inputs, self._own["grad_out"])
        query, *others = self._fused(True)[:3]
        if query.is_cuda and self._groups > 1:
            others = [each.unflatten(1, (-1, self._groups)).sum(2) for each in others]
        return query, *others

    def _inputs(self) -> list[torch.Tensor]:
        return [self._own[name] for name in ("query", "key", "value", "sinks") if name in self._own]

    def _fused(self, is_backward: bool) -> Sequence[Any]:
        """A GPU uses the efficient kernel, since cuDNN would build a plan for each new size of a block."""
        mask = self._visible.bias(self._queries, self.keys)
        own: dict[str, Any] = {**self._own, "mask": mask, "dropout_p": 0.0, "is_causal": False}
        if not (query := own["query"]).is_cuda:
            return kernel_for("cpu", is_backward)(own)
        own |= {"mask": own["mask"].expand(-1, query.size(1), -1, -1), "compute_log_sumexp": True}
        if self._groups > 1:
            own |= {name: own[name][:, :, None].expand(-1, -1, self._groups, -1, -1).flatten(1, 2) for name in _BY_KEY}
        if is_backward:
            own |= dict.fromkeys(("philox_seed", "philox_offset"), torch.zeros((), dtype=torch.int64, device="cpu"))
            own["logsumexp"] = torch.constant_pad_nd(own["logsumexp"], [0, -query.size(2) % _PADDED_ROWS], torch.inf)
            own["grad_input_mask"] = [True, True, True, False]
        return kernel_for("efficient", is_backward)(own)

    def _written_out(self, query: Any, key: Any, value: Any, sinks: Any = None) -> torch.Tensor:
        """Each key head takes the queries of its group as more rows, so no key is repeated."""
        mask, scale, cap, rows = self._visible.mask, self._own["scale"], self._own.get("cap"), query.shape[:3]
        scores = (query.reshape(*key.shape[:2], -1, query.size(3)) @ key.mT).reshape(*rows, -1)
        scores = scores.to(summed_dtype(scores.dtype))
        scores = (scores * scale if cap is None else (scores * (scale / cap)).tanh() * cap).to(mask.dtype)
        if mask.replaces:
            scores = torch.where(self._visible.holds(self._queries, self.keys), scores, mask.fill)
        else:
            scores = scores + self._visible.bias(self._queries, self.keys)
        dtype = summed_dtype(scores.dtype)
        if sinks is not None:
            scores = torch.cat([scores, sinks], -1).softmax(-1, dtype)[..., :-1]
        else:
            scores = (
                torch.ops.aten._safe_softmax(scores, -1, dtype) if mask.zeroes_empty_rows else scores.softmax(-1, dtype)
            )
        return (scores.to(value.dtype).reshape(*key.shape[:2], -1, key.size(2)) @ value).reshape(*rows, -1)


def _blocks(arguments: Arguments, visible: VisibleKeys) -> Iterator[_Block]:
    batch, heads, count, width = arguments["query"].shape
    queries, keys = even_range(visible.shape[1], *arguments.get("query_shard", (0, 1))), visible.shape[2]
    most = most_scores((batch, heads, count, width), keys, arguments["kernel"], visible.device.type)
    if visible.is_small and 0 < count * keys <= most:
        spans = [(slice(queries.start, queries.stop), slice(0, keys))]
    else:
        spans = visible.blocks(queries, most, batch * heads * width)
    for own, seen in spans:
        yield _Block(arguments, visible, slice(own.start - queries.start, own.stop - queries.start), own, seen)


def _blank(like: torch.Tensor, width: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_permuted((*like.shape[:3], width), (0, 2, 1, 3), dtype=dtype, device=like.device)


def forward(arguments: Arguments, visible: VisibleKeys) -> Sequence[torch.Tensor]:
    """The result and the log-sum-exp."""
    query = arguments["query"]
    out = _blank(query, arguments["value"].size(3), query.dtype)
    logsumexp = query.new_zeros(query.shape[:3], dtype=summed_dtype(query.dtype))
    for block in _blocks(arguments, visible):
        for total, part in zip((out, logsumexp), block.forward(), strict=True):
            if part is not None:
                total[:, :, block.rows] = part
    return out, logsumexp


def backward(arguments: Arguments, visible: VisibleKeys) -> Sequence[torch.Tensor]:
    """The gradients. Those of the keys and values are summed over the blocks in float32."""
    query, key, value = (arguments[name] for name in ("query", "key", "value"))
    by_query = [_blank(query, query.size(3), query.dtype)]
    by_query += [arguments["sinks"].new_empty(arguments["sinks"].shape)] if "sinks" in arguments else []
    by_key: list[torch.Tensor] = []
    for block in _blocks(arguments, visible):
        made = block.backward()
        if (made[0].shape, made[1].shape) == (query.shape, key.shape):
            return [*map(with_tokens_outermost, made[:3]), *(each.contiguous() for each in made[3:])]
        by_key = by_key or [_blank(each, each.size(3), summed_dtype(each.dtype)).zero_() for each in (key, value)]
        for total, part in zip(by_query, (made[0], *made[3:]), strict=True):
            total[:, :, block.rows] = part
        for total, part in zip(by_key, made[1:3], strict=True):
            total[:, :, block.keys].add_(part)
        del made, part
    by_key = by_key or [_blank(each, each.size(3), each.dtype).zero_() for each in (key, value)]
    return [by_query[0], *(each.to(key.dtype) for each in by_key), *by_query[1:]]
