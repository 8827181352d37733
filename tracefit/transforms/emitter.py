"""Writing the new ops of a pass that runs each op on a rank's part."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from tracefit.executors import sizes
from tracefit.executors.aten import operator_for
from tracefit.executors.collectives import Group
from tracefit.executors.symbols import Operator
from tracefit.ir import Names, Size, Tag, Tensor, Value, is_symbol

aten = torch.ops.aten
Tags = set[object]


def memory_order(tensor: Tensor) -> list[int]:
    return [*range(tensor.ndim)] if tensor.is_contiguous() or 0 in tensor.strides else tensor.memory_order()


class Emitter:
    """It adds to `ops`."""

    def __init__(self, joint: TraceCtx, group: Group) -> None:
        self.group, self.rank, self.ranks = group, group.rank, group.size
        self.ops: list[BoundSymbol] = []
        self.names = Names(joint)
        self._symbols = {each.name: each for each in joint.args if is_symbol(each)}
        self._numbers: dict[Size, Value] = {}

    def note(self, op: BoundSymbol) -> None:
        """Of each op of the given trace, in turn."""
        self._symbols.update((each.name, each) for each in op.flat_proxy_outs if is_symbol(each))

    def number(self, size: Size, tags: Iterable[object]) -> int | Value:
        if not isinstance(size, int) and size not in self._numbers:
            self.ops.append(sizes.evaluate(size, self._symbols, self.names.numbered("n"), tags))
            self._numbers[size] = self.ops[-1].output
        return size if isinstance(size, int) else self._numbers[size]

    def emit(self, operator: Any, args: Sequence[Any], result: Any, tags: Iterable[object], kwargs: Any = None) -> Any:
        operator = operator if isinstance(operator, Operator) else operator_for(operator)
        self.ops.append(operator.bind(args, result, tags, kwargs))
        return result

    def new(self, like: Tensor, sizes: Sequence[Size] | None = None, shape: Sequence[int] = ()) -> Tensor:
        name = self.names.numbered("t")
        return like.renamed(name) if sizes is None else Tensor(name, sizes, shape, like.torch_dtype, like.torch_device)

    def empty_like(self, tensor: Tensor, tags: Tags) -> Tensor:
        """A tensor of its layout, without its values."""
        result = tensor.renamed(self.names.like("blank"))
        options = {"dtype": tensor.torch_dtype, "device": tensor.torch_device}
        shape = [self.number(size, tags) for size in tensor.sizes]
        self.emit(aten.empty_permuted.default, (shape, memory_order(tensor)), result, tags, options)
        return result

    def view(self, tensor: Tensor, result: Tensor, tags: Tags) -> None:
        shape = [self.number(size, tags & {Tag.BACKWARD}) for size in result.sizes]
        self.emit(aten.view.default, (tensor, shape), result, tags | {Tag.VIEW})
