"""The body of a loop over tiles, written by the SPMD partitioner: to reshard an input is to take a tile of it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import sympy
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from tracefit.executors import tiles
from tracefit.executors.rules.base import Trait, has
from tracefit.ir import Names, Tensor, Value, make_trace, placed_like
from tracefit.transforms.spmd.partitioner import Partitioner, dense_strides
from tracefit.transforms.spmd.placement import PARTIAL, REPLICATE, Length, Placement, Shard
from tracefit.transforms.spmd.strategy import Strategy
from tracefit.transforms.tiles.groups import Group
from tracefit.transforms.tiles.strategies import suits_tiles

_ROWS = Value(tiles.ROWS, "symbol", sympy.Symbol(tiles.ROWS, integer=True, positive=True))
_START, _RESULTS = Value("start", "number"), Value("results", "list")
OWN_ARGUMENTS = _RESULTS, _START, _ROWS


class Body(Partitioner):
    """The partitioner that writes the trace of one of a group's `count` tiles.

    `cheap` gives the op outside the loop that makes a tensor, if that op is worth repeating inside the loop.
    """

    def __init__(
        self,
        group: Group,
        count: int,
        names: Names,
        symbols: Mapping[str, Value],
        weights: Collection[str],
        cheap: Callable[[Tensor], BoundSymbol | None],
    ) -> None:
        super().__init__(names, [*symbols.values(), _ROWS])
        self._group, self._weights, self._cheap = group, weights, cheap
        self._rows = Length(_ROWS.expression, max(2, tiles.rows_for(group.axis.example, count)))
        self._is_for_attention = has(group.members[0][0], Trait.ATTENTION)

    def trace(self, outputs: Sequence[Tensor]) -> TraceCtx:
        """The tile's trace. After its `OWN_ARGUMENTS` it takes the loop's inputs."""
        index, last = {each.name: at for at, each in enumerate(outputs)}, []
        self.number(self._group.axis.size)
        for op, strategy in self._group.members:
            self.begin(op)
            self.run(op, strategy)
            for each, placement in zip(op.flat_proxy_outs, strategy.results, strict=True):
                args = self.local(each, placement), _RESULTS, index.get(each.name)
                if each.name in index and isinstance(placement, Shard):
                    place = *self._place(placement), each.memory_order()
                    last.append(tiles.put.bind((*args, *place), None, placed_like(op)))
                elif each.name in index:
                    self.emit(tiles.add if placement is PARTIAL else tiles.keep, args, None)
        ops = [*self.all_ops(), *last]
        return make_trace("tile", "tracefit's run_in_tiles", [*OWN_ARGUMENTS, *self._inputs_of(ops)], ops, ())

    def local_length(self, shard: Shard) -> Length:
        """The tile's count of rows."""
        return self._rows

    def local_start(self, axis: Length) -> Value:
        """The tile's first row."""
        return _START

    def first_name(self, tensor: Tensor) -> str:
        """A new name for a value's tile.

        The whole tensor keeps its name, and is available if made outside the loop.
        """
        if tensor.name not in self._group.made:
            self.held(tensor)[REPLICATE] = tensor
        return self.names.like(f"{tensor.name}_tile")

    def maker_of(self, tensor: Tensor) -> BoundSymbol | None:
        """The op that makes `tensor`, if it is outside the loop and is cheap to repeat inside it."""
        return None if tensor.name in self._group.made else self._cheap(tensor)

    def repeats(self, op: BoundSymbol, tensor: Tensor, strategy: Strategy) -> bool:
        """Whether to repeat an op from outside the loop, which is done if it too would read only a tile."""
        return suits_tiles(op, strategy, self._weights) and any(isinstance(x, Shard) for x in strategy.operands)

    def reshard(self, tensor: Tensor, target: Placement) -> None:
        """Take an input's tile. These ops stand together at the start, where they divide no fused region."""
        assert isinstance(target, Shard)
        tags, order, place = self.tags, tensor.memory_order(), self._place(target)
        # Attention takes any strides, but not for its log-sum-exp: CUDA's flash kernel reads that as contiguous.
        takes_strides = self._is_for_attention and tensor.ndim == 4 and tensor.shape[-1] > 1
        tile = self.declare(tensor, target)
        with self.after():
            if target.outer.example == 1 and (takes_strides or _tile_is_contiguous(tensor, target.dim)):
                tile.strides = tensor.strides
                self.emit(tiles.view, (tensor, *place), tile, tags)
            else:
                tile.strides = dense_strides(tile.shape, order)
                self.emit(tiles.copy, (tensor, *place, order), tile, tags)

    def _place(self, shard: Shard) -> tuple[Any, ...]:
        return shard.dim, self.number(shard.outer.size), self.number(shard.axis.size), _START, _ROWS

    def _inputs_of(self, ops: Sequence[BoundSymbol]) -> list[Any]:
        """The values that these ops read and do not make, with the symbols in their sizes."""
        values = [each for op in ops for each in (*op.flat_proxy_args, *op.flat_proxy_outs)]
        sizes = [size for x in values for size in (x.sizes if isinstance(x, Tensor) else [x.expression])]
        symbols = sorted({each.name for size in sizes for each in getattr(size, "free_symbols", ())})
        inputs = {each.name: each for each in (*values, *(self._symbols[x] for x in symbols if x in self._symbols))}
        made = {each.name for each in (*OWN_ARGUMENTS, *(x for op in ops for x in op.flat_proxy_outs))}
        return [each for name, each in inputs.items() if name not in made]


def _tile_is_contiguous(tensor: Tensor, dim: int) -> bool:
    """Whether a range of `dim` is one block of memory. A broadcast tensor counts, since a copy would be larger."""
    if any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.strides, strict=True)):
        return True
    return tensor.strides[dim] * tensor.shape[dim] * tensor.torch_dtype.itemsize == tensor.example_bytes
