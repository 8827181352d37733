"""The pass that turns the matmuls by the blocks' weights, and those for their gradients, into float8 matmuls."""

from collections import defaultdict
from collections.abc import Hashable

import torch
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from tracefit.executors.float8 import float8_matmul
from tracefit.executors.rules.base import Trait, has, kind_of, overload_of, tensors_of
from tracefit.executors.rules.sharding import rule_of
from tracefit.ir import Origin, Tag, Tensor, ops_of, origin_of, placed_like, storages_of
from tracefit.transforms.experts.stacks import is_grouped, is_passed_on, source_of
from tracefit.transforms.float8.casts import Caster, Scaled
from tracefit.transforms.float8.choice import Float8Choice, NotInFloat8
from tracefit.transforms.graph import is_identity

aten = torch.ops.aten


def multiply_in_float8(joint: TraceCtx, choice: Float8Choice) -> TraceCtx:
    """Cast each input and each weight of a chosen matmul once, and let all its matmuls in both passes read that.

    y = mm(x, w.T)                x8, w8 = to_float8(x), to_float8(w)
    dx = mm(g, w)         ->      y = float8_matmul(x8, w8)
    dw = mm(g.T, x)               dx = float8_matmul(g, to_float8(w8.T))
                                  dw = float8_matmul(g.T, x8.T)

    So backward needs `x8` and not `x`. Like a gathered weight, `w8` is never saved. Gradients are cast later, by
    `lower_float8`, when it is known whether they exist whole or in tiles.
    """
    writer = _Float8Writer(joint, choice)
    return writer.rewrite(writer.replace)


