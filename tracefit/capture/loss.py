"""`ChunkedLoss`: while a call is traced, a cross entropy of logits becomes one op on the projection's own inputs.

Autograd then derives the backward pass around that op, and the logits are left as dead code.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from thunder.core.symbol import BoundSymbol

from tracefit.capture.logits import Follower, Logits
from tracefit.capture.recorder import Recorder
from tracefit.compat import functional, losses
from tracefit.errors import TracefitError
from tracefit.executors.cross_entropy import Adjustment, Operand, Recipe, summed_dtype
from tracefit.executors.loss import chunked_loss
from tracefit.ir import needed_for, producers

aten = torch.ops.aten
_PRODUCTS = ("aten_mm", "aten_addmm", "aten_bmm", "aten_convolution")


def _cannot_chunk(reason: str) -> TracefitError:
    return TracefitError(f"ChunkedLoss cannot chunk its loss: {reason}. Leave ChunkedLoss() out.")


class Chunker:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._follower = Follower()
        self._chunked: list[Logits] = []

    @contextlib.contextmanager
    def active(self, mode: functional.Functionalize) -> Iterator[None]:
        with functional.replaced(mode, "observer", self._follower.before), losses.intercepted(self._loss):
            yield

    def clear(self) -> None:
        self._follower.clear()
        self._chunked.clear()

    def is_dropped(self, value: object) -> bool:
        logits = self._follower.logits_of(value)
        return bool(logits and not logits.obstacle and any(logits.product is each.product for each in self._chunked))

    def check(self, ops: Sequence[BoundSymbol], outputs: Sequence[Any], values: Sequence[Any]) -> None:
        """Once the forward pass has been traced. `outputs` are the proxies of its `values`."""
        if any(tensor._backward_hooks or tensor.retains_grad for each in self._chunked for tensor in each.path):
            raise _cannot_chunk("a hook is set on the logits")
        needed = producers(needed_for(outputs, ops))
        if any(self._recorder.proxy(each.product.result).name in needed for each in self._chunked):
            raise _cannot_chunk("the model also uses the logits for something else")
        pairs = zip(outputs, values, strict=True)
        scalars = [each for each, value in pairs if getattr(value, "requires_grad", False) and value.dim() == 0]
        last = [op for op in ops if op.sym.name in _PRODUCTS][-1:]
        if not self._chunked and last and last[0].output.name in producers(needed_for(scalars, ops, lambda op: False)):
            raise _cannot_chunk("it is not torch's cross_entropy, nor its nll_loss of a log_softmax")

    def _loss(self, call: losses.LossCall) -> torch.Tensor:
        logits, target = self._usable(call), call.target.long()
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
        recipe = Recipe(
            self._recorder.names.like("recipe"), logits.product.bias is not None, adjustments, dtype, options
        )
        self._chunked.append(logits)

        emit = functools.partial(self._emit, recipe, target.reshape(-1), class_weights)
        if call.reduction == "none":
            return _ByRow.apply(emit, hidden, weight, *extras).reshape(target.shape)
        total = _Summed.apply(emit, torch.is_grad_enabled(), hidden, weight, *extras)
        if call.reduction == "mean":
            counted = target != call.ignore_index
            count = (counted if call.weight is None else call.weight[target * counted] * counted).sum(dtype=total.dtype)
            # If every label is ignored, eager's loss is NaN but its gradients are zero.
            total = total / torch.where(count == 0, 1, count) + torch.where(count == 0, torch.nan, 0)
        return total.to(dtype)

    def _usable(self, call: losses.LossCall) -> Logits:
        logits = self._follower.logits_of(call.input)
        if logits is None:
            raise _cannot_chunk("its logits do not come from a linear projection")
        if logits.obstacle:
            raise _cannot_chunk(f"between the projection and the loss, the logits go through {logits.obstacle}")
        if any(functional.unwrap(tensor) is not value for tensor, value in logits.operands):
            raise _cannot_chunk("a tensor that the logits are computed from is overwritten before the loss")
        if call.target.is_floating_point():
            raise _cannot_chunk("its targets are probabilities, which are as large as the logits")
        if call.is_nll and not logits.is_log_softmax:
            raise _cannot_chunk("it is an nll_loss of something other than a log_softmax")
        if logits.class_dim != min(1, call.input.dim() - 1):
            raise _cannot_chunk("its classes are not the outputs of the projection")
        rows = [size for dim, size in enumerate(call.input.shape) if dim != logits.class_dim]
        for size, expected in zip(call.target.shape, rows, strict=True):
            torch._check(size == expected, lambda: "The targets' shape does not fit the logits'.")
        return logits

    def _emit(
        self, recipe: Recipe, target: Any, class_weights: Any, inputs: Sequence[Any], wanted: Sequence[bool], rows: Any
    ) -> tuple[torch.Tensor, list[torch.Tensor | None]]:
        def written(tensor: torch.Tensor | None) -> Any:
            return None if tensor is None else self._recorder.proxy(functional.unwrap(tensor))

        def declared(tensor: torch.Tensor | None) -> Any:
            return None if tensor is None else self._recorder.declare(functional.unwrap(tensor))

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
        self._recorder.emit(chunked_loss.bind([*args, list(wanted), written(rows)], results))
        return by_row, gradients


def _check_first_order() -> None:
    if torch.is_grad_enabled():
        raise _cannot_chunk("the model differentiates it with create_graph=True")


class _Summed(torch.autograd.Function):
    """The gradients are computed along with the loss, so the projection runs only once."""

    @staticmethod
    def forward(ctx: Any, emit: Any, in_grad_mode: bool, *inputs: torch.Tensor) -> torch.Tensor:
        by_row, ctx.gradients = emit(inputs, [in_grad_mode and wants for wants in ctx.needs_input_grad[2:]], None)
        return by_row.sum(dtype=summed_dtype(by_row.dtype))

    @staticmethod
    def backward(ctx: Any, scale: torch.Tensor) -> Any:
        _check_first_order()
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
        _check_first_order()
        return None, *ctx.emit(ctx.saved_tensors, ctx.needs_input_grad[1:], rows)[1]
