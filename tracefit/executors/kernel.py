"""Running a function of tensors as Inductor's code, compiled for whatever sizes and strides it meets."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
import torch

from tracefit.compat.fake import storage_id
from tracefit.compat.symbolic import evaluated
from tracefit.integrations import inductor
from tracefit.integrations.inductor import Compiled, TensorLayout
from tracefit.ir import Size
from tracefit.progress import compiling, stage

_MOST_CALLS, _MOST_LAYOUTS = 1024, 16
Run = Callable[[Sequence[torch.Tensor]], Sequence[torch.Tensor]]


class _Variant:
    """The compiled code for tensors with the layouts of the `examples`.

    A stride that follows from no size is a symbol of its own.
    """

    def __init__(self, sizes: Sequence[Sequence[Size]], examples: Sequence[TensorLayout]) -> None:
        self.free: dict[str, tuple[int, int]] = {}
        is_symbolic = any(not isinstance(size, int) for each in sizes for size in each)
        self.layouts = [
            example._replace(sizes=tuple(own), strides=self._strides(at, own, example)) if is_symbolic else example
            for at, (own, example) in enumerate(zip(sizes, examples, strict=True))
        ]
        self.example_strides = self.strides_in(examples)
        self.compiled: Compiled
        self.shared: list[int] | None = None  # The results that alias an input or an earlier result.

    def _strides(self, index: int, sizes: Sequence[Size], example: TensorLayout) -> tuple[Size, ...]:
        known: dict[int, Size] = {0: 0, 1: 1}
        strides: list[Size] = [0] * len(sizes)
        for dim in sorted(range(len(sizes)), key=lambda dim: (example.strides[dim], example.sizes[dim])):
            stride = example.strides[dim]
            if stride not in known and example.sizes[dim] > 1:
                inner = max(each for each in known if each and stride % each == 0)
                is_fixed = all(isinstance(each, int) for each in known.values())
                known[stride] = stride if is_fixed else stride // inner * known[inner]
                if not is_fixed and inner < max(known.keys() - {stride}):
                    self.free[name := f"stride_{index}_{dim}"] = index, dim
                    known[stride] = sympy.Symbol(name, integer=True, positive=True)
            strides[dim] = known.get(stride, 1)
            known.setdefault(stride * example.sizes[dim], strides[dim] * sizes[dim])
        return tuple(strides)

    def strides_in(self, actual: Sequence[TensorLayout]) -> dict[str, int]:
        """The values, in these layouts, of the strides that are symbols of their own."""
        return {name: actual[index].strides[dim] for name, (index, dim) in self.free.items()}

    def suits(self, values: Mapping[str, int], actual: Sequence[TensorLayout]) -> bool:
        """Whether this code is valid for tensors with the `actual` layouts, and these values of the symbols."""
        for expected, real in zip(self.layouts, actual, strict=True):
            if expected[2:] != real[2:] or tuple(evaluated(each, values) for each in expected.sizes) != real.sizes:
                return False
            dims = zip(real.sizes, real.strides, expected.strides, strict=True)
            if any(size > 1 and stride != evaluated(each, values) for size, stride, each in dims):
                return False
        return self.compiled.holds(values)


class Kernel:
    """A function that Inductor compiles on demand, once for each layout of its tensors.

    `function` takes the values of the `symbols` as a dict, and then tensors of these `sizes`. Where it cannot be
    compiled, or torch is told to run eagerly, `plain` runs in its place.
    """

    def __init__(
        self,
        name: str,
        function: Callable[..., Sequence[torch.Tensor]],
        symbols: Sequence[str],
        sizes: Sequence[Sequence[Size]],
        plain: Callable[..., Sequence[torch.Tensor]] | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        self.has_failed = False
        self._name, self._function, self._plain = name, function, plain or function
        self._symbols, self._sizes, self._options = symbols, sizes, options or {}
        self._variants: list[_Variant] = []
        self._runs: dict[tuple[int, ...], list[tuple[Callable[..., bool], Run]]] = {}

    def __call__(self, values: tuple[int, ...], tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        if inductor.is_suspended():
            return self._plain(dict(zip(self._symbols, values, strict=True)), *tensors)
        for has_same_layouts, run in self._runs.get(values, ()):
            if has_same_layouts(*tensors):
                return run(tensors)
        if len(self._runs) >= _MOST_CALLS:
            self._runs.clear()
        run = self._run_for(dict(zip(self._symbols, values, strict=True)), tensors)
        self._runs[values] = [(inductor.layout_check(tensors), run), *self._runs.get(values, ())][:_MOST_LAYOUTS]
        return run(tensors)

    def prepare(self, values: Mapping[str, int], examples: Sequence[TensorLayout]) -> Callable[[], object]:
        """Start to compile for a call with these `values`, and return the function that waits for the compile.

        The `examples` may have the sizes of another call.
        """
        if self.allocations(values) is not None or self.has_failed or inductor.is_suspended():
            return lambda: None
        return self._start({name: values[name] for name in self._symbols}, _Variant(self._sizes, examples))

    def allocations(self, values: Mapping[str, int]) -> list[int] | None:
        """The bytes of each buffer and result that a call would allocate, or None if it has not been compiled."""
        for each in self._variants:
            if each.compiled.holds(known := {**values, **each.example_strides}):
                return each.compiled.allocates(known)
        return None

    def _run_for(self, values: dict[str, int], tensors: Sequence[torch.Tensor]) -> Run:
        actual = [TensorLayout(tuple(each.shape), each.stride(), each.dtype, each.device) for each in tensors]
        variant = next((x for x in self._variants if x.suits(values | x.strides_in(actual), actual)), None)
        if variant is None and not self.has_failed and all(each.numel() for each in tensors):
            # A kernel's real result may have another shape than its fake had.
            pairs = zip(self._sizes, actual, strict=True)
            sizes = [x if tuple(evaluated(n, values) for n in x) == real.sizes else real.sizes for x, real in pairs]
            variant = self._start(values, _Variant(sizes, actual))()
        if variant is None:
            return lambda tensors: self._plain(values, *tensors)
        known, run = values | variant.strides_in(actual), variant.compiled.run
        numbers = [known[name] for name in variant.compiled.symbols]

        def run_unaliased(tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
            """Run the compiled code, and copy each result that shares its storage with another tensor.

            Inductor may drop a copy and give two results one buffer, which a later op would write over.
            """
            results = run([*numbers, *tensors])
            if variant.shared == []:
                return results
            results = [*results]
            if variant.shared is None:
                ids = [*map(storage_id, (*tensors, *results))]
                variant.shared = [at for at, x in enumerate(ids[len(tensors) :]) if x in ids[: len(tensors) + at]]
            for at in variant.shared:
                results[at] = results[at].clone()
            return results

        return run_unaliased

    def _start(self, values: Mapping[str, int], variant: _Variant) -> Callable[[], _Variant | None]:
        def generate() -> None:
            examples = {**values, **variant.example_strides}
            variant.compiled = inductor.compile_function(self._function, variant.layouts, examples, self._options)

        def finish() -> _Variant | None:
            if not (is_generated and self._succeeds(variant.compiled.finish)):
                return None
            self._variants.append(variant)
            return variant

        is_generated = self._succeeds(generate)
        return finish

    def _succeeds(self, step: Callable[[], None]) -> bool:
        try:
            with compiling(self._name, os.environ.get("RANK", "0") == "0"), stage(lambda: f"making {self._name}"):
                step()
        except Exception as error:  # Inductor's are of many kinds.
            self.has_failed = True
            warnings.warn(
                f"Inductor cannot compile {self._name}, so its ops run unfused, which is slower. "
                f'executors=["torch"] turns all fusion off. ({inductor.first_line(error)})',
                stacklevel=2,
            )
            return False
        return True
