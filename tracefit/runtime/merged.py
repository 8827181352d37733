"""One sequence of collectives for ranks whose traces use different parameters.

It holds each rank's own collectives in their order. Between those, a rank joins the other ranks' collectives: with its
shard in a gather, and with zeros in a reduction. Means add up, so a gradient that is reduced at two places is still
right.
"""

import contextlib
import difflib
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from thunder.core.symbol import BoundSymbol

from tracefit.compat import dtensor
from tracefit.errors import TracefitError, listing
from tracefit.executors import buckets, collectives
from tracefit.executors.collectives import is_collective
from tracefit.ir import Part, Payload, tag_of
from tracefit.runtime.weights import REPLICAS, WeightPolicy

_GATHER, _SCATTER, _REDUCE = (
    each.symbol.name for each in (collectives.all_gather, collectives.reduce_scatter, collectives.all_reduce)
)


class Transfer(NamedTuple):
    """A collective of weights or their gradients, as every rank can describe it."""

    op: str
    group: str
    parts: tuple[Part, ...]

    def is_reduction(self) -> bool:
        """Whether this reduces gradients, and does not gather weights."""
        return self.op != _GATHER

    def bytes(self) -> int:
        """The total size of the tensors that it gathers or reduces, unsharded."""
        return sum(math.prod(each.shape) * each.dtype.itemsize for each in self.parts)


def transfers_in(ops: Iterable[BoundSymbol]) -> tuple[Transfer, ...]:
    """The collectives of weights and gradients among `ops`, in their order."""
    pairs = ((op, tag_of(op, Payload)) for op in ops if is_collective(op))
    return tuple(Transfer(op.sym.name, op.args[-1].name, payload.parts) for op, payload in pairs if payload)


def merge(sequences: Iterable[Sequence[Transfer]], has_replicas: bool) -> list[Transfer]:
    """One sequence that contains each rank's sequence of collectives in order.

    With replicas, it ends in an all-reduce for each reduce-scatter that some rank only joins, since the gradient that
    such a rank receives must reach its replicas too.
    """
    merged, distinct = list[Transfer](), [*dict.fromkeys(sequences)]
    for each in distinct:
        changes = difflib.SequenceMatcher(None, merged, each, autojunk=False).get_opcodes()
        merged = [x for kind, i, j, k, m in changes for x in (*merged[i:j], *(() if kind == "equal" else each[k:m]))]
    joined = (x for each in distinct for x, is_own in _marked(merged, each) if not is_own and x.op == _SCATTER)
    return merged + [Transfer(_REDUCE, REPLICAS, each.parts) for each in dict.fromkeys(joined) if has_replicas]


def _marked(merged: Iterable[Transfer], own: Sequence[Transfer]) -> Iterator[tuple[Transfer, bool]]:
    count = 0
    for each in merged:
        is_own = count < len(own) and own[count] == each
        count += is_own
        yield each, is_own


