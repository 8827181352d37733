"""The rules of matrix products, of attention, and of recurrent layers."""

import functools
import math

import torch
from thunder.core.symbol import BoundSymbol

from tracefit.compat import flex, flex_plan
from tracefit.compat.allocator import cpu_widens_products
from tracefit.executors.rules import dimensions
from tracefit.executors.rules.base import (
    Rules,
    Sizes,
    Time,
    Trait,
    arguments_of,
    kernel_time,
    kind_of,
    moved_bytes,
    rate_for,
    tensors_of,
    two_temporaries,
)
from tracefit.executors.rules.device import Device
from tracefit.ir import Tensor

_PRODUCT_LAUNCHES, _ATTENTION_LAUNCHES = 1.5, 7
_TOKENS_OUTERMOST = (  # These kernels need the result and its gradient dense, in that order.
    torch.ops.aten._scaled_dot_product_flash_attention_backward,
    torch.ops.aten._scaled_dot_product_efficient_attention_backward,
)
_UNALIGNED = 6  # How many times as long a GPU's half-precision product takes if its rows are not multiples of 16 bytes.


def product_time(profile: Device, flops: float, moved: float, dtype: torch.dtype, is_aligned: bool = True) -> Time:
    slowdown = 1 if is_aligned or profile.type == "cpu" or dtype.itemsize > 2 else _UNALIGNED
    computing = slowdown * flops / rate_for(dtype, profile) + profile.latency
    return kernel_time(profile, moved, computing, _PRODUCT_LAUNCHES if profile.type != "cpu" else 1)


def _time(op: BoundSymbol, sizes: Sizes, left: int) -> Time:
    factors = [each for each in op.args[left : left + 2] if isinstance(each, Tensor)]
    depth = sizes.shape(factors[0])[-1 if factors[0] is op.args[left] else -2] if factors else 1
    is_aligned = all(sizes.shape(x)[-1 if x.strides[-1] == 1 else -2] % 8 == 0 for x in (*factors, op.output))
    flops = 2 * sizes.elements(op.output) * depth
    if len(factors) == 2 and factors[0].ndim == factors[1].ndim < op.output.ndim:  # Each group has a part of the depth.
        flops //= max(1, sizes.shape(op.output)[0])
    return product_time(sizes.profile, flops, moved_bytes(op, sizes), [*factors, op.output][0].torch_dtype, is_aligned)


def _scratch(op: BoundSymbol, sizes: Sizes) -> int:
    wide = 4 * sizes.elements(op.output) * (sizes.is_cpu and cpu_widens_products(op.output.torch_dtype))
    return wide + sum(sizes.bytes(each) for each in tensors_of(op) if each.ndim == 2 and not each.is_matrix())


def _grouped_scratch(op: BoundSymbol, sizes: Sizes) -> int:
    """A GPU's kernel gets a table with an entry for each group."""
    groups = max(sizes.shape(each)[0] for each in (*tensors_of(op), op.output) if each.ndim != 2)
    return _scratch(op, sizes) + (not sizes.is_cpu) * (2**10 * groups + 2**16)


def _attention(is_backward: bool) -> Rules:
    def time(op: BoundSymbol, sizes: Sizes) -> Time:
        query, key = op.args[is_backward : is_backward + 2]
        flops = (10.0 if is_backward else 4) * sizes.elements(query) * sizes.shape(key)[-2]
        if sizes.is_cpu:
            return kernel_time(sizes.profile, moved_bytes(op, sizes), flops / sizes.profile.flops)
        flops /= 1 + bool(arguments_of(op)["is_causal"])
        # The share of the products' rate. Narrow heads leave the exponentials more of the time.
        is_wide = sizes.shape(query)[-1] >= 128 and query.torch_dtype.itemsize < 4
        share = (0.64 if is_backward else 0.76) if is_wide else (0.48 if is_backward else 0.55)
        computing = flops / share / rate_for(query.torch_dtype, sizes.profile)
        summing = _gpu_attention_scratch(op, sizes) / sizes.profile.memory_bandwidth if is_backward else 0
        return kernel_time(sizes.profile, moved_bytes(op, sizes), computing + summing, _ATTENTION_LAUNCHES)

    def scratch(op: BoundSymbol, sizes: Sizes) -> int:
        if sizes.is_cpu:
            return _cpu_attention_scratch(op, sizes, is_backward)
        return _gpu_attention_scratch(op, sizes) if is_backward else 2**10

    return Rules(time, scratch, dimensions=dimensions.attention, traits=Trait.ATTENTION | Trait.NO_CHOICE)


