"""Finding grouped matmuls and the stacks behind them, and writing new ones."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from tracefit.executors import grouped
from tracefit.executors.aten import cast, operator_for
from tracefit.executors.rules.base import Trait, has, kind_of, overload_of, tensors_of
from tracefit.integrations.transformers.tracing import GROUPED_BACKWARD, GROUPED_FORWARD
from tracefit.ir import Names, Tag, Tensor, needed_for, ops_of, results_of, rewritten
from tracefit.transforms.graph import Graph, is_identity, order_of

aten = torch.ops.aten


def is_grouped(op: BoundSymbol, ndim: int) -> bool:
    """Whether `op` is a grouped matmul of rows by a stack (`ndim` is 3), or of two matrices into a stack (2)."""
    is_plain = op.sym is grouped.grouped_mm.symbol or (kind_of(op) is aten._grouped_mm and not op.kwargs)
    return is_plain and len(op.args) == 3 and [each.ndim for each in tensors_of(op)] == [2, ndim, 1]


class Source(NamedTuple):
    """A stack as `scale` times an earlier one, whose matrices may be transposed or have another dtype."""

    tensor: Tensor
    is_transposed: bool = False
    scale: float = 1

    def flipped(self, flips: bool = True) -> "Source":
        """The same with its matrices transposed, if it `flips`."""
        return self._replace(is_transposed=self.is_transposed != flips)


def source_of(stack: Tensor, graph: Graph) -> Source:
    """The earliest stack from which this one follows by views, copies, casts and constant factors."""
    found, tensor, scale = Source(stack), stack, 1.0
    roles = [0, 1, 2]  # For each dimension of `tensor` that is longer than one, the dimension of `stack`.
    while 1 not in stack.sizes and (op := graph.maker(tensor)) is not None and is_passed_on(op):
        if order := order_of(op):
            moved = [dim for dim in order if op.args[0].sizes[dim] != 1]
            roles = [roles[moved.index(dim)] for dim in sorted(moved)]
        tensor, scale = op.args[0], scale * (op.args[1] if kind_of(op) is aten.mul else 1)
        if tensor.ndim == 3 and roles[0] == 0:
            found = Source(tensor, roles[1] == 2, scale)
    return found


def is_passed_on(op: BoundSymbol) -> bool:
    """Whether the op gives its first argument's values, at most permuted, cast or multiplied by a constant."""
    source, result = op.args[0] if op.args else None, op.output
    if not (isinstance(source, Tensor) and isinstance(result, Tensor) and source.torch_device == result.torch_device):
        return False
    if not (source.torch_dtype.is_floating_point and min(source.torch_dtype.itemsize, result.torch_dtype.itemsize) > 1):
        return False
    if has(op, Trait.RESHAPE):
        return [each for each in source.sizes if each != 1] == [each for each in result.sizes if each != 1]
    is_scaling = kind_of(op) is aten.mul and type(op.args[1]) in (int, float)
    is_cast = kind_of(op) is aten._to_copy and result.torch_dtype.is_floating_point
    return is_scaling or is_cast or bool(order_of(op)) or is_identity(op) or op.sym is grouped.zero_empty_groups.symbol


