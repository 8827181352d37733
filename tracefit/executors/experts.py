"""The grouped matmul of expert parallelism: rows travel to the rank that has their expert, and the results come back.

The rows travel in rounds, in which each rank sends each other rank at most a fixed number. So the buffers have the same
size under any routing, and an uneven one only takes more rounds. One round is in flight while another is multiplied.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy
import torch
from thunder.core.symbol import BoundSymbol

from tracefit.errors import clear_frames
from tracefit.executors import grouped
from tracefit.executors.collectives import Link, Messages, finish, start_all_gather, start_all_to_all
from tracefit.executors.host import to_device
from tracefit.executors.loss.formula import summed_dtype
from tracefit.executors.quantized.formats import Packing
from tracefit.executors.quantized.ops import multiply_packed, packed_cost
from tracefit.executors.rules.base import Rules, Sizes, Time, kernel_time
from tracefit.executors.rules.matmul import matmul_time
from tracefit.executors.symbols import Operator
from tracefit.mesh.groups import closing_on_error
from tracefit.mesh.shards import rows_by_rank

_MOST_ROUND_BYTES, _FEWEST_ROWS = 2**28, 8


class Exchange(NamedTuple):
    """What all ranks know of one such matmul. These are the op's keywords.

    Each row has `depth` features. Its product has `width`, and it brings along a row of `paired` features if the
    stack's gradient is wanted. Either may be 0. The gradient is that of the stack as it is stored, which
    `is_transposed` if it has the shape [experts, width, depth].
    """

    experts: int
    depth: int
    width: int
    paired: int
    is_transposed: bool
    packing: tuple[Any, ...] | None

    @property
    def features(self) -> int:
        """The number of values that travel for each row."""
        return self.depth + self.width + self.paired

    def rows_for_each(self, ranks: int, dtype: torch.dtype) -> int:
        """The most rows that one rank sends another in a round. A round is at most a quarter of the whole stack."""
        size = min(_MOST_ROUND_BYTES // dtype.itemsize, self.experts * self.depth * (self.width or self.paired) // 4)
        return max(_FEWEST_ROWS, size // (self.features * ranks))


class _Routing:
    """Which rows go from which rank to which in each round. `counts` has each rank's number of rows for each expert."""

    def __init__(self, counts: Any, rank: int, step: int) -> None:
        ranks, experts = counts.shape
        firsts = [0, *itertools.accumulate(rows_by_rank(experts, ranks))]
        before = numpy.pad(counts.cumsum(1), [(0, 0), (1, 0)])
        self._starts, self._step = before[rank, firsts].tolist(), step
        self._bounds = before[:, firsts[rank] : firsts[rank + 1] + 1] - before[:, firsts[rank], None]
        self.rounds = -(-int(numpy.diff(before[:, firsts]).max()) // step)

    def sent(self, tensor: torch.Tensor, index: int) -> list[torch.Tensor]:
        """For each rank, the part of this rank's rows that it gets in this round."""
        parts = (tensor[start:end] for start, end in itertools.pairwise(self._starts))
        return [each[index * self._step : (index + 1) * self._step] for each in parts]

    def received(self, index: int) -> Any:
        """For each rank, how many rows it sends to each of this rank's experts in this round."""
        return numpy.diff((self._bounds - index * self._step).clip(0, self._step))


def _start(outgoing: Sequence[torch.Tensor], incoming: Sequence[torch.Tensor], group: Any) -> Messages:
    incoming[own := group.rank()].copy_(outgoing[own])
    nothing = outgoing[own].new_empty(0)
    sides = ([x if x.numel() and at != own else nothing for at, x in enumerate(side)] for side in (outgoing, incoming))
    return start_all_to_all(next(sides), next(sides), group, lambda: nothing)


class _Rounds:
    """One rank's run of the op. Without a `stack` it answers with zeros, as it does once its own work has failed."""

    def __init__(self, given: Sequence[torch.Tensor], stack: torch.Tensor | None, how: Exchange, group: Any) -> None:
        self._given, self._stack, self._how, self._group = [each.contiguous() for each in given], stack, how, group
        self.product = given[0].new_empty(len(given[0]), how.width)
        self.gradient: torch.Tensor | None = None
        self.error: Exception | None = None

    def run(self, counts: torch.Tensor) -> None:
        """Take part in all rounds. `counts` has this rank's number of rows for each expert."""
        group, like = self._group, self.product
        everyone = finish(start_all_gather(counts[None], group.size(), group)).cpu().numpy().astype(numpy.int64)
        routing = _Routing(everyone, group.rank(), self._how.rows_for_each(group.size(), like.dtype))
        arriving, returning = self._send(routing, 0), list[Messages]()
        for index in range(routing.rounds):
            (rows, messages), arriving = arriving, self._send(routing, index + 1)
            _finish_all(messages)
            results = self._answer(rows, received := routing.received(index))
            _finish_all(returning)
            if self._how.width:
                returning = [_start(results.split(received.sum(1).tolist()), routing.sent(like, index), group)]
            del rows, results
        _finish_all(returning)

    def _send(self, routing: _Routing, index: int) -> tuple[list[torch.Tensor], list[Messages]]:
        counts, given = routing.received(index).sum(1).tolist(), self._given * (index < routing.rounds)
        buffers = [each.new_empty(sum(counts), each.size(1)) for each in given]
        pairs = zip(given, buffers, strict=True)
        return buffers, [_start(routing.sent(own, index), buffer.split(counts), self._group) for own, buffer in pairs]

    def _answer(self, rows: list[torch.Tensor], received: Any) -> torch.Tensor:
        count = len(rows[0])
        if self._stack is not None and count:
            try:
                return self._multiply(rows, received, self._stack)
            except Exception as error:  # The other ranks wait for this one's remaining rounds.
                self.error, self._stack, self.gradient = error, None, None
                clear_frames(error)
        return self.product.new_zeros(count, self._how.width)

    def _multiply(self, rows: list[torch.Tensor], received: Any, stack: torch.Tensor) -> torch.Tensor:
        how, like, (ranks, experts) = self._how, self.product, received.shape
        chosen = numpy.tile(numpy.arange(experts), ranks).repeat(received.ravel())
        order = to_device(chosen.argsort(kind="stable"), like.device)
        ends = to_device(received.sum(0).cumsum(dtype=numpy.int32), like.device)
        rows[:] = (each.index_select(0, order) for each in rows)
        if how.paired:
            left, right = rows[::-1] if how.is_transposed else rows
            term = grouped.multiply(left.T, right, ends)
            self.gradient = term.to(summed_dtype(term.dtype)) if self.gradient is None else self.gradient.add_(term)
            del left, right, term
        if not how.width:
            return like
        if how.packing is not None:
            fields = Packing(*how.packing)._asdict()
            product = multiply_packed(rows[0], stack, ends, is_transposed=how.is_transposed, **fields)
        else:
            product = grouped.multiply(rows[0], (stack.mT if how.is_transposed else stack).to(like.dtype), ends)
        return torch.empty_like(product).index_copy_(0, order, product)


def _finish_all(messages: list[Messages]) -> None:
    while messages:
        finish(messages.pop(0))


def _expert_mm(
    rows: torch.Tensor, others: torch.Tensor | None, stack: torch.Tensor, ends: torch.Tensor, link: Link, **fields: Any
) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    """The product of the rows and their experts, and the mean over the ranks of the gradient of this rank's `stack`."""
    how, counts = Exchange(**fields), ends.diff(prepend=ends.new_zeros(1)).int()
    rounds = _Rounds([rows] if others is None else [rows, others], stack, how, link.group)
    with closing_on_error():  # Half of an exchange can be neither undone nor repeated.
        rounds.run(counts)
    link.started += 1
    if rounds.error is not None:
        raise rounds.error
    gradient = None
    if how.paired:
        total = rounds.gradient
        gradient = rows.new_zeros(stack.shape) if total is None else total.div_(link.group.size()).to(rows.dtype)
    return rounds.product if how.width else None, gradient


def send_zeros(op: BoundSymbol, link: Link) -> None:
    """Take part in the op without rows, and answer with zeros, so that no rank waits for one that has failed."""
    how, like = Exchange(**op.kwargs), op.args[0]
    nothing = torch.zeros(0, dtype=like.torch_dtype, device=like.torch_device)
    given = [nothing.new_zeros(0, each) for each in (how.depth, how.paired) if each]
    _Rounds(given, None, how, link.group).run(nothing.new_zeros(how.experts, dtype=torch.int32))


def sent_bytes(op: BoundSymbol, sizes: Sizes) -> int:
    """The bytes of this rank's rows and of their results. Under an even routing, it keeps one rank's share of those."""
    return sizes.shape(op.args[0])[0] * Exchange(**op.kwargs).features * op.args[0].torch_dtype.itemsize


def _round_cost(op: BoundSymbol, rows: int, sizes: Sizes) -> tuple[Time, int]:
    """The time and the scratch bytes of the work on one round of so many rows."""
    how, dtype, stack, profile = Exchange(**op.kwargs), op.args[0].torch_dtype, op.args[2], sizes.profile
    experts, size = stack.shape[0], dtype.itemsize
    time, scratch = kernel_time(profile, 2 * rows * how.features * size, launches=30), 0
    for width in filter(None, (how.width, how.paired)):
        shape, values = (experts, how.depth, width), experts * how.depth * width
        own = matmul_time(profile, 2 * rows * how.depth * width, (values + rows * (how.depth + width)) * size, dtype)
        needed = grouped.scratch_for(rows, shape, dtype, sizes) + values * size * (stack.torch_dtype != dtype)
        if how.packing is not None:
            own, needed = packed_cost(Packing(*how.packing), shape, rows, dtype, sizes)
        time, scratch = time.then(own), max(scratch, needed)
    if values := experts * how.depth * how.paired:  # The sum of the gradient's terms.
        total = values * summed_dtype(dtype).itemsize
        time = time.then(kernel_time(profile, 2 * total + values * size))
        scratch += total * (1 + (sizes.is_cpu and size < 4))
    return time, scratch


def _time(op: BoundSymbol, sizes: Sizes) -> Time:
    """The time under an even routing. All but one round's exchanges overlap with the matmuls."""
    ranks, rows = op.args[-1].size, sizes.shape(op.args[0])[0]
    rounds = max(1, -(-rows // (ranks * Exchange(**op.kwargs).rows_for_each(ranks, op.args[0].torch_dtype))))
    computing = Time(0, 0).then(_round_cost(op, -(-rows // rounds), sizes)[0], rounds)
    parts = computing.seconds, sent_bytes(op, sizes) * (1 - 1 / ranks) / sizes.profile.network_bandwidth
    return Time(max(parts) + min(parts) / rounds + computing.host / rounds, computing.host)


def _scratch(op: BoundSymbol, sizes: Sizes) -> int:
    """Two rounds are in flight at once, and a third copy of each side is sorted by expert."""
    how, dtype, ranks = Exchange(**op.kwargs), op.args[0].torch_dtype, op.args[-1].size
    rows = ranks * how.rows_for_each(ranks, dtype)
    copies = sum(sizes.bytes(each) for each in op.args[:2] if each is not None and not each.is_contiguous())
    buffers = rows * (3 * how.features * dtype.itemsize + 8) + 16 * ranks * how.experts + 16 * sizes.rounded(1)
    return copies + buffers + _round_cost(op, rows, sizes)[1]


expert_mm = Operator("expert_mm", _expert_mm, rules=Rules(_time, _scratch, has_workspace=True))
