"""Where the backward pass gathers weights under `Fit`: at places that do not depend on what is recomputed.

Each rank plans for its own batch, yet all must issue the same collectives. So a segment's matrices are gathered before
its first backward op, where every recompute finds them, and vectors stay gathered from the forward pass.
"""

from collections.abc import Collection, Mapping, Sequence

from thunder.core.symbol import BoundSymbol

from tracefit.ir import Tag, Tensor
from tracefit.transforms.blocks import Blocks


class GatherSchedule:
    """The backward op before which each sharded matrix is gathered again.

    `transient` has the gathered weights with their views and casts.

    `by_segment` pairs each matrix with a result of the op that it is gathered before, in the order of the backward
    pass. `pinned` has the values that must not be recomputed, because their weight would not be there.
    """

    def __init__(
        self,
        forward: Sequence[BoundSymbol],
        backward: Sequence[BoundSymbol],
        blocks: Blocks,
        weights: Mapping[str, Tensor],
        transient: Collection[str],
    ) -> None:
        gathered = {name for name in weights if name in transient}
        self.vectors = frozenset(name for name in gathered if weights[name].ndim < 2)
        matrix_of = {name: name for name in gathered - self.vectors}
        for op in (*forward, *backward):
            is_derived = Tag.VIEW in op.tags or any(each.name in transient for each in op.flat_proxy_outs)
            if is_derived and op.flat_proxy_args and (matrix := matrix_of.get(op.flat_proxy_args[0].name)):
                matrix_of |= {each.name: matrix for each in op.flat_proxy_outs}

        firsts: dict[int, str] = {}
        segment_of: dict[str, int] = {}
        self.by_segment: dict[int, dict[str, str]] = {}
        for op, segment in zip(backward, blocks.of(backward, is_backward=True), strict=True):
            if blocks.is_captured_backward(op):
                first = firsts.setdefault(segment, op.flat_proxy_outs[0].name)
                for matrix in filter(None, (matrix_of.get(each.name) for each in op.flat_proxy_args)):
                    if matrix not in segment_of:
                        segment_of[matrix] = segment
                        self.by_segment.setdefault(segment, {})[matrix] = first

        self.pinned: set[str] = set()
        for op, segment in zip(forward, blocks.of(forward, is_backward=False), strict=True):
            read = filter(None, (matrix_of.get(each.name) for each in op.flat_proxy_args))
            if any(segment_of.get(matrix, -1) < segment for matrix in read):
                self.pinned.update(each.name for each in op.flat_proxy_outs if each.name not in transient)
