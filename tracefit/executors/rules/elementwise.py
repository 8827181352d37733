"""The rules of views, and of the ops that compute or copy one element at a time."""

from thunder.core.symbol import BoundSymbol

from tracefit.executors.rules import sharding
from tracefit.executors.rules.base import (
    Fusion,
    Rules,
    Sizes,
    Time,
    Trait,
    kernel_time,
    moved_bytes,
    tensors_of,
    two_temporaries,
)
from tracefit.ir import Tensor

_VIEW_LAUNCHES = 0.15
# A GPU's kernel loads many elements at once only if all operands have the same layout.
# Otherwise each element takes as long as this many bytes do.
_SINGLE_ELEMENT_BYTES = 9


def _view_time(op: BoundSymbol, sizes: Sizes) -> Time:
    return Time(0, _VIEW_LAUNCHES / sizes.profile.launches)


def _has_same_layout(one: Tensor, other: Tensor) -> bool:
    dims = zip(one.shape, one.strides, other.strides, strict=False)
    return one.shape == other.shape and all(size == 1 or own == others for size, own, others in dims)


def _time(op: BoundSymbol, sizes: Sizes) -> Time:
    result, moved = op.flat_proxy_outs[0], moved_bytes(op, sizes)
    if not sizes.is_cpu and not all(
        _has_same_layout(each, result) and each.torch_dtype.itemsize >= result.torch_dtype.itemsize
        for each in tensors_of(op)
    ):
        moved = max(moved, _SINGLE_ELEMENT_BYTES * sizes.elements(result))
    return kernel_time(sizes.profile, moved)


def _piecewise_time(op: BoundSymbol, sizes: Sizes) -> Time:
    """The time of an op that copies its inputs into parts of a result. Most such ops fill the result first."""
    singly = 0 if sizes.is_cpu else _SINGLE_ELEMENT_BYTES * sum(map(sizes.elements, tensors_of(op)))
    return kernel_time(sizes.profile, max(moved_bytes(op, sizes), sizes.bytes(op.output) + singly), launches=1.5)


def _fill_time(op: BoundSymbol, sizes: Sizes) -> Time:
    return kernel_time(sizes.profile, sum(map(sizes.bytes, op.flat_proxy_outs)))


def _random_time(op: BoundSymbol, sizes: Sizes) -> Time:
    generating = sizes.elements(op.flat_proxy_outs[0]) / sizes.profile.random_rate
    return kernel_time(sizes.profile, moved_bytes(op, sizes), generating)


def promoted_copies(op: BoundSymbol, sizes: Sizes, least_width: int = 0) -> int:
    """The bytes of the copies that some CPU kernels first make of their inputs, in the common dtype.

    That dtype has at least `least_width` bytes.
    """
    if not sizes.is_cpu:
        return 0
    widest = max(least_width, *(each.torch_dtype.itemsize for each in (op.output, *tensors_of(op))))
    return sum(sizes.elements(each) * widest for each in tensors_of(op) if each.torch_dtype.itemsize < widest)


def contiguous_copies(op: BoundSymbol, sizes: Sizes) -> int:
    """The bytes of the op's inputs that are not contiguous, for a kernel that first copies those."""
    return sum(sizes.bytes(each) for each in tensors_of(op) if not each.is_contiguous())


VIEW = Rules(_view_time)
ELEMENTWISE = Rules(_time, sharding=sharding.elementwise)
FILL = Rules(_fill_time)
RANDOM = Rules(_random_time)
_VIEW = VIEW.but(fusion=Fusion.VIEW)
_FUSED = ELEMENTWISE.but(fusion=Fusion.ELEMENTWISE)
_ARITHMETIC = _FUSED.but(scratch=promoted_copies)
_PIECES = Rules(_piecewise_time, sharding=sharding.along)
_FUSED_PIECES = _PIECES.but(fusion=Fusion.MOVING)

RULES = {
    "alias view squeeze unsqueeze": _VIEW.but(Trait.RESHAPE),
    "_unsafe_view": _VIEW.but(Trait.RESHAPE | Trait.LINEAR),
    "view.dtype": VIEW,
    "as_strided as_strided_": VIEW.but(Trait.STRIDED),
    "as_strided_copy as_strided_scatter": Rules(scratch=two_temporaries, traits=Trait.STRIDED),
    "t transpose permute": _VIEW.but(sharding=sharding.permuting),
    "expand": _VIEW.but(Trait.SIZED, sharding=sharding.elementwise),
    "slice split split_with_sizes": _VIEW.but(sharding=sharding.along),
    "select unbind": _VIEW.but(sharding=sharding.dropping),
    "add sub": _ARITHMETIC.but(Trait.SUM),
    "mul": _ARITHMETIC.but(Trait.BILINEAR),
    "div": _ARITHMETIC.but(Trait.LINEAR),
    "clone neg": _FUSED.but(Trait.LINEAR),
    "_to_copy": _FUSED.but(Trait.LINEAR | Trait.FRESH),
    "gelu gelu_backward": _FUSED.but(scratch=contiguous_copies),
    "masked_fill where rsub abs sgn pow reciprocal sqrt rsqrt exp expm1 log log1p sin cos erf "
    "maximum minimum clamp clamp_min clamp_max eq ne lt le gt ge logical_not logical_and logical_or bitwise_not "
    "bitwise_and bitwise_or addcmul native_dropout_backward tanh tanh_backward sigmoid sigmoid_backward silu "
    "silu_backward relu threshold_backward leaky_relu leaky_relu_backward softplus softplus_backward elu elu_backward "
    "mish mish_backward hardtanh hardtanh_backward hardswish hardswish_backward hardsigmoid": _FUSED,
    "round floor ceil trunc sign remainder fmod": ELEMENTWISE.but(Trait.DISCONTINUOUS),
    "floor_divide": Rules(scratch=two_temporaries, traits=Trait.DISCONTINUOUS),
    "copy": ELEMENTWISE,
    "tril triu": Rules(_time, traits=Trait.LINEAR),
    "cat constant_pad_nd": _FUSED_PIECES,
    "slice_backward": _FUSED_PIECES.but(Trait.SIZED),
    "select_backward": _FUSED_PIECES.but(Trait.SIZED, sharding=sharding.dropping),
    "slice_scatter": _PIECES,
    "stack select_scatter": _PIECES.but(sharding=sharding.dropping),
    "repeat": Rules(_piecewise_time),
    "scalar_tensor zeros ones full": FILL.but(fusion=Fusion.ELEMENTWISE),
    "empty_like zeros_like ones_like full_like": FILL.but(Trait.METADATA_ONLY, sharding=sharding.elementwise),
    "new_empty new_zeros new_ones new_full": FILL.but(Trait.METADATA_ONLY | Trait.SIZED, sharding=sharding.filled),
    "new_empty_strided": FILL.but(Trait.METADATA_ONLY | Trait.SIZED),
    "fill": FILL.but(sharding=sharding.elementwise),
    "arange": FILL,
    "nll_loss_backward": FILL.but(sharding=sharding.nll_loss),
    "bernoulli": RANDOM,
    "bernoulli.p rand_like randn_like randint_like": RANDOM.but(Trait.METADATA_ONLY),
    "native_dropout": RANDOM.but(Trait.INERT_INTEGERS),
}
