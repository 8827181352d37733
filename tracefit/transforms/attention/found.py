"""One attention in a joint trace, with its backward pass, however the model wrote it."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from thunder.core.symbol import BoundSymbol

from tracefit.executors.attention import attention_backward
from tracefit.executors.attention.conditions import AllOf, joined
from tracefit.executors.attention.visible import Mask
from tracefit.executors.rules.attention import Attention
from tracefit.executors.rules.base import arguments_of, kind_of
from tracefit.ir import Tensor, must_run
from tracefit.transforms.attention.masks import CAUSAL, MaskReader
from tracefit.transforms.graph import Graph, NotProven

aten = torch.ops.aten
SAME_ORDER = 0, 1, 2, 3
DROPOUT = "it has dropout, whose random numbers must be eager's"


class Result(NamedTuple):
    """A value of the trace that is one of attention's results, with its dimensions in this `order`."""

    tensor: Tensor
    order: Sequence[int] = SAME_ORDER


@dataclasses.dataclass(frozen=True)
class Found:
    """An attention. The new ops take the places of `forward` and `backward`, and make its results.

    `inputs` has the query, key, value and any sinks. `gradients` has those of them that the trace needs, by name.
    """

    inputs: Mapping[str, Tensor]
    mask: Mask
    options: Mapping[str, Any]
    forward: BoundSymbol
    out: Tensor
    backward: BoundSymbol | None = None
    grad_out: Tensor | None = None
    gradients: Mapping[str, Result] = dataclasses.field(default_factory=dict)


def masked_kernel(op: BoundSymbol, graph: Graph, masks: MaskReader) -> Found | None:
    """The attention of a fused kernel, if it is given a mask with a row for each query."""
    call = Attention.of(op)
    if call.mask is None or call.query.ndim != 4 or call.query.sizes[2] == 1 or 0 in call.query.shape + call.key.shape:
        return None
    if isinstance(call.mask, Tensor) and (
        call.mask.ndim < 2 or 1 in call.mask.sizes[-2:] or 0 in call.mask.strides[-2:]
    ):
        return None
    if call.dropout_p != 0 or must_run(op):
        raise NotProven(DROPOUT)
    mask = masks.additive(call.mask, getattr(call.mask, "torch_dtype", call.query.torch_dtype))
    condition = joined(AllOf, mask.condition, *[CAUSAL] * call.is_causal)
    if call.is_causal and mask.fill != -torch.inf:
        raise NotProven("it is finite, and the kernel is causal too")
    mask = mask._replace(condition=condition, zeroes_empty_rows=mask.fill == -torch.inf)
    inputs, options = (
        dict(zip(Attention._fields[:3], call[:3], strict=True)),
        {"kernel": call.kernel, "scale": call.scale},
    )
    users = [*{id(x): x for each in op.flat_proxy_outs[1:] for x in graph.users(each)}.values()]
    if not users:
        return Found(inputs, mask, options, op, op.output[0])
    backward, own = users[0], [getattr(each, "name", None) for each in (*call[:4], *op.output[:2])]
    if (
        users[1:]
        or backward.sym is not attention_backward.symbol
        or [getattr(x, "name", None) for x in backward.args[:6]] != own
    ):
        raise NotProven("more than its own backward pass reads the kernel's statistics")
    gradients = {
        name: Result(x) for name, x in zip(inputs, backward.output, strict=False) if x is not None and graph.users(x)
    }
    return Found(inputs, mask, options, op, op.output[0], backward, backward.args[6], gradients)


def without_repeats(found: Found, graph: Graph) -> Found:
    """The attention on grouped keys and values, if the model has repeated each for its group of queries."""
    inputs, gradients = dict(found.inputs), dict(found.gradients)
    for name in ("key", "value"):
        grouped = graph.reshaped_from(inputs[name], 5)
        expand = graph.maker(graph.source(grouped))
        if grouped is None or expand is None or kind_of(expand) is not aten.expand:
            return found
        (batch, heads, _, *rest), source = grouped.sizes, graph.reshaped_from(expand.args[0], 4)
        is_by_heads = (batch, *rest) == (inputs[name].sizes[0], *inputs[name].sizes[2:])
        if source is None or not is_by_heads or source.sizes != (batch, heads, *rest):
            return found
        if expand.args[0].sizes != (batch, heads, 1, *rest):
            return found
        inputs[name] = source
        if name in gradients and (summed := _summed(gradients[name], grouped, source, graph)) is not None:
            gradients[name] = summed
        elif name in gradients:
            return found
    is_alike = inputs["key"].sizes[1] == inputs["value"].sizes[1]
    return dataclasses.replace(found, inputs=inputs, gradients=gradients) if is_alike else found


def _summed(gradient: Result, grouped: Tensor, source: Tensor, graph: Graph) -> Result | None:
    """The sum of a repeated tensor's gradient over its groups, if the trace does nothing else with it."""
    tensor, order = graph.last_layout(*gradient)
    by_group = graph.reshaped_to(tensor, grouped.sizes) if tuple(order) == SAME_ORDER else None
    op, *others = ([] if by_group is None else graph.users(by_group)) or [None]
    if op is None or others or kind_of(op) is not aten.sum or arguments_of(op).get("dim") != [2]:
        return None
    total = graph.reshaped_to(op.output, source.sizes)
    return Result(total) if total is not None and total.torch_dtype == source.torch_dtype else None