class Writer:
    """Writes the `ops` that replace one op at a time. They get that op's tags."""

    def __init__(self, joint: TraceCtx) -> None:
        self.joint, self.graph, self.names = joint, Graph(joint), Names(joint)
        self.ops: list[BoundSymbol] = []
        self.tags: set[object] = set()

    def write(self, replace: Callable[[BoundSymbol], bool]) -> bool:
        """Fill `ops`: keep each op, unless `replace` writes others and returns True. Return whether it ever did."""
        is_changed = False
        for op in ops_of(self.joint):
            self.tags = op.tags - {Tag.VIEW, Tag.OVERWRITES, Tag.ACCUMULATE}
            if replace(op):
                is_changed = True
            else:
                self.ops.append(op)
        return is_changed

    def rewrite(self, replace: Callable[[BoundSymbol], bool]) -> TraceCtx:
        """The trace that `write` gives, without dead code."""
        return (
            rewritten(self.joint, needed_for(results_of(self.joint), self.ops)) if self.write(replace) else self.joint
        )

    def new(self, like: Tensor, dims: Sequence[tuple[Tensor, int]], dtype: torch.dtype | None = None) -> Tensor:
        """A contiguous proxy with these dimensions of other tensors."""
        sizes, shape = [each.sizes[dim] for each, dim in dims], [each.shape[dim] for each, dim in dims]
        return Tensor(self.names.numbered("t"), sizes, shape, dtype or like.torch_dtype, like.torch_device)

    def emit(self, operator: Any, args: Sequence[Any], result: Any, tags: Sequence[object] = (), **kwargs: Any) -> Any:
        """Add a call of an `Operator` or of an aten overload, and return its result."""
        operator = operator if hasattr(operator, "symbol") else operator_for(operator)
        self.ops.append(operator.bind(args, result, {*self.tags, *tags}, kwargs))
        return result

    def transposed(self, tensor: Tensor, result: Tensor | None = None) -> Tensor:
        """The tensor with its last two dimensions swapped."""
        order = [*range(tensor.ndim - 2), tensor.ndim - 1, tensor.ndim - 2]
        if result is None:
            result = self.new(tensor, [(tensor, dim) for dim in order])
            result.strides = tuple(tensor.strides[dim] for dim in order)
        return self.emit(aten.transpose.int, (tensor, -2, -1), result, [Tag.VIEW])

    def in_dtype(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        """The tensor, or a contiguous copy in `dtype`."""
        if tensor.torch_dtype == dtype:
            return tensor
        self.ops.append(cast(tensor, self.new(tensor, [(tensor, x) for x in range(tensor.ndim)], dtype), self.tags))
        return self.ops[-1].output

    def scaled(self, tensor: Tensor, scale: float) -> Tensor:
        """The tensor times a constant."""
        return (
            tensor
            if scale == 1
            else self.emit(aten.mul.Tensor, (tensor, scale), tensor.renamed(self.names.numbered("t")))
        )

    def multiplied(self, left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
        """The result of a grouped matmul of either kind."""
        dims = [(ends, 0)] * (right.ndim == 2) + [(left, 0), (right, -1)]
        return self.emit(grouped.grouped_mm, (left, right, ends), self.new(left, dims))

    def rename_last(self, result: Tensor) -> bool:
        """Let the last op define `result`, and return True."""
        self.ops[-1] = self.ops[-1].from_bsym(output=result)
        return True


def open_grouped_matmuls(joint: TraceCtx) -> TraceCtx:
    """Replace transformers' op for experts in other dtypes than bfloat16 by plain grouped matmuls.

    Its backward op gives two gradients at once, so it would compute that of a frozen stack too.
    """
    if not any(_name_of(op) == GROUPED_FORWARD for op in ops_of(joint)):
        return joint
    writer = Writer(joint)

    def replace(op: BoundSymbol) -> bool:
        if _name_of(op) not in (GROUPED_FORWARD, GROUPED_BACKWARD) or len(given := tensors_of(op)) < 3:
            return False
        rows, stack, ends, *gradient = given
        if not gradient:
            writer.multiplied(rows, stack, ends)
            return writer.rename_last(op.output)
        of_rows, of_stack = op.output
        if not (of_rows.is_contiguous() and of_stack.is_dense() and of_stack.memory_order()[0] == 0):
            return False
        if of_stack.is_contiguous():
            writer.multiplied(writer.transposed(rows), gradient[0], ends)
            writer.rename_last(of_stack)
        else:
            writer.transposed(writer.multiplied(writer.transposed(gradient[0]), rows, ends), of_stack)
        writer.multiplied(gradient[0], writer.transposed(stack), ends)
        return writer.rename_last(of_rows)

    return writer.rewrite(replace)


def _name_of(op: BoundSymbol) -> str | None:
    return overload.name() if (overload := overload_of(op)) else None
