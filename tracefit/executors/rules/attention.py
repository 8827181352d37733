"""What an attention op computes, and the rules that follow from that."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from thunder.core.symbol import BoundSymbol

from tracefit.executors.rules.base import (
    Factors,
    Rules,
    ShardingRule,
    Sizes,
    Time,
    Trait,
    kernel_time,
    moved_bytes,
    rate_for,
)
from tracefit.integrations.flex import kernels as flex
from tracefit.integrations.flex import planned as flex_plan
from tracefit.ir import Tensor, Value

HEAD = "head"  # The factor by which attention can be sharded.
WRITTEN_OUT = "matmuls"  # In the place of a kernel's name, if the model computed the scores itself.
FEWEST_ROWS = 16  # In a block of queries.
SMALL_MASK = {"cpu": 2**16, "cuda": 2**22}  # A mask of so many elements is not worth dividing into blocks.
_LAUNCHES, _LARGEST_BLOCK = 7, 2**26
# The speed of the kernels for `visible` keys, as shares of that of cuDNN's. They are assumed, and not measured.
_FLASH_SPEED, _EFFICIENT_SPEED = 0.6, 0.3
_PASSES_OVER_SCORES = 7  # The tensors of a block's size that its backward pass holds, if it is written out.


class Attention(NamedTuple):
    """The arguments of an `attention` or `attention_backward` op. Tensors are [batch, heads, tokens, features].

    The `mask` is added to the scores. With a `query_shard` of (rank, ranks), the queries are only that rank's part of
    the keys' tokens. `kernel` names the one of torch's kernels that eager chose.

    In the place of a mask it may have `visible`, which gives a call's `VisibleKeys`. Only then can it have `sinks`,
    an extra score for each query that has no value, and a `cap`, which makes a score `cap * tanh(score / cap)`.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    # These three are given only in the backward pass.
    out: Tensor | None = None
    logsumexp: Tensor | None = None
    grad_out: Tensor | None = None

    is_causal: bool = False
    dropout_p: float = 0.0
    scale: float | None = None
    query_shard: tuple[int, int] | None = None
    kernel: str = ""
    visible: Value | None = None
    sinks: Tensor | None = None
    cap: float | None = None
    # For estimates, from the captured call: a query sees this `share` of the `longest` range of keys, or of all keys.
    share: float = 1.0
    longest: int | None = None
    is_regular: bool = True  # The mask suits flash attention.

    @staticmethod
    def of(op: BoundSymbol) -> "Attention":
        """The op's arguments, without the keywords that matter to the kernel alone, such as its random seed."""
        return Attention(*op.args, **{name: each for name, each in op.kwargs.items() if name in Attention._fields})

    @property
    def is_backward(self) -> bool:
        """Whether the op computes the gradients."""
        return self.grad_out is not None


def named_tensors(op: BoundSymbol) -> tuple[list[tuple[str, Tensor]], list[tuple[str, Tensor]]]:
    """An attention op's operands and its results, as two lists of (name, tensor).

    A gradient has its operand's name, and the kernel's own tensors have the empty name.
    """

    def named(names: tuple[str, ...], values: Any) -> list[tuple[str, Tensor]]:
        return [(names[at] if names[at:] else "", x) for at, x in enumerate(values) if isinstance(x, Tensor)]

    inputs = *Attention._fields[: len(op.args)], *(name if name == "sinks" else "" for name in op.kwargs)
    gradients = *inputs[:3], "sinks" if "sinks" in op.kwargs else "mask"
    outputs = gradients if Attention.of(op).is_backward else ("out", "logsumexp")
    return named(inputs, (*op.args, *op.kwargs.values())), named(outputs, op.output)


def suits_flash(dtype: torch.dtype, width: int, value_width: int) -> bool:
    """Whether flash attention trains such heads on every GPU that has it."""
    is_half = dtype in (torch.float16, torch.bfloat16)
    return is_half and width == value_width and width % 8 == 0 and (width <= 192 or width == 256)


