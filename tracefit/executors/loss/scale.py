"""Scaling, in place, the gradient that a chunked loss has made in the forward pass."""

import torch
from thunder.core.symbol import BoundSymbol

from tracefit.executors.rules.base import Rules, Sizes, kernel_time
from tracefit.executors.symbols import Operator
from tracefit.ir import Tag

_PARTS = 16


def _scale(gradient: torch.Tensor, factor: torch.Tensor) -> torch.Tensor:
    """Multiply a dense gradient by a scalar `factor`, in place.

    The factor is given a dimension, so that it keeps its precision. A CPU then widens its operands, so the gradient is
    scaled a part at a time.
    """
    for part in gradient.as_strided([gradient.numel()], [1]).chunk(_PARTS):
        torch.mul(part, factor.reshape(1), out=part)
    return gradient


def _scratch(op: BoundSymbol, sizes: Sizes) -> int:
    is_widened = sizes.is_cpu and op.args[0].torch_dtype != op.args[1].torch_dtype
    return is_widened * 8 * -(-sizes.elements(op.args[0]) // _PARTS)


_RULES = Rules(lambda op, x: kernel_time(x.profile, 4 * x.bytes(op.args[0]), launches=_PARTS), _scratch)
scale_gradient = Operator("scale_gradient", _scale, [Tag.VIEW, Tag.OVERWRITES], rules=_RULES)
