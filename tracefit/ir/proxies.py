"""The values of a trace: Thunder proxies that know symbolic sizes."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import sympy
import torch

from tracefit.compat.proxies import QuickProxy, QuickTensorProxy

Size: TypeAlias = int | sympy.Expr


def normal(size: Any) -> Size:
    """The canonical form of a size, so that equal sizes compare equal: an int, or else an expanded expression."""
    return size if isinstance(size, int) else int(size) if size.is_Integer else sympy.expand(size)


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    """The strides, in elements, of a row-major tensor of this shape."""
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


class Tensor(QuickTensorProxy):
    """The proxy for a tensor in a trace, with its dtype, device, symbolic sizes and strides.

    `sizes` may be expressions. Thunder's own `shape`, and `strides`, are the numbers of the captured call.
    """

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
        """A proxy that differs from this one only in its name."""
        return Tensor(name, self.sizes, self.shape, self.torch_dtype, self.torch_device, self.strides)

    def changed(
        self,
        name: str,
        *,
        rows: int | None = None,
        dtype: torch.dtype | None = None,
        device: torch.device | None = None,
    ) -> "Tensor":
        """A new contiguous proxy like this one, with another first dimension, dtype or device where given.

        Its sizes are the captured call's numbers, so this suits only tensors of fixed sizes, such as weights.
        """
        shape = self.shape if rows is None else (rows, *self.shape[1:])
        return Tensor(name, shape, shape, dtype or self.torch_dtype, device or self.torch_device)

    @property
    def example_bytes(self) -> int:
        """The number of bytes that the tensor's elements took in the captured call."""
        return math.prod(self.shape) * self.torch_dtype.itemsize

    def is_contiguous(self) -> bool:
        """Whether the tensor was row-major in the captured call. Dimensions of size 1 may have any stride."""
        dims = zip(self.shape, self.strides, contiguous_strides(self.shape), strict=True)
        return all(size == 1 or stride == usual for size, stride, usual in dims)

    def memory_order(self) -> list[int]:
        """The tensor's dimensions, from the one with the largest stride to the one with the smallest."""
        return sorted(range(self.ndim), key=self.strides.__getitem__, reverse=True)

    def is_dense(self) -> bool:
        """Whether the tensor has no gaps or overlaps: permuted to its `memory_order`, it would be contiguous."""
        order = [dim for dim in self.memory_order() if self.shape[dim] != 1]
        return tuple(self.strides[dim] for dim in order) == contiguous_strides([self.shape[dim] for dim in order])

    def is_matrix(self) -> bool:
        """Whether BLAS can read the last two dimensions without a copy: one has stride 1, and none is broadcast."""
        return 1 in self.strides[-2:] and 0 not in self.strides[-2:]

    def type_string(self) -> str:
        """The type as a printed trace shows it, such as `cpu float32[s0, 64]`."""
        return f"{self.torch_device} {str(self.torch_dtype).removeprefix('torch.')}{list(self.sizes)}"


class Value(QuickProxy):
    """The proxy for anything in a trace that is no tensor: a size, a generator's state, a collective in flight.

    A value that is computed from sizes has its `expression`.
    """

    def __init__(self, name: str, kind: str, expression: sympy.Basic | None = None) -> None:
        super().__init__(name)
        self.kind, self.expression = kind, expression

    def renamed(self, name: str) -> "Value":
        """A proxy that differs from this one only in its name."""
        return Value(name, self.kind, self.expression)

    def type_string(self) -> str:
        """The type as a printed trace shows it, which is the value's `kind`."""
        return self.kind


def is_symbol(proxy: object) -> bool:
    """Whether the proxy is one of the variables, such as `s0`, in which the trace's sizes are written."""
    return isinstance(proxy, Value) and proxy.kind == "symbol"