def most_segments(batch: int, tokens: int) -> int:
    """The most sequences in one call of flash attention, whose backward pass pads each by 128 queries."""
    return min(2**15, max(2 * batch, min(64, tokens // 16), tokens // 512))


def most_scores(query: Sequence[int], keys: int, kernel: str, device: str) -> int:
    """The most pairs of a query and a key in one block, so that it is about as large as a `query` of this shape."""
    batch, heads, rows, width = query
    copies = max(1, batch * (heads if kernel == WRITTEN_OUT else 1))
    elements = min(_LARGEST_BLOCK, max(SMALL_MASK[device], batch * heads * rows * width))
    return min(rows * keys, max(FEWEST_ROWS * keys, elements // copies))


def _by_heads(op: BoundSymbol) -> ShardingRule | None:
    own = Attention.of(op)
    if own.dropout_p != 0 or own.query.ndim != 4 or own.query_shard:
        return None

    def factors(name: str, tensor: Tensor) -> Factors:
        dim = tensor.ndim - 3 if name == "mask" else 1 if name else -1
        return tuple(HEAD if at == dim and size != 1 else None for at, size in enumerate(tensor.sizes))

    operands, results = named_tensors(op)
    return ShardingRule([factors(*x) for x in operands], [factors(*x) if x[0] else None for x in results])


def _time(op: BoundSymbol, sizes: Sizes) -> Time:
    """The time of attention. With a `query_shard` it is that of the last rank, whose queries see nearly all keys."""
    own, profile = Attention.of(op), sizes.profile
    flops = (10.0 if own.is_backward else 4) * sizes.elements(own.query) * sizes.shape(own.key)[-2]
    moved, launches = moved_bytes(op, sizes), 1 if sizes.is_cpu else _LAUNCHES
    if own.visible is not None:
        flops, written, launches = _work_for_visible(own, sizes, flops)
        moved += written
    if sizes.is_cpu:
        return kernel_time(profile, moved, flops / profile.flops, launches)
    flops /= 2 if own.is_causal and not own.query_shard else 1
    # The share of the matmuls' rate. Narrow heads leave the exponentials more of the time.
    is_wide = sizes.shape(own.query)[-1] >= 128 and own.query.torch_dtype.itemsize < 4
    share = (0.64 if own.is_backward else 0.76) if is_wide else (0.48 if own.is_backward else 0.55)
    computing = flops / share / rate_for(own.query.torch_dtype, profile)
    summing = _gpu_backward_scratch(own, sizes) / profile.memory_bandwidth if own.is_backward else 0
    return kernel_time(profile, moved, computing + summing, launches)


def _work_for_visible(own: Attention, sizes: Sizes, flops: float) -> tuple[float, int, int]:
    """The operations that take as long in a dense kernel, the bytes of scores that are moved, and the launches."""
    query, keys = sizes.shape(own.query), max(1, sizes.shape(own.key)[2])
    share = own.share * min(keys, own.longest or keys) / keys
    if _may_use_flash(own, sizes) and own.is_regular:
        return flops * share / _FLASH_SPEED, 0, _LAUNCHES
    most = max(1, most_scores(query, keys, own.kernel, sizes.profile.type))
    share = min(1, share + min(256, most / keys) / keys)  # A block has the keys of all of its queries.
    launches = 3 * _LAUNCHES * math.ceil(share * query[2] * keys / most)
    if own.kernel == WRITTEN_OUT:
        scores = share * math.prod(query[:3]) * keys * (3 if own.is_backward else 1)
        return flops * share, int(scores * _PASSES_OVER_SCORES * 4), launches * (2 if own.is_backward else 1)
    return flops * share / (1 if sizes.is_cpu or own.query.torch_dtype.itemsize > 2 else _EFFICIENT_SPEED), 0, launches


def _may_use_flash(own: Attention, sizes: Sizes) -> bool:
    is_plain = not sizes.is_cpu and own.cap is None and not own.query_shard
    return is_plain and suits_flash(own.query.torch_dtype, sizes.shape(own.query)[3], sizes.shape(own.value)[3])


def _scratch_for_visible(own: Attention, sizes: Sizes) -> int:
    """The most that any mask needs, through flash attention or in blocks, since each call's values choose."""
    query, keys, size = sizes.shape(own.query), sizes.shape(own.key)[2], own.query.torch_dtype.itemsize
    wide, grouped = max(4, size), sizes.bytes(own.key) + sizes.bytes(own.value)
    rows = math.prod(query[:3]) * max(query[3], sizes.shape(own.value)[3]) * size
    repeated = grouped * query[1] // max(1, sizes.shape(own.key)[1])
    scores = query[0] * most_scores(query, keys, own.kernel, sizes.profile.type)
    blocks = scores * (4 + 2 * size) + rows + own.is_backward * (rows + grouped * (2 + wide // size))
    if own.kernel == WRITTEN_OUT:
        blocks += scores * query[1] * wide * (_PASSES_OVER_SCORES if own.is_backward else 4) + grouped + rows
    elif sizes.is_cpu:
        blocks += _cpu_scratch(own, sizes) + rows
    else:  # The efficient kernel's backward may sum all three gradients in float32.
        blocks += repeated * (repeated > grouped) + own.is_backward * (repeated + (repeated + rows) * 4 // size)
    flash = 0
    if _may_use_flash(own, sizes):
        operands = own.query, own.key, own.value, own.out, own.grad_out
        flash = sum(sizes.bytes(x) for x in operands if x is not None and not _has_tokens_outermost(x, x.shape[1]))
        padding = 128 * most_segments(query[0], query[0] * query[2]) * query[1] * 4 * (query[3] + 35)
        flash += 4 * rows + grouped + _gpu_backward_scratch(own, sizes) + padding if own.is_backward else 2 * rows
    return max(blocks, flash) + 24 * math.prod(query[:3]) + 2**13


def _scratch(op: BoundSymbol, sizes: Sizes) -> int:
    if (own := Attention.of(op)).visible is not None:
        return _scratch_for_visible(own, sizes)
    usual = (
        _cpu_scratch(own, sizes) if sizes.is_cpu else _gpu_backward_scratch(own, sizes) if own.is_backward else 2**10
    )
    if not (own.query_shard and own.is_causal):
        return usual
    # The kernel runs twice, and its results are combined in float32.
    return usual + sum(map(sizes.bytes, op.flat_proxy_outs)) + (not own.is_backward) * 8 * sizes.elements(op.output[0])


def _gpu_backward_scratch(own: Attention, sizes: Sizes) -> int:
    """The scratch bytes of a GPU's backward kernel.

    The queries' gradient is summed in float32. Grouped keys and values get a gradient for each head of the queries.
    """
    (*outer, rows, width), columns = sizes.shape(own.query), sizes.shape(own.key)[-2]
    heads = sizes.elements(own.query) // max(1, rows * width)
    summed = heads * -(-rows // 128) * 128 * (4 * -(-width // 32) * 32 + 12)
    is_grouped = outer != sizes.shape(own.key)[:-2]
    repeated = is_grouped * heads * columns * (width + sizes.shape(own.value)[-1]) * own.key.torch_dtype.itemsize
    return summed + repeated + _copies_of_result(own, sizes) * sizes.bytes(own.grad_out) + 2**11


def _copies_of_result(own: Attention, sizes: Sizes) -> int:
    """How many copies a GPU's backward kernel makes of the result and of its gradient."""
    result, gradient = own.out, own.grad_out
    assert result is not None and gradient is not None
    if own.kernel in ("flash", "efficient"):
        return sum(not _has_tokens_outermost(each, sizes.shape(each)[1]) for each in (gradient, result))
    return any(n > 1 and x != y for n, x, y in zip(result.shape, gradient.strides, result.strides, strict=True))


def _has_tokens_outermost(tensor: Tensor, heads: int) -> bool:
    """Whether the tensor is contiguous as [batch, tokens, heads, features], with this many `heads`.

    A group of heads has the strides of the whole, and in its example it may also have all the heads.
    """
    _, _, tokens, width = tensor.shape
    usual = tokens * heads * width, width, heads * width, 1
    return all(n == 1 or x == y for n, x, y in zip(tensor.shape, tensor.strides, usual, strict=True))


def _cpu_scratch(own: Attention, sizes: Sizes) -> int:
    (*_, rows, width), columns, gradient = sizes.shape(own.query), sizes.shape(own.key)[-2], own.grad_out
    tile = min(rows, 256 if rows >= 768 else 64 if rows >= 192 else 32)
    scores = tile * min(columns, 512) * (1 + own.is_backward)
    per_thread = 4 * (scores + tile * (width + 2)) + 2 * scores * (own.query.torch_dtype.itemsize < 4)
    is_copied = gradient is not None and gradient.shape[1] > 1 and gradient.strides[1] != gradient.shape[-1]
    return torch.get_num_threads() * per_thread + is_copied * sizes.bytes(own.query)


def _flex_attention(is_backward: bool) -> Rules:
    """The rules of `flex_attention` in a dry run.

    Which blocks its mask skips is not known, and a CPU holds all scores.
    """

    def scores(op: BoundSymbol, sizes: Sizes) -> int:
        return math.prod(sizes.shape(op.args[0])[:3]) * sizes.shape(op.args[1])[2]

    def time(op: BoundSymbol, sizes: Sizes) -> Time:
        query, _, value = op.args[:3]
        flops = (1 + is_backward) * flex.flops_of(scores(op, sizes), query.shape[3], value.shape[3])
        return kernel_time(sizes.profile, moved_bytes(op, sizes), flops / rate_for(query.torch_dtype, sizes.profile))

    def scratch(op: BoundSymbol, sizes: Sizes) -> int:
        return sizes.is_cpu * flex.CPU_BYTES_PER_SCORE * scores(op, sizes) + is_backward * sizes.bytes(op.args[0])

    return Rules(time, scratch, traits=Trait.INERT_INTEGERS)


ATTENTION = Rules(_time, _scratch, sharding=_by_heads, traits=Trait.ATTENTION | Trait.INERT_INTEGERS)
PLANNED_FLEX = {flex_plan.PLANNED: _flex_attention(False), f"{flex_plan.PLANNED}_backward": _flex_attention(True)}
