"""The rules of convolutions."""

import functools
import math

import torch
from thunder.core.symbol import BoundSymbol

from tracefit.executors.rules.base import Rules, Sizes, Time, kernel_time, moved_bytes
from tracefit.ir import Tensor

_CUDNN_BYTES = 2**23
_TABLE_BYTES = 5 * 2**10, 34 * 2**10  # Of oneDNN's backward pass, without and with a stride.


def _time(op: BoundSymbol, sizes: Sizes, is_backward: bool) -> Time:
    result, weight = (op.args[0], op.args[2]) if is_backward else (op.output, op.args[1])
    depth = math.prod((sizes.shape(weight) if isinstance(weight, Tensor) else weight.shape)[1:])
    flops = 2 * sizes.elements(result) * depth * (sum(op.args[-1][:2]) if is_backward else 1)
    if sizes.is_cpu:
        return kernel_time(sizes.profile, moved_bytes(op, sizes), flops / sizes.profile.flops)
    rate = sizes.profile.half_flops / (1.25 * result.torch_dtype.itemsize)  # cuDNN takes float32 as TF32.
    return kernel_time(sizes.profile, 2 * moved_bytes(op, sizes), flops / rate, 3 * (1 + is_backward))


def _scratch(op: BoundSymbol, sizes: Sizes, is_backward: bool) -> int:
    result, image, weight = op.args[:3] if is_backward else (op.output, *op.args[:2])
    stride, _, dilation, _, _, groups = op.args[3 + is_backward : 9 + is_backward]
    wants_image, wants_weight = op.args[-1][:2] if is_backward else (False, False)
    if not sizes.is_cpu:  # cuDNN may copy each operand with its channels last, and sum a weight's gradient in parts.
        return sum(map(sizes.bytes, (image, weight, weight, result))) + _CUDNN_BYTES * (1 + is_backward)
    if not (isinstance(image, Tensor) and isinstance(weight, Tensor)):
        return sum(map(sizes.bytes, (image, weight, result)))

    (batch, *_), (_, channels, *kernel) = sizes.shape(image), sizes.shape(weight)
    is_strided, is_pointwise = max(stride) > 1, max(*kernel, *stride, *dilation) == 1
    is_large = groups > 1 or min(kernel) > 3 or batch > 1 or math.prod(sizes.shape(image)) > 20480
    is_slow = not is_large or (is_pointwise and batch < 16 and torch.get_num_threads() == 1)
    if is_slow or image.torch_dtype is torch.float64 or not torch.backends.mkldnn.is_available():
        unfolded = sizes.bytes(result) // sizes.shape(result)[1] * channels * math.prod(kernel)
        return 0 if is_pointwise else unfolded

    # oneDNN copies each operand into a layout of its own, with the channels in blocks, and copies the result back.
    block = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8
    x, y = (
        sizes.bytes(each) // sizes.shape(each)[1] * -(-sizes.shape(each)[1] // block) * block
        for each in (image, result)
    )
    w, x_copy = sizes.bytes(weight), x * (sizes.shape(image)[1] > 3)
    per_thread = torch.get_num_threads() * x // batch // 4 * (is_strided and max(kernel) == 1)
    y_more, x_more = y - sizes.bytes(result), x - sizes.bytes(image)
    if not is_backward:
        return max(x_copy + w + y_more, y) + per_thread
    if max(kernel) > 8:  # As in a patch embedding: each thread unfolds an image, and sums a gradient of its own.
        unfolded = sizes.bytes(result) // batch // sizes.shape(result)[1] * channels * math.prod(kernel)
        per_thread = (3 + torch.get_num_threads()) * w + torch.get_num_threads() * unfolded - min(w, y)
    if block == 16:  # Some of these CPUs have tables for each thread, whatever the sizes.
        per_thread += torch.get_num_threads() * _TABLE_BYTES[is_strided]
    for_image = max(y + w + x_more, x + is_strided * sizes.bytes(image)) - wants_weight * w
    return max(wants_image * for_image, wants_weight * max(x_copy + y, w * (2 - weight.is_contiguous()))) + per_thread


def _rules(is_backward: bool) -> Rules:
    return Rules(
        functools.partial(_time, is_backward=is_backward), functools.partial(_scratch, is_backward=is_backward)
    )


RULES = {"convolution": _rules(False), "convolution_backward": _rules(True)}
