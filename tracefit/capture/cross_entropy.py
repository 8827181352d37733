"""What a call of `cross_entropy` or `nll_loss` on a head's logits is traced as."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from tracefit.capture.logits import Logits
from tracefit.capture.recorder import Recorder
from tracefit.capture.rows import Heads, Wanted, cannot_chunk, check_first_order
from tracefit.capture.terms import Applied, Followed, Given
from tracefit.compat import functional, losses
from tracefit.executors.cross_entropy import Adjustment, Operand, Recipe, summed_dtype
from tracefit.executors.loss import chunked_loss

aten = torch.ops.aten


def usable(call: losses.LossCall, logits: Logits | None) -> Logits:
    if logits is None:
        raise cannot_chunk("its logits do not come from a linear projection")
    if logits.obstacle:
        raise cannot_chunk(f"between the projection and the loss, the logits go through {logits.obstacle}")
    if any(functional.unwrap(tensor) is not value for tensor, value in logits.operands):
        raise cannot_chunk("a tensor that the logits are computed from is overwritten before the loss")
    if call.target.is_floating_point():
        raise cannot_chunk("its targets are probabilities, which are as large as the logits")
    if call.is_nll and not logits.is_log_softmax:
        raise cannot_chunk("it is an nll_loss of something other than a log_softmax")
    if logits.class_dim != min(1, call.input.dim() - 1):
        raise cannot_chunk("its classes are not the outputs of the projection")
    _check_rows(call)
    return logits


def of_logits(recorder: Recorder, call: losses.LossCall, logits: Logits) -> torch.Tensor:
    target = call.target.long()
    hidden = functools.reduce(lambda tensor, move: move(tensor), logits.moves, logits.product.hidden)
    hidden = hidden.movedim(logits.class_dim, -1).reshape(-1, logits.product.hidden.size(1))
    weight, extras = logits.product.weight, [each.reshape(-1) if each.dim() else each for each in logits.extras]
    if logits.classes is not None:
        weight = weight[:, logits.classes]
        extras = [each[logits.classes] if each.numel() > 1 else each for each in extras]

    dtype, adjustments, class_weights = call.input.dtype, logits.adjustments, call.weight
    if torch.is_autocast_enabled(hidden.device.type) and dtype.itemsize < 4:
        dtype, class_weights = torch.float32, None if call.weight is None else call.weight.float()
        adjustments += (Adjustment(aten._to_copy.default, (Operand(None),), {"dtype": dtype}),)
    options = {"ignore_index": call.ignore_index, "label_smoothing": call.label_smoothing}
    recipe = Recipe(recorder.names.like("recipe"), logits.product.bias is not None, adjustments, dtype, options)

    emit = functools.partial(_emit, recorder, recipe, target.reshape(-1), class_weights)
    if call.reduction == "none":
        return _ByRow.apply(emit, hidden, weight, *extras).reshape(target.shape)
    return _reduced(call, _Summed.apply(emit, torch.is_grad_enabled(), hidden, weight, *extras)).to(dtype)


def of_term(heads: Heads, call: losses.LossCall, found: Followed) -> torch.Tensor:
    """For logits that are more than one adjusted product, as with an adapter on the head."""
    _check_rows(call)
    dtype = call.input.dtype
    dtype = summed_dtype(dtype) if torch.is_autocast_enabled(call.input.device.type) else dtype
    target = call.target.long().unsqueeze(1)
    operands = found.term, Given(target, target.shape), None if call.weight is None else Given(call.weight)
    function = functools.partial(_row_losses, call.is_nll, dtype, call.ignore_index, call.label_smoothing)
    is_trained = torch.is_grad_enabled() and call.input.requires_grad
    (by_row,) = heads.compute([Wanted(Applied(function, operands), dtype, is_trained)], 1)
    if call.reduction == "none":
        return by_row.reshape(call.target.shape)
    return _reduced(call, by_row.sum(dtype=summed_dtype(dtype))).to(dtype)


def _emit(
    recorder: Recorder,
    recipe: Recipe,
    target: Any,
    class_weights: Any,
    inputs: Sequence[Any],
    wanted: Sequence[bool],
    rows: Any,
) -> tuple[torch.Tensor, list[torch.Tensor | None]]:
    def written(tensor: torch.Tensor | None) -> Any:
        return None if tensor is None else recorder.proxy(functional.unwrap(tensor))

    def declared(tensor: torch.Tensor | None) -> Any:
        return None if tensor is None else recorder.declare(functional.unwrap(tensor))

    hidden, weight, *extras = inputs
    by_row = hidden.new_empty(hidden.size(0), dtype=recipe.dtype)
    blanks = [
        hidden.new_empty(hidden.shape),
        *(torch.empty_like(each, dtype=summed_dtype(each.dtype)) for each in inputs[1:]),
    ]
    gradients = [blank if wants else None for blank, wants in zip(blanks, wanted, strict=True)]
    args = [
        recipe,
        written(hidden),
        written(weight),
        [*map(written, extras)],
        written(target),
        written(class_weights),
    ]
    results = declared(by_row), tuple(map(declared, gradients))
    recorder.emit(chunked_loss.bind([*args, list(wanted), written(rows)], results))
    return by_row, gradients


def _check_rows(call: losses.LossCall) -> None:
    rows = [size for dim, size in enumerate(call.input.shape) if dim != min(1, call.input.dim() - 1)]
    for size, expected in zip(call.target.shape, rows, strict=True):
        torch._check(size == expected, lambda: "The targets' shape does not fit the logits'.")


def _reduced(call: losses.LossCall, total: torch.Tensor) -> torch.Tensor:
    if call.reduction == "sum":
        return total
    target = call.target.long()
    counted = target != call.ignore_index
    count = (counted if call.weight is None else call.weight[target * counted] * counted).sum(dtype=total.dtype)
    # If every label is ignored, eager's loss is NaN but its gradients are zero.
    return total / torch.where(count == 0, 1, count) + torch.where(count == 0, torch.nan, 0)


def _row_losses(
    is_nll: bool, dtype: torch.dtype, ignored: int, smoothing: float, logits: Any, target: Any, weights: Any
) -> torch.Tensor:
    logs = logits.to(dtype) if is_nll else logits.to(dtype).log_softmax(1)
    logs = logs if weights is None else logs * weights.to(dtype)
    kept = logs.gather(1, torch.where(target == ignored, 0, target))
    kept = (1 - smoothing) * kept + smoothing * logs.mean(1, keepdim=True) if smoothing else kept
    return torch.where(target == ignored, 0, -kept)


class _Summed(torch.autograd.Function):
    """The gradients are computed along with the loss, so the projection runs only once."""

    @staticmethod
    def forward(ctx: Any, emit: Any, in_grad_mode: bool, *inputs: torch.Tensor) -> torch.Tensor:
        by_row, ctx.gradients = emit(inputs, [in_grad_mode and wants for wants in ctx.needs_input_grad[2:]], None)
        return by_row.sum(dtype=summed_dtype(by_row.dtype))

    @staticmethod
    def backward(ctx: Any, scale: torch.Tensor) -> Any:
        check_first_order()
        return None, None, *(None if each is None else each.to(scale.dtype) * scale for each in ctx.gradients)


class _ByRow(torch.autograd.Function):
    """Each row's gradient is known only in backward, so the logits are made again there."""

    @staticmethod
    def forward(ctx: Any, emit: Any, *inputs: torch.Tensor) -> torch.Tensor:
        ctx.emit = emit
        ctx.save_for_backward(*inputs)
        return emit(inputs, [False] * len(inputs), None)[0]

    @staticmethod
    def backward(ctx: Any, rows: torch.Tensor) -> Any:
        check_first_order()
        return None, *ctx.emit(ctx.saved_tensors, ctx.needs_input_grad[1:], rows)[1]
