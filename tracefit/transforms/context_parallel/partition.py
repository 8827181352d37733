"""The context-parallel pass: the SPMD partitioner, started from the tokens of each linear layer's input."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from tracefit.errors import TracefitError
from tracefit.executors import opaque, reshard
from tracefit.executors.aten import operator_for
from tracefit.executors.collectives import Group
from tracefit.executors.rules.attention import Attention
from tracefit.executors.rules.base import Trait, arguments_of, has, kind_of, tensors_of
from tracefit.executors.rules.sharding import dims_of, has_constant_tensor
from tracefit.ir import (
    Size,
    Tag,
    Tensor,
    halves,
    needed_for,
    normal,
    ops_of,
    proxies_in,
    results_of,
    rewritten,
    storages_of,
    weights_in,
)
from tracefit.transforms.chunks import is_loss
from tracefit.transforms.context_parallel.attention import place_attention
from tracefit.transforms.context_parallel.schedule import awaited_late, repeated_in_backward
from tracefit.transforms.context_parallel.sequence import Sequences
from tracefit.transforms.spmd.distributed import DistributedPartitioner, ops_to_place
from tracefit.transforms.spmd.partitioner import memory_order
from tracefit.transforms.spmd.placement import PARTIAL, REPLICATE, GroupEnds, Placement, Shard
from tracefit.transforms.spmd.strategy import Strategy, keeps_partial, results_in, strategy_for, uniform

aten = torch.ops.aten
_MEAN, _SUM = 1, 2  # torch's reductions of a loss.
_LINEAR = aten.sum, aten.neg, aten.clone, aten.slice_backward, aten.select_backward, aten.cat, aten.stack


class ContextAxis(NamedTuple):
    """The ranks that share a sequence, and what the pass must know of a trace's arguments, by their names."""

    group: Group
    parameters: Collection[str]  # Their gradients will be averaged over ranks that include the `group`.
    own: Collection[str]  # All of the model's tensors.
    inputs: Sequence[str] | None  # For the error if there is no sequence. None if that is no error.
    is_planned: bool


def shard_sequence(joint: TraceCtx, given: ContextAxis) -> TraceCtx:
    """Run each op on this rank's shard of the sequence, and add the exchanges for those that mix tokens.

    q = mm(x, w)                 q = mm(own_shard(x), w)
    y = attention(q, ...)   ->   y_heads = attention(wait(all_to_all(q)), ...)
                                 y = wait(all_to_all(y_heads))

    Outputs are whole. A parameter's gradient comes out so that its mean over the ranks is the true one.
    """
    ops, results, unsaved = ops_to_place(joint), results_of(joint), _unsaved_outputs(joint)
    sequences = Sequences(
        [x for x in ops if Tag.BACKWARD not in x.tags], weights_in(joint, given.own), given.group.size
    )
    own = _ByTokens(joint, given.group, sequences)
    for op in ops:
        own.place(op)
        for each in results_in(op):
            if Tag.BACKWARD not in op.tags and isinstance(shard := own.placement_of(each), Shard):
                own.shard_for_sizes.setdefault(each.sizes, shard)
                own.view_in_whole(each, shard) if each.name in unsaved else None
    has_one_token = any(getattr(x, "sizes", ())[1:2] == (1,) and x.name not in given.own for x in joint.args)
    if not (sequences.any_found or has_one_token) and given.inputs is not None:
        raise TracefitError(sequences.why_none(given.inputs))

    def whole(value: object) -> object:
        return own.local(value, REPLICATE) if isinstance(value, Tensor) else value

    def gradient(value: object, argument: Any) -> object:
        if not (isinstance(value, Tensor) and argument.name in given.parameters and own.placement_of(value) is PARTIAL):
            return whole(value)
        with own.after(value.name):
            term = own.local(value, PARTIAL)
            return own.emit(aten.mul.Tensor, (term, own.ranks), own.new(term), [Tag.BACKWARD])

    results = {
        "outputs": tuple(map(whole, results["outputs"])),
        "gradients": tuple(map(gradient, results["gradients"], joint.args)),
        "written": tuple(map(whole, results["written"])),
    }
    placed = awaited_late(needed_for(results, own.all_ops()), given.group)
    placed = repeated_in_backward(
        placed, given.group, given.parameters, own.viewed_outputs, own.names, given.is_planned
    )
    return rewritten(joint, placed, results=results)


