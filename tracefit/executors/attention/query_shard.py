"""Attention of one context-parallel rank's queries to all keys and values.

Causal attention needs no mask: the rank's own keys take the causal kernel, the earlier ones the plain kernel, and the
two results are weighted by their log-sum-exps. Given the joint log-sum-exp, the backward kernel works on each part.
"""

from collections.abc import Sequence
from typing import Any

import torch

from tracefit.executors.attention.kernels import Arguments, Kernel
from tracefit.mesh.shards import even_range


def forward(kernel: Kernel, arguments: Arguments, rank: int, ranks: int) -> Sequence[Any]:
    """The kernel's results for this rank's queries."""
    if not (count := (query := arguments["query"]).size(2)):  # The kernels refuse that.
        one_query = {"query": query.new_zeros(*query.shape[:2], 1, query.size(3)), "mask": None}
        result, *rest = _run(kernel, arguments | one_query, slice(None), False)
        return result[:, :, :0], *rest
    own, *others = (_run(kernel, arguments, *each) for each in _parts(arguments, rank, ranks))
    for earlier in others:
        first, second = (each[1].flatten(2)[:, :, :count] for each in (own, earlier))
        share = (second - first).sigmoid()[..., None]
        own[0].copy_(own[0].to(share.dtype).lerp_(earlier[0].to(share.dtype), share))
        first.copy_(torch.logaddexp(first, second))
    return own


def backward(kernel: Kernel, arguments: Arguments, rank: int, ranks: int) -> Sequence[Any]:
    """The gradient of this rank's queries, and its part of the sums that are the other gradients."""
    inputs = [arguments[name] for name in ("query", "key", "value")]
    if inputs[0].size(2) and not arguments["is_causal"]:
        return _run(kernel, arguments, slice(None), False)
    inputs += [arguments["mask"]] if "grad_input_mask" in arguments else []
    totals: list[Any] = [None if each is None else torch.zeros_like(each) for each in inputs]
    for keys, is_causal in _parts(arguments, rank, ranks) if inputs[0].size(2) else ():
        made = _run(kernel, arguments, keys, is_causal)
        for total, each in zip((totals[0], totals[1][:, :, keys], totals[2][:, :, keys]), made, strict=False):
            if each is not None:
                total.add_(each)
        del made
    return totals


def _parts(arguments: Arguments, rank: int, ranks: int) -> list[tuple[slice, bool]]:
    """The ranges of keys that the rank's queries see, and whether each is seen causally."""
    if not arguments["is_causal"]:
        return [(slice(None), False)]
    own = even_range(arguments["key"].size(2), rank, ranks)
    return [(slice(own.start, own.stop), True), *[(slice(own.start), False)] * bool(own.start)]


def _run(kernel: Kernel, arguments: Arguments, keys: slice, is_causal: bool) -> Sequence[Any]:
    key, value = (arguments[name][:, :, keys] for name in ("key", "value"))
    return kernel(arguments | {"key": key, "value": value, "is_causal": is_causal, "compute_log_sumexp": True})
