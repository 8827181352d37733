"""The pass that lets rows whose label is ignored skip the output head."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy
import torch
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from tracefit.executors import host
from tracefit.executors.loss.chunks import LossArguments, chunked_loss
from tracefit.executors.rules.base import Sizes
from tracefit.executors.tokens import labelled_rows
from tracefit.ir import Tensor, ops_of, rewritten
from tracefit.transforms.chunks import is_cross_entropy
from tracefit.transforms.on_host import OnHost


def skip_ignored_labels(joint: TraceCtx, examples: Mapping[str, Any]) -> TraceCtx:
    """Give each chunked cross entropy the rows that have a label, if the host can tell those from the arguments.

    loss = chunked_loss(..., targets)    ->    labelled = on_host(host0, labels)
                                               loss = chunked_loss(..., targets, only=labelled)
    """
    losses = [op for op in ops_of(joint) if op.sym is chunked_loss.symbol and is_cross_entropy(op)]
    losses = [op for op in losses if "only" not in op.kwargs]
    if not losses:
        return joint
    on_host, first, new = OnHost(joint, examples), {}, {}
    for op in losses:
        targets = targets_of(op)
        if targets.name not in first and (function := on_host.function([targets])):
            finish, held = functools.partial(_labelled, targets.torch_device), functools.partial(_held_bytes, targets)
            first[targets.name] = host.bind(host.Recipe(function, finish, held), on_host.names.numbered("labelled"))
        if targets.name in first:
            new[id(op)] = op.from_bsym(kwargs=op.kwargs | {"only": first[targets.name].output})
    return rewritten(joint, [*first.values(), *(new.get(id(op), op) for op in ops_of(joint))]) if new else joint


def targets_of(loss: BoundSymbol) -> Tensor:
    """The operand of a chunked cross entropy that has each row's target, or -1 if its label is ignored."""
    call = LossArguments(*loss.args)
    return call.by_row[call.formula.results[1].at]


def _labelled(device: torch.device, _: Any, values: Sequence[torch.Tensor]) -> torch.Tensor | None:
    return labelled_rows(numpy.asarray(values[0]).ravel() >= 0, device)


def _held_bytes(targets: Tensor, sizes: Sizes) -> int:
    return sizes.bytes(targets)
