"""Walking a trace's dataflow past the ops that change only a tensor's layout."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from thunder.core.proxies import Proxy
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from tracefit.executors.rules.base import Trait, arguments_of, has, kind_of
from tracefit.ir import Tag, Tensor, ops_of, producers, proxies_in, results_of, storages_of

aten = torch.ops.aten


class NotProven(Exception):
    """A mask, a softmax or the padding must stay as it is. The argument is the reason, for `explain`."""


@dataclass(frozen=True)
class Kept:
    """A tag that says why an attention op has its mask, a softmax its scores, or a loss its padded tokens."""

    reason: str


def is_number(argument: Any, *numbers: int | None) -> bool:
    """Whether an op's argument is one of these in every call. A proxy cannot be compared."""
    return not isinstance(argument, Proxy) and argument in numbers


def is_identity(op: BoundSymbol) -> bool:
    """Whether the op's result has the same elements, in the same places, as its first argument."""
    if not (
        has(op, Trait.RESHAPE)
        or kind_of(op) in (aten.clone, aten.expand, aten.slice, aten.slice_backward, aten._to_copy)
    ):
        return False
    source, result = op.args[0], op.output
    return isinstance(source, Tensor) and _type_of(source) == _type_of(result)


def _type_of(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.sizes, tensor.torch_dtype, tensor.torch_device


def order_of(op: BoundSymbol) -> list[int] | None:
    """For a `permute` or a `transpose`, the source's dimension for each of the result's. Otherwise None."""
    if kind_of(op) not in (aten.permute, aten.transpose):
        return None
    order, arguments = [*range(op.output.ndim)], arguments_of(op)
    if "dims" in arguments:
        return [order[each] for each in arguments["dims"]]
    one, other = arguments["dim0"], arguments["dim1"]
    order[one], order[other] = order[other], order[one]
    return order


class Graph:
    """The maker and the users of each value of a joint trace."""

    def __init__(self, joint: TraceCtx) -> None:
        self.makers, self._base = producers(ops_of(joint)), storages_of(ops_of(joint))
        self._returned = {self._base(each) for each in proxies_in(results_of(joint))}
        self.kept: set[str] = set()  # The values that new ops read, and that `last_layout` must not skip.
        self._users = defaultdict[str, list[BoundSymbol]](list)
        for op in joint.bound_symbols:
            for name in {each.name for each in op.flat_proxy_args}:
                self._users[name].append(op)

    def maker(self, value: Any) -> BoundSymbol | None:
        """The op that makes a value. None for an argument or a constant."""
        return self.makers.get(getattr(value, "name", None) or "") if isinstance(value, Tensor) else None

    def users(self, value: Any, in_backward: bool | None = None) -> list[BoundSymbol]:
        """The ops that read a value, in one pass or in both. The trace's `return` counts for the forward pass."""
        return [op for op in self._users[value.name] if in_backward in (None, Tag.BACKWARD in op.tags)]

    def is_returned(self, tensor: Tensor) -> bool:
        """Whether a result of the trace lies in this tensor's memory."""
        return self._base(tensor) in self._returned

    def source(self, value: Any) -> Any:
        """The earliest tensor with the same elements."""
        while (op := self.maker(value)) is not None and is_identity(op):
            value = op.args[0]
        return value

    def transposed_from(self, matrix: Tensor) -> Tensor | None:
        """The matrix of which this one is the transpose, if there is one."""
        op = self.maker(matrix)
        return op.args[0] if op is not None and (kind_of(op) is aten.t or order_of(op) == [1, 0]) else None

    def reshaped_from(self, tensor: Tensor, ndim: int) -> Tensor | None:
        """The tensor of `ndim` dimensions that this one is a reshape of, if there is one."""
        op = self.maker(self.source(tensor))
        is_reshape = op is not None and has(op, Trait.RESHAPE) and getattr(op.args[0], "ndim", None) == ndim
        return op.args[0] if op is not None and is_reshape else None

    def reshaped_to(self, tensor: Tensor, sizes: Sequence[Any]) -> Tensor | None:
        """The reshape of this tensor to `sizes`, if that is its only use."""
        while len(users := self.users(tensor)) == 1:
            if has(users[0], Trait.RESHAPE) and users[0].output.sizes == tuple(sizes):
                return users[0].output
            if not is_identity(users[0]):
                break
            tensor = users[0].output
        return None

    def last_layout(self, tensor: Tensor, order: Sequence[int], apart_from: Any = None) -> tuple[Tensor, list[int]]:
        """Follow a tensor while its only user copies or permutes it. `order` is permuted along with it."""
        while (
            tensor.name not in self.kept and len(users := [x for x in self.users(tensor) if x is not apart_from]) == 1
        ):
            is_in_same_pass = (Tag.BACKWARD in users[0].tags) == (Tag.BACKWARD in self.makers[tensor.name].tags)
            if not (is_in_same_pass and ((moved := order_of(users[0])) or is_identity(users[0]))):
                break
            tensor, order = users[0].output, [order[each] for each in moved] if moved else order
        return tensor, [*order]
