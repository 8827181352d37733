"""Each value of a trace in the placements that its users need, and the ops that make them.

Every version of a value is made where the value was. So an exchange starts as early as it can, and an op that is run
again on a stretch keeps its place among the model's modules.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from tracefit.compat.trees import map_leaves
from tracefit.executors import parallel, tiles, tokens
from tracefit.executors.channels import awaited, wait
from tracefit.executors.collectives import Group
from tracefit.executors.rules.base import Trait, has, kind_of, tensors_of
from tracefit.executors.symbols import Operator
from tracefit.ir import Size, Tag, Tensor, Value, must_run, normal, ops_of, placed_like, substitute
from tracefit.mesh.placement import PARTIAL, WHOLE
from tracefit.transforms.chunks import is_loss
from tracefit.transforms.context.ways import Dealt, Ends, Placement, Way, copied_by, results_in, uniform, way_for
from tracefit.transforms.emitter import Emitter, Tags, memory_order

aten = torch.ops.aten
_MOST_DEPTH = 100  # Of a chain of ops that run again on a stretch. Before those, the stretch is cut from the whole.


class Versions(Emitter):
    """A value's `home` is the placement in which its op made it. Versions that nothing uses are dropped as dead code.

    So a tensor that no rank needs whole, such as the embeddings or a mask, is never made whole.
    """

    def __init__(self, joint: TraceCtx, group: Group) -> None:
        super().__init__(joint, group)
        self.home: dict[str, Placement] = {}
        self.dealt_by_sizes: dict[tuple[Size, ...], Dealt] = {}
        self.cut_again: set[str] = set()
        self._slots: list[tuple[list[BoundSymbol], Tags]] = [(self.ops, set())]  # One for each of the given ops.
        self._slot_of: dict[str, int] = {}
        self._versions: dict[str, dict[Placement, Tensor]] = {}
        self._makers: dict[str, BoundSymbol] = {}
        self._depth, self.reads_strides = 0, any(has(op, Trait.STRIDED) for op in ops_of(joint))

    def all_ops(self) -> list[BoundSymbol]:
        return [op for ops, _ in self._slots for op in ops]

    def note(self, op: BoundSymbol) -> None:
        super().note(op)
        self.ops = []
        self._slot_of.update((each.name, len(self._slots)) for each in op.flat_proxy_outs)
        self._slots.append((self.ops, placed_like(op)))

    @contextlib.contextmanager
    def after(self, *names: str) -> Iterator[Tags]:
        """New ops go behind those that made these values."""
        before = self.ops
        self.ops, tags = self._slots[max(self._slot_of.get(name, 0) for name in names)]
        try:
            yield tags
        finally:
            self.ops = before

    def number(self, size: Size, tags: Iterable[object] = ()) -> int | Value:
        if isinstance(size, int):
            return size
        with self.after(*(each.name for each in size.free_symbols)) as own:
            return super().number(size, own)

    def home_of(self, tensor: Tensor) -> Placement:
        """A sum that has been reduced for one user is so for all."""
        home = self.home.get(tensor.name, WHOLE)
        return next(reversed(self._versions[tensor.name])) if home is PARTIAL else home

    def move_home(self, tensor: Tensor, placement: Placement) -> None:
        self.get(tensor, placement)
        self.home[tensor.name] = placement

    def cut_from_whole(self, tensor: Tensor) -> None:
        """Its later users get a view of the whole, if that is dense, so that no rank holds its stretch twice."""
        home = self.home_of(tensor)
        if not isinstance(home, Dealt) or not (home.is_all_of(tensor) and tensor.is_contiguous()):
            return
        if any(size != 1 for size in tensor.sizes[: home.dim]):
            return
        whole, (start, count) = self.get(tensor, WHOLE), self._own_stretch(home)
        args = whole, home.dim, self.number(start), self.number(normal(start + count))
        own = self._versions[tensor.name][home] = self.declare(tensor, home)
        with self.after(tensor.name) as tags:
            self.emit(aten.slice.Tensor, args, own, tags | {Tag.VIEW})
        self.cut_again.add(whole.name)

    def has(self, tensor: Tensor, placement: Placement) -> bool:
        """Without an exchange."""
        return self.home.get(tensor.name, WHOLE) is WHOLE or placement in self._versions[tensor.name]

    def declare(self, tensor: Tensor, placement: Placement, order: list[int] | None = None) -> Tensor:
        """The proxy of a new version. It lies as the value did, or else densely in that `order`."""
        versions = self._versions.setdefault(tensor.name, {})
        self._slot_of.setdefault(tensor.name, len(self._slots) - 1)
        self.home.setdefault(tensor.name, placement)
        name = self.names.like(tensor.name) if versions else tensor.name
        sizes, shape, strides = [*tensor.sizes], [*tensor.shape], [*tensor.strides]
        if isinstance(placement, Dealt):
            dim, (length, example) = placement.dim, placement.axis
            own = tokens.own_length(length, self.rank, self.ranks)
            sizes[dim] = normal(placement.outer * own * (placement.inner(sizes) or 1))
            own = own if isinstance(own, int) else max(2, -(-example // self.ranks))
            span = strides[dim] * shape[dim] // max(1, placement.outer if isinstance(placement.outer, int) else 1)
            strides = [each * own // example if 0 < span <= each else each for each in strides]
            shape[dim] = sizes[dim] if isinstance(sizes[dim], int) else max(1, shape[dim] * own // example)
        if order is not None or (isinstance(placement, Dealt) and tensor.is_dense()):
            strides = [*torch.empty_permuted(shape, order or memory_order(tensor), device="meta").stride()]
        is_same = name == tensor.name and not isinstance(placement, Dealt) and order is None
        made = tensor if is_same else Tensor(name, sizes, shape, tensor.torch_dtype, tensor.torch_device, strides)
        versions.setdefault(placement, made)
        return made

    def run(self, op: BoundSymbol, way: Way) -> None:
        """`op` on this rank's versions."""
        if op.flat_proxy_outs and op.flat_proxy_outs[0].name not in self.home:
            self._makers.update((each.name, op) for each in results_in(op))
        source, first = copied_by(op), way.results[0] if way.results else WHOLE
        if isinstance(first, Dealt) and (source is not None or has(op, Trait.RESHAPE)):
            given = self.get(op.args[0], way.operands[0]) if source is None else self.get(source, first)
            if Tag.VIEW in op.tags or source is None:
                self.view(given, self.declare(op.output, first), op.tags)
            else:
                self.emit(aten.clone.default, [given], self.declare(op.output, first), op.tags)
            return
        op = self.on_versions(op, way)
        if isinstance(first, Dealt) and has(op, Trait.SIZED):
            op = op.from_bsym(args=(op.args[0], [*map(self.number, op.output.sizes)], *op.args[2:]))
        if Tag.ASYNC in op.tags:
            self.ops.append(op.from_bsym(output=(pending := Value(self.names.numbered("pending"), "pending"))))
            op = wait.bind([pending], op.output, op.tags - {Tag.ASYNC})
        self.ops.append(op)

    def on_versions(self, op: BoundSymbol, way: Way) -> BoundSymbol:
        pairs, given = [*zip(tensors_of(op), way.operands, strict=True)], list[Tensor]()
        for tensor, placement in pairs:
            if placement is Ends.ENDS:
                given.append(self._own_ends(tensor, next(x for _, x in pairs if isinstance(x, Dealt)), op))
            elif not given and placement is WHOLE and has(op, Trait.BLIND) and tensor is op.args[0]:
                given.append(self.blank(tensor, placed_like(op), is_sized=not has(op, Trait.SIZED)))
            else:
                given.append(self.get(tensor, placement))
        args, kwargs = map_leaves(Tensor, lambda _: given.pop(0), (op.args, op.kwargs))
        made = {x.name: self.declare(x, each) for x, each in zip(results_in(op), way.results, strict=True)}
        return op.from_bsym(args=args, kwargs=kwargs, output=substitute(op.output, made))

    def blank(self, tensor: Tensor, tags: Tags, is_sized: bool = True) -> Tensor:
        """For an op that reads only its layout or, unless it `is_sized`, its dtype and device."""
        if tensor.name not in self._makers or (is_sized and not tensor.is_dense()):
            return self.get(tensor, WHOLE)
        return self.empty_like(tensor if is_sized else self.new(tensor, (), ()), tags)

    def get(self, tensor: Tensor, placement: Placement) -> Tensor:
        versions = self._versions.setdefault(tensor.name, {WHOLE: tensor})
        self.home.setdefault(tensor.name, WHOLE)
        self._slot_of.setdefault(tensor.name, 0)
        if placement not in versions:
            with self.after(tensor.name) as tags:
                if (found := self._way_again(tensor, placement)) is None:
                    self._convert(tensor, placement, tags)
                else:
                    self._depth += 1
                    self.run(*found)
                    self._depth -= 1
        return versions[placement]

    def _way_again(self, tensor: Tensor, placement: Placement) -> tuple[BoundSymbol, Way] | None:
        """A whole tensor's op runs again on a stretch. Keys that are repeated for their group travel before that."""
        op, home = self._makers.get(tensor.name), self.home[tensor.name]
        if op is None or must_run(op) or is_loss(op) or PARTIAL in (home, placement) or self._depth > _MOST_DEPTH:
            return None
        if home is not WHOLE:
            is_copy = len(tensors_of(op)) == 1 and (Tag.VIEW in op.tags or kind_of(op) is aten.clone)
            is_strided = self.reads_strides and Tag.VIEW in op.tags and placement is WHOLE
            if not (is_copy and (is_strided or op.args[0].example_bytes <= tensor.example_bytes)):
                return None
        if not isinstance(placement, Dealt):
            return op, uniform(op, WHOLE)
        way = way_for(op, len(tensors_of(op)) + [x.name for x in results_in(op)].index(tensor.name), placement)
        return None if way is None or PARTIAL in way.results else (op, way)

    def _convert(self, tensor: Tensor, target: Placement, tags: Tags) -> None:
        versions = self._versions[tensor.name]
        source = WHOLE if WHOLE in versions else next(iter(versions))
        if isinstance(source, Dealt) and (target is PARTIAL or getattr(target, "dim", None) == source.dim):
            source = WHOLE
        given = self.get(tensor, source)
        is_sum = source is PARTIAL and target is WHOLE
        result = self.declare(tensor, target, [*range(tensor.ndim)] if is_sum else memory_order(tensor))
        order, places = memory_order(tensor), [self.place(tensor, each) for each in (source, target)]
        if target is PARTIAL:
            self.emit(aten.div.Tensor, (given, self.ranks), result, tags)
        elif source is WHOLE:
            self.emit(tokens.own_tokens, (given, order, places[1], self.rank, self.ranks), result, tags)
        elif is_sum:
            self.exchange(parallel.all_reduce_sum, [given], result, tags)
        else:
            kind = tokens.all_gather if target is WHOLE else tokens.all_to_all
            self.exchange(tokens.reduce_scatter if source is PARTIAL else kind, (given, order, *places), result, tags)

    def exchange(self, operator: Operator, args: Sequence[Any], result: Tensor, tags: Tags) -> None:
        self.ops += awaited(operator, (*args, self.group), result, self.names, tags, None)

    def place(self, tensor: Tensor, placement: Placement) -> tuple[int | Value, ...] | None:
        if not isinstance(placement, Dealt):
            return None
        inner = placement.inner(tensor.sizes)
        assert inner is not None
        return placement.dim, *map(self.number, (placement.outer, placement.axis.size, inner))

    def _own_stretch(self, dealt: Dealt) -> tuple[Size, Size]:
        """Its start and its length."""
        *earlier, own = (tokens.own_length(dealt.axis.size, rank, self.ranks) for rank in range(self.rank + 1))
        return normal(sum(earlier)), own

    def _own_ends(self, ends: Tensor, rows: Dealt, user: BoundSymbol) -> Tensor:
        args = self.get(ends, WHOLE), *map(self.number, self._own_stretch(rows))
        result: Tensor = self.emit(tiles.ends_within, args, self.new(ends), placed_like(user))
        return result
