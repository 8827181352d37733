"""One compiled call: real tensors in, through the forward trace, and on to autograd and the caller."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import torch
from thunder.core.trace import TraceCtx
from torch.distributed.tensor import DTensor

from tracefit.capture.joint import Capture
from tracefit.capture.tracing import Input
from tracefit.compat import dtensor
from tracefit.errors import TracefitError
from tracefit.executors.host import on_host
from tracefit.executors.rules.base import Trait, has
from tracefit.executors.tokens import COUNT, TokensRecipe
from tracefit.ir import ops_of
from tracefit.runtime import autograd
from tracefit.state.signature import as_captured, gaps, overlap
from tracefit.state.walk import State

Gradients = list[torch.Tensor | None]

# Takes the bit mask of the outputs that have a gradient, a check that may refuse the call, and the backward trace's
# arguments. Returns the inputs' gradients, and what the trace writes to the inputs.
Backward = Callable[[int, Callable[[], None], list[Any], Gradients, Any], dict[str, Gradients]]


_BLANK = torch.empty(0, device="meta")


class Step:
    """Runs the calls of one capture: it passes in the tensors, connects autograd, and applies the side effects.

    It holds no tensor of the captured call. `own` is the joint trace as this rank runs it, and `wrappers` make DTensors
    of the outputs that are only this rank's shard.
    """

    def __init__(
        self, captured: Capture, own: TraceCtx, wrappers: Mapping[int, Callable[[torch.Tensor], torch.Tensor]]
    ) -> None:
        self.wrappers = wrappers
        recipes = (op.args[0] for op in ops_of(own) if op.sym is on_host.symbol)
        self._tokens = next((each for each in recipes if isinstance(each, TokensRecipe)), None)
        self.is_differentiable = bool(captured.differentiable_outputs)
        self._reads_offsets = any(has(op, Trait.STRIDED) for op in ops_of(captured.trace))
        self._keeps_strides = {at for at in captured.strided if gaps(captured.state.tensors[at])}
        self._inputs = [dataclasses.replace(each, real=_BLANK) for each in captured.inputs]
        self._written = [each for each in self._inputs if each.is_written()]
        self._symbols, self._bounds = captured.symbols, captured.bounds
        self._epilogue = captured.epilogue
        self._differentiable = captured.differentiable_outputs
        self._output_count = captured.output_count
        self._backward_reads, self._taking_none = captured.backward_reads, captured.taking_none

    def check(self, state: State) -> None:
        """Raise if an input that the model writes to shares memory with another. A trace treats them as separate."""
        for written in self._written:
            for other in self._inputs:
                if other is not written and overlap(state.tensors[written.position], state.tensors[other.position]):
                    raise TracefitError(
                        f"The model writes to {written.path}, which shares memory with {other.path}. "
                        "Pass a clone of one of them."
                    )

    def tensors(self, state: State) -> list[torch.Tensor]:
        """The call's tensors that are inputs of the trace, in the trace's order."""
        return [state.tensors[each.position] for each in self._inputs]

    def arguments(self, state: State) -> list[tuple[str, torch.Tensor]]:
        """The inputs that are not the model's own, with their paths."""
        return [(each.path, state.tensors[each.position]) for each in self._inputs if not each.path.startswith("self.")]

    def sizes(self, state: State) -> dict[str, int]:
        """The values of the symbolic sizes that the forward trace is given, by name."""
        sizes = {name: state.tensors[at].size(dim) for name, (at, dim) in self._symbols.items()} | state.derived
        if self._tokens is None:
            return sizes
        read = {each.name for each in self._tokens.function.inputs}
        tensors = {x.proxy.name: as_captured(state.tensors[x.position]) for x in self._inputs if x.proxy.name in read}
        return sizes | {COUNT: self._tokens.length(sizes | tensors)}

    def symbols(self, state: State) -> dict[str, int]:
        """The `sizes`, and the upper bounds of the sizes that depend on data."""
        return self._bounds | self.sizes(state)

    def __call__(
        self, state: State, forward: Callable[..., Any], backward: Backward, connected: Callable[[Any], None]
    ) -> Any:
        """Run `forward` and return the model's result. `connected` is told of the node that will run `backward`."""
        tensors = self.tensors(state)
        with torch.set_grad_enabled(self.is_differentiable):
            given = [self._prepared(state.tensors[each.position], each) for each in self._inputs]
        sizes = self.sizes(state).values()
        outputs, saved = map(list, forward(*(dtensor.local(tensor).detach() for tensor in given), *sizes))

        call = _Call(self, tensors, backward)
        if self.is_differentiable:
            inputs = [tensor for tensor, each in zip(given, self._inputs, strict=True) if each.gradient is not None]
            connected(autograd.connect(inputs, outputs, self._differentiable, saved, call.backward))

        for each, tensor in zip(self._inputs, tensors, strict=True):
            if each.written_as is not None:
                with torch.set_grad_enabled(outputs[each.written_as].requires_grad):
                    tensor.copy_(outputs[each.written_as])
            if each.requires_grad is not None:
                tensor.requires_grad_(each.requires_grad)
        if self.is_differentiable:
            call.note_versions()
        for index, wrap in self.wrappers.items():
            outputs[index] = wrap(outputs[index])
        result = self._epilogue(outputs, state)
        if self.is_differentiable and self._backward_reads:
            call.check_python_state = self._backward_reads.check_for(state)
        return result

    def _prepared(self, tensor: torch.Tensor, place: Input) -> torch.Tensor:
        if isinstance(tensor, DTensor):
            return tensor
        if self._reads_offsets and place.position in self._keeps_strides:
            raise TracefitError(f"The model writes to {place.path} and reads by strides. Pass a contiguous tensor.")
        tensor = as_captured(tensor)
        return tensor.clone() if self._reads_offsets and tensor.storage_offset() else tensor


