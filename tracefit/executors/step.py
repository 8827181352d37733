"""One compiled call: real tensors in, through the forward trace, and on to autograd and the caller."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from tracefit.capture.joint import Capture
from tracefit.capture.signature import as_captured, gaps, overlap
from tracefit.capture.state import State
from tracefit.compat import dtensor
from tracefit.errors import TracefitError
from tracefit.executors import autograd

Gradients = list[torch.Tensor | None]

# For the bit mask of the outputs that have a gradient: a function from the saved values and those gradients to the
# inputs' gradients and to what the backward pass writes to the inputs. The second argument may refuse the call.
BackwardFor = Callable[[int, Callable[[], None]], Callable[[list[Any], Gradients], dict[str, Gradients]]]


@dataclass(frozen=True)
class _Input:
    position: int
    path: str
    differentiable: bool
    written_as: int | None
    written_in_backward: bool
    requires_grad: bool | None


class Step:
    """Holds no tensor of the captured call."""

    def __init__(
        self, captured: Capture, forward: Callable[..., Any], backward_for: BackwardFor | None, reads_offsets: bool
    ) -> None:
        self._forward = forward
        self._backward_for = backward_for
        self._reads_offsets = reads_offsets
        self._keeps_strides = {at for at in captured.strided if gaps(captured.state.tensors[at])}
        self._inputs = [
            _Input(
                position,
                each.path,
                each.gradient is not None,
                each.written_as,
                each.written_in_backward is not None,
                each.requires_grad,
            )
            for each, position in zip(captured.inputs, captured.positions(), strict=True)
        ]
        self._written = [
            index for index, each in enumerate(self._inputs) if each.written_as is not None or each.written_in_backward
        ]
        self._symbols = list(captured.symbols.values())
        self._epilogue = captured.epilogue
        self._differentiable = captured.differentiable_outputs
        self._output_count = captured.output_count

    def check(self, state: State) -> None:
        """A trace treats its inputs as separate, so a write to one must not change another."""
        for index in self._written:
            written = self._inputs[index]
            for other in self._inputs:
                if other is not written and overlap(state.tensors[written.position], state.tensors[other.position]):
                    raise TracefitError(
                        f"The model writes to {written.path}, which shares memory with {other.path}. "
                        "Pass a clone of one of them."
                    )

    def __call__(self, state: State) -> Any:
        tensors = [state.tensors[each.position] for each in self._inputs]
        with torch.set_grad_enabled(self._backward_for is not None):
            given = [self._prepared(state.tensors[each.position], each) for each in self._inputs]
        sizes = [state.tensors[position].size(dim) for position, dim in self._symbols]
        outputs, saved = map(list, self._forward(*(dtensor.local(tensor).detach() for tensor in given), *sizes))

        call = _Call(self, tensors)
        if self._backward_for is not None:
            inputs = [tensor for tensor, each in zip(given, self._inputs, strict=True) if each.differentiable]
            autograd.connect(inputs, outputs, self._differentiable, saved, call.backward)

        for each, tensor in zip(self._inputs, tensors, strict=True):
            if each.written_as is not None:
                with torch.set_grad_enabled(outputs[each.written_as].requires_grad):
                    tensor.copy_(outputs[each.written_as])
            if each.requires_grad is not None:
                tensor.requires_grad_(each.requires_grad)
        if self._backward_for is not None:
            call.note_versions()
        return self._epilogue(outputs, state)

    def _prepared(self, tensor: torch.Tensor, place: _Input) -> torch.Tensor:
        if isinstance(tensor, DTensor):
            return tensor
        if self._reads_offsets and place.position in self._keeps_strides:
            raise TracefitError(f"The model writes to {place.path} and reads by strides. Pass a contiguous tensor.")
        tensor = as_captured(tensor)
        return tensor.clone() if self._reads_offsets and tensor.storage_offset() else tensor


class _Call:
    """What the backward pass of one call must know, beyond the saved values."""

    def __init__(self, step: Step, tensors: Sequence[torch.Tensor]) -> None:
        self._step = step
        # Saved tensors notice a change by themselves. A shard's local tensor does not, and an overwritten buffer is
        # not saved.
        self._tensors = {
            index: tensor
            for index, (tensor, each) in enumerate(zip(tensors, step._inputs, strict=True))
            if isinstance(tensor, DTensor) or each.written_in_backward
        }

    def note_versions(self) -> None:
        self._versions = {index: tensor._version for index, tensor in self._tensors.items()}

    def backward(self, saved: list[Any], gradients: dict[int, torch.Tensor]) -> Gradients:
        step = self._step
        assert step._backward_for is not None
        incoming = [_contiguous(gradients.pop(index, None)) for index in range(step._output_count)]
        present = sum(1 << index for index, gradient in enumerate(incoming) if gradient is not None)
        results = step._backward_for(present, self._check)(saved, incoming)

        for index, value in enumerate(results["written"]):
            if value is not None:
                self._tensors[index].copy_(value)
                self._versions[index] = self._tensors[index]._version
        return [
            dtensor.like(self._tensors.get(index), gradient)
            for index, (gradient, each) in enumerate(zip(results["gradients"], step._inputs, strict=True))
            if each.differentiable
        ]

    def _check(self) -> None:
        for index, tensor in self._tensors.items():
            if tensor._version != self._versions[index]:
                raise TracefitError(
                    f"{self._step._inputs[index].path} was modified between the forward pass and its backward pass. "
                    "Call backward() before the optimizer's step, and before the next call if the model changes it."
                )


def _contiguous(gradient: torch.Tensor | None) -> torch.Tensor | None:
    if gradient is None:
        return None
    gradient = gradient.detach().to_dense().contiguous()
    return gradient.clone() if gradient.storage_offset() else gradient
