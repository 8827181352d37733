"""What a pass may know of an op beside its inputs and outputs: the tags on Thunder's bound symbols."""

from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple, TypeVar

import torch
from thunder.core.symbol import BoundSymbol

T = TypeVar("T")


class Tag(Enum):
    """A fact about an op that passes may rely on. Each member's value says what it means."""

    BACKWARD = "runs in the backward pass"
    VIEW = "its results share the storage of its first input"
    OVERWRITES = "computes its result into its first input, so it is also tagged as a view"
    EFFECT = "runs exactly once, in its place, even if its results are unused"
    ASYNC = "its result must be awaited"
    WAIT = "awaits its input"
    ACCUMULATE = "adds two gradients of one tensor"
    TRANSIENT = "its result is never saved: the backward pass recomputes it"
    EXACT = "is neither fused nor tiled: a choice depends on it, and is recomputed in the backward pass"
    CHEAP = "its result is never saved: each fused region of the backward pass that needs it computes it"
    MIXES = "mixes tokens, so each context-parallel rank runs it on all of them"
    ADAPTER = "is a matmul of a low-rank adapter, and runs in bfloat16 whatever the adapter's dtype"
    RECOMPUTED = "repeats a forward op in the backward pass"

    __hash__ = object.__hash__  # An enum's own is written in Python.


@dataclass(frozen=True)
class Call:
    """One call of a module: the module's path, and a number that tells its calls apart.

    A module that is used twice has two calls.
    """

    module: str
    index: int

    @property
    def is_entry(self) -> bool:
        """Whether the module is an entry of a list, as `layers.3` is."""
        return self.module.rpartition(".")[2].isdigit()


@dataclass(frozen=True)
class Origin:
    """The module calls that an op ran in, outermost first. A backward op has the origin of its forward op."""

    calls: tuple[Call, ...] = ()

    @property
    def module(self) -> str:
        """The path of the innermost module, or "" for an op outside all submodules."""
        return self.calls[-1].module if self.calls else ""

    @property
    def block(self) -> str:
        """The path of the op's block: the outermost module that is an entry of a list, or else the innermost of all."""
        return next((each.module for each in self.calls if each.is_entry), self.module)


@dataclass(frozen=True)
class Random:
    """The tag of a random op, which uses `generator`, or else the device's default generator."""

    device: torch.device
    generator: torch.Generator | None = None


@dataclass(frozen=True)
class GradientOf:
    """The tag of an op that computes a gradient, and runs only if one of these `outputs` has a gradient.

    `outputs` is a bit mask, in which bit i stands for output i.
    """

    outputs: int


class Part(NamedTuple):
    """One whole tensor in a collective: a weight, its gradient, or a `piece` of a custom or a float8 gather."""

    weight: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    piece: int | str | None = None


@dataclass(frozen=True)
class Payload:
    """The tag of a collective or a copy: which `weights`, or their gradients, it moves for which `block` of the model.

    The payload of an activation names no weights. A collective's payload is the same on all ranks.
    """

    weights: tuple[str, ...]
    block: str
    bytes: int
    parts: tuple[Part, ...] = ()  # Of a collective.


@dataclass(frozen=True)
class Scratch:
    """The tag with the bytes that an op needs beside its results, where they are known when the op is made."""

    bytes: int


def is_view(op: BoundSymbol) -> bool:
    """Whether the op only aliases its first input, and writes nothing to it."""
    return Tag.VIEW in op.tags and Tag.OVERWRITES not in op.tags


def tag_of(op: BoundSymbol, kind: type[T]) -> T | None:
    """The op's tag of exactly this class, or None. Subclasses do not count: a `Loop` is not found as a `Region`."""
    for tag in op.tags:
        if type(tag) is kind:
            return tag
    return None


def origin_of(op: BoundSymbol) -> Origin:
    """The module calls that the op ran in, which are none if it has no `Origin` tag."""
    return tag_of(op, Origin) or Origin()


def placed_like(op: BoundSymbol) -> set[object]:
    """The tags for a new op that serves `op`: the same pass and the same module."""
    return {origin_of(op)} | (op.tags & {Tag.BACKWARD})


def must_run(op: BoundSymbol) -> bool:
    """Whether the op must run even if its results are unused.

    That holds for a side effect, and for a random op, which advances its generator.
    """
    return Tag.EFFECT in op.tags or tag_of(op, Random) is not None
