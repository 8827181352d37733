"""The values of a trace: Thunder proxies that know symbolic sizes."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import sympy
import torch

from tracefit.compat.proxies import QuickProxy, QuickTensorProxy

Size: TypeAlias = int | sympy.Expr


def normal(size: Any) -> Size:
    """One form for equal sizes."""
    return size if isinstance(size, int) else int(size) if size.is_Integer else sympy.expand(size)


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


class Tensor(QuickTensorProxy):
    """`sizes` may be expressions. Thunder's own `shape`, and `strides`, are those of the captured call."""

    def __init__(
        self,
        name: str,
        sizes: Sequence[Size],
        example: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
        strides: Sequence[int] | None = None,
    ) -> None:
        super().__init__(name, tuple(example), dtype, device)
        self.sizes = tuple(sizes)
        self.torch_dtype = dtype
        self.torch_device = device
        self.strides = contiguous_strides(example) if strides is None else tuple(strides)

    def renamed(self, name: str) -> "Tensor":
        return Tensor(name, self.sizes, self.shape, self.torch_dtype, self.torch_device, self.strides)

    def changed(
        self,
        name: str,
        *,
        rows: int | None = None,
        dtype: torch.dtype | None = None,
        device: torch.device | None = None,
    ) -> "Tensor":
        """A contiguous tensor like this one of fixed sizes."""
        shape = self.shape if rows is None else (rows, *self.shape[1:])
        return Tensor(name, shape, shape, dtype or self.torch_dtype, device or self.torch_device)

    @property
    def example_bytes(self) -> int:
        return math.prod(self.shape) * self.torch_dtype.itemsize

    def is_contiguous(self) -> bool:
        dims = zip(self.shape, self.strides, contiguous_strides(self.shape), strict=True)
        return all(size == 1 or stride == usual for size, stride, usual in dims)

    def memory_order(self) -> list[int]:
        """Its dimensions from the outermost."""
        return sorted(range(self.ndim), key=self.strides.__getitem__, reverse=True)

    def is_dense(self) -> bool:
        """Whether it would be contiguous with its dimensions in that order."""
        order = [dim for dim in self.memory_order() if self.shape[dim] != 1]
        return tuple(self.strides[dim] for dim in order) == contiguous_strides([self.shape[dim] for dim in order])

    def is_matrix(self) -> bool:
        """Whether BLAS can read it as it lies."""
        return 1 in self.strides[-2:] and 0 not in self.strides[-2:]

    def type_string(self) -> str:
        return f"{self.torch_device} {str(self.torch_dtype).removeprefix('torch.')}{list(self.sizes)}"


class Value(QuickProxy):
    """Anything else that flows through a trace: a size, a generator's state, a collective in flight.

    One that is computed from sizes has its `expression`.
    """

    def __init__(self, name: str, kind: str, expression: sympy.Basic | None = None) -> None:
        super().__init__(name)
        self.kind, self.expression = kind, expression

    def renamed(self, name: str) -> "Value":
        return Value(name, self.kind, self.expression)

    def type_string(self) -> str:
        return self.kind


def is_symbol(proxy: object) -> bool:
    return isinstance(proxy, Value) and proxy.kind == "symbol"
