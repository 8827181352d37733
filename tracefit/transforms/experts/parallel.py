"""The pass of expert parallelism, which moves rows to their experts in the place of gathering the experts."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from tracefit.errors import TracefitError, listing
from tracefit.executors.experts import Exchange, expert_mm
from tracefit.executors.quantized.formats import Packing
from tracefit.executors.quantized.ops import packed_grouped_mm
from tracefit.ir import GradientOf, Tag, Tensor, needed_for, ops_of, results_of, rewritten, tag_of
from tracefit.transforms.experts.stacks import Source, Writer, is_grouped, is_passed_on, source_of
from tracefit.transforms.sharding.sharding import Sharding


class _Stack(NamedTuple):
    """A stack of experts that stays on its ranks: this rank's shard, its matmuls, and its gradient's source."""

    shard: Tensor
    matmuls: Sequence[BoundSymbol]
    gradient: Source | None


def distribute_experts(joint: TraceCtx, sharding: Sharding, must_find: bool) -> TraceCtx:
    """Let each grouped matmul by a sharded stack run on the ranks that have its experts.

    y = grouped_mm(x, w, ends)    ->    (y, _) = expert_mm(x, None, w_shard, ends, ranks)

    The ops between two such matmuls stay with their tokens, so what is saved does not depend on the routing. A stack's
    gradient comes out as this rank's shard of the mean, so it needs no reduction. A stack with other uses is gathered.
    """
    if not (stacks := (distributing := _Distributing(joint, sharding)).stacks):
        if must_find:
            raise TracefitError(_why_none(joint, sharding))
        return joint
    distributing.write(distributing.replace)
    results = results_of(joint) | {"gradients": tuple(distributing.gradients)}
    args = [stacks[each.name].shard if each.name in stacks else each for each in joint.args]
    return rewritten(joint, needed_for(results, distributing.ops), args=args, results=results)


def _why_none(joint: TraceCtx, sharding: Sharding) -> str:
    assert sharding.groups is not None
    stacks = {x.name: held for x in joint.args if (held := sharding.held.get(x.name)) and x.ndim == 3}
    if stacks and not any(each.rows for each in stacks.values()):
        names, ranks = listing((each.name for each in stacks.values()), 2), sharding.groups.shards.size
        return f"ExpertParallel cannot give each of {ranks} ranks some experts of {names}. Use fewer, or FSDP() alone."
    return (
        "ExpertParallel finds no stack of experts that only grouped matmuls use, once if it is trained. In "
        'transformers, build the model with experts_implementation="grouped_mm". Otherwise, use FSDP() alone.'
    )


class _Distributing(Writer):
    """Finds the `stacks` that can stay on their ranks, and rewrites their matmuls. `gradients` are the new results."""

    def __init__(self, joint: TraceCtx, sharding: Sharding) -> None:
        super().__init__(joint)
        assert sharding.groups is not None
        self._group, self.stacks = sharding.groups.shards, dict[str, _Stack]()
        self.gradients: list[Any] = [*results_of(joint)["gradients"]]
        self._of_matmul, self._of_gradient = dict[int, _Stack](), dict[int, tuple[int, _Stack]]()
        self._positions = {id(op): at for at, op in enumerate(ops_of(joint))}
        self._partners: dict[int, BoundSymbol] = {}  # For a matmul, the gradient's op that shares its exchange.
        for at, (each, gradient) in enumerate(zip(joint.args, self.gradients, strict=False)):
            held = sharding.held.get(each.name)
            if held and held.rows and each.ndim == 3 and (stack := self._stack(each, held.rows, gradient)):
                self.stacks[each.name] = stack
                self._of_matmul |= dict.fromkeys(map(id, stack.matmuls), stack)
                if stack.gradient is not None:
                    self._of_gradient[id(maker := self.graph.makers[stack.gradient.tensor.name])] = at, stack
                    self._partners |= {
                        id(op): maker for op in [x for x in stack.matmuls if self._can_share(x, maker)][:1]
                    }

    def _stack(self, weight: Tensor, rows: int, gradient: Tensor | None) -> _Stack | None:
        matmuls, pending = [], [weight]
        while pending:
            for op in self.graph.users(tensor := pending.pop()):
                if self._is_matmul_by(op, weight, tensor):
                    matmuls.append(op)
                elif is_passed_on(op):
                    pending.append(op.output)
                else:
                    return None
        source = None if gradient is None else source_of(gradient, self.graph)
        if source and not (
            (maker := self.graph.maker(source.tensor)) and is_grouped(maker, 2) and id(maker) not in self._of_gradient
        ):
            return None
        shard = weight.changed(weight.name, rows=rows)
        return _Stack(shard, matmuls, source) if matmuls else None

    def _is_matmul_by(self, op: BoundSymbol, weight: Tensor, operand: Tensor) -> bool:
        if op.sym is packed_grouped_mm.symbol:
            return True
        if not (is_grouped(op, 3) and op.args[1].name == operand.name and op.output.is_contiguous()):
            return False
        source = source_of(operand, self.graph)
        return source.tensor.name == weight.name and source.scale == 1

    def _is_rows(self, rows: Tensor, gradient: BoundSymbol, side: int) -> bool:
        operand = self.graph.transposed_from(gradient.args[0]) if side == 0 else gradient.args[1]
        return operand is not None and self.graph.source(operand).name == self.graph.source(rows).name

    def _can_share(self, matmul: BoundSymbol, gradient: BoundSymbol) -> bool:
        is_alike = (
            tag_of(matmul, GradientOf) == tag_of(gradient, GradientOf) and matmul.args[2].name == gradient.args[2].name
        )
        is_later = Tag.BACKWARD in matmul.tags and self._positions[id(gradient)] < self._positions[id(matmul)]
        return is_alike and is_later and self._side_for(matmul, gradient) is not None

    def _side_for(self, matmul: BoundSymbol, gradient: BoundSymbol) -> int | None:
        """Which operand of the gradient's op holds the matmul's rows, if the stack is turned to match."""
        source = self._of_gradient[id(gradient)][1].gradient
        assert source is not None
        side = int(source_of(matmul.args[1], self.graph).is_transposed != source.is_transposed)
        return side if self._is_rows(matmul.args[0], gradient, side) else None

    def replace(self, op: BoundSymbol) -> bool:
        """Write the ops that stand for `op`, and return whether it is gone."""
        if id(op) in self._of_gradient and not any(op is each for each in self._partners.values()):
            _, own = self._of_gradient[id(op)]
            assert own.gradient is not None
            self._exchange(own, self._rows_of(op, 0), op.args[2], own.gradient.is_transposed, None, (op, 1))
        if (stack := self._of_matmul.get(id(op))) is None:
            return False
        packing = Packing(*map(op.kwargs.get, Packing._fields)) if op.kwargs else None
        is_transposed = op.kwargs["is_transposed"] if packing else source_of(op.args[1], self.graph).is_transposed
        partner = self._partners.get(id(op))
        paired = partner and (partner, 1 - (self._side_for(op, partner) or 0))
        self._exchange(stack, op.args[0], op.args[2], is_transposed, op.output, paired, packing)
        return True

    def _rows_of(self, gradient: BoundSymbol, side: int) -> Tensor:
        if side:
            return gradient.args[1]
        rows = self.graph.transposed_from(gradient.args[0])
        return self.transposed(gradient.args[0]) if rows is None else rows

    def _exchange(
        self,
        stack: _Stack,
        rows: Tensor,
        ends: Tensor,
        is_transposed: bool,
        product: Tensor | None,
        paired: tuple[BoundSymbol, int] | None,
        packing: Packing | None = None,
    ) -> None:
        """Emit one op. With `paired`, an op and the side of it that is not `rows`, it also gives that op's gradient."""
        other, shard = paired and self._rows_of(*paired), stack.shard
        widths = (0 if each is None else each.shape[1] for each in (rows, product, other))
        how = Exchange(
            ends.shape[0], next(widths), next(widths), next(widths), is_transposed, packing and tuple(packing)
        )
        gradient = paired and shard.changed(self.names.numbered("t"), dtype=rows.torch_dtype)
        # Each rank chooses for itself what to recompute, so the forward op must never run again.
        tags = [] if Tag.BACKWARD in self.tags else [Tag.EFFECT]
        self.emit(expert_mm, (rows, other, shard, ends, self._group), (product, gradient), tags, **how._asdict())
        if paired and stack.gradient and gradient is not None:
            at = self._of_gradient[id(paired[0])][0]
            self.gradients[at] = self.scaled(
                self.in_dtype(gradient, self.gradients[at].torch_dtype), stack.gradient.scale
            )
