"""The context-parallel pass: each op runs on this rank's tokens, wherever a rule allows."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from tracefit.errors import TracefitError, listing, printable
from tracefit.executors import opaque, tokens
from tracefit.executors.aten import operator_for
from tracefit.executors.collectives import Group
from tracefit.executors.rules.base import Trait, arguments_of, has, kind_of, name_of, tensors_of
from tracefit.executors.rules.dimensions import dims_of, has_constant_tensor
from tracefit.ir import (
    Random,
    Tag,
    Tensor,
    halves,
    needed_for,
    ops_of,
    origin_of,
    placed_like,
    proxies_in,
    results_of,
    rewritten,
    storages_of,
)
from tracefit.mesh.placement import PARTIAL, WHOLE
from tracefit.transforms.context.attention import place_attention
from tracefit.transforms.context.schedule import awaited_late, repeated_in_backward
from tracefit.transforms.context.sequence import Sequences
from tracefit.transforms.context.versions import Versions
from tracefit.transforms.context.ways import Dealt, Placement, Way, results_in, uniform, way_for, way_of_terms
from tracefit.transforms.emitter import memory_order
from tracefit.transforms.tiles.loops import weights_in

aten = torch.ops.aten
_MEAN, _SUM = 1, 2  # torch's reductions of a loss.


class Dealing(NamedTuple):
    """What the pass knows of the ranks, and of a trace's arguments by their names."""

    group: Group
    parameters: Collection[str]  # Their gradients will be averaged over ranks that include the `group`.
    own: Collection[str]  # All of the model's tensors.
    inputs: Sequence[str] | None  # For the error if there is no sequence. None if that is no error.
    is_planned: bool


def deal_tokens(joint: TraceCtx, given: Dealing) -> TraceCtx:
    """Run each op on this rank's stretch of the sequence, and add the exchanges for those that mix tokens.

    q = mm(x, w)                 q = mm(own_tokens(x), w)
    y = attention(q, ...)   ->   y_heads = attention(wait(all_to_all(q)), ...)
                                 y = wait(all_to_all(y_heads))

    Outputs are whole. A parameter's gradient comes out so that its mean over the ranks is the true one.
    """
    ops, results, versions = [*_with_waits_joined(ops_of(joint))], results_of(joint), Versions(joint, given.group)
    forward = [op for op in ops if Tag.BACKWARD not in op.tags]
    sequences = Sequences(forward, weights_in(joint, given.own), given.group.size)
    others = [op.flat_proxy_args for op in ops if not has(op, Trait.ATTENTION)]
    placer = _Placer(versions, sequences, {each.name for each in proxies_in((others, results))})
    unsaved = _unsaved_outputs(joint)
    for op in ops:
        placer.place(op)
        for each in (each for each in results_in(op) if each.name in unsaved):
            versions.cut_from_whole(each)
    has_one_token = any(getattr(x, "sizes", ())[1:2] == (1,) and x.name not in given.own for x in joint.args)
    if not (sequences.any_found or has_one_token) and given.inputs is not None:
        raise TracefitError(_nothing_to_split(forward, sequences, given.inputs))

    def whole(value: object) -> object:
        return versions.get(value, WHOLE) if isinstance(value, Tensor) else value

    def gradient(value: object, argument: Any) -> object:
        if not (isinstance(value, Tensor) and argument.name in given.parameters and versions.home_of(value) is PARTIAL):
            return whole(value)
        with versions.after(value.name) as tags:
            term = versions.get(value, PARTIAL)
            return versions.emit(aten.mul.Tensor, (term, versions.ranks), versions.new(term), tags | {Tag.BACKWARD})

    results = {
        "outputs": tuple(map(whole, results["outputs"])),
        "gradients": tuple(map(gradient, results["gradients"], joint.args)),
        "written": tuple(map(whole, results["written"])),
    }
    placed = awaited_late(needed_for(results, versions.all_ops()))
    placed = repeated_in_backward(placed, given.parameters, versions.cut_again, versions.names, given.is_planned)
    return rewritten(joint, placed, results=results)


def _unsaved_outputs(joint: TraceCtx) -> set[str]:
    """Those, such as logits, that the model goes on with, and whose memory its backward pass does not read."""
    (forward, backward), base = halves(joint), storages_of(ops_of(joint))
    saved = {base(each) for op in backward for each in op.flat_proxy_args}
    read = {each.name for op in forward for each in op.flat_proxy_args}
    return {x.name for x in proxies_in(results_of(joint)["outputs"]) if x.name in read and base(x) not in saved}


def _with_waits_joined(ops: Sequence[BoundSymbol]) -> Iterator[BoundSymbol]:
    """A collective of the tensor axis stands right before its wait. Together they are an op like any other."""
    for op, following in zip(ops, [*ops[1:], None], strict=True):
        if Tag.WAIT not in op.tags:
            yield op.from_bsym(output=following.output) if following and Tag.ASYNC in op.tags else op


def _nothing_to_split(forward: Sequence[BoundSymbol], sequences: Sequences, inputs: Sequence[str]) -> str:
    reason = "No linear layer takes them"
    for op in forward:
        if (rows := sequences.rows_of(op)) is not None:
            where = printable(origin_of(op).module or "the model")
            reason = f"The first product with a weight, {name_of(op)} in {where}, takes a batch of {[*rows.shape]}"
            break
    return (
        f"ContextParallel finds no sequence to split in {listing(inputs, 3) or 'this call'}. {reason}. It needs "
        "one that takes [batch, tokens, features]. To split a batch, give each rank its own, and use FSDP() alone."
    )


def _is_whole_layer(op: BoundSymbol) -> bool:
    """Worth naming even where its inputs are whole already."""
    return kind_of(op) is aten.convolution or op.sym is opaque.forward.symbol