def _gpu_attention_scratch(op: BoundSymbol, sizes: Sizes) -> int:
    """Backward sums the queries' gradient in float32. Grouped keys and values get one for each head of the queries."""
    gradient, query, key, value = op.args[:4]
    (*outer, rows, width), columns = sizes.shape(query), sizes.shape(key)[-2]
    heads = sizes.elements(query) // max(1, rows * width)
    summed = heads * -(-rows // 128) * 128 * (4 * -(-width // 32) * 32 + 12)
    is_grouped = outer != sizes.shape(key)[:-2]
    repeated = is_grouped * heads * columns * (width + sizes.shape(value)[-1]) * key.torch_dtype.itemsize
    return summed + repeated + _copies_of_result(op, sizes) * sizes.bytes(gradient) + 2**11


def _copies_of_result(op: BoundSymbol, sizes: Sizes) -> int:
    """How many tensors of the result's size a GPU's backward kernel makes of the result and of its gradient."""
    gradient, kernel = op.args[0], kind_of(op)
    result = next((each for each in op.args[4:6] if getattr(each, "sizes", None) == gradient.sizes), gradient)
    if kernel not in _TOKENS_OUTERMOST:
        return any(n > 1 and x != y for n, x, y in zip(result.shape, gradient.strides, result.strides, strict=True))
    return sum(not _has_tokens_outermost(each, sizes.shape(each)[1]) for each in (gradient, result))


def _has_tokens_outermost(tensor: Tensor, heads: int) -> bool:
    """A group of heads has the strides of the whole, and in its example it may also have all the heads."""
    _, _, tokens, width = tensor.shape
    usual = tokens * heads * width, width, heads * width, 1
    return all(n == 1 or x == y for n, x, y in zip(tensor.shape, tensor.strides, usual, strict=True))


def _cpu_attention_scratch(op: BoundSymbol, sizes: Sizes, is_backward: bool) -> int:
    gradient, (query, key) = op.args[0], op.args[is_backward : is_backward + 2]
    (*_, rows, width), columns = sizes.shape(query), sizes.shape(key)[-2]
    tile = min(rows, 256 if rows >= 768 else 64 if rows >= 192 else 32)
    per_thread = 4 * tile * (min(columns, 512) * (1 + is_backward) + width + 2)
    per_thread += 2 * tile * min(columns, 512) * (1 + is_backward) * (query.torch_dtype.itemsize < 4)
    is_copied = (
        is_backward and gradient.ndim == 4 and gradient.strides[1] != gradient.shape[3] and gradient.shape[1] > 1
    )
    return torch.get_num_threads() * per_thread + is_copied * sizes.bytes(query)


def _flex_attention(is_backward: bool) -> Rules:
    """For a dry run. Which blocks its mask leaves out is not known, and a CPU holds all the scores."""

    def scores(op: BoundSymbol, sizes: Sizes) -> int:
        return math.prod(sizes.shape(op.args[0])[:3]) * sizes.shape(op.args[1])[2]

    def time(op: BoundSymbol, sizes: Sizes) -> Time:
        query, _, value = op.args[:3]
        flops = (1 + is_backward) * flex.flops_of(scores(op, sizes), query.shape[3], value.shape[3])
        return kernel_time(sizes.profile, moved_bytes(op, sizes), flops / rate_for(query.torch_dtype, sizes.profile))

    def scratch(op: BoundSymbol, sizes: Sizes) -> int:
        return sizes.is_cpu * flex.CPU_BYTES_PER_SCORE * scores(op, sizes) + is_backward * sizes.bytes(op.args[0])

    return Rules(time, scratch, traits=Trait.NO_CHOICE)


def unknown_time(op: BoundSymbol, sizes: Sizes) -> Time:
    """Another library's op, or a recurrent layer, may be as costly as a large product."""
    result = next((each for each in op.flat_proxy_outs if isinstance(each, Tensor)), None)
    computing = 0 if result is None else 2000 * sizes.elements(result) / rate_for(result.torch_dtype, sizes.profile)
    return kernel_time(sizes.profile, moved_bytes(op, sizes), computing)


def _lstm_scratch(op: BoundSymbol, sizes: Sizes) -> int:
    tensors = tensors_of(op)
    return 2 * sum(map(sizes.bytes, tensors)) + 13 * max(map(sizes.bytes, (tensors[0], op.flat_proxy_outs[0])))


def _lstm_result_bytes(op: BoundSymbol, result: Tensor, sizes: Sizes) -> int:
    """The trace shows the last result of oneDNN's LSTM as empty. It holds the gates and states of every time step."""
    if result is not op.output[3]:
        return sizes.bytes(result)
    steps, batch, width = sizes.shape(op.args[0])
    return 18 * 4 * (steps + 1) * batch * (max(width, sizes.shape(op.output[0])[2]) + 16) + 2**15


def _product(left: int, formula: str) -> Rules:
    """`left` is the position of the first factor."""
    time = functools.partial(_time, left=left)
    return Rules(time, _scratch, dimensions=dimensions.product(formula), has_workspace=True)


_ATTENTIONS = "flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention"
UNKNOWN = Rules(unknown_time, two_temporaries)
PLANNED_FLEX = {flex_plan.PLANNED: _flex_attention(False), f"{flex_plan.PLANNED}_backward": _flex_attention(True)}
RULES = {
    "mm": _product(0, "mk,kn->mn").but(Trait.PRODUCT | Trait.FRESH),
    "bmm": _product(0, "bmk,bkn->bmn").but(Trait.PRODUCT | Trait.FRESH),
    "addmm": _product(1, "mk,kn->mn"),
    "baddbmm": _product(1, "bmk,bkn->bmn"),
    "_grouped_mm": _product(0, "mk,kn->mn").but(
        scratch=_grouped_scratch, dimensions=dimensions.grouped, rows=dimensions.grouped_rows
    ),
    **{f"_scaled_dot_product_{kernel}": _attention(False) for kernel in _ATTENTIONS},
    **{f"_scaled_dot_product_{kernel}_backward": _attention(True) for kernel in _ATTENTIONS},
    "mkldnn_rnn_layer": Rules(unknown_time, _lstm_scratch, _lstm_result_bytes),
    "mkldnn_rnn_layer_backward": Rules(unknown_time, _lstm_scratch),
    "_cudnn_rnn _cudnn_rnn_backward": UNKNOWN,
}
