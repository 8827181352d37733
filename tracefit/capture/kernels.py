"""The launch of a Triton kernel as one op, which returns new tensors in the place of those that it writes to."""

import contextlib
import inspect
import pickle
from collections.abc import Sequence
from typing import Any

import torch

from tracefit.capture.opaque.packing import CallPacker, Packed
from tracefit.capture.opaque.scene import Scene
from tracefit.capture.recorder import Recorder
from tracefit.compat import functional, triton
from tracefit.compat.trees import leaves_in
from tracefit.errors import TracefitError
from tracefit.executors.aten import blank_like
from tracefit.executors.rules.base import Rules, kind_of
from tracefit.executors.symbols import Named, Operator
from tracefit.ir import Tag

aten = torch.ops.aten
_BLANKS = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
Layout = tuple[Sequence[int], Sequence[int], torch.dtype, torch.device]  # With sizes and strides.


class _Launch(Named):
    """`packed` has the kernel, its grid and its arguments."""

    def __init__(self, name: str, packed: Packed, written: Sequence[int]) -> None:
        super().__init__(name)
        self._packed, self._written = packed, written

    def signature(self, is_whole: bool) -> object:
        return self._packed.key() if is_whole else None, self._written

    def __call__(self, tensors: Sequence[Any], numbers: Sequence[Any], layouts: Sequence[Layout]) -> tuple[Any, ...]:
        """The kernel was told the strides in `layouts`. None stands for a tensor that nothing has written to yet."""
        given = []
        for at, (tensor, (shape, strides, dtype, device)) in enumerate(zip(tensors, layouts, strict=True)):
            if at in self._written or any(
                n > 1 and x != y for n, x, y in zip(shape, tensor.stride(), strides, strict=True)
            ):
                first = tuple(
                    slice(None if stride else 1) for stride in strides
                )  # An expanded dimension has one element.
                source, tensor = tensor, torch.empty_strided(shape, strides, dtype=dtype, device=device)
                if source is not None:
                    tensor[first] = source[first]
            given.append(tensor)
        kernel, grid, args, kwargs = self._packed.opened(given, numbers).load()
        with torch.no_grad():
            kernel[grid](*args, **kwargs)
        return tuple(given[at] for at in self._written)


_launch = Operator("triton_kernel", lambda launch, *args: launch(*args), rules=Rules())


def traced_kernels(recorder: Recorder, scene: Scene) -> contextlib.AbstractContextManager[None]:
    def launch(kernel: Any, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        function, packer = triton.function_of(kernel), CallPacker(triton.is_tritons, lambda value: False)
        if any(triton.is_tritons(each) and hasattr(each, "base") for each in (*args, *kwargs.values())):
            raise TracefitError(f"The Triton kernel {function.__name__} is given a tensor descriptor.")
        try:
            with scene.unwatched():
                packer.dump((kernel, grid, args, kwargs))
            writes = scene.apart(lambda: triton.written_by(function))
        except (TypeError, AttributeError, OSError, pickle.PicklingError) as error:
            raise TracefitError(
                f"The launch of the Triton kernel {function.__name__} cannot be kept: {error}."
            ) from None
        named = dict(zip(inspect.signature(function).parameters, args, strict=False)) | kwargs
        targets = leaves_in(torch.Tensor, [value for name, value in named.items() if name in writes])
        if not all(map(functional.is_wrapped, targets)):
            raise TracefitError(f"{function.__name__} writes to a tensor that is neither an argument nor the model's.")
        written, fakes = sorted({*map(packer.index_of, targets)}), [*map(functional.unwrap, packer.tensors)]
        proxies = recorder.proxy(fakes)
        blank = {op.output.name for op in recorder.ops if kind_of(op) in _BLANKS}
        inputs = [None if at in written and each.name in blank else each for at, each in enumerate(proxies)]
        layouts = [(recorder.proxy(x.shape), recorder.proxy(x.stride()), x.dtype, x.device) for x in fakes]
        with functional.replaced(recorder.mode, "listener", None):
            results = [functional.unwrap(blank_like(packer.tensors[at])) for at in written]
        named_launch = _Launch(recorder.names.like(f"launch_{function.__name__}"), packer.packed(), written)
        arguments = named_launch, inputs, recorder.proxy(packer.numbers), layouts
        recorder.emit(_launch.bind(arguments, tuple(map(recorder.declare, results)), [] if written else [Tag.EFFECT]))
        for at, result in zip(written, results, strict=True):
            functional.put(packer.tensors[at], result)

    return triton.launches_through(launch)
