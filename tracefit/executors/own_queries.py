"""Fused attention of one rank's queries to all keys and values.

Causal attention needs no mask: the rank's own keys take the causal kernel, the earlier ones the plain kernel, and the
two results are weighted by their softmax's normalisers. Given the joint ones, the backward kernel works on each part.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from thunder.core.symbol import BoundSymbol
from torch._ops import OpOverload

from tracefit.executors.aten import operator_for
from tracefit.executors.rules.base import Rules, Sizes, Trait
from tracefit.executors.symbols import Operator
from tracefit.executors.tokens import stretch

MASKS = "attn_mask", "attn_bias"


def _run(kernel: OpOverload, arguments: dict[str, Any], keys: slice, is_causal: bool) -> Sequence[Any]:
    key, value = (arguments[name][:, :, keys] for name in ("key", "value"))
    sizes = {"max_q": arguments["query"].size(2), "max_k": key.size(2), "compute_log_sumexp": True}
    changes = {name: each for name, each in sizes.items() if name in arguments}
    return operator_for(kernel).function(**arguments | changes | {"key": key, "value": value, "is_causal": is_causal})


def _parts(arguments: dict[str, Any], rank: int, ranks: int) -> list[tuple[slice, bool]]:
    if not arguments["is_causal"]:
        return [(slice(None), False)]
    own = stretch(arguments["key"].size(2), rank, ranks)
    return [(slice(own.start, own.stop), True), *[(slice(own.start), False)] * bool(own.start)]


def _forward(kernel: OpOverload, rank: int, ranks: int, /, **arguments: Any) -> Sequence[Any]:
    if not (count := (query := arguments["query"]).size(2)):  # The kernels refuse that.
        stand_ins = {name: None for name in MASKS if name in arguments}
        stand_ins |= {"query": query.new_zeros(*query.shape[:2], 1, query.size(3))}
        result, *rest = _run(kernel, arguments | stand_ins, slice(None), False)
        return result[:, :, :0], *rest
    own, *others = (_run(kernel, arguments, *each) for each in _parts(arguments, rank, ranks))
    for earlier in others:
        first, second = (each[1].flatten(2)[:, :, :count] for each in (own, earlier))
        share = (second - first).sigmoid()[..., None]
        own[0].copy_(own[0].to(share.dtype).lerp_(earlier[0].to(share.dtype), share))
        first.copy_(torch.logaddexp(first, second))
    return own


def _backward(kernel: OpOverload, rank: int, ranks: int, /, **arguments: Any) -> Sequence[Any]:
    inputs = [arguments[name] for name in ("query", "key", "value")]
    if inputs[0].size(2) and not arguments["is_causal"]:
        return _run(kernel, arguments, slice(None), False)
    inputs += [arguments["attn_bias"]] if len(kernel._schema.returns) > 3 else []
    totals: list[Any] = [None if each is None else torch.zeros_like(each) for each in inputs]
    for keys, is_causal in _parts(arguments, rank, ranks) if inputs[0].size(2) else ():
        made = _run(kernel, arguments, keys, is_causal)
        for total, each in zip((totals[0], totals[1][:, :, keys], totals[2][:, :, keys]), made, strict=False):
            if each is not None:
                total.add_(each)
        del made
    return totals


@functools.cache
def own_queries(kernel: OpOverload) -> Operator:
    """It takes the rank, the count of ranks, and the kernel's arguments by name. Its time is the last rank's."""
    usual, is_backward = operator_for(kernel), kernel.overloadpacket.__name__.endswith("_backward")

    def whole(op: BoundSymbol) -> BoundSymbol:
        return usual.bind([*(op.kwargs | {"is_causal": False}).values()], op.output)

    def scratch(op: BoundSymbol, sizes: Sizes) -> int:
        first, *others = op.flat_proxy_outs
        parts = sum(map(sizes.bytes, (first, *others))) + (not is_backward) * 8 * sizes.elements(first)
        return rules.scratch(op, sizes) + op.kwargs["is_causal"] * parts

    rules: Rules = usual.rules.through(whole)
    function = functools.partial(_backward if is_backward else _forward, kernel)
    return Operator(f"{usual.symbol.name}_of_own_queries", function, rules=rules.but(Trait.NO_CHOICE, scratch=scratch))
