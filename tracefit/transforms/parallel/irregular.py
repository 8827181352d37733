"""The ops that can run on a part, but not by a rule alone. Each function returns whether it has placed its op."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import numpy
import torch
from thunder.core.symbol import BoundSymbol

from tracefit.compat.trees import map_leaves
from tracefit.executors import parallel
from tracefit.executors.loss import chunked_loss
from tracefit.executors.rules.base import Trait, arguments_of, has, kind_of, tensors_of
from tracefit.executors.rules.dimensions import dimensions_of, dims_of, has_constant_tensor
from tracefit.executors.split_loss import split_loss
from tracefit.ir import Random, Scratch, Tag, Tensor, placed_like, substitute
from tracefit.mesh.placement import PARTIAL, WHOLE, Pattern, Placement, Split, joined, sliced
from tracefit.transforms.parallel.versions import Versions
from tracefit.transforms.parallel.ways import Way

aten = torch.ops.aten


class IrregularOps:
    """`wanted` has the placements in which the parameters' gradients, and what leads to them, should be made."""

    def __init__(self, versions: Versions, wanted: Mapping[str, Placement]) -> None:
        self._versions, self._wanted = versions, wanted
        self._sliced: dict[tuple[Any, ...], Pattern] = {}
        self._handlers: dict[Any, Callable[[BoundSymbol], bool]] = {
            **dict.fromkeys((aten.slice, aten.split, aten.split_with_sizes), self._slices),
            aten.slice_backward: self._slice_backward,
            aten.cat: self._cat,
            aten.embedding: self._embedding,
            aten.embedding_dense_backward: self._embedding_backward,
            aten.native_dropout: self._dropout,
        }

    def place(self, op: BoundSymbol) -> bool:
        handler = self._loss if op.sym is chunked_loss.symbol else self._handlers.get(kind_of(op))
        handler = self._shared_heads if has(op, Trait.ATTENTION) else handler
        return handler is not None and not has_constant_tensor(op) and handler(op)

    def _split_along(self, tensor: Tensor, dim: int) -> Split | None:
        split = self._versions.placement_of(tensor)
        return split if isinstance(split, Split) and split.dim == dim and split.pattern.is_fixed() else None

    def _slices(self, op: BoundSymbol) -> bool:
        """A slice that some rank has nothing of, such as a single key head, is taken from the whole tensor."""
        versions, source, (dim,), tags = self._versions, op.args[0], dims_of(op), placed_like(op)
        if kind_of(op) is aten.slice:
            bounds = [_bounds(op)]
        else:
            ends = itertools.accumulate(each.sizes[dim] for each in op.output)
            bounds = [(start, end, 1) for start, end in itertools.pairwise([0, *ends])]
        if not (split := self._split_along(source, dim)) or not _are_numbers(*itertools.chain(*bounds)):
            return False
        for result, each in zip(op.flat_proxy_outs, bounds, strict=True):
            if found := sliced(split.pattern, *each, versions.ranks):
                self._sliced[source.sizes[dim], *each] = split.pattern
                own = found[1][versions.rank]
                args = versions.get(source, split, tags), dim, own.start, own.stop, own.step
            else:
                args = versions.get(source, WHOLE, tags), dim, *each
            made = versions.declare(result, Split(dim, found[0]) if found else WHOLE)
            versions.emit(aten.slice.Tensor, args, made, op.tags)
        return True

    def _slice_backward(self, op: BoundSymbol) -> bool:
        """The gradient gets the owners that the forward pass had."""
        versions, (dim,), bounds = self._versions, dims_of(op), _bounds(op)
        if not (self._split_along(op.args[0], dim) and _are_numbers(*bounds)):
            return False
        pattern = self._sliced.get((op.output.sizes[dim], *bounds))
        if pattern is None or not (found := sliced(pattern, *bounds, versions.ranks)):
            return False
        gradient, own = versions.get(op.args[0], Split(dim, found[0]), placed_like(op)), found[1][versions.rank]
        result = versions.declare(op.output, Split(dim, pattern))
        shape = [*op.args[1][:dim], result.sizes[dim], *op.args[1][dim + 1 :]]
        versions.emit(
            aten.slice_backward.default, (gradient, shape, dim, own.start, own.stop, own.step), result, op.tags
        )
        return True

    def _cat(self, op: BoundSymbol) -> bool:
        """Along the split dimension. The last rank takes the parts that are whole."""
        (dim,), parts, last = dims_of(op), op.args[0], self._versions.ranks - 1
        if not any(self._split_along(each, dim) for each in parts) or any(x.ndim != op.output.ndim for x in parts):
            return False
        if not all(isinstance(each.sizes[dim], int) and each.sizes[dim] for each in parts):
            return False
        splits = [self._split_along(x, dim) or Split(dim, Pattern.of(numpy.full(x.sizes[dim], last))) for x in parts]
        self._versions.run(op, Way(splits, [Split(dim, joined([each.pattern for each in splits]))]))
        return True

    def _own_range(self, split: Placement | None, dim: int) -> range | None:
        """If each rank has one stretch of that dimension."""
        if not (
            isinstance(split, Split) and split.dim == dim and split.pattern.is_fixed() and split.pattern.outer == 1
        ):
            return None
        if [owner for owner, _ in split.pattern.runs] != list(range(self._versions.ranks)):
            return None
        first = sum(map(split.pattern.size_on, range(self._versions.rank)))
        return range(first, first + split.pattern.size_on(self._versions.rank))

    def _embedding(self, op: BoundSymbol) -> bool:
        versions, (table, indices), tags = self._versions, op.args[:2], placed_like(op)
        if not (own := self._own_range(split := versions.placement_of(table), 0)):
            return False
        args = versions.get(table, split, tags), versions.get(indices, WHOLE, tags), own.start, table.sizes[0]
        versions.emit(parallel.embed, args, versions.declare(op.output, PARTIAL), op.tags)
        return True

    def _embedding_backward(self, op: BoundSymbol) -> bool:
        versions, split = self._versions, self._wanted.get(op.output.name, WHOLE)
        if not (own := self._own_range(split, 0)):
            return False
        args = *(versions.get(each, WHOLE, placed_like(op)) for each in op.args[:2]), own.start, len(own), *op.args[3:]
        spare_row = Scratch(op.output.example_bytes // op.output.shape[0])
        versions.emit(parallel.embed_backward, args, versions.declare(op.output, split), op.tags | {spare_row})
        return True

    def _dropout(self, op: BoundSymbol) -> bool:
        """The mask is drawn for the whole tensor, as eager draws it."""
        versions, tags = self._versions, placed_like(op)
        (source, chance, is_training), (result, mask) = op.args, op.output
        if not isinstance(split := versions.placement_of(source), Split) or is_training is False or chance == 1:
            return False
        drawn = versions.new(result), versions.declare(mask, WHOLE)
        versions.ops.append(op.from_bsym(args=(versions.blank(source, tags), *op.args[1:]), output=drawn))
        args = versions.get(source, split, tags), versions.get(mask, split, tags), 1 / (1 - chance)
        kept = {tag for tag in op.tags if not isinstance(tag, Random)}
        versions.emit(aten.native_dropout_backward.default, args, versions.declare(result, split), kept)
        return True

    def _shared_heads(self, op: BoundSymbol) -> bool:
        """With fewer key heads than ranks, each rank picks the key head of each of its query heads."""
        versions, arguments, rule, tags = self._versions, arguments_of(op), dimensions_of(op), placed_like(op)
        query, key = arguments["query"], arguments["key"]
        if rule is None or not (split := self._split_along(query, 1)) or key.sizes[1] == 1:
            return False
        if split.pattern.resized(query.sizes[1], key.sizes[1]) is not None:
            return False
        heads = numpy.flatnonzero(split.pattern.owners() == versions.rank) * key.sizes[1] // query.sizes[1]
        is_there = key.torch_device.type != "cuda" or torch.cuda.is_available()  # A dry run's GPU need not be.
        index = torch.tensor(heads.tolist(), dtype=torch.int64, device=key.torch_device if is_there else "cpu")

        def is_shared(tensor: Tensor, factors: Any) -> bool:
            return "head" in (factors or ()) and tensor.sizes[factors.index("head")] != query.sizes[1]

        def by_query(tensor: Tensor) -> Tensor:
            return versions.new(tensor, *((each[0], len(heads), *each[2:]) for each in (tensor.sizes, tensor.shape)))

        def placement(factors: Any, otherwise: Placement) -> Placement:
            return Split(factors.index("head"), split.pattern) if "head" in (factors or ()) else otherwise

        given = iter([
            versions.emit(aten.index_select.default, (versions.get(x, WHOLE, tags), 1, index), by_query(x), tags)
            if is_shared(x, factors)
            else versions.get(x, placement(factors, WHOLE), tags)
            for x, factors in zip(tensors_of(op), rule.operands, strict=True)
        ])  # fmt: skip
        results = {
            x.name: by_query(x) if is_shared(x, f) else versions.declare(x, placement(f, PARTIAL if f else WHOLE))
            for x, f in zip(op.flat_proxy_outs, rule.results, strict=True)
        }
        args, kwargs = map_leaves(Tensor, lambda _: next(given), (op.args, op.kwargs))
        versions.ops.append(op.from_bsym(args=args, kwargs=kwargs, output=substitute(op.output, results)))
        for each, factors in zip(op.flat_proxy_outs, rule.results, strict=True):
            if is_shared(each, factors):
                part = results[each.name]
                shape = [versions.number(size, tags) for size in each.sizes]
                zeros = versions.emit(
                    aten.new_zeros.default, (part, shape), versions.new(each, each.sizes, each.shape), tags
                )
                versions.emit(aten.index_add.default, (zeros, 1, index, part), versions.declare(each, PARTIAL), tags)
        return True

    def _loss(self, op: BoundSymbol) -> bool:
        """Each rank computes its own classes, and the logits are never gathered."""
        versions, tags = self._versions, placed_like(op)
        recipe, hidden, weight, extras, *rest = op.args
        if not (own := self._own_range(split := versions.placement_of(weight), 1)):
            return False
        assert isinstance(split, Split)
        by_class = [Split(0, split.pattern) if each.sizes == weight.sizes[1:] else WHOLE for each in extras]
        args = (
            recipe,
            versions.get(hidden, WHOLE, tags),
            versions.get(weight, split, tags),
            [versions.get(each, placement, tags) for each, placement in zip(extras, by_class, strict=True)],
            *(versions.get(each, WHOLE, tags) if isinstance(each, Tensor) else each for each in rest),
        )
        losses, gradients = op.output
        placements = [PARTIAL, split, *(PARTIAL if each is WHOLE else each for each in by_class)]
        made = tuple(x if x is None else versions.declare(x, p) for x, p in zip(gradients, placements, strict=True))
        output = versions.declare(losses, WHOLE), made
        versions.emit(split_loss, (*args, own.start, weight.sizes[1], versions.group), output, op.tags | {Tag.EFFECT})
        return True


def _bounds(op: BoundSymbol) -> tuple[Any, Any, Any]:
    arguments = arguments_of(op)
    start, end = arguments["start"], arguments["end"]
    return 0 if start is None else start, 2**63 - 1 if end is None else end, arguments["step"]


def _are_numbers(*values: object) -> bool:
    return all(isinstance(each, int) for each in values)
