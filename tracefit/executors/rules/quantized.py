"""The rules of bitsandbytes' 4-bit ops. For a training batch, its matmul first dequantizes the whole weight."""

import math

from thunder.core.symbol import BoundSymbol

from tracefit.executors.rules.base import Rules, Sizes, Time, kernel_time, moved_bytes
from tracefit.executors.rules.matmul import matmul_time
from tracefit.executors.rules.sharding import packed_matmul

_CPU_BYTES = 4  # For each weight. A CPU may unpack in float32, and cast that.


def _unpacked_bytes(op: BoundSymbol) -> int:
    return math.prod(op.args[2]) * op.args[0].torch_dtype.itemsize


def _matmul_time(op: BoundSymbol, sizes: Sizes) -> Time:
    flops, weight = 2 * sizes.elements(op.output) * op.args[2][1], _unpacked_bytes(op)
    multiplying = matmul_time(sizes.profile, flops, moved_bytes(op, sizes) + weight, op.output.torch_dtype)
    return kernel_time(sizes.profile, weight, launches=4).then(multiplying)


def _matmul_scratch(op: BoundSymbol, sizes: Sizes) -> int:
    count, scales = math.prod(op.args[2]), 2 * 4 * math.prod(op.args[2]) // op.args[4]
    is_cast = sizes.is_cpu and op.args[0].torch_dtype.itemsize < 4
    return sizes.rounded(_unpacked_bytes(op)) + sizes.rounded(scales) + _CPU_BYTES * count * is_cast


def _unpacking_scratch(op: BoundSymbol, sizes: Sizes) -> int:
    return _CPU_BYTES * sizes.elements(op.output) * (sizes.is_cpu and op.output.torch_dtype.itemsize < 4)


RULES = {
    "bitsandbytes::gemm_4bit": Rules(_matmul_time, _matmul_scratch, sharding=packed_matmul, has_workspace=True),
    "bitsandbytes::dequantize_4bit": Rules(scratch=_unpacking_scratch),
    "bitsandbytes::dequantize_blockwise": Rules(),
}