class _Float8Writer(Caster):
    """The state of one run of `multiply_in_float8`."""

    def __init__(self, joint: TraceCtx, choice: Float8Choice) -> None:
        super().__init__(joint)
        self._choice, self._casts, self._base = choice, dict[Hashable, Scaled](), storages_of(ops_of(joint))
        self._gradients = {joint.args[-1].name}  # All that depends on the gradients of the outputs.
        # For each module call, the shapes of the weights that it multiplies by in float8, as (features, results).
        self._shapes = defaultdict[Origin, set[tuple[object, ...]]](set)

    def replace(self, op: BoundSymbol) -> bool:
        """Write a float8 matmul in the place of `op`, or the op with the reason why not. False for all other ops."""
        if any(each.name in self._gradients for each in op.flat_proxy_args):
            self._gradients.update(each.name for each in op.flat_proxy_outs)
        self.tags = placed_like(op)  # A cast may also serve matmuls that other outputs' gradients lead to.
        if is_grouped(op, 3):
            stack, is_transposed, factor = source_of(op.args[1], self.graph)
            if stack.name in self._choice.weights and factor == 1 and op.output.is_contiguous():
                return self._by_weight(op, op.args[0], stack, not is_transposed, op.args[2])
        elif overload_of(op) in (aten.mm.default, aten.addmm.default) and not op.kwargs and self._is_plain(op):
            left, right = op.args[-2:]
            (one, flips_one), (other, flips_other) = self._root(left), self._root(right)
            weights = self._choice.weights
            if other.name in weights and one.name not in weights:
                return self._by_weight(op, left, other, not flips_other)
            if one.name in weights and other.name not in weights:
                return self._by_weight(op, right, one, flips_one, is_swapped=True)
            if len(op.args) == 2 and self._of_weight_gradient(op, left, right):
                return True
        if Tag.BACKWARD in op.tags or not getattr(rule_of(op), "is_matmul", False):
            return False
        reasons = [self._choice.weights[x] for x in map(self._base, tensors_of(op)[-2:]) if x in self._choice.weights]
        return bool(reasons) and self._left(op, reasons[0] or "it is no plain matmul of activations by a whole weight")

    @staticmethod
    def _is_plain(op: BoundSymbol) -> bool:
        return all(isinstance(each, Tensor) for each in op.args) and op.output.is_contiguous()

    def _left(self, op: BoundSymbol, reason: str) -> bool:
        self.ops.append(op.from_bsym(tags=op.tags | {NotInFloat8(reason)}))
        return True

    def _root(self, matrix: Tensor) -> tuple[Tensor, bool]:
        """The earliest matrix of which this one is a copy, a cast or a transpose, and whether it is transposed."""
        flips = False
        while (op := self.graph.maker(matrix)) is not None:
            if self.graph.transposed_from(matrix) is not None:
                flips = not flips
            elif not (is_identity(op) or _is_cast(op)):
                break
            matrix = op.args[0]
        return matrix, flips

    def _operand(self, matrix: Tensor, is_rowwise: bool, transposes: bool) -> Scaled:
        """The matrix, or its transpose, with a row for each token. An activation is cast, and a gradient not yet."""
        if matrix.name in self._gradients:
            return Scaled(self.transposed(matrix) if transposes else matrix)
        root, flips = self._root(matrix)
        while (op := self.graph.maker(root)) is not None and (has(op, Trait.RESHAPE) or _is_cast(op)):
            root = op.args[0]
        key = root.name, flips != transposes, matrix.sizes[:: -1 if transposes else 1], is_rowwise
        if key not in self._casts:
            self._casts[key] = self.by_rows(Scaled(self.transposed(matrix) if transposes else matrix), is_rowwise)
        return self._casts[key]

    def _weight(self, weight: Tensor, flips: bool, is_rowwise: bool) -> Scaled:
        """A weight in float8. It is cast by the rows that FSDP shards, and its transpose follows from that."""
        if (key := (weight.name, flips)) not in self._casts:
            source = self.flipped(self._weight(weight, False, is_rowwise)) if flips else Scaled(weight)
            self._casts[key] = self.by_rows(source, is_rowwise, is_transient=Tag.BACKWARD not in self.tags)
        return self._casts[key]

    def _by_weight(
        self,
        op: BoundSymbol,
        rows: Tensor,
        weight: Tensor,
        flips: bool,
        ends: Tensor | None = None,
        is_swapped: bool = False,
    ) -> bool:
        """Write `op`, which is `rows @ weight.T`, or `weight @ rows` if it `is_swapped`.

        If it `flips`, the weight's transpose stands in its place.
        """
        if reason := self._choice.obstacle(weight, op.output.torch_dtype):
            return self._left(op, reason)
        is_rowwise = self._choice.is_rowwise or ends is not None  # The grouped kernel has no other scaling.
        left = self._operand(rows, is_rowwise, is_swapped)
        if left.scale is not None and ends is None:
            self._shapes[origin_of(op)].add(weight.sizes[:: 1 if flips else -1])
        self._multiplied(op, left, self._weight(weight, flips, is_rowwise), is_rowwise, ends, left.scale is not None)
        if is_swapped:
            flipped = self.transposed(self.ops[-1].output)
            self.emit(
                aten.clone.default,
                [flipped],
                op.output.renamed(self.names.numbered("t")),
                memory_format=torch.contiguous_format,
            )
        if kind_of(op) is aten.addmm:
            self.emit(aten.add.Tensor, (self.ops[-1].output, op.args[0]), op.output)
        return self.rename_last(op.output)

    def _of_weight_gradient(self, op: BoundSymbol, left: Tensor, right: Tensor) -> bool:
        """Write `op` if it is the gradient of a weight that is multiplied in float8, and return whether it is."""
        is_left, is_right = left.name in self._gradients, right.name in self._gradients
        if is_left == is_right or op.output.sizes[:: -1 if is_left else 1] not in self._shapes[origin_of(op)]:
            return False
        is_rowwise = self._choice.is_rowwise
        one = Scaled(left) if is_left else self.flipped(self._operand(left, is_rowwise, True))
        self._multiplied(op, one, self.flipped(self._operand(right, is_rowwise, False)), is_rowwise, None, False)
        return self.rename_last(op.output)

    def _multiplied(
        self, op: BoundSymbol, left: Scaled, right: Scaled, is_rowwise: bool, ends: Tensor | None, is_forward: bool
    ) -> None:
        result = self.new(op.output, [(left.values, 0), (right.values, -2)])
        args = left.values, right.values, left.scale, right.scale, ends
        self.emit(float8_matmul, args, result, [*op.tags - {Tag.ACCUMULATE}], is_rowwise=is_rowwise, is_fast=is_forward)


def _is_cast(op: BoundSymbol) -> bool:
    return kind_of(op) is aten._to_copy and is_passed_on(op)
