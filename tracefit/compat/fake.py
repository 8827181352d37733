"""Fake tensors, and a hook that sees each op after functionalization.

torch has no public interface for either.

A user's dispatch mode always runs above torch's functionalization, and the fake mode always below it. So the listener
is attached to the fake mode. `make_fx` sits in the same place, but builds an FX graph that would be thrown away.
"""

import contextlib
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from tracefit.compat.repeats import RepeatedResults
from tracefit.patching import replaced

Listener = Callable[[OpOverload, tuple[Any, ...], dict[str, Any], Callable[[], Any]], Any]


class ListenedFakeMode(FakeTensorMode):
    """A fake mode that calls `listener(op, args, kwargs, run)` for each outermost op; `run()` gives its result."""

    def __init__(self, shape_env: ShapeEnv) -> None:
        super().__init__(shape_env=shape_env, allow_non_fake_inputs=True)
        self.listener: Listener | None = None
        self._results = RepeatedResults(self)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Leave out torch's wrapper that disables Dynamo around each op, as `Functionalize` does."""
        return False

    def __torch_dispatch__(self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.dispatch(func, types, args, kwargs)

    def dispatch(self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        listener, dispatch = self.listener, super().dispatch
        if listener is None or func.namespace in ("prim", "profiler"):
            return dispatch(func, types, args, kwargs or {})
        self.listener = None

        def run() -> Any:
            if func is torch.ops.aten._grouped_mm.default and args[0].dtype in (torch.float32, torch.float16):
                with self:
                    return _grouped_result(*args, **kwargs or {})
            with enable_python_dispatcher():  # The fake kernels that take symbolic sizes are written in Python.
                return dispatch(func, types, args, kwargs or {})

        try:
            return listener(func, args, kwargs or {}, lambda: self._results.of(func, args, kwargs or {}, run))
        finally:
            self.listener = listener


def _grouped_result(left: Any, right: Any, offs: Any = None, bias: Any = None, out_dtype: Any = None) -> torch.Tensor:
    """The result of `_grouped_mm`, whose fake kernel takes only bfloat16, unlike the real one. Its rows are padded."""
    groups = [] if left.dim() != right.dim() else [len(left if offs is None else offs)]
    rows, width, unit = left.size(-2), right.size(-1), 16 // left.itemsize
    padded = (width + unit - 1) // unit * unit
    strides = [rows * padded] * len(groups) + [padded, 1]
    return torch.empty_strided([*groups, rows, width], strides, dtype=out_dtype or left.dtype, device=left.device)


def without_log() -> contextlib.AbstractContextManager[None]:
    """Silence the fake mode's logger in this block, since it logs a kernel's traceback before raising the error."""
    return replaced(logging.getLogger(FakeTensorMode.__module__), "disabled", True)


def plain_mode() -> FakeTensorMode:
    """Return a new fake mode that has static sizes and also accepts real tensors."""
    return FakeTensorMode(allow_non_fake_inputs=True)


def like(mode: FakeTensorMode, tensor: torch.Tensor) -> torch.Tensor:
    """Return a contiguous fake tensor in `mode` with the shape, dtype and device of `tensor`."""
    with mode:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)


def is_fake(tensor: torch.Tensor) -> bool:
    """Whether `tensor` is itself a `FakeTensor`. A wrapper subclass around one does not count."""
    return isinstance(tensor, FakeTensor)


def is_plain(value: Any) -> bool:
    """Whether `value` is a tensor whose class does not change what its ops do."""
    return (
        isinstance(value, torch.Tensor)
        and type(value).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and (
            type(value) is torch.Tensor
            or type(value).__torch_function__ is torch.nn.Parameter.__torch_function__
            or hasattr(type(value), "only_observes")
        )
    )


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether `tensor` holds no values itself: it is a meta tensor, or a dispatch subclass such as DTensor."""
    return tensor.is_meta or type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def storage_id(tensor: torch.Tensor) -> int:
    """Return an integer that identifies the tensor's storage while that is alive, even for a fake or meta tensor."""
    return tensor.untyped_storage()._cdata


def newest_autograd_node() -> int:
    """Return the sequence number of the newest autograd node. An op's node gets it just before the dispatch."""
    return torch.autograd._get_sequence_nr() - 1


def running_autograd_node() -> Any:
    """Return the autograd node that this thread is executing, or None outside of a backward pass."""
    return torch._C._current_autograd_node()
