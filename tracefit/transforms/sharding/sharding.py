"""What the FSDP passes know of a trace's arguments and of the ranks."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from thunder.core.symbol import BoundSymbol

from tracefit.executors import collectives
from tracefit.executors.coding import Coding
from tracefit.executors.collectives import Link
from tracefit.executors.symbols import Operator
from tracefit.ir import Cargo, Names, Tensor, Value


@dataclass(frozen=True)
class Held:
    """How this rank holds a parameter."""

    name: str
    rows: int | None  # None if it has all of them.
    dtype: torch.dtype
    coding: Coding | None = None


@dataclass(frozen=True)
class Links:
    """The ranks that share a weight's rows, those that hold the same rows, and all of both."""

    shards: Link
    replicas: Link | None
    everyone: Link
    dims: tuple[int, ...]  # Of the mesh.


@dataclass(frozen=True)
class Sharding:
    """`held` is keyed by trace argument. Without `links` there is one rank, which only casts and encodes."""

    held: Mapping[str, Held]
    links: Links | None
    reshard_after_forward: bool
    reduce_dtype: torch.dtype | None


def awaited(
    collective: Operator, args: Sequence[Any], result: Tensor, names: Names, tags: set[object], cargo: Cargo
) -> Iterator[BoundSymbol]:
    pending = Value(names.like(f"{result.name}_pending"), "pending")
    yield collective.bind(args, pending, tags | {cargo})
    yield collectives.wait.bind([pending], result, tags)
