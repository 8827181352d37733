"""Tracing `cross_entropy` or `nll_loss` of a head's logits as a chunked loss."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from tracefit.capture.loss.calls import LossCall
from tracefit.capture.loss.heads import Heads, cannot_chunk, check_first_order
from tracefit.capture.loss.moves import same
from tracefit.capture.loss.terms import Applied, Followed, Moved, Term
from tracefit.compat import private
from tracefit.executors.loss.cross_entropy import CrossEntropy
from tracefit.executors.loss.formula import summed_dtype

aten = torch.ops.aten


def chunked(heads: Heads, call: LossCall, logits: Followed) -> torch.Tensor:
    """Emit the chunked ops for this call, and return the loss, which is computed from the head's inputs."""
    _check(call, logits)
    plain = _without_log_softmax(logits.term) if call.is_nll else logits.term
    is_autocast = torch.is_autocast_enabled(call.input.device.type)
    dtype, wide = summed_dtype(call.input.dtype) if is_autocast else call.input.dtype, summed_dtype(call.input.dtype)
    is_trained = torch.is_grad_enabled() and call.input.requires_grad
    with heads.outside_model(is_trained):
        target, columns = call.target.long().reshape(-1), call.input.size(logits.vocab_dim)
        weights = target.new_ones(columns, dtype=wide) if call.weight is None else call.weight.detach().to(wide)
        is_counted = target != call.ignore_index
        counts, indices = is_counted.to(wide), target * is_counted
        counted = weights.index_select(0, indices) * counts  # This also refuses a target that is out of range.
        targets = target.masked_fill(~is_counted, -1)
        hits, scales, smoothing = counted, counted if plain else torch.zeros_like(counted), call.label_smoothing
        if smoothing:
            hits, spread = hits * (1 - smoothing), weights * (smoothing / columns)
            scales = hits + counts * spread.sum()

        head = heads.new([term := plain or logits.term], logits.vocab_dim, CrossEntropy)
        head.results += head.ref(term), *(head.input("row", each[:, None]) for each in (targets, hits, scales))
        head.results += (head.input("row", counts[:, None]), head.input("extra", spread)) if smoothing else ()

        def losses(wanted: list[bool], incoming: Any) -> tuple[torch.Tensor, list[Any]]:
            """Return each row's loss and, given their `incoming` gradient, the `wanted` gradients of the inputs."""
            values = [head.inputs()[0].new_empty(target.size(0), 1, dtype=wide) for _ in range(2)]
            gradients = head.emit([] if incoming is None else [(counts * incoming)[:, None]], wanted, values)
            return torch.where(is_counted, scales * values[0][:, 0] - values[1][:, 0], 0).to(dtype), gradients

        if call.reduction == "none":
            return _ByRow.apply(losses, *head.inputs()).reshape(call.target.shape)
        total = _Summed.apply(losses, is_trained, *head.inputs())
        if call.reduction == "mean":  # If every label is ignored, eager's loss is NaN but its gradients are zero.
            count = counted.sum()
            total = total / torch.where(count == 0, 1, count) + torch.where(count == 0, torch.nan, 0)
        return total.to(dtype)


def of_probabilities(call: LossCall, chunk: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """The cross entropy against another head's probabilities, written out so that `chunk` gets each row's sum."""
    dim, smoothing = min(1, call.input.dim() - 1), call.label_smoothing
    logits = call.input.float() if torch.is_autocast_enabled(call.input.device.type) else call.input
    target = call.target * (1 - smoothing) + smoothing / logits.size(dim) if smoothing else call.target
    terms = logits.log_softmax(dim) * target
    terms = terms if call.weight is None else terms * call.weight.view(-1, *[1] * (logits.dim() - dim - 1))
    rows = -chunk(terms.sum(dim))
    return rows if call.reduction == "none" else rows.mean() if call.reduction == "mean" else rows.sum()


def _check(call: LossCall, logits: Followed) -> None:
    if not logits.is_current():
        raise cannot_chunk("a tensor that the logits are computed from is overwritten before the loss")
    if call.target.is_floating_point():
        raise cannot_chunk("its targets are probabilities that no head computes, which are as large as the logits")
    is_broadcast = all(same(each.weight.size(1), 1) for each in logits.matmuls)
    if (
        logits.is_reduced
        or logits.vocab_dim != min(1, call.input.dim() - 1)
        or (is_broadcast and not same(call.input.size(logits.vocab_dim), 1))
    ):
        raise cannot_chunk("its class dimension is not the projection's vocabulary")
    for size, expected in zip(call.target.shape, logits.rows, strict=True):
        private.check(size == expected, lambda: "The targets' shape does not fit the logits'.")


def _without_log_softmax(term: Term) -> Term | None:
    """If the term is a `log_softmax` of logits, the term of those logits. Its `nll_loss` is their cross entropy."""
    if isinstance(term, Moved) and term.move.columns is None:
        return (inner := _without_log_softmax(term.term)) and dataclasses.replace(term, term=inner)
    if isinstance(term, Applied) and term.op is aten._to_copy.default:
        return (inner := _without_log_softmax(term.args[0])) and dataclasses.replace(term, args=(inner,))
    return term.args[0] if isinstance(term, Applied) and term.op is aten._log_softmax.default else None


class _Summed(torch.autograd.Function):
    """The sum of the rows' losses. Its gradients are computed along with it, so the head's matmul runs only once."""

    @staticmethod
    def forward(ctx: Any, losses: Any, is_trained: bool, *inputs: torch.Tensor) -> torch.Tensor:
        """Emit one op for both the losses and the inputs' gradients, and return the sum of the losses."""
        wanted = [is_trained and wants for wants in ctx.needs_input_grad[2:]]
        by_row, ctx.gradients = losses(wanted, 1 if any(wanted) else None)
        return by_row.sum(dtype=summed_dtype(by_row.dtype))

    @staticmethod
    def backward(ctx: Any, scale: torch.Tensor) -> Any:
        """Scale the gradients that forward has computed."""
        check_first_order()
        return None, None, *(None if each is None else each.to(scale.dtype) * scale for each in ctx.gradients)


class _ByRow(torch.autograd.Function):
    """Each row's loss. The losses' gradient is known only in the backward pass, so the logits are recomputed there."""

    @staticmethod
    def forward(ctx: Any, losses: Any, *inputs: torch.Tensor) -> torch.Tensor:
        """Emit the op that computes only the losses."""
        ctx.losses = losses
        return losses([False] * len(inputs), None)[0]

    @staticmethod
    def backward(ctx: Any, rows: torch.Tensor) -> Any:
        """Emit the op that computes the inputs' gradients."""
        check_first_order()
        return None, *ctx.losses([*ctx.needs_input_grad[1:]], rows)[1]
