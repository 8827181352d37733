"""The pass that averages the parameters' gradients over the ranks, as soon as each is complete."""

from collections import defaultdict
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from tracefit.executors import buckets, collectives, unsynced
from tracefit.executors.aten import cast
from tracefit.executors.channels import awaited
from tracefit.executors.unsynced import Sync
from tracefit.ir import Names, Part, Payload, Scratch, Tensor, origin_of, placed_like, results_of
from tracefit.transforms.deliver import finished_gradients, with_gradients
from tracefit.transforms.plan import Plan
from tracefit.transforms.sharding.bucket import into_buckets
from tracefit.transforms.sharding.sharding import Held, Sharding
from tracefit.transforms.split import INPUTS

Ops = Generator[BoundSymbol, None, Tensor]


@dataclass(frozen=True)
class _Gradient:
    """A parameter's gradient before its reduction. `index` is the parameter's position among the arguments."""

    index: int
    tensor: Tensor
    held: Held
    made_by: BoundSymbol
    sent_dtype: torch.dtype


def reduce_gradients(
    backward: TraceCtx, sharding: Sharding, arguments: Sequence[str], sync: Sync, plan: Plan
) -> TraceCtx:
    """Reduce each gradient, or each bucket of small ones, as soon as it is complete.

    dw = mm(g, x)    ->    dw = mm(g, x)
                           pending = reduce_scatter(dw)
                           w_grad = wait(pending)

    A replicated parameter gets an all-reduce instead, and so does a shard that has replicas. `arguments` names the
    forward trace's arguments.
    """
    found, local = list[_Gradient](), list[_Gradient]()
    for op, tensor, index in finished_gradients(backward):
        if held := sharding.held.get(arguments[index]):
            gradient = _Gradient(index, tensor, held, op, _sent_dtype(tensor, sharding))
            (local if sharding.is_local(arguments[index], tensor) else found).append(gradient)
    items = [(each, _payload(each), (each.sent_dtype, each.held.rows is None)) for each in found]
    is_alone = sharding.groups is None or sync is Sync.KEEP
    reducer = _Reducer(sharding, arguments, Names(backward), sync, list(results_of(backward)["gradients"]))
    after: Mapping[int, list[BoundSymbol]] = defaultdict(list)
    for each in local:
        after[id(each.made_by)].extend(reducer.among_replicas(each))
    for members, payload in into_buckets(items, 0 if is_alone else plan.bucket_bytes):
        after[id(members[-1].made_by)].extend(reducer.ops_for(members, payload))

    return with_gradients(backward, after, reducer.gradients)


def _sent_dtype(gradient: Tensor, sharding: Sharding) -> torch.dtype:
    return (gradient.torch_dtype.is_floating_point and sharding.reduce_dtype) or gradient.torch_dtype


def _payload(gradient: _Gradient) -> Payload:
    size = gradient.tensor.changed("whole", dtype=gradient.sent_dtype).example_bytes
    part = Part(gradient.held.name, tuple(gradient.tensor.shape), gradient.sent_dtype)
    return Payload((gradient.held.name,), origin_of(gradient.made_by).block, size, (part,))


