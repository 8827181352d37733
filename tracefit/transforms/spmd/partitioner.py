"""Rewriting ops to run on local tensors: the part of each tensor that one rank, or one tile, has."""

import abc
import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from thunder.core.symbol import BoundSymbol

from tracefit.executors import grouped, sizes
from tracefit.executors.aten import operator_for
from tracefit.executors.rules.base import Trait, has, kind_of, tensors_of
from tracefit.executors.rules.sharding import has_constant_tensor
from tracefit.executors.symbols import Operator
from tracefit.ir import Names, Random, Size, Tag, Tensor, Value, is_symbol, must_run, normal, placed_like, substitute
from tracefit.transforms.spmd.placement import PARTIAL, REPLICATE, GroupEnds, Length, Placement, Shard
from tracefit.transforms.spmd.strategy import Strategy, copied_by, results_in, strategy_giving
from tracefit.trees import map_leaves

aten = torch.ops.aten
# The longest chain of ops that are run again in another placement. The input of such a chain is resharded instead.
_MOST_DEPTH = 100


class Partitioner(abc.ABC):
    """Writes the ops of one shard. A client calls `begin` and then `run` for each op of a trace, in order.

    A value may have local tensors in several placements. Those that nothing uses are left to be dropped as dead code,
    so a tensor that no op needs whole is never made whole.
    """

    def __init__(self, names: Names, given: Iterable[Any]) -> None:
        self.names, self.ops, self.tags = names, list[BoundSymbol](), set[object]()
        self.placements: dict[str, Placement] = {}  # For each value, the one in which its users should look for it.
        self._locals: dict[str, dict[Placement, Tensor]] = {}
        self._makers: dict[str, BoundSymbol] = {}
        self._symbols = {each.name: each for each in given if is_symbol(each)}
        self._numbers: dict[Size, Value] = {}
        # The new ops that stand for each given op, with its tags. The first slot comes before all.
        self._slots, self._slot_of, self._depth = [(self.ops, self.tags)], dict[str, int](), 0

    @abc.abstractmethod
    def local_length(self, shard: Shard) -> Length:
        """How much of the shard's axis this rank or tile has."""

    @abc.abstractmethod
    def local_start(self, axis: Length) -> int | Value:
        """Where this rank's or tile's range of an evenly sharded axis starts."""

    @abc.abstractmethod
    def reshard(self, tensor: Tensor, target: Placement) -> None:
        """Emit the ops that make and `declare` the local tensor of a value in a new placement."""

    @abc.abstractmethod
    def repeats(self, op: BoundSymbol, tensor: Tensor, strategy: Strategy) -> bool:
        """Whether to get `tensor` by running `op` again under this strategy, instead of resharding it."""

    def begin(self, op: BoundSymbol) -> None:
        """Go on to the next op of the given trace."""
        self._symbols.update((each.name, each) for each in op.flat_proxy_outs if is_symbol(each))
        self._makers.update((each.name, op) for each in op.flat_proxy_outs)
        self._slot_of.update((each.name, len(self._slots)) for each in op.flat_proxy_outs)
        self.ops, self.tags = [], placed_like(op)
        self._slots.append((self.ops, self.tags))

    def all_ops(self) -> list[BoundSymbol]:
        """The new ops, in their order."""
        return [op for ops, _ in self._slots for op in ops]

    @contextlib.contextmanager
    def after(self, *names: str) -> Iterator[None]:
        """In this block, new ops go right behind those that made these values, or else to the start of the trace."""
        before = self.ops, self.tags
        self.ops, self.tags = self._slots[max((self._slot_of.get(name, 0) for name in names), default=0)]
        yield
        self.ops, self.tags = before

    def run(self, op: BoundSymbol, strategy: Strategy) -> None:
        """Emit `op` on local tensors."""
        before, self.tags = self.tags, placed_like(op)
        shard = first if isinstance(first := next(iter(strategy.results), None), Shard) else None
        if shard and has(op, Trait.RESHAPE):  # As a view, since a squeeze would also drop a rank's only head.
            self.view(self.local(op.args[0], strategy.operands[0]), self.declare(op.output, shard), op.tags)
        elif shard and (source := copied_by(op, shard)) is not None:
            copy = aten.alias.default if Tag.VIEW in op.tags else aten.clone.default
            self.emit(copy, [self.local(source, shard)], self.declare(op.output, shard), op.tags)
        else:
            own = self.localized(op, strategy)
            if shard and has(op, Trait.SIZED):
                own = own.from_bsym(args=(own.args[0], [*map(self.number, own.output.sizes)], *own.args[2:]))
            self.append(own, strategy)
        self.tags = before

    def localized(self, op: BoundSymbol, strategy: Strategy) -> BoundSymbol:
        """`op` with local tensors in the place of its operands and results."""
        given = [
            self.blank(tensor, is_sized=not has(op, Trait.SIZED))
            if not at and placement is REPLICATE and has(op, Trait.METADATA_ONLY) and tensor is op.args[0]
            else self.local(tensor, placement)
            for at, (tensor, placement) in enumerate(zip(tensors_of(op), strategy.operands, strict=True))
        ]
        args, kwargs = map_leaves(Tensor, lambda _: given.pop(0), (op.args, op.kwargs))
        made = {x.name: self.declare(x, each) for x, each in zip(results_in(op), strategy.results, strict=True)}
        return op.from_bsym(args=args, kwargs=kwargs, output=substitute(op.output, made))

    def append(self, op: BoundSymbol, strategy: Strategy) -> None:
        """Add an op that has been localized."""
        has_own_rows = any(isinstance(each, GroupEnds) for each in strategy.operands)
        if has_own_rows and kind_of(op) is aten._grouped_mm and PARTIAL in strategy.results:
            self.ops.append(op.from_bsym(output=(term := self.new(op.output))))
            self.emit(grouped.zero_empty_groups, (term, tensors_of(op)[2]), op.output)
        else:
            self.ops.append(op)

    def dropout(self, op: BoundSymbol, shard: Placement) -> None:
        """Emit dropout on a shard. The mask is generated for the whole tensor, as in eager, and then sharded."""
        (source, chance, _), (result, mask) = op.args, op.output
        random_outputs = self.new(result), self.declare(mask, REPLICATE)
        self.ops.append(op.from_bsym(args=(self.blank(source), *op.args[1:]), output=random_outputs))
        args = self.local(source, shard), self.local(mask, shard), 1 / (1 - chance)
        tags = (tag for tag in op.tags if not isinstance(tag, Random))
        self.emit(aten.native_dropout_backward.default, args, self.declare(result, shard), tags)

    def placement_of(self, tensor: Tensor) -> Placement:
        """The placement in which a value's users should look for it. It is `REPLICATE` by default."""
        return self.placements.get(tensor.name, REPLICATE)

    def held(self, tensor: Tensor) -> dict[Placement, Tensor]:
        """The local tensors that exist for a value so far, by placement."""
        self.placements.setdefault(tensor.name, REPLICATE)
        return self._locals.setdefault(tensor.name, {REPLICATE: tensor})

    def made_in(self, tensor: Tensor) -> Placement:
        """The placement in which a value's op made it. That local tensor has the value's name."""
        return next(iter(self.held(tensor)))

    def local(self, tensor: Tensor, placement: Placement) -> Tensor:
        """A value's local tensor in this placement, which is made if it does not exist yet."""
        if placement in (held := self.held(tensor)):
            return held[placement]
        op = self.maker_of(tensor)
        can_repeat = op is not None and not must_run(op) and self._depth < _MOST_DEPTH
        strategy = strategy_giving(op, tensor.name, placement) if can_repeat else None
        if op is not None and strategy and PARTIAL not in strategy.results and self.repeats(op, tensor, strategy):
            self._depth += 1
            self.run(op.from_bsym(tags=op.tags | (self.tags & {Tag.BACKWARD})), strategy)
            self._depth -= 1
        elif isinstance(placement, GroupEnds):
            rows = self.number(self.local_length(Shard(0, placement.axis)).size)
            args = self.local(tensor, REPLICATE), self.local_start(placement.axis), rows
            self.emit(grouped.ends_within, args, self.declare(tensor, placement))
        else:
            self.reshard(tensor, placement)
        if self.placement_of(tensor) is PARTIAL:  # Once a partial sum is reduced, all later users take that result.
            self.placements[tensor.name] = placement
        return held[placement]

    def maker_of(self, tensor: Tensor) -> BoundSymbol | None:
        """The op that could be run again to give a value in another placement."""
        return self._makers.get(tensor.name)

    def blank(self, tensor: Tensor, is_sized: bool = True) -> Tensor:
        """A placeholder for an op that reads only the tensor's layout or, unless `is_sized`, its dtype and device.

        It is an uninitialised tensor where that can serve, or else the replicated tensor itself.
        """
        is_given = tensor.name not in self._makers and self.placement_of(tensor) is REPLICATE
        if is_given or (is_sized and not tensor.is_dense()):
            return self.local(tensor, REPLICATE)
        blank = self.new(tensor) if is_sized else self.new(tensor, (), ())
        args = [*map(self.number, blank.sizes)], memory_order(blank)
        options = {"dtype": tensor.torch_dtype, "device": tensor.torch_device}
        self.emit(aten.empty_permuted.default, args, blank, kwargs=options)
        return blank

    def declare(self, tensor: Tensor, placement: Placement) -> Tensor:
        """Register and return the proxy of a value's local tensor in a new placement, in the value's memory order."""
        held = self._locals.setdefault(tensor.name, {})
        self.placements.setdefault(tensor.name, placement)
        own = self.local_type(tensor, placement) if isinstance(placement, Shard) else tensor
        made = own.renamed(self.names.like(tensor.name) if held else self.first_name(tensor))
        held.setdefault(placement, made)
        return made

    def declare_dense(self, tensor: Tensor, placement: Placement) -> Tensor:
        """Like `declare`, but with dense strides, as a new tensor has."""
        made = self.declare(tensor, placement)
        made.strides = dense_strides(made.shape, memory_order(tensor))
        return made

    def local_type(self, tensor: Tensor, shard: Shard) -> Tensor:
        """A proxy with the sizes and strides of a tensor's shard."""
        return resized(tensor, shard, self.local_length(shard))

    def first_name(self, tensor: Tensor) -> str:
        """The name of a value's first local tensor."""
        return tensor.name

    def number(self, size: Size) -> int | Value:
        """A size as an argument of an op: an int, or the value of the trace that computes the expression."""
        if not isinstance(size, int) and size not in self._numbers:
            with self.after(*(each.name for each in size.free_symbols)):
                self.ops.append(op := sizes.evaluate(size, self._symbols, self.names.numbered("n"), self.tags))
            self._numbers[size] = op.output
        return size if isinstance(size, int) else self._numbers[size]

    def new(self, like: Tensor, sizes: Sequence[Size] | None = None, shape: Sequence[int] = ()) -> Tensor:
        """A proxy for an intermediate tensor: like another, or contiguous with these sizes."""
        name = self.names.numbered("t")
        return like.renamed(name) if sizes is None else Tensor(name, sizes, shape, like.torch_dtype, like.torch_device)

    def emit(
        self, operator: Any, args: Sequence[Any], result: Any, tags: Iterable[object] = (), kwargs: Any = None
    ) -> Any:
        """Add a call of an `Operator` or of an aten overload, and return its result."""
        operator = operator if isinstance(operator, Operator) else operator_for(operator)
        self.ops.append(operator.bind(args, result, {*self.tags, *tags}, kwargs))
        return result

    def view(self, tensor: Tensor, result: Tensor, tags: Iterable[object]) -> None:
        """Add a reshape of `tensor` to `result`."""
        self.emit(aten.view.default, (tensor, [*map(self.number, result.sizes)]), result, {*tags, Tag.VIEW})


