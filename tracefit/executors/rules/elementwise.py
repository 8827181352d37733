"""The rules of views, and of the ops that compute or copy one element at a time."""

import dataclasses

from thunder.core.symbol import BoundSymbol

from tracefit.executors.rules.base import Fusion, Rules, Sizes, Time, kernel_time, moved_bytes, tensors_of
from tracefit.ir import Tensor

_VIEW_LAUNCHES = 0.15
# A GPU's kernel loads many elements at once only if all operands lie alike. Otherwise each costs as these bytes do.
_SINGLE_ELEMENT_BYTES = 9


def _view_time(op: BoundSymbol, sizes: Sizes) -> Time:
    return Time(0, _VIEW_LAUNCHES / sizes.profile.launches)


def _lies_alike(one: Tensor, other: Tensor) -> bool:
    dims = zip(one.shape, one.strides, other.strides, strict=False)
    return one.shape == other.shape and all(size == 1 or own == others for size, own, others in dims)


def _time(op: BoundSymbol, sizes: Sizes) -> Time:
    result, moved = op.flat_proxy_outs[0], moved_bytes(op, sizes)
    if not sizes.is_cpu and not all(
        _lies_alike(each, result) and each.torch_dtype.itemsize >= result.torch_dtype.itemsize
        for each in tensors_of(op)
    ):
        moved = max(moved, _SINGLE_ELEMENT_BYTES * sizes.elements(result))
    return kernel_time(sizes.profile, moved)


def _piecewise_time(op: BoundSymbol, sizes: Sizes) -> Time:
    """For ops that copy their inputs into parts of a result, most of them after filling it."""
    singly = 0 if sizes.is_cpu else _SINGLE_ELEMENT_BYTES * sum(map(sizes.elements, tensors_of(op)))
    return kernel_time(sizes.profile, max(moved_bytes(op, sizes), sizes.bytes(op.output) + singly), launches=1.5)


def _fill_time(op: BoundSymbol, sizes: Sizes) -> Time:
    return kernel_time(sizes.profile, sum(map(sizes.bytes, op.flat_proxy_outs)))


def _draw_time(op: BoundSymbol, sizes: Sizes) -> Time:
    drawing = sizes.elements(op.flat_proxy_outs[0]) / sizes.profile.draws
    return kernel_time(sizes.profile, moved_bytes(op, sizes), drawing)


def promoted_copies(op: BoundSymbol, sizes: Sizes, least_width: int = 0) -> int:
    """On the CPU, some kernels first copy each input to the common dtype."""
    if not sizes.is_cpu:
        return 0
    widest = max(least_width, *(each.torch_dtype.itemsize for each in (op.output, *tensors_of(op))))
    return sum(sizes.elements(each) * widest for each in tensors_of(op) if each.torch_dtype.itemsize < widest)


def contiguous_copies(op: BoundSymbol, sizes: Sizes) -> int:
    return sum(sizes.bytes(each) for each in tensors_of(op) if not each.is_contiguous())


VIEW = Rules(_view_time)
ELEMENTWISE = Rules(_time)
FILL = Rules(_fill_time)
DRAW = Rules(_draw_time)
_FUSED_VIEW = dataclasses.replace(VIEW, fusion=Fusion.VIEW)
_FUSED = dataclasses.replace(ELEMENTWISE, fusion=Fusion.ELEMENTWISE)

RULES = {
    "alias view _unsafe_view t transpose permute expand unsqueeze squeeze": _FUSED_VIEW,
    "slice select split split_with_sizes unbind": _FUSED_VIEW,
    "add sub mul div": dataclasses.replace(_FUSED, scratch=promoted_copies),
    "gelu gelu_backward": dataclasses.replace(_FUSED, scratch=contiguous_copies),
    "clone _to_copy masked_fill where rsub neg abs sgn pow reciprocal sqrt rsqrt exp expm1 log log1p sin cos erf "
    "maximum minimum clamp clamp_min clamp_max eq ne lt le gt ge logical_not logical_and logical_or bitwise_not "
    "bitwise_and bitwise_or addcmul native_dropout_backward tanh tanh_backward sigmoid sigmoid_backward silu "
    "silu_backward relu threshold_backward leaky_relu leaky_relu_backward softplus softplus_backward elu elu_backward "
    "mish mish_backward hardtanh hardtanh_backward hardswish hardswish_backward hardsigmoid": _FUSED,
    "scalar_tensor zeros ones full": dataclasses.replace(FILL, fusion=Fusion.ELEMENTWISE),
    "cat slice_backward select_backward constant_pad_nd": Rules(_piecewise_time, fusion=Fusion.MOVING),
    "stack repeat slice_scatter select_scatter": Rules(_piecewise_time),
    "copy tril triu": ELEMENTWISE,
    "fill arange nll_loss_backward": FILL,
    "bernoulli native_dropout": DRAW,
}