class _Reducer:
    """Writes the ops that reduce gradients, and keeps in `gradients` the values that the trace is to return."""

    def __init__(
        self, sharding: Sharding, arguments: Sequence[str], names: Names, sync: Sync, gradients: list[Tensor | None]
    ) -> None:
        self._groups, self._arguments, self._names, self._sync = sharding.groups, arguments, names, sync
        self.gradients = gradients

    def ops_for(self, members: Sequence[_Gradient], payload: Payload) -> Iterator[BoundSymbol]:
        """The casts and collectives for one gradient or one bucket. Under `no_sync()` it is only accumulated."""
        first, tags = members[0], placed_like(members[-1].made_by)
        wholes = [each.tensor for each in members]
        if self._groups is not None and self._sync is not Sync.REDUCE:
            operator = unsynced.keep if self._sync is Sync.KEEP else unsynced.merge
            for position, each in enumerate(members):
                whole = wholes[position] = self._like(each, each.tensor, "whole", each.sent_dtype)
                is_promoted = each.tensor.torch_dtype != each.sent_dtype and each.tensor.torch_device.type == "cpu"
                args = each.tensor, INPUTS, each.index, each.sent_dtype, unsynced.STORE
                yield operator.bind(args, whole, tags | {payload, Scratch(whole.example_bytes * is_promoted)})
        if self._sync is Sync.KEEP:
            self.gradients[first.index] = wholes[0]
            return
        if len(members) > 1:
            yield from self._in_bucket(members, wholes, payload, tags)
            return
        result = wholes[0]
        if self._groups is not None:
            result = yield from self._as(first.sent_dtype, first, result, tags)
            result = yield from self._mean(result, first.held.rows, self._name(first, "grad"), payload, tags)
        self.gradients[first.index] = yield from self._as(first.held.dtype, first, result, tags)

    def among_replicas(self, gradient: _Gradient) -> Iterator[BoundSymbol]:
        """The ops for the gradient of this rank's experts, which is the mean over their ranks already.

        `no_sync()` changes nothing for it, since each pass's mean can be added to `.grad`.
        """
        assert self._groups is not None
        result, tags = gradient.tensor, placed_like(gradient.made_by)
        if (replicas := self._groups.replicas) is not None:
            own = yield from self._as(gradient.sent_dtype, gradient, result, tags)
            result = own.renamed(self._name(gradient, "grad"))
            yield from awaited(collectives.all_reduce, (own, replicas), result, self._names, tags, _payload(gradient))
        self.gradients[gradient.index] = yield from self._as(gradient.held.dtype, gradient, result, tags)

    def _in_bucket(
        self, members: Sequence[_Gradient], wholes: Sequence[Tensor], payload: Payload, tags: set[object]
    ) -> Iterator[BoundSymbol]:
        assert self._groups is not None
        first, group = members[0], self._groups.shards
        rank, ranks = (0, 1) if first.held.rows is None else (group.rank, group.size)
        shapes, dtypes = [each.shape for each in wholes], [each.held.dtype for each in members]
        bucket = buckets.Bucket(self._names.numbered("bucket"), shapes, dtypes, rank, ranks)
        shape = ranks, sum(bucket.elements)
        packed = Tensor(self._names.like(f"t_{bucket.name}"), shape, shape, first.sent_dtype, wholes[0].torch_device)
        yield buckets.pack_gradients.bind((list(wholes), first.sent_dtype, bucket), packed, tags)
        name = self._names.like(f"{packed.name}_grad")
        mean = yield from self._mean(packed, first.held.rows and 1, name, payload, tags)
        for each in members:
            self.gradients[each.index] = each.tensor.changed(
                self._name(each, "grad"), rows=each.held.rows, dtype=each.held.dtype
            )
        yield buckets.unpack_gradients.bind((mean, bucket), tuple(self.gradients[x.index] for x in members), tags)

    def _mean(self, whole: Tensor, rows: int | None, name: str, payload: Payload, tags: set[object]) -> Ops:
        groups, names = self._groups, self._names
        assert groups is not None
        mean = whole.changed(name, rows=rows)
        if rows is None:
            yield from awaited(collectives.all_reduce, (whole, groups.everyone), mean, names, tags, payload)
        elif groups.replicas is None:
            yield from awaited(collectives.reduce_scatter, (whole, groups.shards), mean, names, tags, payload)
        else:
            own = mean.renamed(names.like(f"{name}_of_replica"))
            yield from awaited(collectives.reduce_scatter, (whole, groups.shards), own, names, tags, payload)
            yield from awaited(collectives.all_reduce, (own, groups.replicas), mean, names, tags, payload)
        return mean

    def _as(self, dtype: torch.dtype, gradient: _Gradient, tensor: Tensor, tags: set[object]) -> Ops:
        if tensor.torch_dtype == dtype:
            return tensor
        result = self._like(gradient, tensor, "cast", dtype)
        yield cast(tensor, result, tags)
        return result

    def _like(self, gradient: _Gradient, tensor: Tensor, suffix: str, dtype: torch.dtype) -> Tensor:
        return tensor.changed(self._name(gradient, f"grad_{suffix}"), dtype=dtype)

    def _name(self, gradient: _Gradient, suffix: str) -> str:
        return self._names.like(f"{self._arguments[gradient.index]}_{suffix}")
