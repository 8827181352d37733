"""The fake tensors that replace the model's and the caller's real ones while a call is traced."""

from collections.abc import Collection
from dataclasses import dataclass

import torch

from tracefit.capture.recorder import Recorder
from tracefit.compat import functional
from tracefit.errors import TracefitError
from tracefit.executors.quantized.formats import as_weight
from tracefit.ir import Tensor
from tracefit.state.signature import memory_order


@dataclass
class FakeInput:
    """A real input tensor, with the fake tensors and the proxy that represent it in a capture.

    `visible` is the fake tensor that the model's code gets, and `leaf` is the one at which its gradient arrives.
    `symbols` has the name of each symbolic size, by dimension.
    """

    real: torch.Tensor
    path: str
    proxy: Tensor
    symbols: dict[int, str]
    leaf: torch.Tensor
    visible: torch.Tensor

    def __post_init__(self) -> None:
        self._history = self.visible.grad_fn
        self._first = self._value = functional.unwrap(self.visible)

    def has_new_value(self) -> bool:
        """Whether the tensor was written to since this was last asked."""
        if functional.was_reshaped(self.visible):
            raise TracefitError(
                f"It changes the shape or storage of {self.path} in place. Use the method without the underscore."
            )
        before, self._value = self._value, functional.unwrap(self.visible)
        return self._value is not before

    def is_changed(self) -> bool:
        """Whether the tensor has been written to since the capture began."""
        return functional.unwrap(self.visible) is not self._first

    def has_new_history(self) -> bool:
        """Whether an in-place op has changed the tensor's `grad_fn`."""
        return self.visible.grad_fn is not self._history


def fake_input(
    recorder: Recorder,
    real: torch.Tensor,
    path: str,
    varying: Collection[int],
    keeps_gaps: bool,
    dtype: torch.dtype | None,
    device: torch.device | None,
) -> FakeInput:
    """Make the fake tensor for `real`, and declare it as an input of the trace.

    The sizes in the dimensions `varying` become symbols, apart from 0 and 1, which broadcast differently. With
    `keeps_gaps` it has the exact strides of `real`, and fixed sizes. `dtype` and `device` override those of `real`.
    A quantized weight appears with its values' shape and dtype.
    """
    like = as_weight(real)
    sizes: list[int | torch.SymInt] = list(like.shape)
    symbols = {}
    for dim in () if keeps_gaps else varying:
        if real.size(dim) > 1:
            sizes[dim] = recorder.symbols.new_size(real.size(dim))
            symbols[dim] = recorder.bind(recorder.symbols.inputs[-1]).name

    order = memory_order(like) or tuple(range(real.dim()))
    make, layout = (torch.empty_strided, real.stride()) if keeps_gaps else (torch.empty_permuted, order)
    blank = functional.unwrap(make(sizes, layout, dtype=dtype or like.dtype, device=device or real.device))
    proxy = recorder.declare(blank, path.removeprefix("self."))
    visible = leaf = functional.wrap(blank).requires_grad_(real.requires_grad)
    if not real.is_leaf:  # Only a tensor with a history may be written in place.
        with torch.enable_grad():
            visible = (
                make(sizes, layout, dtype=real.dtype, device=real.device).copy_(leaf) if keeps_gaps else leaf.clone()
            )
        recorder.alias(functional.unwrap(visible), proxy)
    if isinstance(real, torch.nn.Parameter):
        functional.pose_as_parameter(visible)
    return FakeInput(real, path, proxy, symbols, leaf, visible)
