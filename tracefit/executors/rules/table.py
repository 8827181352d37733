"""The rules of each of torch's operators."""

import torch
from thunder.core.symbol import BoundSymbol
from torch._ops import OpOverload

from tracefit.compat.functional import IN_PLACE_DRAWS
from tracefit.executors.rules import convolution, elementwise, indexing, products, reductions
from tracefit.executors.rules.base import Rules, Sizes, tensors_of

_BY_NAME = {
    f"aten::{name}": rules
    for family in (elementwise, reductions, indexing, products, convolution)
    for names, rules in family.RULES.items()
    for name in names.split()
}
_ATTENTION = {
    f"aten::_scaled_dot_product_{kernel}{'_backward' * is_backward}": is_backward
    for kernel in products.ATTENTION
    for is_backward in (False, True)
}
_FACTORIES = {
    *(f"aten::{kind}_like" for kind in ("empty", "zeros", "ones", "full")),
    *(f"aten::new_{kind}" for kind in ("empty", "empty_strided", "zeros", "ones", "full")),
}
_DRAWS = {f"aten::{kind}_like" for kind in ("rand", "randn", "randint")}
_RECURRENT = {"aten::_cudnn_rnn", "aten::_cudnn_rnn_backward"}


def _two_temporaries(op: BoundSymbol, sizes: Sizes) -> int:
    tensors = tensors_of(op)
    return 2 * max(map(sizes.bytes, (*tensors, *op.flat_proxy_outs))) if tensors else 0


def rules_for(overload: OpOverload) -> Rules:
    """An op without rules of its own is allowed two temporaries of its largest tensor."""
    name = overload._schema.name
    if name in _BY_NAME:
        return _BY_NAME[name]
    if name in _ATTENTION:
        return products.attention_rules(overload, _ATTENTION[name])
    if name in _FACTORIES:
        return elementwise.FILL
    if name in _DRAWS or overload.overloadpacket in IN_PLACE_DRAWS:
        return elementwise.DRAW
    if overload.is_view:
        return elementwise.VIEW
    if torch.Tag.pointwise in overload.tags:
        return elementwise.ELEMENTWISE
    if overload.namespace != "aten" or name in _RECURRENT:
        return Rules(products.unknown_time, _two_temporaries)
    return Rules(scratch=_two_temporaries)