def _unsaved_outputs(joint: TraceCtx) -> set[str]:
    """The outputs, such as logits, that the model goes on with, and whose memory its backward pass does not read."""
    (forward, backward), base = halves(joint), storages_of(ops_of(joint))
    saved = {base(each) for op in backward for each in op.flat_proxy_args}
    read = {each.name for op in forward for each in op.flat_proxy_args}
    return {x.name for x in proxies_in(results_of(joint)["outputs"]) if x.name in read and base(x) not in saved}


class _ByTokens(DistributedPartitioner):
    """The partitioner that shards activations along the sequence, and leaves the weights replicated."""

    def __init__(self, joint: TraceCtx, group: Group, sequences: Sequences) -> None:
        super().__init__(joint, group)
        self.shard_for_sizes: dict[tuple[Size, ...], Shard] = {}  # The shard of the first activation of each shape.
        self.viewed_outputs: set[str] = set()
        self._sequences, self._reads_strides = sequences, any(has(op, Trait.STRIDED) for op in ops_of(joint))
        others = (op for op in joint.bound_symbols if not has(op, Trait.ATTENTION))
        self._read_outside_attention = {each.name for op in others for each in op.flat_proxy_args}

    def local(self, tensor: Tensor, placement: Placement) -> Tensor:
        """A value's local tensor in this placement. A new one is made right after the op that made the value.

        So an exchange starts early, and a repeated op stays in its module.
        """
        rows = getattr(placement.axis.size, "free_symbols", ()) if isinstance(placement, GroupEnds) else ()
        with self.after(tensor.name, *map(str, rows)):
            return super().local(tensor, placement)

    def repeats(self, op: BoundSymbol, tensor: Tensor, strategy: Strategy) -> bool:
        """Whether to run `op` again instead of resharding its result.

        The op of a replicated tensor runs again on a shard. So does a view or copy whose input is no larger, so that
        grouped-query keys are exchanged before they are repeated for their group.
        """
        if (made_in := self.made_in(tensor)) is REPLICATE or made_in is PARTIAL:
            return made_in is REPLICATE and not is_loss(op)
        is_copy = len(tensors_of(op)) == 1 and (Tag.VIEW in op.tags or kind_of(op) is aten.clone)
        is_strided = self._reads_strides and Tag.VIEW in op.tags and REPLICATE in strategy.results
        return is_copy and (is_strided or op.args[0].example_bytes <= tensor.example_bytes)

    def choose(self, op: BoundSymbol, placements: Sequence[Placement]) -> None:
        """Emit `op` under the strategy that moves least, or on replicated tensors if it mixes tokens."""
        if keeps_partial(op, placements):
            return self.run(op, uniform(op, PARTIAL))
        if PARTIAL in placements and self._is_linear_in_gradient(op, placements):
            return self.run(op, Strategy(placements, [PARTIAL] * len(results_in(op))))
        # Any other gradient that is a partial sum goes to the owners of its tokens.
        pairs = zip(tensors_of(op), placements, strict=True)
        placements = [self.shard_for_sizes.get(x.sizes, REPLICATE) if each is PARTIAL else each for x, each in pairs]
        shards = [(at, each) for at, each in enumerate(placements) if isinstance(each, Shard)]
        if self._place_irregular(op, placements):
            return None
        strategies = filter(None, (strategy_for(op, *each) for each in shards))
        strategy = min(strategies, key=lambda each: self._cost(op, each), default=None)
        if not shards and Tag.BACKWARD not in op.tags:
            strategy = self._sequences.first_strategy(op)
        is_layer = kind_of(op) is aten.convolution or op.sym is opaque.forward.symbol  # Worth naming in any case.
        if strategy is None and (is_layer or any(at or not has(op, Trait.METADATA_ONLY) for at, _ in shards)):
            op = op.from_bsym(tags=op.tags | {Tag.MIXES})
        return self.run(op, strategy or uniform(op, REPLICATE))

    def view_in_whole(self, tensor: Tensor, shard: Shard) -> None:
        """Replace an output's shard by a view of the gathered output, so that no rank holds its shard twice.

        Nothing is done unless that view is dense.
        """
        if shard.is_all_of(tensor) and tensor.is_contiguous() and all(x == 1 for x in tensor.sizes[: shard.dim]):
            whole, start = self.local(tensor, REPLICATE), self.start_of(shard.axis)
            bounds = map(self.number, (start, normal(start + self.local_length(shard).size)))
            self.held(tensor)[shard] = self.declare(tensor, shard)
            self.emit(aten.slice.Tensor, (whole, shard.dim, *bounds), self.held(tensor)[shard], [Tag.VIEW])
            self.viewed_outputs.add(whole.name)

    def _is_linear_in_gradient(self, op: BoundSymbol, placements: Sequence[Placement]) -> bool:
        """Whether a backward op can run on each rank's partial sum, so that a weight's gradient is summed last.

        The sum of an activation's gradient is not delayed past a multiplication by another tensor.
        """
        kind, operands, results = kind_of(op), tensors_of(op), results_in(op)
        is_float = results and all(each.torch_dtype.is_floating_point for each in (*operands, *results))
        if (
            Tag.BACKWARD not in op.tags
            or not is_float
            or has_constant_tensor(op)
            or {*placements} - {PARTIAL, REPLICATE}
        ):
            return False
        if kind in _LINEAR or (kind is aten._to_copy and results[0].torch_device == operands[0].torch_device):
            return REPLICATE not in placements
        is_quotient = kind is aten.div and op.args[0] is operands[0] and not arguments_of(op).get("rounding_mode")
        if placements.count(PARTIAL) != 1 or not (
            has(op, Trait.BILINEAR) or (is_quotient and placements[0] is PARTIAL)
        ):
            return False
        is_scaled = sum(bool(each.ndim) for each in operands) < 2 and results[0].ndim == operands[0].ndim
        return is_scaled or operands[placements.index(PARTIAL)].sizes not in self.shard_for_sizes

    def _cost(self, op: BoundSymbol, strategy: Strategy) -> int:
        """A relative cost of the operands that this strategy would send between ranks.

        Attention scores have two dimensions of tokens, and so cost more: they must stay where they are.
        """
        length = next(each.axis.size for each in strategy.operands if isinstance(each, Shard))
        pairs = zip(tensors_of(op), strategy.operands, strict=True)
        moved = (x for x, each in pairs if each not in self.held(x) and self.made_in(x) is not REPLICATE)
        return sum(4 ** max(1, each.sizes.count(length)) for each in moved)

    def _place_irregular(self, op: BoundSymbol, placements: Sequence[Placement]) -> bool:
        if has_constant_tensor(op):
            return False
        if has(op, Trait.ATTENTION):
            logsumexp = Attention.of(op).logsumexp if Attention.of(op).is_backward else op.output[1]
            return place_attention(op, self, getattr(logsumexp, "name", None) in self._read_outside_attention)
        if not placements or not isinstance(shard := placements[0], Shard):
            return False
        if kind_of(op) in (aten.nll_loss_forward, aten.nll_loss2d_forward):
            return self._mean_loss(op, shard)
        return kind_of(op) in (aten.slice, aten.slice_backward, aten.constant_pad_nd) and self._shift(op, shard)

    def _mean_loss(self, op: BoundSymbol, shard: Shard) -> bool:
        """Emit a mean loss as the sum over all ranks' tokens divided by their count. Return whether that was done.

        It is not done in float16, where the sum could overflow.
        """
        mean, count = op.output
        summed = op.from_bsym(args=(*op.args[:3], _SUM, *op.args[4:]), output=(total := self.new(mean), count))
        if op.args[3] != _MEAN or mean.torch_dtype is torch.float16 or not (strategy := strategy_for(summed, 0, shard)):
            return False
        self.begin(summed)
        self.run(summed, strategy)
        self.begin(quotient := operator_for(aten.div.Tensor).bind((total, count), mean, op.tags))
        self.run(quotient, uniform(quotient, REPLICATE))
        return True

    def _shift(self, op: BoundSymbol, shard: Shard) -> bool:
        """Emit a slice or padding of the sequence, such as all but its last token. Return whether that was done.

        Only the tokens that change their rank are sent.
        """
        source, result, arguments = op.args[0], op.output, arguments_of(op)
        if dims_of(op) != {shard.dim} or not shard.is_all_of(source) or strategy_for(op, 0, shard):
            return False
        start, pads = 0 if arguments.get("start") is None else arguments["start"], kind_of(op) is not aten.slice
        if kind_of(op) is aten.constant_pad_nd:
            widths = arguments["pad"][2 * (source.ndim - 1 - shard.dim) :][:2]
            if not _is(arguments["value"], 0) or not all(isinstance(each, int) and each >= 0 for each in widths):
                return False
            start = widths[0]
        target = Shard.along(result, shard.dim)
        if not _is(arguments.get("step", 1), 1) or not self._sequences.is_long(target) or self._reads_strides:
            return False
        places = self.place_of(source, shard), self.place_of(result, target)
        args = self.local(source, shard), memory_order(result), *places, start, pads
        self.exchange(reshard.shift, args, self.declare_dense(result, target))
        return True


def _is(value: object, number: int) -> bool:
    return isinstance(value, int | float) and value == number
