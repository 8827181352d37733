"""The launch of a Triton kernel as one op, which returns new tensors in the place of those that it writes to."""

import contextlib
import inspect
import pickle
from collections.abc import Sequence
from typing import Any

import torch

from tracefit.capture.opaque.arguments import CallArguments
from tracefit.capture.opaque.packing import CallPacker, Packed
from tracefit.capture.recorder import Recorder
from tracefit.compat import functional
from tracefit.errors import TracefitError
from tracefit.executors.aten import blank_like
from tracefit.executors.rules.base import Rules, kind_of
from tracefit.executors.symbols import Named, Operator
from tracefit.integrations import triton
from tracefit.ir import Tag
from tracefit.patching import replaced
from tracefit.trees import leaves_in

aten = torch.ops.aten
_BLANKS = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
Layout = tuple[Sequence[int], Sequence[int], torch.dtype, torch.device]  # With sizes and strides.
View = tuple[int, Sequence[int], Sequence[int], int]  # The number of its base, its sizes, its strides and its start.


class _Launch(Named):
    """A callable that launches one Triton kernel. `packed` has the kernel, its grid and its arguments."""

    def __init__(self, name: str, packed: Packed, written: Sequence[int]) -> None:
        super().__init__(name)
        self._packed, self._written = packed, written

    def signature(self, is_whole: bool) -> object:
        return self._packed.key() if is_whole else None, self._written

    def __call__(self, bases: Sequence[Any], layouts: Sequence[Layout], views: Sequence[View], numbers: Any) -> Any:
        """Launch the kernel on `views` of the `bases`, and return the new values of the bases that it writes to.

        The kernel was told the strides in `layouts`. A base that is None is a tensor that nothing has written to yet.
        """
        bases = [_laid_out(x, y, at in self._written) for at, (x, y) in enumerate(zip(bases, layouts, strict=True))]
        given = [bases[at].as_strided(*layout, bases[at].storage_offset() + start) for at, *layout, start in views]
        kernel, grid, args, kwargs = self._packed.opened(given, numbers).load()
        with torch.no_grad():
            kernel[grid](*args, **kwargs)
        return tuple(bases[at] for at in self._written)


def _laid_out(tensor: Any, layout: Layout, must_copy: bool) -> torch.Tensor:
    shape, strides, dtype, device = layout
    if not (must_copy or any(n > 1 and x != y for n, x, y in zip(shape, tensor.stride(), strides, strict=True))):
        return tensor
    copy = torch.empty_strided(shape, strides, dtype=dtype, device=device)
    if tensor is not None:
        first = tuple(slice(None if stride else 1) for stride in strides)  # An expanded dimension has one element.
        copy[first] = tensor[first]
    return copy


def _base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that `tensor` is a view of, or itself.

    A kernel gets only an address, and may go anywhere from there.
    """
    return tensor._base if tensor._base is not None and tensor._base.dtype == tensor.dtype else tensor


_launch = Operator("triton_kernel", lambda launch, *args: launch(*args), rules=Rules())


def traced_kernels(recorder: Recorder, call_arguments: CallArguments) -> contextlib.AbstractContextManager[None]:
    """In this block, each launch of a Triton kernel is recorded as a `triton_kernel` op instead of being run."""

    def launch(kernel: Any, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        function, packer = triton.function_of(kernel), CallPacker(triton.is_tritons, lambda value: False)
        if any(triton.is_tritons(each) and hasattr(each, "base") for each in (*args, *kwargs.values())):
            raise TracefitError(f"The Triton kernel {function.__name__} is given a tensor descriptor.")
        try:
            with call_arguments.unwatched():
                packer.dump((kernel, grid, args, kwargs))
            writes = call_arguments.run_outside(lambda: triton.written_by(function))
        except (TypeError, AttributeError, OSError, pickle.PicklingError) as error:
            raise TracefitError(
                f"The launch of the Triton kernel {function.__name__} cannot be kept: {error}."
            ) from None
        named = dict(zip(inspect.signature(function).parameters, args, strict=False)) | kwargs
        targets = leaves_in(torch.Tensor, [value for name, value in named.items() if name in writes])
        if not all(map(functional.is_wrapped, targets)):
            raise TracefitError(f"{function.__name__} writes to a tensor that is neither an argument nor the model's.")
        bases = [*{id(base): base for base in map(_base_of, packer.tensors)}.values()]
        index, fakes = {id(base): at for at, base in enumerate(bases)}, [*map(functional.unwrap, bases)]
        written, views = sorted({index[id(_base_of(each))] for each in targets}), []
        for each in packer.tensors:
            at, own = index[id(_base_of(each))], functional.unwrap(each)
            start = own.storage_offset() - fakes[at].storage_offset()
            views.append((at, *recorder.proxy([own.shape, own.stride(), start])))
        blank = {op.output.name for op in recorder.ops if kind_of(op) in _BLANKS}
        inputs = [None if at in written and x.name in blank else x for at, x in enumerate(recorder.proxy(fakes))]
        layouts = [(recorder.proxy(x.shape), recorder.proxy(x.stride()), x.dtype, x.device) for x in fakes]
        with replaced(recorder.mode, "listener", None):
            results = [functional.unwrap(blank_like(bases[at])) for at in written]
        named_launch = _Launch(recorder.names.like(f"launch_{function.__name__}"), packer.packed(), written)
        arguments = named_launch, inputs, layouts, views, recorder.proxy(packer.numbers)
        recorder.emit(_launch.bind(arguments, tuple(map(recorder.declare, results)), [] if written else [Tag.EFFECT]))
        for at, result in zip(written, results, strict=True):
            functional.put(bases[at], result)

    return triton.launches_through(launch)