def _is(value: object, number: int) -> bool:
    return isinstance(value, int | float) and value == number


class _Placer:
    """`shown` has the values that an op other than attention reads."""

    def __init__(self, versions: Versions, sequences: Sequences, shown: Collection[str]) -> None:
        self._versions, self._sequences, self._shown = versions, sequences, shown

    def place(self, op: BoundSymbol) -> None:
        versions, operands = self._versions, tensors_of(op)
        versions.note(op)
        homes = [*map(versions.home_of, operands)]
        if PARTIAL in homes and (way := way_of_terms(op, homes, versions.dealt_by_sizes)):
            versions.run(op, way)
            return
        # A gradient that the ranks have terms of goes to the owners of its tokens.
        homes = [
            versions.dealt_by_sizes.get(x.sizes, WHOLE) if home is PARTIAL else home
            for x, home in zip(operands, homes, strict=True)
        ]
        dealt = [(at, each) for at, each in enumerate(homes) if isinstance(each, Dealt)]
        if not self._place_irregular(op, homes):
            ways = [way for each in dealt if (way := way_for(op, *each))]
            way = min(ways, key=lambda each: self._cost(op, each), default=None)
            if not dealt and Tag.BACKWARD not in op.tags:
                way = self._sequences.way_to_start(op)
            if way is None and (any(at or not has(op, Trait.BLIND) for at, _ in dealt) or _is_whole_layer(op)):
                op = op.from_bsym(tags=op.tags | {Tag.MIXES})
            versions.run(op, way or uniform(op, WHOLE))
        for each in results_in(op) if Tag.BACKWARD not in op.tags else ():
            if isinstance(home := versions.home_of(each), Dealt):
                versions.dealt_by_sizes.setdefault(each.sizes, home)

    def _cost(self, op: BoundSymbol, way: Way) -> int:
        """Scores have two dimensions of tokens, and so must stay where they are, however short the example is."""
        length = next(each.axis.size for each in way.operands if isinstance(each, Dealt))
        moved = (x for x, each in zip(tensors_of(op), way.operands, strict=True) if not self._versions.has(x, each))
        return sum(4 ** max(1, each.sizes.count(length)) for each in moved)

    def _place_irregular(self, op: BoundSymbol, homes: Sequence[Placement]) -> bool:
        if has(op, Trait.ATTENTION):
            normalisers = arguments_of(op).get("logsumexp", op.output[1])
            return place_attention(op, self._versions, getattr(normalisers, "name", None) in self._shown)
        if not homes or not isinstance(dealt := homes[0], Dealt) or has_constant_tensor(op):
            return False
        if (kind := kind_of(op)) is aten.native_dropout:
            return self._dropout(op, dealt)
        if kind in (aten.nll_loss_forward, aten.nll_loss2d_forward):
            return self._mean_loss(op, dealt)
        return kind in (aten.slice, aten.slice_backward, aten.constant_pad_nd) and self._shift(op, dealt)

    def _dropout(self, op: BoundSymbol, dealt: Dealt) -> bool:
        """The mask is drawn for the whole tensor, as eager draws it."""
        versions, (source, chance, is_training), (result, mask) = self._versions, op.args, op.output
        if is_training is False or chance == 1:
            return False
        drawn = versions.new(result), versions.declare(mask, WHOLE)
        versions.ops.append(op.from_bsym(args=(versions.blank(source, placed_like(op)), *op.args[1:]), output=drawn))
        args = versions.get(source, dealt), versions.get(mask, dealt), 1 / (1 - chance)
        kept = {tag for tag in op.tags if not isinstance(tag, Random)}
        versions.emit(aten.native_dropout_backward.default, args, versions.declare(result, dealt), kept)
        return True

    def _mean_loss(self, op: BoundSymbol, dealt: Dealt) -> bool:
        """The sum over all ranks' tokens, by their count. In half precision, that sum could overflow."""
        versions, (mean, count) = self._versions, op.output
        summed = op.from_bsym(args=(*op.args[:3], _SUM, *op.args[4:]), output=(total := versions.new(mean), count))
        if op.args[3] != _MEAN or mean.torch_dtype is torch.float16 or (way := way_for(summed, 0, dealt)) is None:
            return False
        versions.run(summed, way)
        quotient = operator_for(aten.div.Tensor).bind((total, count), mean, op.tags)
        versions.run(quotient, uniform(quotient, WHOLE))
        return True

    def _shift(self, op: BoundSymbol, dealt: Dealt) -> bool:
        """A slice of the sequence, such as all but its last token, moves only the tokens that change their owner."""
        versions, source, result, arguments = self._versions, op.args[0], op.output, arguments_of(op)
        if dims_of(op) != {dealt.dim} or not dealt.is_all_of(source) or way_for(op, 0, dealt):
            return False
        start, pads = 0 if arguments.get("start") is None else arguments["start"], kind_of(op) is not aten.slice
        if kind_of(op) is aten.constant_pad_nd:
            widths = arguments["pad"][2 * (source.ndim - 1 - dealt.dim) :][:2]
            if not _is(arguments["value"], 0) or not all(isinstance(each, int) and each >= 0 for each in widths):
                return False
            start = widths[0]
        target = Dealt.along(result, dealt.dim)
        if not _is(arguments.get("step", 1), 1) or not self._sequences.is_long(target) or versions.reads_strides:
            return False
        places = versions.place(source, dealt), versions.place(result, target)
        args = versions.get(source, dealt), (order := memory_order(result)), *places, start, pads
        versions.exchange(tokens.shift, args, versions.declare(result, target, order), placed_like(op))
        return True
