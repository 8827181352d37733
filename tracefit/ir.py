"""What tracefit's traces are made of: Thunder proxies that know symbolic sizes, and tags on Thunder's bound symbols.

Traces are functional and in single-assignment form. A pass may rely on an op's inputs and outputs, and on its tags.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, TypeAlias, TypeVar

import sympy
import torch
from thunder.core import prims
from thunder.core.codeutils import SigInfo
from thunder.core.proxies import Proxy, TensorProxy
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx, TraceProvenance

from tracefit.compat.bound import proxies_in as proxies_in
from tracefit.compat.proxies import thunder_device, thunder_dtype, unregistered_name

Size: TypeAlias = int | sympy.Expr
T = TypeVar("T")


def normal(size: Any) -> Size:
    """One form for equal sizes."""
    return size if isinstance(size, int) else int(size) if size.is_Integer else sympy.expand(size)


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


class Tensor(TensorProxy):
    """`sizes` may be expressions. Thunder's own `shape`, and `strides`, are those of the captured call."""

    def __init__(
        self,
        name: str,
        sizes: Sequence[Size],
        example: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
        strides: Sequence[int] | None = None,
    ) -> None:
        with unregistered_name():
            super().__init__(name, shape=tuple(example), dtype=thunder_dtype(dtype), device=thunder_device(device))
        self.sizes = tuple(sizes)
        self.torch_dtype = dtype
        self.torch_device = device
        self.strides = contiguous_strides(example) if strides is None else tuple(strides)

    def renamed(self, name: str) -> "Tensor":
        return Tensor(name, self.sizes, self.shape, self.torch_dtype, self.torch_device, self.strides)

    def changed(
        self,
        name: str,
        *,
        rows: int | None = None,
        dtype: torch.dtype | None = None,
        device: torch.device | None = None,
    ) -> "Tensor":
        """A contiguous tensor like this one of fixed sizes."""
        shape = self.shape if rows is None else (rows, *self.shape[1:])
        return Tensor(name, shape, shape, dtype or self.torch_dtype, device or self.torch_device)

    @property
    def example_bytes(self) -> int:
        return math.prod(self.shape) * self.torch_dtype.itemsize

    def is_contiguous(self) -> bool:
        dims = zip(self.shape, self.strides, contiguous_strides(self.shape), strict=True)
        return all(size == 1 or stride == usual for size, stride, usual in dims)

    def is_matrix(self) -> bool:
        """Whether BLAS can read it as it lies."""
        return 1 in self.strides[-2:] and 0 not in self.strides[-2:]

    def type_string(self) -> str:
        return f"{self.torch_device} {str(self.torch_dtype).removeprefix('torch.')}{list(self.sizes)}"


class Value(Proxy):
    """Anything else that flows through a trace: a size, a generator's state, a collective in flight."""

    def __init__(self, name: str, kind: str) -> None:
        with unregistered_name():
            super().__init__(name)
        self.kind = kind

    def renamed(self, name: str) -> "Value":
        return Value(name, self.kind)

    def type_string(self) -> str:
        return self.kind


class Tag(Enum):
    BACKWARD = "runs in the backward pass"
    VIEW = "its results share the storage of its first input"
    OVERWRITES = "computes its result into its first input, so it is also tagged as a view"
    EFFECT = "runs exactly once, in its place, even if its results are unused"
    ASYNC = "its result must be awaited"
    WAIT = "awaits its input"
    ACCUMULATE = "adds two gradients of one tensor"
    TRANSIENT = "its result is never saved: the backward pass makes it again"
    EXACT = "is not fused: a choice depends on it, and is made again in the backward pass"
    RECOMPUTED = "repeats a forward op in the backward pass"


@dataclass(frozen=True)
class Call:
    """One call of a module. A module that is used twice has two."""

    module: str
    index: int

    @property
    def is_entry(self) -> bool:
        return self.module.rpartition(".")[2].isdigit()


@dataclass(frozen=True)
class Origin:
    """The module calls that an op ran in, outermost first. A backward op has the origin of its forward op."""

    calls: tuple[Call, ...] = ()

    @property
    def module(self) -> str:
        return self.calls[-1].module if self.calls else ""

    @property
    def block(self) -> str:
        """The outermost module that is an entry of a list, or else the innermost of all."""
        return next((each.module for each in self.calls if each.is_entry), self.module)


@dataclass(frozen=True)
class Random:
    """The op draws from `generator`, or from the device's default one."""

    device: torch.device
    generator: torch.Generator | None = None


@dataclass(frozen=True)
class Reach:
    """The op computes a gradient, and runs only if one of these outputs has one. Bit i stands for output i."""

    outputs: int


@dataclass(frozen=True)
class Cargo:
    """The op moves these weights, or their gradients, for this block of the model. An activation's names none.

    A collective's is the same on all ranks.
    """

    weights: tuple[str, ...]
    block: str
    bytes: int


@dataclass(frozen=True)
class Scratch:
    """The bytes that the op needs beside its results, where that is known when it is made."""

    bytes: int


