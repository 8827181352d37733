"""Each value of a captured trace in the placements that its users need, and the ops that make them."""

import math
from collections.abc import Sequence

import torch
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from tracefit.compat.trees import map_leaves
from tracefit.executors import parallel
from tracefit.executors.channels import awaited
from tracefit.executors.collectives import Group
from tracefit.executors.rules.base import Trait, has, kind_of, tensors_of
from tracefit.ir import Tag, Tensor, map_proxies, must_run, normal, placed_like
from tracefit.mesh.placement import PARTIAL, WHOLE, Pattern, Placement, Split, overlaid
from tracefit.transforms.emitter import Emitter, Tags, memory_order
from tracefit.transforms.parallel.ways import Way, way_to

aten = torch.ops.aten
_ALIGNMENT = 16


def part_of(tensor: Tensor, placement: Placement, rank: int, name: str) -> Tensor:
    if not isinstance(placement, Split):
        return tensor if name == tensor.name else tensor.renamed(name)
    dim, share, period = placement.dim, placement.pattern.share(rank), placement.pattern.period
    own, shape = list(tensor.sizes), list(tensor.shape)
    own[dim], shape[dim] = placement.pattern.size_on(rank), shape[dim] * share // period
    strides = [step * share // period if step > tensor.strides[dim] > 0 else step for step in tensor.strides]
    return Tensor(name, own, shape, tensor.torch_dtype, tensor.torch_device, strides)


def is_cheap_to_repeat(op: BoundSymbol) -> bool:
    is_cheap = Tag.VIEW in op.tags or kind_of(op) is aten._to_copy or has(op, Trait.BLIND)
    return is_cheap and len(tensors_of(op)) == 1 and not must_run(op)


class Versions(Emitter):
    """A value's first version keeps its name. Versions that nothing uses are dropped with the dead code."""

    def __init__(self, joint: TraceCtx, group: Group) -> None:
        super().__init__(joint, group)
        self.placed: dict[str, Placement] = {}  # Where its users should look for it.
        self._versions: dict[str, dict[Placement, Tensor]] = {}
        self._repeatable: dict[str, BoundSymbol] = {}

    def placement_of(self, tensor: Tensor) -> Placement:
        """A sum that has been reduced for one user is whole for all."""
        placement = self.placed.get(tensor.name, WHOLE)
        return WHOLE if placement is PARTIAL and WHOLE in self._versions[tensor.name] else placement

    def declare(self, tensor: Tensor, placement: Placement) -> Tensor:
        """The proxy of a new version."""
        versions = self._versions.setdefault(tensor.name, {})
        self.placed.setdefault(tensor.name, placement)
        part = part_of(tensor, placement, self.rank, self.names.like(tensor.name) if versions else tensor.name)
        versions.setdefault(placement, part)
        return part

    def note(self, op: BoundSymbol) -> None:
        super().note(op)
        if is_cheap_to_repeat(op):
            self._repeatable.update((each.name, op) for each in op.flat_proxy_outs)

    def run(self, op: BoundSymbol, way: Way) -> None:
        """`op` on this rank's parts."""
        tags, pairs = placed_like(op), list(zip(tensors_of(op), way.operands, strict=True))
        is_blind = has(op, Trait.BLIND) and pairs and pairs[0][1] is WHOLE
        given = iter(
            [self.blank(x, tags) if is_blind and not at else self.get(x, p, tags) for at, (x, p) in enumerate(pairs)]
        )
        args, kwargs = map_leaves(Tensor, lambda _: next(given), (op.args, op.kwargs))
        placements = iter(way.results)
        output = map_proxies(
            lambda x: self.declare(x, p) if (p := next(placements)) and isinstance(x, Tensor) else x, op.output
        )
        first = way.results[0] if way.results else WHOLE
        if isinstance(first, Split) and has(op, Trait.RESHAPE):  # A squeeze could take a rank's only head for a blank.
            self.view(args[0], output, op.tags)
            return
        if isinstance(first, Split) and has(op, Trait.SIZED):
            shape = list(args[1])
            shape[first.dim] = self.number(output.sizes[first.dim], tags)
            args = args[0], shape, *args[2:]
        if first is PARTIAL and kind_of(op) in (aten.addmm, aten.baddbmm) and self.rank:
            kwargs |= {"beta": 0}  # The first rank adds the bias.
        placed = op.from_bsym(args=args, kwargs=kwargs, output=output)
        if kind_of(op) is aten._grouped_mm:
            self._run_aligned(placed, way)
        else:
            self.ops.append(placed)

    def _run_aligned(self, op: BoundSymbol, way: Way) -> None:
        """The kernel refuses rows that are no multiple of 16 bytes, so a part of another width is padded with zeros."""
        pairs, tags = list(zip(op.args[:2], way.operands, strict=False)), placed_like(op)
        widths = [x.sizes[placement.dim] for x, placement in pairs if isinstance(placement, Split)]
        if not widths or not (extra := -widths[0] % (_ALIGNMENT // op.args[0].torch_dtype.itemsize)):
            self.ops.append(op)
            return
        padded = (self._padded(x, p.dim, extra, tags) if isinstance(p, Split) else x for x, p in pairs)
        op, result = op.from_bsym(args=(*padded, *op.args[2:])), op.output
        if not isinstance(split := way.results[0], Split):
            self.ops.append(op)
            return
        self.ops.append(op.from_bsym(output=(wide := self._widened(result, split.dim, extra))))
        self.emit(aten.constant_pad_nd.default, (wide, _padding(wide, split.dim, -extra)), result, tags)

    def _padded(self, tensor: Tensor, dim: int, extra: int, tags: Tags) -> Tensor:
        order = memory_order(tensor)
        dense, at = self._permuted(tensor, order, tags), order.index(dim)
        wide = self._widened(dense, at, extra)
        self.emit(aten.constant_pad_nd.default, (dense, _padding(dense, at, extra)), wide, tags)
        return self._permuted(wide, [*map(order.index, sorted(order))], tags)

    def _widened(self, tensor: Tensor, dim: int, extra: int) -> Tensor:
        sizes, shape = ([*each[:dim], each[dim] + extra, *each[dim + 1 :]] for each in (tensor.sizes, tensor.shape))
        return self.new(tensor, sizes, shape)

    def get(self, tensor: Tensor, placement: Placement, tags: Tags) -> Tensor:
        """A view is taken anew from its base, so that all views of a tensor share one collective."""
        versions = self._versions.setdefault(tensor.name, {WHOLE: tensor})
        self.placed.setdefault(tensor.name, WHOLE)
        if placement not in versions:
            op = self._repeatable.get(tensor.name)
            if op is not None and (way := way_to(op, tensor.name, placement)):
                self.run(op.from_bsym(tags=op.tags | (tags & {Tag.BACKWARD})), way)
            else:
                self._convert(tensor, placement, tags)
        return versions[placement]

    def blank(self, tensor: Tensor, tags: Tags) -> Tensor:
        """A whole tensor of its layout, without its values."""
        return self.get(tensor, WHOLE, tags) if self.placement_of(tensor) is WHOLE else self.empty_like(tensor, tags)

    def _convert(self, tensor: Tensor, target: Placement, tags: Tags) -> None:
        versions = self._versions[tensor.name]
        source = WHOLE if WHOLE in versions else next(iter(versions))
        if source is not WHOLE and target is not WHOLE and not _are_comparable(source, target):
            source = WHOLE
        given = self.get(tensor, source, tags)
        result = self.declare(tensor, target)
        if target is PARTIAL:  # The first rank stands for it.
            self.emit(aten.zeros_like.default if self.rank else aten.clone.default, [given], result, tags)
            return
        # Collectives see a tensor in the order of its memory, which the result then has too.
        order = memory_order(tensor)
        is_permuted = order != sorted(order)
        ordered = self._permuted(given, order, tags) if is_permuted else given
        dense = [[each[dim] for dim in order] for each in (result.sizes, result.shape)]
        made = self.new(result, *dense) if is_permuted else result
        if source is PARTIAL:
            self.ops += awaited(parallel.all_reduce_sum, (ordered, self.group), made, self.names, tags, None)
        else:
            self._move(ordered, made, source, target, order, tags)
        if is_permuted:
            self.emit(aten.permute.default, (made, [*map(order.index, sorted(order))]), result, tags | {Tag.VIEW})

    def _move(
        self, given: Tensor, result: Tensor, source: Placement, target: Placement, order: list[int], tags: Tags
    ) -> None:
        split = source if isinstance(source, Split) else target
        assert isinstance(split, Split)
        runs: Sequence[tuple[int | None, int | None, int]]
        if isinstance(source, Split) and isinstance(target, Split):
            outer, inner, runs = overlaid(source.pattern, target.pattern)
            units = Pattern((), outer, inner)
        else:
            units = split.pattern
            runs = [(owner, None, n) if split is source else (None, owner, n) for owner, n in units.runs]
        move = parallel.Move(self.names.numbered("move"), runs, self.rank)
        dim = order.index(split.dim)
        before = normal(math.prod(given.sizes[:dim]) * units.outer)
        after = normal(units.inner * math.prod(given.sizes[dim + 1 :]))

        def flat(tensor: Tensor, own: Sequence[tuple[int | None, int]]) -> Tensor:
            length = sum(count for _, count in own)
            return self.new(tensor, (before, length, after), (math.prod(tensor.shape) // max(1, length), length, 1))

        held, needed = flat(given, move.held), flat(result, move.needed)
        self.view(given, held, tags)
        if source is WHOLE:
            self.emit(parallel.own_part, (held, move), needed, tags)
        else:
            self.ops += awaited(parallel.redistribute, (held, move, self.group), needed, self.names, tags, None)
        self.view(needed, result, tags)

    def _permuted(self, tensor: Tensor, order: list[int], tags: Tags) -> Tensor:
        sizes, shape, strides = ([each[dim] for dim in order] for each in (tensor.sizes, tensor.shape, tensor.strides))
        result = Tensor(self.names.numbered("t"), sizes, shape, tensor.torch_dtype, tensor.torch_device, strides)
        return self.emit(aten.permute.default, (tensor, order), result, tags | {Tag.VIEW})


def _padding(tensor: Tensor, dim: int, extra: int) -> list[int]:
    return [0, 0] * (tensor.ndim - 1 - dim) + [0, extra]


def _are_comparable(source: Placement, target: Placement) -> bool:
    """Whether features can go straight from one to the other."""
    if not (isinstance(source, Split) and isinstance(target, Split)):
        return False
    return source.dim == target.dim and source.pattern.is_fixed() and target.pattern.is_fixed()