class _Call:
    """What the backward pass of one call must know, beyond the saved values."""

    def __init__(self, step: Step, tensors: Sequence[torch.Tensor], backward: Backward) -> None:
        self._step, self._backward = step, backward
        self.check_python_state: Callable[[], None] = lambda: None
        self._parameters = [each if isinstance(each, torch.nn.Parameter) else None for each in tensors]
        # Saved tensors notice a change by themselves. A shard's local tensor does not, and an overwritten buffer is
        # not saved.
        self._tensors = {
            index: tensor
            for index, (tensor, each) in enumerate(zip(tensors, step._inputs, strict=True))
            if isinstance(tensor, DTensor) or each.written_in_backward is not None
        }

    def note_versions(self) -> None:
        """Record the tensors' version counters, so that the backward pass can detect a later write."""
        self._versions = {index: tensor._version for index, tensor in self._tensors.items()}

    def backward(self, saved: list[Any], gradients: dict[int, torch.Tensor]) -> Gradients:
        """Run the backward pass from the outputs' `gradients`, apply its writes, and return the inputs' gradients."""
        step = self._step
        incoming = [_contiguous(gradients.pop(index, None)) for index in range(step._output_count)]
        present = sum(1 << index for index, gradient in enumerate(incoming) if gradient is not None)
        callers = weakref.WeakSet(gradient.untyped_storage() for gradient in incoming if gradient is not None)
        results = self._backward(present, functools.partial(self._check, present), saved, incoming, self._parameters)

        for index, value in enumerate(results["written"]):
            if value is not None:
                self._tensors[index].copy_(value)
                self._versions[index] = self._tensors[index]._version
        return [
            dtensor.like(self._tensors.get(index), _own(gradient, callers))
            for index, (gradient, each) in enumerate(zip(results["gradients"], step._inputs, strict=True))
            if each.gradient is not None
        ]

    def _check(self, present: int) -> None:
        self.check_python_state()
        for each in self._step._taking_none:
            each.check(present)
        for index, tensor in self._tensors.items():
            if tensor._version != self._versions[index]:
                raise TracefitError(
                    f"{self._step._inputs[index].path} was modified between the forward pass and its backward pass. "
                    "Call backward() before the optimizer's step, and before the next call if the model changes it."
                )


def _own(gradient: torch.Tensor | None, callers: Container[torch.UntypedStorage]) -> torch.Tensor | None:
    """The gradient, cloned if it is in the caller's memory, since autograd may make it a `.grad` and add to it."""
    return gradient.clone() if gradient is not None and gradient.untyped_storage() in callers else gradient


def _contiguous(gradient: torch.Tensor | None) -> torch.Tensor | None:
    if gradient is None:
        return None
    gradient = gradient.detach().to_dense().contiguous()
    return gradient.clone() if gradient.storage_offset() else gradient