class Merged:
    """One run through the merged collectives, in which this rank joins those that are not its `own`.

    `gradients` collects the shards of gradients from the joined reductions, by the weight's name.
    """

    def __init__(
        self, merged: Sequence[Transfer], own: Sequence[Transfer], policy: WeightPolicy, model: torch.nn.Module
    ) -> None:
        self.own, self._all, self._next = own, [*_marked(merged, own)], 0
        self._others = [each for each, is_own in self._all if not is_own]
        self._policy, self._parameters = policy, dict(model.named_parameters())
        self._for_replicas: dict[tuple[Part, ...], torch.Tensor] = {}
        self.gradients: dict[str, torch.Tensor] = {}

    def names(self, is_gather: bool) -> set[str]:
        """The weights that only other ranks' collectives gather or, unless `is_gather`, reduce."""
        return {part.weight for each in self._others if (each.op == _GATHER) is is_gather for part in each.parts}

    def check(self, updated: Collection[str], accumulates: bool) -> None:
        """Raise if this rank cannot join the other ranks' collectives and still get the right result.

        `updated` are the weights that the pass updates. Unless the pass `accumulates`, it sets no `.grad`.
        """
        gathered, reduced = self.names(True), self.names(False)
        if missing := sorted((gathered | reduced) - self._parameters.keys()):
            raise TracefitError(f"The ranks differ: this one's model lacks {listing(missing, 3)}.")
        if frozen := sorted(name for name in reduced if not self._parameters[name].requires_grad):
            raise TracefitError(
                f"The ranks differ: {listing(frozen, 3)} are trained on another rank, and frozen on this one. "
                "Freeze the same parameters on all ranks."
            )
        parts = (part for each in self._others for part in each.parts)
        if scaled := sorted({each.weight for each in parts if self._policy.needs_other_shards(each)}):
            raise TracefitError(
                f"The ranks differ in their use of {listing(scaled, 3)}, and one float8 scale for a whole weight needs "
                'them all. Use Float8Matmul("rowwise").'
            )
        if reduced and not accumulates:
            raise TracefitError(
                f"The ranks differ in their use of {listing(sorted(reduced), 3)}, whose gradients torch.autograd.grad "
                "and backward(inputs=...) cannot then return. Use backward()."
            )
        if early := sorted((self._gathered_late() | reduced).intersection(updated)):
            raise TracefitError(
                f"The ranks differ in where they use {listing(early, 3)}, so with in_backward=True one would update "
                "them too early. Attach the optimizer without in_backward."
            )

    def _gathered_late(self) -> set[str]:
        """The weights that another rank gathers after this one has reduced their gradients."""
        reduced, late = set[str](), set[str]()
        for each, is_own in self._all:
            names = {part.weight for part in each.parts}
            reduced |= names if each.is_reduction() else set()
            late |= set() if is_own or each.is_reduction() else names & reduced
        return late

    def reserve_bytes(self) -> int:
        """The bytes that joining the others' collectives may take, in this pass and in its backward pass."""
        trained = (self._parameters[name] for name in self.names(True) if self._parameters[name].requires_grad)
        shards = sum(dtensor.local(each).nbytes for each in trained)
        return shards + 3 * max((each.bytes() for each in self._others), default=0)

    @contextlib.contextmanager
    def joining(self) -> Iterator[None]:
        """A context manager in which each of this rank's own collectives first joins the others' that precede it."""
        for link in self._policy.links.values():
            vars(link)["before_start"] = self.catch_up
        try:
            yield
        finally:
            for link in self._policy.links.values():
                del vars(link)["before_start"]

    def catch_up(self) -> None:
        """Join the other ranks' collectives, up to this rank's next own collective or to the end."""
        while self._next < len(self._all):
            each, is_own = self._all[self._next]
            messages = None if is_own else self._start(each)
            self._next += 1
            if messages is None:
                return
            result = collectives.finish(messages)
            if each.op != _GATHER:
                self._keep(each, result)
            del messages, result

    def _start(self, transfer: Transfer) -> collectives.Messages:
        group, parts = self._policy.links[transfer.group].group, transfer.parts
        bucket = self._bucket(transfer)
        if transfer.op == _GATHER:
            shards = [self._policy.sent_of(self._parameters[each.weight], each) for each in parts]
            if len(parts) == 1:
                return collectives.start_all_gather(shards[0], parts[0].shape[0], group)
            return collectives.start_all_gather(buckets.pack_shards.function(shards, bucket), bucket.ranks, group)
        is_second = transfer.group == REPLICAS
        if is_second and parts in self._for_replicas:
            return collectives.start_all_reduce(self._for_replicas.pop(parts), group)
        single = bucket.own_shapes[0] if is_second else parts[0].shape
        shape = single if len(parts) == 1 else (1 if is_second else bucket.ranks, sum(bucket.elements))
        zeros = torch.zeros(shape, dtype=parts[0].dtype, device=self._policy.tiers.device)
        return (collectives.start_all_reduce if transfer.op == _REDUCE else collectives.start_reduce_scatter)(
            zeros, group
        )

    def _bucket(self, transfer: Transfer) -> buckets.Bucket:
        group, is_whole = self._policy.layout.shard_group, transfer.op == _REDUCE and transfer.group != REPLICAS
        shapes, dtypes = [each.shape for each in transfer.parts], [each.dtype for each in transfer.parts]
        return buckets.Bucket("", shapes, dtypes, *((0, 1) if is_whole else (group.rank(), group.size())))

    def _keep(self, transfer: Transfer, mean: torch.Tensor) -> None:
        parts = transfer.parts
        if transfer.op == _SCATTER and REPLICAS in self._policy.links:
            return _add(self._for_replicas, parts, mean)
        shards = [mean] if len(parts) == 1 else buckets.unpack_gradients.function(mean, self._bucket(transfer))
        for part, shard in zip(parts, shards, strict=True):
            _add(self.gradients, part.weight, shard)


def _add(totals: dict, key: object, tensor: torch.Tensor) -> None:
    totals[key] = totals[key].add_(tensor) if key in totals else tensor
