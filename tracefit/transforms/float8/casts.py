"""Writing the ops that cast a matrix to float8."""

from typing import NamedTuple

import torch

from tracefit.compat.symbolic import rounded_up
from tracefit.executors.float8 import ALIGNMENT, E4M3, float8_scale, to_float8
from tracefit.ir import Tag, Tensor
from tracefit.transforms.experts.stacks import Writer


class Scaled(NamedTuple):
    """A matrix or a stack, and its scale if it is in float8."""

    values: Tensor
    scale: Tensor | None = None


class Caster(Writer):
    """A `Writer` of float8 casts."""

    def flipped(self, matrix: Scaled) -> Scaled:
        """The transpose, as views."""
        return Scaled(self.transposed(matrix.values), None if matrix.scale is None else self.transposed(matrix.scale))

    def scale_for(self, matrix: Scaled, is_rowwise: bool, dtype: torch.dtype) -> Tensor:
        """A new scale for the matrix's rows, or for all of it."""
        values = matrix.values
        sizes, shape = ((*each[:-1], 1) if is_rowwise else (1, 1) for each in (values.sizes, values.shape))
        scale = Tensor(self.names.numbered("scale"), sizes, shape, torch.float32, values.torch_device)
        return self.emit(float8_scale, matrix, scale, is_rowwise=is_rowwise, dtype=dtype)

    def by_rows(
        self,
        matrix: Scaled,
        is_rowwise: bool,
        dtype: torch.dtype = E4M3,
        pads: bool = False,
        is_transient: bool = False,
    ) -> Scaled:
        """The matrix in the form that a kernel takes: in float8, contiguous, and with no scale along its rows."""
        values, given = matrix
        length = rounded_up(values.sizes[-1], ALIGNMENT) if pads else values.sizes[-1]
        is_scaled = (
            given is not None and given.sizes[-1] == 1 and (not is_rowwise or given.sizes[-2] == values.sizes[-2])
        )
        pads, is_cast = length != values.sizes[-1], values.torch_dtype.itemsize == 1
        if is_scaled and is_cast and values.is_contiguous() and not pads:
            return matrix
        scale = given if is_scaled else self.scale_for(matrix, is_rowwise, dtype)
        shape = *values.shape[:-1], rounded_up(values.shape[-1], ALIGNMENT) if pads else values.shape[-1]
        result = Tensor(self.names.numbered("t"), (*values.sizes[:-1], length), shape, dtype, values.torch_device)
        args = (values, None if is_cast else scale, None) if is_scaled else (values, scale, given)
        self.emit(
            to_float8, args, result, [Tag.TRANSIENT] * is_transient, dtype=dtype, **{"pads": True} if pads else {}
        )
        return Scaled(result, scale)
