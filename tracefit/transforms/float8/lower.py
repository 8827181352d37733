"""The pass that gives each float8 matmul the operands that its kernel takes."""

from collections.abc import Hashable

import torch
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from tracefit.executors.float8 import E4M3, E5M2, float8_matmul, scaled_mm
from tracefit.ir import Tag, Tensor, ops_of, rewritten
from tracefit.transforms.float8.casts import Caster, Scaled


def lower_float8(trace: TraceCtx) -> TraceCtx:
    """Cast the gradients, and turn the saved activations so that each kernel sums along their rows.

    dw = float8_matmul(g.T, x8.T)    ->    dw = scaled_mm(to_float8(g.T), to_float8(x8.T))

    Matmuls that share an operand share its cast. The tokens that a matmul sums over are padded with zeros.
    """
    if not any(op.sym is float8_matmul.symbol for op in ops_of(trace)):
        return trace
    writer, casts, scales = Caster(trace), dict[Hashable, tuple[Tensor, Tensor]](), dict[str, Tensor]()

    def source(matrix: Tensor) -> tuple[str, bool]:
        flips, matrix = False, writer.graph.source(matrix)
        while (before := writer.graph.transposed_from(matrix)) is not None:
            flips, matrix = not flips, writer.graph.source(before)
        return matrix.name, flips

    def operand(matrix: Scaled, is_rowwise: bool) -> tuple[Tensor, Tensor]:
        """The matrix as the kernel takes it, and the factor that undoes its scale."""
        name, flips = source(matrix.values)
        if (key := (name, flips, is_rowwise)) not in casts:
            dtype = E4M3 if is_rowwise or matrix.scale is not None else E5M2
            if matrix.scale is None and not is_rowwise:  # One scale serves the gradient and its transpose.
                if name not in scales:
                    scales[name] = writer.scale_for(matrix, False, dtype)
                matrix = Scaled(matrix.values, scales[name])
            values, scale = writer.by_rows(matrix, is_rowwise, dtype, pads=True)
            assert scale is not None
            factor = writer.new(scale, [(scale, dim) for dim in range(scale.ndim)])
            casts[key] = values, writer.emit(torch.ops.aten.reciprocal.default, [scale], factor)
        return casts[key]

    def replace(op: BoundSymbol) -> bool:
        if op.sym is not float8_matmul.symbol:
            return False
        left, right, left_scale, right_scale, ends = op.args
        tags, writer.tags = writer.tags, writer.tags - {Tag.EXACT}
        pairs = [
            operand(each, op.kwargs["is_rowwise"]) for each in (Scaled(left, left_scale), Scaled(right, right_scale))
        ]
        args = *(values for values, _ in pairs), *(factor for _, factor in pairs), ends
        writer.emit(scaled_mm, args, op.output, [*tags], dtype=op.output.torch_dtype, is_fast=op.kwargs["is_fast"])
        return True

    writer.write(replace)
    return rewritten(trace, writer.ops)
