"""The pass that lets rows whose label is ignored skip the output head."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy
import torch
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from tracefit.executors import host
from tracefit.executors.loss.chunks import LossArguments, chunked_loss
from tracefit.executors.rules.base import Sizes, Trait, arguments_of, has, kind_of
from tracefit.ir import Tensor, ops_of, rewritten
from tracefit.transforms.chunks import is_cross_entropy
from tracefit.transforms.graph import Graph, is_identity, is_number, order_of
from tracefit.transforms.on_host import OnHost

aten = torch.ops.aten
_LEAST_IGNORED = 1 / 64  # A full row of tokens has one ignored label, which is not worth an index.


@dataclass(frozen=True)
class Labels:
    """The tensor that says which rows of a loss count. Those are the rows where it is not `ignored`."""

    name: str
    ignored: int
    tensor: Tensor = field(compare=False)

    def counted(self, values: torch.Tensor) -> Any:
        """For each row, whether it counts, given the tensor's values."""
        return numpy.asarray(values).ravel() != self.ignored


def skip_ignored_labels(joint: TraceCtx, examples: Mapping[str, Any]) -> TraceCtx:
    """Give each chunked loss the rows that count, if the host can tell those from the call's arguments.

    loss = chunked_loss(..., targets)    ->    labelled = on_host(host0, labels)
                                               loss = chunked_loss(..., targets, only=labelled)
    """
    losses = [op for op in ops_of(joint) if op.sym is chunked_loss.symbol and "only" not in op.kwargs]
    if not losses:
        return joint
    graph, on_host, first, new = Graph(joint), OnHost(joint, examples), dict[Labels, BoundSymbol](), {}
    for op in losses:
        if (labels := labels_of(op, graph)) is None:
            continue
        if labels not in first and (function := on_host.function([labels.tensor])):
            recipe = host.Recipe(function, functools.partial(_labelled, labels), functools.partial(_held_bytes, labels))
            first[labels] = host.bind(recipe, on_host.names.numbered("labelled"))
        if labels in first:
            new[id(op)] = op.from_bsym(kwargs=op.kwargs | {"only": first[labels].output})
    return rewritten(joint, [*first.values(), *(new.get(id(op), op) for op in ops_of(joint))]) if new else joint


def _labelled(labels: Labels, _: Any, values: Sequence[torch.Tensor]) -> torch.Tensor | None:
    """The indices of the rows that count, or None if that is nearly all of them."""
    rows = numpy.flatnonzero(counted := labels.counted(values[0]))
    return (
        None if len(rows) >= (1 - _LEAST_IGNORED) * len(counted) else host.to_device(rows, labels.tensor.torch_device)
    )


def _held_bytes(labels: Labels, sizes: Sizes) -> int:
    return sizes.rounded(8 * sizes.elements(labels.tensor))


def labels_of(op: BoundSymbol, graph: Graph) -> Labels | None:
    """What says which rows of a chunked loss count. None if `op` is no such loss, or if all may count.

    A cross entropy has -1 as the target of an ignored row. Of any other loss, a row does not count if one mask
    overwrites all of its results or, in the backward pass, zeroes all of its gradients.
    """
    if op.sym is not chunked_loss.symbol:
        return None
    call = LossArguments(*op.args)
    if is_cross_entropy(op):
        return Labels((targets := call.by_row[call.formula.results[1].at]).name, -1, targets)
    gradients = [each for each in call.gradients if each is not None]
    if any(each.sizes[1] != 1 for each in gradients or op.output[0]):
        return None
    fills = [_zeroing(x, graph) for x in gradients] or [fill for x in op.output[0] for fill in _overwriting(x, graph)]
    found = {fill and _labels_behind(fill, graph) for fill in fills}
    labels = found.pop() if len(found) == 1 else None
    is_right = labels and labels.tensor.torch_device == call.hidden.torch_device
    return labels if is_right else None


def _keeps_order(op: BoundSymbol) -> bool:
    """Whether the op gives the elements of its first argument, in their order."""
    if order := order_of(op):
        return (moved := [dim for dim in order if op.args[0].sizes[dim] != 1]) == sorted(moved)
    if kind_of(op) not in (aten.select, aten.select_backward):
        return has(op, Trait.RESHAPE) or is_identity(op)
    return (op.args[0] if kind_of(op) is aten.select else op.output).sizes[arguments_of(op)["dim"]] == 1


def _overwriting(result: Tensor, graph: Graph) -> Iterator[BoundSymbol | None]:
    """Each `masked_fill` that a result goes into, and None for each other use."""
    for op in graph.users(result):
        if _keeps_order(op):
            yield from _overwriting(op.output, graph)
        else:
            yield (
                op
                if kind_of(op) is aten.masked_fill and op.args[0].name == result.name and len(op.flat_proxy_args) == 2
                else None
            )


def _zeroing(gradient: Tensor, graph: Graph) -> BoundSymbol | None:
    """The `masked_fill` with zero that a gradient comes from."""
    while (op := graph.maker(gradient)) is not None and _keeps_order(op):
        gradient = op.args[0]
    return op if op is not None and kind_of(op) is aten.masked_fill and is_number(op.args[2], 0) else None


def _labels_behind(fill: BoundSymbol, graph: Graph) -> Labels | None:
    """The mask of a `masked_fill`, from before it was reshaped or inverted."""
    mask, ignored = fill.args[1], True
    if not isinstance(mask, Tensor) or not mask.sizes == fill.args[0].sizes == fill.output.sizes:
        return None
    while (op := graph.maker(mask)) is not None and isinstance(op.args[0] if op.args else None, Tensor):
        is_not = kind_of(op) in (aten.bitwise_not, aten.logical_not) and op.args[0].torch_dtype is torch.bool
        if not (is_not or _keeps_order(op)):
            break
        mask, ignored = op.args[0], ignored != is_not
    return Labels(mask.name, ignored, mask)
