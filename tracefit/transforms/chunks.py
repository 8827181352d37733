"""The passes that apply a plan's choices to the chunked losses."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping

import torch
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from tracefit.executors.aten import operator_for
from tracefit.executors.loss.chunks import Chunking, chunked_loss
from tracefit.executors.loss.cross_entropy import CrossEntropy
from tracefit.executors.loss.scale import scale_gradient
from tracefit.executors.loss.vocabulary import vocabulary_parallel_loss
from tracefit.executors.rules.base import overload_of
from tracefit.ir import Names, Tensor, ops_of, placed_like, rewritten, substitute, with_inputs

_CAST, _MUL = torch.ops.aten._to_copy.default, torch.ops.aten.mul.Tensor


def is_loss(op: BoundSymbol) -> bool:
    """Whether `op` is a chunked loss, over the whole vocabulary or over this rank's shard of it."""
    return op.sym is chunked_loss.symbol or op.sym is vocabulary_parallel_loss.symbol


def is_cross_entropy(loss: BoundSymbol) -> bool:
    """Whether a chunked loss is a cross entropy, which is the fast case."""
    return isinstance(loss.args[0], CrossEntropy)


def loss_name(op: BoundSymbol) -> str:
    """The name by which a plan refers to a chunked loss: that of its first result."""
    return op.flat_proxy_outs[0].name


def chunked(op: BoundSymbol, chunking: Chunking, is_fused: bool) -> BoundSymbol:
    """The loss op with these options. With `by_columns`, the weight's gradient comes out in the weight's dtype."""
    options = {name: value for name, value in (*chunking._asdict().items(), ("is_fused", is_fused)) if value}
    options |= {"only": op.kwargs["only"]} if "only" in op.kwargs else {}
    if not chunking.by_columns:
        return op.from_bsym(kwargs=options)
    wide = op.output[1][1]
    narrow = Tensor(wide.name, wide.sizes, wide.shape, op.args[2].torch_dtype, wide.torch_device, wide.strides)
    return op.from_bsym(kwargs=options, output=substitute(op.output, {wide.name: narrow}))


def size_chunks(joint: TraceCtx, chunkings: Mapping[str, Chunking], is_fused: bool) -> TraceCtx:
    """Give each loss its chunking. A gradient that the loss makes in the weight's dtype is upcast where it is scaled.

    (loss, dw) = chunked_loss(...)                   (loss, dw) = chunked_loss(..., by_columns=True)
    dw_scaled = mul(dw, g)                     ->    dw_wide = to(dw, float32)
                                                     dw_scaled = mul(dw_wide, g)
    """
    names, ops = Names(joint), []
    narrowed: dict[str, Tensor] = {}
    wide: dict[str, Tensor] = {}
    for op in ops_of(joint):
        for each in op.flat_proxy_args:
            if each.name in narrowed:
                wide[each.name] = each.renamed(names.like(f"{each.name}_wide"))
                args, options = [narrowed.pop(each.name)], {"dtype": each.torch_dtype}
                ops.append(operator_for(_CAST).bind(args, wide[each.name], placed_like(op), options))
        if is_loss(op):
            op = chunked(op, chunkings.get(loss_name(op), Chunking()), is_fused)
            narrowed |= {op.output[1][1].name: op.output[1][1]} if op.kwargs.get("by_columns") else {}
        ops.append(with_inputs(op, wide))
    return rewritten(joint, ops)


def scale_in_place(backward: TraceCtx, gradients: Collection[str]) -> TraceCtx:
    """Scale in place the weight `gradients` that chunked losses have saved.

    dw_wide = to(dw, float32)
    dw_scaled = mul(dw_wide, g)    ->    dw_head = scale_gradient(dw, g)
    dw_head = to(dw_scaled, bfloat16)

    This is safe because a backward pass that updates weights runs only once.
    """
    users = defaultdict(list)
    for op in backward.bound_symbols:
        for each in op.flat_proxy_args:
            users[each.name].append(op)

    def only_users(name: str) -> Iterator[BoundSymbol]:
        while len(users[name]) == 1 and isinstance(users[name][0].output, Tensor):
            yield (op := users[name][0])
            name = op.output.name

    new: dict[int, list[BoundSymbol]] = {}
    for chain in ([*itertools.islice(only_users(name), 3)] for name in gradients):
        kinds = [*map(overload_of, chain)]
        chain = chain if kinds == [_CAST, _MUL, _CAST] else chain[:1] if kinds[:1] == [_MUL] else []
        if not chain:
            continue
        gradient, factor, result = chain[0].args[0], chain[len(chain) // 2].args[1], chain[-1].output
        is_alike = (gradient.torch_dtype, gradient.strides) == (result.torch_dtype, result.strides)
        if gradient.name in gradients and is_alike and isinstance(factor, Tensor) and not factor.ndim:
            new |= {id(op): [] for op in chain}
            new[id(chain[-1])] = [scale_gradient.bind((gradient, factor), result, placed_like(chain[-1]))]
    return rewritten(backward, (each for op in ops_of(backward) for each in new.get(id(op), [op])))
