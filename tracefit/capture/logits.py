"""Following what becomes of each matrix product, in case it turns out to be the logits of a loss."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves

from tracefit.capture.moves import changes_nothing, move_of, same
from tracefit.compat import functional
from tracefit.compat.symbolic import Symbolic
from tracefit.executors.cross_entropy import Adjustment, Operand

aten = torch.ops.aten


@dataclass(frozen=True, eq=False)
class Product:
    hidden: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor | None
    result: torch.Tensor | None = None  # Below autograd.
    is_cut_off: bool = False


@dataclass(frozen=True)
class Logits:
    """A tensor as a product whose rows were rearranged, and whose values were adjusted one by one.

    Doing the `moves` to the product's left factor gives the rows that each of this tensor's rows comes from.
    """

    product: Product
    class_dim: int = 1
    moves: tuple[Callable[[torch.Tensor], torch.Tensor], ...] = ()
    classes: slice | None = None
    adjustments: tuple[Adjustment, ...] = ()
    extras: tuple[torch.Tensor, ...] = ()
    is_log_softmax: bool = False
    obstacle: str | None = None
    operands: tuple[tuple[torch.Tensor, torch.Tensor], ...] = ()  # All else that went in, with its value then.
    path: tuple[torch.Tensor, ...] = ()  # The tensors on the way.


class Follower:
    """`note` sees each op of the forward pass, with the tensors that autograd knows."""

    def __init__(self) -> None:
        self._in_grad_mode = torch.is_grad_enabled()
        self._known: dict[int, tuple[torch.Tensor, torch.Tensor, Logits]] = {}

    def clear(self) -> None:
        self._known.clear()

    def logits_of(self, tensor: object) -> Logits | None:
        if id(tensor) not in self._known:
            return None
        tensor, value, logits = self._known[id(tensor)]
        is_stale = functional.unwrap(tensor) is not value
        return dataclasses.replace(logits, obstacle="a write to a part of them") if is_stale else logits

    def before(self, func: OpOverload, args: Any, kwargs: Any) -> Callable[[Any], None]:
        """The function to call with the op's result."""
        sources = [(index, logits) for index, arg in enumerate(args) if (logits := self.logits_of(arg))]
        is_cut_off = self._in_grad_mode and not torch.is_grad_enabled()

        def after(result: Any) -> None:
            if not functional.is_wrapped(result):
                return
            product, followed = product_of(func, args, kwargs, result), None
            logits = (
                None if product is None else Logits(product, extras=() if product.bias is None else (product.bias,))
            )
            if logits is None and sources:
                index, source = (
                    sources[-1] if len(sources) == 1 else max(sources, key=lambda each: not each[1].obstacle)
                )
                followed = args[index]
                logits = source if source.obstacle else _followed(source, func, args, kwargs or {}, index, result)
                if logits is None or len(sources) > 1:
                    logits = dataclasses.replace(source, obstacle=str(func))
            if logits is not None:
                if is_cut_off and any(getattr(each, "requires_grad", False) for each in args):
                    logits = dataclasses.replace(logits, obstacle=logits.obstacle or _NO_GRAD)
                if not logits.obstacle:
                    others = (
                        each for each in tree_leaves(args) if functional.is_wrapped(each) and each is not followed
                    )
                    operands = (*logits.operands, *((each, functional.unwrap(each)) for each in others))
                    logits = dataclasses.replace(logits, operands=operands, path=(*logits.path, result))
                self._known[id(result)] = result, functional.unwrap(result), logits

        return after


_NO_GRAD = "a custom autograd.Function, or code under no_grad"


def product_of(func: OpOverload, args: Any, kwargs: Any, result: Any) -> Product | None:
    if func is aten.mm.default:
        return Product(args[0], args[1], None, functional.unwrap(result))
    if func is aten.addmm.default and args[0].dim() == 1 and not kwargs and same(len(args[0]), result.size(1)):
        return Product(args[1], args[2], args[0], functional.unwrap(result))
    return None


def pure_pointwise(func: Any, args: Any, kwargs: Any, result: torch.Tensor) -> tuple[Any, Any] | None:
    """The op that gives the same without writing in place, and its keyword arguments."""
    if func is aten._to_copy.default and result.device == args[0].device:
        return func, {"dtype": result.dtype}
    if torch.Tag.pointwise not in func.tags or torch.Tag.nondeterministic_seeded in func.tags:
        return None
    if func._schema.is_mutable:
        func = getattr(getattr(aten, func.overloadpacket.__name__.removesuffix("_"), None), func._overloadname, None)
        tensors = (each for each in args if isinstance(each, torch.Tensor) and each.dim())
        if any(torch.promote_types(each.dtype, result.dtype) != result.dtype for each in tensors):
            return None
    return None if func is None or any(isinstance(x, torch.Tensor) for x in kwargs.values()) else (func, kwargs)


def _followed(logits: Logits, func: OpOverload, args: Any, kwargs: Any, index: int, result: Any) -> Logits | None:
    source, dim = args[index], logits.class_dim
    if index == 0 and changes_nothing(func, args, result):
        return logits
    if index == 0 and (move := move_of(func, args, result, dim)) is not None:
        return dataclasses.replace(logits, moves=(*logits.moves, move.apply), class_dim=move.class_dim)
    if logits.is_log_softmax and func is not aten._to_copy.default:
        return None
    if func is aten.slice.Tensor and logits.classes is None:
        return dataclasses.replace(logits, classes=slice(*args[2:4], *args[4:]) if args[3:] else slice(args[2], None))
    if func is aten._log_softmax.default and args[1] % source.dim() == dim:
        cast = [Adjustment(aten._to_copy.default, (Operand(None),), {"dtype": result.dtype})] * args[2]
        return dataclasses.replace(logits, adjustments=(*logits.adjustments, *cast), is_log_softmax=True)
    return _adjusted(logits, func, args, kwargs, index, result)


def _adjusted(logits: Logits, func: Any, args: Any, kwargs: Any, index: int, result: Any) -> Logits | None:
    source = args[index]
    pure = pure_pointwise(func, args, kwargs, result)
    if pure is None or result.dim() != source.dim() or not result.is_floating_point():
        return None
    func, kwargs = pure

    extras, operands = list(logits.extras), []
    for position, arg in enumerate(args):
        if isinstance(arg, Symbolic):
            return None
        if position != index and isinstance(arg, torch.Tensor):
            lengths = zip(range(source.dim() - arg.dim(), source.dim()), arg.shape, strict=True)
            if logits.classes is not None or not all(dim == logits.class_dim or same(n, 1) for dim, n in lengths):
                return None
            extras.append(arg)
            arg = Operand(len(extras) - 1)
        operands.append(Operand(None) if position == index else arg)
    adjustments = (*logits.adjustments, Adjustment(func, tuple(operands), dict(kwargs)))
    return dataclasses.replace(logits, adjustments=adjustments, extras=tuple(extras))
