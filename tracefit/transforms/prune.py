"""Specialising the backward trace to the outputs that have a gradient."""

from collections.abc import Collection, Iterator
from typing import Any

import torch
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from tracefit.executors import sizes
from tracefit.executors.aten import operator_for
from tracefit.executors.rules.base import Trait, has
from tracefit.ir import (
    GradientOf,
    Names,
    Tag,
    Tensor,
    Value,
    is_symbol,
    needed_for,
    ops_of,
    placed_like,
    proxies_in,
    results_of,
    rewritten,
    substitute,
    tag_of,
    with_inputs,
)


def prune_gradients(backward: TraceCtx, present: int) -> TraceCtx:
    """Drop what eager's autograd would not run if only the outputs in the bit mask `present` have a gradient.

    (g_loss, g_logits) = take(gradients)          (g_loss, _) = take(gradients)
    a = loss_backward(g_loss)               ->    a = loss_backward(g_loss)
    b = add(g_logits, a)                          dw = mm(a, x)
    dw = mm(b, x)
    """
    names = Names(backward)
    symbols: dict[str, Value] = {}
    absent: set[str] = set()
    zero: dict[str, set[object]] = {}  # Absent only because its value is known: it still counts as a gradient.
    same_as: dict[str, Any] = {}
    ops: list[BoundSymbol] = []

    for op in ops_of(backward):
        op = with_inputs(op, same_as)
        symbols |= {proxy.name: proxy for proxy in op.flat_proxy_outs if is_symbol(proxy)}
        missing = {proxy.name: proxy for proxy in op.flat_proxy_args if proxy.name in absent}
        reach = tag_of(op, GradientOf)
        if any(proxy.name == backward.args[1].name for proxy in op.flat_proxy_args):
            kept = tuple(proxy if present >> index & 1 else None for index, proxy in enumerate(op.output))
            absent.update(
                proxy.name for index, proxy in enumerate(op.output) if proxy is not None and kept[index] is None
            )
            ops.append(op.from_bsym(output=kept))
        elif Tag.ACCUMULATE in op.tags and (rest := [arg for arg in op.args if arg.name not in absent]) and missing:
            same_as[op.output.name] = rest[0]
        elif (missing and reach is None and zero.keys().isdisjoint(missing)) or (
            reach is not None and not reach.outputs & present
        ):
            absent.update(proxy.name for proxy in op.flat_proxy_outs)
        elif missing and Tag.ACCUMULATE not in op.tags and keeps_zeros(op, missing):
            absent.update(proxy.name for proxy in op.flat_proxy_outs)
            zero.update((proxy.name, placed_like(op)) for proxy in op.flat_proxy_outs)
        elif has(op, Trait.TAKES_NONE):
            ops.append(op.from_bsym(args=substitute(op.args, dict.fromkeys(missing))))
        else:  # A node with some of its gradients gets zeros for the others.
            zeros = {}
            for name, proxy in missing.items():
                ops += _zeros_like(proxy, symbols, names, placed_like(op))
                zeros[name] = ops[-1].output
            ops.append(with_inputs(op, zeros))

    results = substitute(results_of(backward), same_as)
    final: dict[str, Any] = dict.fromkeys(absent)
    for proxy in proxies_in(results):
        if proxy.name in zero and final[proxy.name] is None:
            ops += _zeros_like(proxy, symbols, names, zero[proxy.name])
            final[proxy.name] = ops[-1].output
    results = substitute(results, final)
    return rewritten(backward, needed_for(results, ops), results=results)


def keeps_zeros(op: BoundSymbol, zeros: Collection[str]) -> bool:
    """Whether the op's result is known to be zero, given that these arguments are.

    Computing such a result could give NaN, as 0/0 does for the unused eigenvectors of equal eigenvalues.
    """
    is_zero = [getattr(arg, "name", None) in zeros for arg in op.args]
    if has(op, Trait.BILINEAR | Trait.SUM):
        return any(is_zero) if has(op, Trait.BILINEAR) else all(is_zero)
    return (Tag.VIEW in op.tags or has(op, Trait.LINEAR)) and is_zero[0]


def _zeros_like(tensor: Tensor, symbols: dict[str, Value], names: Names, tags: set[object]) -> Iterator[BoundSymbol]:
    shape = []
    for size in tensor.sizes:
        if not isinstance(size, int):
            op = sizes.evaluate(size, symbols, names.numbered("n"), tags)
            yield op
            size = op.output
        shape.append(size)
    options = {"dtype": tensor.torch_dtype, "device": tensor.torch_device}
    yield operator_for(torch.ops.aten.zeros.default).bind([shape], tensor.renamed(names.like("zeros")), tags, options)
