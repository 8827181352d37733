"""The ops that can run on a rank's features, but not by their sharding rule alone."""

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import numpy
import torch
from thunder.core.symbol import BoundSymbol

from tracefit.executors import vocabulary
from tracefit.executors.loss.chunks import LossArguments, chunked_loss
from tracefit.executors.loss.vocabulary import vocabulary_parallel_loss
from tracefit.executors.rules.attention import HEAD, Attention
from tracefit.executors.rules.base import Trait, arguments_of, has, kind_of, tensors_of
from tracefit.executors.rules.sharding import dims_of, has_constant_tensor, rule_of
from tracefit.ir import Scratch, Tag, Tensor, substitute
from tracefit.transforms.spmd.distributed import DistributedPartitioner
from tracefit.transforms.spmd.partitioner import memory_order
from tracefit.transforms.spmd.placement import PARTIAL, REPLICATE, Placement, Shard
from tracefit.transforms.spmd.strategy import Strategy
from tracefit.trees import map_leaves

aten = torch.ops.aten
_ALIGNMENT = 16  # Of the rows of a grouped matmul's operands, in bytes.


class IrregularOps:
    """Partitions slices, concatenations, embeddings, attention with shared key heads, and chunked losses.

    `wanted` has the shards in which gradients should be made. Each handler returns whether it could emit its op.
    """

    def __init__(self, partitioner: DistributedPartitioner, wanted: Mapping[str, Placement]) -> None:
        self._own, self._wanted = partitioner, wanted
        self._sliced: dict[tuple[Any, ...], Shard] = {}
        self._handlers: dict[Any, Callable[[BoundSymbol], bool]] = {
            **dict.fromkeys((aten.slice, aten.split, aten.split_with_sizes), self._slices),
            aten.slice_backward: self._slice_backward,
            aten.cat: self._cat,
            aten.embedding: self._embedding,
            aten.embedding_dense_backward: self._embedding_backward,
        }

    def place(self, op: BoundSymbol) -> bool:
        """Emit the op if it is one of these, and say whether it was."""
        handler = self._loss if op.sym is chunked_loss.symbol else self._handlers.get(kind_of(op))
        handler = self._shared_heads if has(op, Trait.ATTENTION) else handler
        return handler is not None and not has_constant_tensor(op) and handler(op)

    def _shard_along(self, tensor: Tensor, dim: int) -> Shard | None:
        shard = self._own.placement_of(tensor)
        return shard if isinstance(shard, Shard) and shard.dim == dim and isinstance(tensor.sizes[dim], int) else None

    def _slices(self, op: BoundSymbol) -> bool:
        """Emit a slice or split along the sharded dimension.

        A slice that some rank has nothing of, such as a single key head, is taken from the replicated tensor.
        """
        own, source, (dim,) = self._own, op.args[0], dims_of(op)
        if kind_of(op) is aten.slice:
            bounds = [_bounds(op)]
        else:
            ends = itertools.accumulate(each.sizes[dim] for each in op.output)
            bounds = [(start, end, 1) for start, end in itertools.pairwise([0, *ends])]
        if not (shard := self._shard_along(source, dim)) or not _are_numbers(*itertools.chain(*bounds)):
            return False
        for result, each in zip(op.flat_proxy_outs, bounds, strict=True):
            part, local = _sliced(shard, source.sizes[dim], each, own.rank, own.ranks) or (REPLICATE, each)
            if part is not REPLICATE:
                self._sliced[source.sizes[dim], *each] = shard
            given = own.local(source, REPLICATE if part is REPLICATE else shard)
            own.emit(aten.slice.Tensor, (given, dim, *local), own.declare(result, part), op.tags)
        return True

    def _slice_backward(self, op: BoundSymbol) -> bool:
        """Emit a slice's backward, so that the gradient is sharded as the forward slice's input was."""
        own, (dim,), bounds = self._own, dims_of(op), _bounds(op)
        shard = _are_numbers(*bounds) and self._sliced.get((op.output.sizes[dim], *bounds))
        if not (shard and self._shard_along(op.args[0], dim)):
            return False
        part, local = _sliced(shard := shard._replace(dim=dim), op.output.sizes[dim], bounds, own.rank, own.ranks)
        gradient, result = own.local(op.args[0], part), own.declare(op.output, shard)
        own.emit(
            aten.slice_backward.default, (gradient, [*map(own.number, result.sizes)], dim, *local), result, op.tags
        )
        return True

    def _cat(self, op: BoundSymbol) -> bool:
        """Emit a concatenation along the sharded dimension. The last rank takes parts that are not sharded on it."""
        (dim,), parts, last = dims_of(op), op.args[0], self._own.ranks - 1
        if not any(self._shard_along(each, dim) for each in parts) or any(x.ndim != op.output.ndim for x in parts):
            return False
        if not all(isinstance(each.sizes[dim], int) and each.sizes[dim] for each in parts):
            return False
        shards = [self._shard_along(x, dim) or Shard.of(dim, numpy.full(x.sizes[dim], last)) for x in parts]
        owners = numpy.concatenate([each.owners(x.sizes[dim]) for each, x in zip(shards, parts, strict=True)])
        self._own.run(op, Strategy(shards, [Shard.of(dim, owners)]))
        return True

    def _own_range(self, tensor: Tensor, shard: Placement, dim: int) -> range | None:
        """This rank's indices of that dimension, if each rank has one range of it."""
        if not (isinstance(shard, Shard) and shard.dim == dim and isinstance(size := tensor.sizes[dim], int)):
            return None
        if shard.outer.size != 1 or [rank for rank, _ in shard.runs] != [*range(self._own.ranks)]:
            return None
        return range(*shard.owners(size).searchsorted([self._own.rank, self._own.rank + 1]).tolist())

    def _embedding(self, op: BoundSymbol) -> bool:
        own, (table, indices) = self._own, op.args[:2]
        if not (rows := self._own_range(table, shard := own.placement_of(table), 0)):
            return False
        args = own.local(table, shard), own.local(indices, REPLICATE), rows.start, table.sizes[0]
        own.emit(vocabulary.embed, args, own.declare(op.output, PARTIAL), op.tags)
        return True

    def _embedding_backward(self, op: BoundSymbol) -> bool:
        own, shard = self._own, self._wanted.get(op.output.name, REPLICATE)
        if not (rows := self._own_range(op.output, shard, 0)):
            return False
        args = *(own.local(each, REPLICATE) for each in op.args[:2]), rows.start, len(rows), *op.args[3:]
        spare_row = Scratch(op.output.example_bytes // op.output.shape[0])
        own.emit(vocabulary.embed_backward, args, own.declare(op.output, shard), op.tags | {spare_row})
        return True

    def _shared_heads(self, op: BoundSymbol) -> bool:
        """Emit attention with fewer key heads than ranks: each rank picks the key head of each of its query heads."""
        own, rule, (query, key, *_) = self._own, rule_of(op), Attention.of(op)
        if rule is None or not (shard := self._shard_along(query, 1)) or key.sizes[1] == 1 or shard.inner(key):
            return False
        heads = numpy.flatnonzero(shard.owners(query.sizes[1]) == own.rank) * key.sizes[1] // query.sizes[1]
        is_there = key.torch_device.type != "cuda" or torch.cuda.is_available()  # A dry run's GPU need not be.
        index = torch.tensor(heads.tolist(), dtype=torch.int64, device=key.torch_device if is_there else "cpu")

        def is_shared(tensor: Tensor, factors: Any) -> bool:
            return HEAD in (factors or ()) and tensor.sizes[factors.index(HEAD)] != query.sizes[1]

        def by_query(tensor: Tensor) -> Tensor:
            return own.new(tensor, *((each[0], len(heads), *each[2:]) for each in (tensor.sizes, tensor.shape)))

        def placement(factors: Any, otherwise: Placement) -> Placement:
            return shard._replace(dim=factors.index(HEAD)) if HEAD in (factors or ()) else otherwise

        given = [
            own.emit(aten.index_select.default, (own.local(x, REPLICATE), 1, index), by_query(x))
            if is_shared(x, factors)
            else own.local(x, placement(factors, REPLICATE))
            for x, factors in zip(tensors_of(op), rule.operands, strict=True)
        ]
        made = [*zip(op.flat_proxy_outs, rule.results, strict=True)]
        results = {
            x.name: by_query(x) if is_shared(x, f) else own.declare(x, placement(f, PARTIAL if f else REPLICATE))
            for x, f in made
        }
        args, kwargs = map_leaves(Tensor, lambda _: given.pop(0), (op.args, op.kwargs))
        own.ops.append(op.from_bsym(args=args, kwargs=kwargs, output=substitute(op.output, results)))
        for each in (each for each, factors in made if is_shared(each, factors)):
            part, shape = results[each.name], [*map(own.number, each.sizes)]
            zeros = own.emit(aten.new_zeros.default, (part, shape), own.new(each, each.sizes, each.shape))
            own.emit(aten.index_add.default, (zeros, 1, index, part), own.declare(each, PARTIAL))
        return True

    def _loss(self, op: BoundSymbol) -> bool:
        """Emit a vocabulary-parallel loss: each rank computes the logits of its own shard, and none are gathered."""
        own, call = self._own, LossArguments(*op.args)
        columns = self._own_range(call.weight, shard := own.placement_of(call.weight), 1)
        if not (columns and isinstance(shard, Shard) and call.formula.is_by_columns):
            return False
        by_column = shard._replace(dim=0)
        extras = [by_column if each.sizes == call.weight.sizes[1:] else REPLICATE for each in call.extras]
        inputs: list[Placement] = [REPLICATE, shard, *extras, *[REPLICATE] * len(call.by_row)]
        values, gradients = op.output
        made = (
            PARTIAL if each is REPLICATE else each for each, x in zip(inputs, gradients, strict=True) if x is not None
        )
        operands = inputs + [REPLICATE] * (len(tensors_of(op)) - len(inputs))
        local = own.localized(op, Strategy(operands, [*[REPLICATE] * len(values), *made]))
        args = *local.args, columns.start, own.group
        own.emit(vocabulary_parallel_loss, args, local.output, op.tags | {Tag.EFFECT}, op.kwargs)
        return True


def append_aligned(own: DistributedPartitioner, op: BoundSymbol, strategy: Strategy) -> bool:
    """Emit a grouped matmul with its shards padded by zeros, if its kernel would refuse their width.

    Return whether it was emitted.
    """
    pairs = list(zip(op.args[:2], strategy.operands, strict=False))
    widths = [x.sizes[placement.dim] for x, placement in pairs if isinstance(placement, Shard)]
    if not widths or not (extra := -widths[0] % (_ALIGNMENT // op.args[0].torch_dtype.itemsize)):
        return False

    def permuted(tensor: Tensor, order: list[int]) -> Tensor:
        sizes, shape, strides = ([each[dim] for dim in order] for each in (tensor.sizes, tensor.shape, tensor.strides))
        result = Tensor(own.names.numbered("t"), sizes, shape, tensor.torch_dtype, tensor.torch_device, strides)
        return own.emit(aten.permute.default, (tensor, order), result, [Tag.VIEW])

    def widened(tensor: Tensor, dim: int) -> Tensor:
        return own.new(tensor, *([*x[:dim], x[dim] + extra, *x[dim + 1 :]] for x in (tensor.sizes, tensor.shape)))

    def pad(tensor: Tensor, dim: int, count: int, result: Tensor) -> Tensor:
        return own.emit(aten.constant_pad_nd.default, (tensor, [0, 0] * (tensor.ndim - 1 - dim) + [0, count]), result)

    def padded(tensor: Tensor, dim: int) -> Tensor:
        order = memory_order(tensor)
        dense, at = permuted(tensor, order), order.index(dim)
        return permuted(pad(dense, at, extra, widened(dense, at)), [*map(order.index, sorted(order))])

    args, shard = [padded(x, each.dim) if isinstance(each, Shard) else x for x, each in pairs], strategy.results[0]
    wide = widened(op.output, shard.dim) if isinstance(shard, Shard) else op.output
    own.ops.append(op.from_bsym(args=(*args, *op.args[2:]), output=wide))
    if isinstance(shard, Shard):
        pad(wide, shard.dim, -extra, op.output)
    return True


@functools.lru_cache(maxsize=1024)
def _sliced(shard: Shard, size: int, bounds: tuple[int, ...], rank: int, ranks: int) -> Any:
    """The shard of a slice, and the slice's bounds within this rank's local tensor.

    None if some rank would get nothing, or indices that are not evenly spaced.
    """
    owners, chosen = shard.owners(size), numpy.zeros(size, bool)
    chosen[slice(*bounds)] = True
    places = [numpy.flatnonzero(chosen[owners == each]) for each in range(ranks)]
    if any(not len(each) or len(set(numpy.diff(each))) > 1 for each in places):
        return None
    own = places[rank].tolist()
    return Shard.of(shard.dim, owners[chosen]), (own[0], own[-1] + 1, own[1] - own[0] if own[1:] else 1)


def _bounds(op: BoundSymbol) -> tuple[Any, ...]:
    arguments = arguments_of(op)
    start, end = arguments["start"], arguments["end"]
    return 0 if start is None else start, 2**63 - 1 if end is None else end, arguments["step"]


def _are_numbers(*values: object) -> bool:
    return all(isinstance(each, int) for each in values)
