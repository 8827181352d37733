"""Regions: ops that hold a sub-trace, as a fused kernel or a loop over tiles does."""

import functools
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from tracefit.compat.bound import map_proxies
from tracefit.ir.proxies import Size, Tensor, Value
from tracefit.ir.tags import tag_of


@dataclass(frozen=True, eq=False)
class Region:
    """The tag of an op that does the work of `ops`. Its arguments are the `symbols`, and then the `inputs`.

    Only the `outputs` leave it, so other regions may define the same names inside. Each pair in `overwrites` has the
    position of an output, and that of the input whose storage it is written to.
    """

    symbols: Sequence[Value]
    inputs: Sequence[Tensor]
    ops: Sequence[BoundSymbol]
    outputs: Sequence[Tensor]
    overwrites: tuple[tuple[int, int], ...] = ()

    @functools.cached_property
    def signature(self) -> Hashable:
        """A key that is equal for regions that differ only in their names, as a model's repeated blocks do."""
        tensors = [*self.inputs, *(each for op in self.ops for each in op.flat_proxy_outs)]
        places = {each.name: {"tensor": at} for at, each in enumerate(tensors)}
        calls = [(op.sym.name, op.args, op.kwargs) for op in self.ops], list(self.outputs)
        return (
            repr(map_proxies(lambda each: places.get(each.name) or {"size": each.expression}, calls)),
            self.overwrites,
            *((each.sizes, each.strides, each.torch_dtype, each.torch_device) for each in tensors),
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class Loop(Region):
    """A region that runs its `body` on each of about `count` tiles of an axis of this `length`.

    Its `ops` are the ops on whole tensors that it replaces. The outputs at the positions `sums` add up over the tiles.
    """

    body: TraceCtx
    length: Size
    count: int
    sums: tuple[int, ...]


def unfused(ops: Iterable[BoundSymbol]) -> list[BoundSymbol]:
    """The ops, with each fused region or loop replaced by the ops that it holds."""
    return [each for op in ops for each in getattr(tag_of(op, Region) or tag_of(op, Loop), "ops", [op])]


def loops_in(ops: Iterable[BoundSymbol]) -> list[Loop]:
    """The `Loop` tags of the ops that are loops over tiles."""
    return [loop for op in ops if (loop := tag_of(op, Loop))]
