"""Gathering a weight in float8, if float8 matmuls are all that use it."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from thunder.core.symbol import BoundSymbol

from tracefit.executors import float8
from tracefit.executors.aten import operator_for
from tracefit.executors.collectives import Group
from tracefit.ir import Names, Part, Tag, Tensor
from tracefit.transforms.graph import Graph

# The pieces that the ranks send. With one scale for the tensor, each rank first sends that of its shard.
ROW_SCALES, SHARD_SCALES, VALUES = "row scales", "shard scales", "values"


class Float8Cast(NamedTuple):
    """The two ops that cast a whole weight to float8."""

    scaling: BoundSymbol
    casting: BoundSymbol


def cast_of(weight: Tensor, graph: Graph) -> Float8Cast | None:
    """The weight's cast to float8, if nothing else reads the weight."""
    users = graph.users(weight)
    is_cast = [op.sym for op in users] == [float8.float8_scale.symbol, float8.to_float8.symbol]
    return Float8Cast(*users) if is_cast else None


def gathered_in_float8(
    shard: Tensor,
    cast: Float8Cast,
    name: str,
    group: Group | None,
    all_gather: Callable[[Tensor, Tensor, str, set[object]], Iterator[BoundSymbol]],
    names: Names,
    tags: set[object],
) -> Iterator[BoundSymbol]:
    """Cast this rank's shard, and gather the values and their scale, which are as if the whole had been cast.

    The values get this `name`. The scales are small, and stay from the forward pass.
    """
    scale, is_rowwise, kept = cast.scaling.output, cast.scaling.kwargs["is_rowwise"], tags - {Tag.TRANSIENT}
    values = cast.casting.output.renamed(name)
    if group is None:
        yield cast.scaling.from_bsym(args=(shard, None), tags=kept)
        yield cast.casting.from_bsym(args=(shard, scale, None), output=values, tags=tags)
        return
    own = scale.changed(names.like(f"{shard.name}_scale"), rows=shard.shape[0] if is_rowwise else None)
    yield cast.scaling.from_bsym(args=(shard, None), output=own, tags=kept)
    if is_rowwise:
        yield from all_gather(own, scale, ROW_SCALES, kept)
    else:
        each = scale.changed(names.like(f"{values.name}_scales"), rows=group.size)
        yield from all_gather(own, each, SHARD_SCALES, kept)
        yield operator_for(torch.ops.aten.amin.default).bind((each, [0], True), scale, kept)
    narrow = shard.changed(names.like(f"{shard.name}_float8"), dtype=values.torch_dtype)
    yield cast.casting.from_bsym(args=(shard, own if is_rowwise else scale, None), output=narrow, tags=tags)
    yield from all_gather(narrow, values, VALUES, tags)


def float8_piece(shard: torch.Tensor, part: Part) -> torch.Tensor:
    """What a rank sends of its shard, with scales by rows, when it only joins the gather of other ranks."""
    scale = float8.scale_of(shard, None, is_rowwise=True, dtype=float8.E4M3)
    return scale if part.piece == ROW_SCALES else float8.cast(shard, scale, None, dtype=float8.E4M3)