def is_dropout(op: BoundSymbol) -> bool:
    """Whether `op` is a GPU's fused dropout, which `Partitioner.dropout` can apply to a shard."""
    is_active = kind_of(op) is aten.native_dropout and op.args[1] != 1 and op.args[2] is not False
    return is_active and not has_constant_tensor(op)


def resized(tensor: Tensor, shard: Shard, own: Length) -> Tensor:
    """A proxy like `tensor`, in its memory order, where the shard's axis has the length `own`."""
    sizes, shape, dim, whole = [*tensor.sizes], [*tensor.shape], shard.dim, max(1, shard.axis.example)
    span = tensor.strides[dim] * shape[dim] // max(1, shard.outer.example)
    inner = shard.inner(tensor) or 1  # An attention kernel may pad its log-sum-exp.
    sizes[dim] = normal(shard.outer.size * own.size * inner)
    shape[dim] = sizes[dim] if isinstance(sizes[dim], int) else max(1, shape[dim] * own.example // whole)
    strides = tuple(each * own.example // whole if 0 < span <= each else each for each in tensor.strides)
    strides = dense_strides(shape, memory_order(tensor)) if tensor.is_dense() else strides
    return Tensor(tensor.name, sizes, shape, tensor.torch_dtype, tensor.torch_device, strides)


def memory_order(tensor: Tensor) -> list[int]:
    """A tensor's dimensions from the outermost. An expanded tensor counts as contiguous."""
    return [*range(tensor.ndim)] if tensor.is_contiguous() or 0 in tensor.strides else tensor.memory_order()


def dense_strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    """The strides of a tensor without gaps whose dimensions lie in this order."""
    return torch.empty_permuted(shape, [*order], device="meta").stride()
