"""The rules of matmuls and of recurrent layers."""

import functools

import torch
from thunder.core.symbol import BoundSymbol

from tracefit.compat.allocator import cpu_widens_matmuls
from tracefit.executors.rules import sharding
from tracefit.executors.rules.base import (
    Rules,
    Sizes,
    Time,
    Trait,
    kernel_time,
    moved_bytes,
    rate_for,
    tensors_of,
    two_temporaries,
)
from tracefit.executors.rules.device import Device
from tracefit.ir import Tensor

_LAUNCHES = 1.5
_UNALIGNED = 6  # How many times as long a GPU's half-precision matmul takes if its rows are not multiples of 16 bytes.


def matmul_time(profile: Device, flops: float, moved: float, dtype: torch.dtype, is_aligned: bool = True) -> Time:
    """The time of a matmul with this many `flops`, which reads and writes `moved` bytes."""
    slowdown = 1 if is_aligned or profile.type == "cpu" or dtype.itemsize > 2 else _UNALIGNED
    computing = slowdown * flops / rate_for(dtype, profile) + profile.latency
    return kernel_time(profile, moved, computing, _LAUNCHES if profile.type != "cpu" else 1)


def _time(op: BoundSymbol, sizes: Sizes, left: int) -> Time:
    factors = [each for each in op.args[left : left + 2] if isinstance(each, Tensor)]
    depth = sizes.shape(factors[0])[-1 if factors[0] is op.args[left] else -2] if factors else 1
    is_aligned = all(sizes.shape(x)[-1 if x.strides[-1] == 1 else -2] % 8 == 0 for x in (*factors, op.output))
    flops = 2 * sizes.elements(op.output) * depth
    if len(factors) == 2 and factors[0].ndim == factors[1].ndim < op.output.ndim:  # Each group has a part of the depth.
        flops //= max(1, sizes.shape(op.output)[0])
    return matmul_time(sizes.profile, flops, moved_bytes(op, sizes), [*factors, op.output][0].torch_dtype, is_aligned)


def _scratch(op: BoundSymbol, sizes: Sizes) -> int:
    wide = 4 * sizes.elements(op.output) * (sizes.is_cpu and cpu_widens_matmuls(op.output.torch_dtype))
    return wide + sum(sizes.bytes(each) for each in tensors_of(op) if each.ndim == 2 and not each.is_matrix())


def _grouped_scratch(op: BoundSymbol, sizes: Sizes) -> int:
    """The scratch bytes of a grouped matmul. A GPU's kernel also gets a table with an entry for each group."""
    groups = max(sizes.shape(each)[0] for each in (*tensors_of(op), op.output) if each.ndim != 2)
    return _scratch(op, sizes) + (not sizes.is_cpu) * (2**10 * groups + 2**16)


def unknown_time(op: BoundSymbol, sizes: Sizes) -> Time:
    """The time rule for another library's op, or a recurrent layer, which may cost as much as a large matmul."""
    result = next((each for each in op.flat_proxy_outs if isinstance(each, Tensor)), None)
    computing = 0 if result is None else 2000 * sizes.elements(result) / rate_for(result.torch_dtype, sizes.profile)
    return kernel_time(sizes.profile, moved_bytes(op, sizes), computing)


def _lstm_scratch(op: BoundSymbol, sizes: Sizes) -> int:
    tensors = tensors_of(op)
    return 2 * sum(map(sizes.bytes, tensors)) + 13 * max(map(sizes.bytes, (tensors[0], op.flat_proxy_outs[0])))


def _lstm_result_bytes(op: BoundSymbol, result: Tensor, sizes: Sizes) -> int:
    """The real bytes of a result of an LSTM layer.

    The trace shows the last result of oneDNN's LSTM as empty. It holds the gates and states of every time step.
    """
    if result is not op.output[3]:
        return sizes.bytes(result)
    steps, batch, width = sizes.shape(op.args[0])
    return 18 * 4 * (steps + 1) * batch * (max(width, sizes.shape(op.output[0])[2]) + 16) + 2**15


def _matmul(left: int, formula: str) -> Rules:
    """The rules of the matmul with this einsum `formula`. `left` is the position of the first factor."""
    time = functools.partial(_time, left=left)
    return Rules(time, _scratch, sharding=sharding.matmul(formula), has_workspace=True)


UNKNOWN = Rules(unknown_time, two_temporaries)
RULES = {
    "mm": _matmul(0, "mk,kn->mn").but(Trait.BILINEAR | Trait.FRESH),
    "bmm": _matmul(0, "bmk,bkn->bmn").but(Trait.BILINEAR | Trait.FRESH),
    "addmm": _matmul(1, "mk,kn->mn"),
    "baddbmm": _matmul(1, "bmk,bkn->bmn"),
    "_grouped_mm": _matmul(0, "mk,kn->mn").but(scratch=_grouped_scratch, sharding=sharding.grouped_matmul),
    "mkldnn_rnn_layer": Rules(unknown_time, _lstm_scratch, _lstm_result_bytes),
    "mkldnn_rnn_layer_backward": Rules(unknown_time, _lstm_scratch),
    "_cudnn_rnn _cudnn_rnn_backward": UNKNOWN,
}