@dataclass(frozen=True, eq=False)
class Fused:
    """The op does the work of these, and may keep all their results while it runs."""

    ops: Sequence[BoundSymbol]


def unfused(ops: Iterable[BoundSymbol]) -> list[BoundSymbol]:
    return [each for op in ops for each in (tag_of(op, Fused) or Fused([op])).ops]


def is_view(op: BoundSymbol) -> bool:
    return Tag.VIEW in op.tags and Tag.OVERWRITES not in op.tags


def tag_of(op: BoundSymbol, kind: type[T]) -> T | None:
    return next((tag for tag in op.tags if isinstance(tag, kind)), None)


def origin_of(op: BoundSymbol) -> Origin:
    return tag_of(op, Origin) or Origin()


def placed_like(op: BoundSymbol) -> set[object]:
    """The tags for a new op that serves `op`: the same pass and the same module."""
    return {origin_of(op)} | (op.tags & {Tag.BACKWARD})


def must_run(op: BoundSymbol) -> bool:
    """An unused draw still moves the generator."""
    return Tag.EFFECT in op.tags or tag_of(op, Random) is not None


def map_proxies(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, Proxy):
        return function(tree)
    if isinstance(tree, tuple):
        return tuple(map_proxies(function, item) for item in tree)
    if isinstance(tree, list):
        return [map_proxies(function, item) for item in tree]
    if isinstance(tree, dict):
        return {key: map_proxies(function, item) for key, item in tree.items()}
    return tree


def substitute(tree: Any, new: Mapping[str, Any]) -> Any:
    return map_proxies(lambda proxy: new.get(proxy.name, proxy), tree)


def with_inputs(op: BoundSymbol, new: Mapping[str, Proxy]) -> BoundSymbol:
    if not any(proxy.name in new for proxy in op.flat_proxy_args):
        return op
    return op.from_bsym(args=substitute(op.args, new), kwargs=substitute(op.kwargs, new))


def producers(ops: Iterable[BoundSymbol]) -> dict[str, BoundSymbol]:
    return {proxy.name: op for op in ops for proxy in op.flat_proxy_outs}


def in_order(ops: Sequence[BoundSymbol]) -> list[BoundSymbol]:
    """Each op that stands after one of its users moves up to just before the first of them."""
    later = producers(ops)
    placed: dict[int, BoundSymbol] = {}

    def place(op: BoundSymbol) -> None:
        for proxy in op.flat_proxy_args:
            if proxy.name in later and id(later[proxy.name]) not in placed:
                place(later[proxy.name])
        placed.setdefault(id(op), op)

    for op in ops:
        place(op)
    return list(placed.values())


def needed_for(
    results: Any, ops: Sequence[BoundSymbol], keep: Callable[[BoundSymbol], bool] = must_run
) -> list[BoundSymbol]:
    """The ops that `results` depend on, with those that `keep` names, in their order."""
    live = {proxy.name for proxy in proxies_in(results)}
    kept = []
    for op in reversed(ops):
        if keep(op) or any(proxy.name in live for proxy in op.flat_proxy_outs):
            live.update(proxy.name for proxy in op.flat_proxy_args)
            kept.append(op)
    return kept[::-1]


def make_trace(name: str, provenance: str, args: Sequence[Proxy], ops: Iterable[BoundSymbol], results: Any) -> TraceCtx:
    trace = TraceCtx()
    trace.args = tuple(args)
    trace._siginfo = SigInfo.from_name_and_args(name, trace.args)
    trace.bound_symbols = [*ops, prims.python_return.bind(results, output=None)]
    trace.set_provenance(TraceProvenance(provenance))
    return trace


def rewritten(
    trace: TraceCtx,
    provenance: str,
    ops: Iterable[BoundSymbol],
    *,
    args: Sequence[Proxy] | None = None,
    results: Any = None,
) -> TraceCtx:
    """`trace` with other ops and, where given, other arguments or results."""
    return make_trace(
        trace.siginfo().name,
        provenance,
        trace.args if args is None else args,
        ops,
        results_of(trace) if results is None else results,
    )


def ops_of(trace: TraceCtx) -> list[BoundSymbol]:
    return trace.bound_symbols[:-1]


def results_of(trace: TraceCtx) -> Any:
    return trace.bound_symbols[-1].args[0]


class Names:
    """Hands out names that no proxy or constant of `trace` has."""

    def __init__(self, trace: TraceCtx | None = None) -> None:
        self._taken = set() if trace is None else {*(arg.name for arg in trace.args), *producers(ops_of(trace))}
        self._taken.update(name for op in (ops_of(trace) if trace else ()) for name in op._call_ctx or ())
        self._counter = itertools.count()

    def like(self, wish: str) -> str:
        name = wish
        while name in self._taken:
            name = f"{wish}_{next(self._counter)}"
        self._taken.add(name)
        return name

    def numbered(self, prefix: str) -> str:
        return self.like(f"{prefix}{next(self._counter)}")
