"""What an op takes beyond its results: time, from a fixed profile of the device, and memory while it runs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from thunder.core.symbol import BoundSymbol

from tracefit.errors import TracefitError
from tracefit.executors import loss
from tracefit.executors.aten import overload_of
from tracefit.ir import Random, Size, Tensor, tag_of

aten = torch.ops.aten


class Sizes:
    """A trace's sizes in one call. Only tensors on `device` have bytes."""

    def __init__(self, symbols: Mapping[str, int], device: torch.device) -> None:
        self.device = device
        self._symbols = symbols
        self._values: dict[Size, int] = {}

    def shape(self, tensor: Tensor) -> list[int]:
        return [size if isinstance(size, int) else self._value(size) for size in tensor.sizes]

    def bytes(self, value: Any) -> int:
        if not isinstance(value, Tensor) or value.torch_device.type != self.device.type:
            return 0
        size = math.prod(self.shape(value)) * value.torch_dtype.itemsize
        return size if self.device.type == "cpu" else -(-size // 512) * 512  # As CUDA's allocator rounds.

    def _value(self, size: Any) -> int:
        if size not in self._values:
            if any(each.name not in self._symbols for each in size.free_symbols):
                raise TracefitError(
                    "The model makes a tensor whose size depends on data and has no known bound, so its peak cannot be "
                    "predicted. Bound that size with torch._check, or use Rematerialize without Fit."
                )
            self._values[size] = max(0, int(size.subs({each: self._symbols[each.name] for each in size.free_symbols})))
        return self._values[size]


@dataclass(frozen=True)
class Profile:
    """Rates for each second. Only their ratios matter to a plan."""

    flops: float
    half_flops: float
    bytes: float
    draws: float
    ops: float


_CPU = Profile(flops=4e10, half_flops=4e10, bytes=1e10, draws=1e8, ops=1e5)  # One core.
_GPU = Profile(flops=4e13, half_flops=4e14, bytes=2e12, draws=1e11, ops=1e5)
_PRODUCTS = {aten.mm: 0, aten.bmm: 0, aten.addmm: 1, aten.baddbmm: 1, aten._grouped_mm: 0}  # Its left factor's place.


def _kind(op: BoundSymbol) -> Any:
    return getattr(overload_of(op), "overloadpacket", None)


def _flops(op: BoundSymbol, sizes: Sizes) -> float:
    kind = _kind(op)
    results = math.prod(sizes.shape(op.flat_proxy_outs[0]))
    if kind in _PRODUCTS and isinstance(left := op.args[_PRODUCTS[kind]], Tensor):
        return 2 * results * sizes.shape(left)[-1]
    if kind is aten.convolution and isinstance(op.args[1], Tensor):
        return 2 * results * math.prod(sizes.shape(op.args[1])[1:])
    if "scaled_dot_product" in op.sym.name:
        return 4 * results * sizes.shape(op.args[1])[-2]
    is_known = kind is not None and op.sym.name.startswith("aten_") and "rnn" not in op.sym.name
    return results * (1 if is_known else 2000)


def seconds(op: BoundSymbol, sizes: Sizes) -> float:
    profile = _CPU if sizes.device.type == "cpu" else _GPU
    if not op.flat_proxy_outs or not isinstance(result := op.flat_proxy_outs[0], Tensor):
        return 1 / profile.ops
    written = sum(map(sizes.bytes, op.flat_proxy_outs))
    moved = written + sum(min(sizes.bytes(each), 4 * written) for each in op.flat_proxy_args)
    rate = profile.half_flops if result.torch_dtype.itemsize < 4 else profile.flops
    drawing = math.prod(sizes.shape(result)) / profile.draws if tag_of(op, Random) else 0
    return 1 / profile.ops + _flops(op, sizes) / rate + moved / profile.bytes + drawing


# These CPU kernels work on contiguous copies of their inputs.
_COPYING = {
    *(aten._softmax, aten._log_softmax, aten._softmax_backward_data, aten._log_softmax_backward_data),
    *(aten.native_layer_norm, aten.native_layer_norm_backward, aten.native_group_norm, aten.native_group_norm_backward),
    *(aten.embedding_dense_backward, aten.gelu, aten.gelu_backward, aten.max_pool2d_with_indices_backward),
}


def scratch_bytes(op: BoundSymbol, sizes: Sizes) -> int:
    """What the kernel allocates and frees again. The rules follow torch's CPU kernels, and lean to the safe side."""
    if op.sym in loss.SYMBOLS:
        hidden, weight = op.args[1:3]
        return op.args[0].scratch_bytes(*sizes.shape(hidden), sizes.shape(weight)[1], hidden.torch_dtype)
    kind, tensors = _kind(op), [each for each in op.flat_proxy_args if isinstance(each, Tensor)]
    if kind is None:
        return 0
    if kind in (aten.convolution, aten.convolution_backward):
        return _convolution_scratch(op, tensors, sizes)
    if kind in _COPYING:
        return sum(sizes.bytes(each) for each in tensors if not each.is_contiguous())
    if kind in _PRODUCTS:
        return sum(sizes.bytes(each) for each in tensors if each.ndim == 2 and not each.is_matrix())
    if "scaled_dot_product" in op.sym.name:
        return _attention_scratch("backward" in op.sym.name, tensors, sizes)
    result = op.flat_proxy_outs[0] if op.flat_proxy_outs else None
    if (
        sizes.device.type == "cpu"
        and isinstance(result, Tensor)
        and kind is not aten._to_copy
        and op.sym.name.startswith(_PROMOTING)
    ):
        widest = max(each.torch_dtype.itemsize for each in (result, *tensors))
        narrower = (each for each in tensors if each.torch_dtype.itemsize < widest and "where" not in op.sym.name)
        return sum(math.prod(sizes.shape(each)) * widest for each in narrower)
    return 0


# On the CPU, these first copy each input to the common dtype.
_PROMOTING = ("aten_add_", "aten_sub_", "aten_mul_", "aten_div_", "aten_sum", "aten_cumsum", "aten_mean")


def _attention_scratch(is_backward: bool, tensors: list[Tensor], sizes: Sizes) -> int:
    query, key = tensors[is_backward : is_backward + 2]
    if sizes.device.type != "cpu":
        return is_backward * 4 * math.prod(sizes.shape(query))  # The query's gradient is summed in float32.
    (*_, rows, width), columns = sizes.shape(query), sizes.shape(key)[-2]
    tile = min(rows, 256 if rows >= 768 else 64 if rows >= 192 else 32)
    per_thread = 4 * tile * (min(columns, 512) * (1 + is_backward) + width + 2)
    return torch.get_num_threads() * per_thread + is_backward * sizes.bytes(query)


def _convolution_scratch(op: BoundSymbol, tensors: list[Tensor], sizes: Sizes) -> int:
    """oneDNN copies every operand into its own layout."""
    is_backward = _kind(op) is aten.convolution_backward
    result, (image, weight) = (tensors[0], op.args[1:3]) if is_backward else (op.output, op.args[:2])
    image, weight, result = map(sizes.bytes, (image, weight, result))
    return image + result + weight * (1 + is_backward)
