"""The guards that say when a captured trace is right for a call, and the cache of what was compiled from it."""

import itertools
import warnings
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType
from typing import Any, Generic, TypeVar

import torch

from tracefit.capture.joint import Capture, capture
from tracefit.capture.joint_passes import settings_of
from tracefit.capture.tracing import Options
from tracefit.compat import transformers
from tracefit.errors import TracefitError
from tracefit.state.signature import as_captured, gaps, is_traceable, switches
from tracefit.state.snapshot import Snapshot
from tracefit.state.stores import join
from tracefit.state.tree import Tree
from tracefit.state.walk import State

T = TypeVar("T")

MOST_ENTRIES = 64
FIRST_WARNING = 8


class Guard:
    """The conditions for reusing a capture, apart from its snapshot. It holds no tensor of the captured call."""

    def __init__(self, captured: Capture) -> None:
        self.attributes = captured.attributes
        self.switches = switches()
        self._key = captured.state.key
        self._symbols = captured.symbols
        self._size_guard = captured.size_guard
        self._value_guards = captured.value_guards
        self._gaps = {at: gaps(captured.state.tensors[at]) for at in captured.strided}
        symbolic = set(captured.symbols.values())
        self._sizes = [
            tuple(None if (index, dim) in symbolic else size for dim, size in enumerate(_sizes(tensor)))
            for index, tensor in enumerate(captured.state.tensors)
        ]
        guarded = {name for guard in captured.value_guards for name in guard.inputs}
        self._read = {each.proxy.name: each.position for each in captured.inputs if each.proxy.name in guarded}

    def objection(self, state: State, now: dict[str, Any]) -> str | None:
        """What has changed, or None if the trace is right for this call."""
        if now != self.switches:
            return next(name for name in now if now[name] != self.switches[name])
        if state.key != self._key:
            return self._first_difference(state)
        for tensor, path, sizes in zip(state.tensors, state.tensor_paths, self._sizes, strict=True):
            actual = _sizes(tensor)
            if actual != sizes and any(size not in (None, real) for size, real in zip(sizes, actual, strict=True)):
                return f"the size of {path}"
        for at, strides in self._gaps.items():
            if gaps(state.tensors[at]) != strides:
                return f"the strides of {state.tensor_paths[at]}"
        values: dict[str, Any] = {name: state.tensors[at].size(dim) for name, (at, dim) in self._symbols.items()}
        if not self._size_guard(*values.values()):
            return "a size that the model's code compares or loops over"
        values |= {name: as_captured(state.tensors[at]) for name, at in self._read.items()}
        for guard in self._value_guards:
            if not guard.holds(values):
                return f"the tensor value that is read at {guard.line}"
        return None

    def _first_difference(self, state: State) -> str:
        for path, new, old in zip(state.store_paths, state.key, self._key, strict=False):
            if new != old:
                key = next(key for key in new | old if new.get(key, ...) != old.get(key, ...))
                return path if isinstance(key, type) else join(path, key)
        return "the model's structure"


def _sizes(tensor: torch.Tensor) -> tuple[int, ...]:
    return () if tensor.is_nested else tensor.shape


@dataclass
class _Entry(Generic[T]):
    guard: Guard
    snapshot: Snapshot  # Entries that read the same globals share it, and so a walk.
    compiled: T
    last_use: int


class Cache(Generic[T]):
    """The first capture has fixed sizes. A dimension that has been seen with two sizes is symbolic from then on."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._entries: list[_Entry[T]] = []
        self._trees: dict[tuple[str, ...], Tree | None] = {}
        self._clock = itertools.count()
        self._compiles, self._settings = 0, settings_of(options.passes)
        self._last_snapshot: Snapshot | None = None
        self._executed: frozenset[CodeType] = frozenset()
        self._traced_paths: dict[str, str] = {}
        self._seen: dict[str, tuple[int, ...]] = {}
        self._varying: dict[str, set[int]] = defaultdict(set)
        self._symbolic_works = options.interpreter is None  # Thunder's proxies have fixed sizes.

    def find(self, roots: dict[str, Any]) -> tuple[T, State] | None:
        if self._options.passes and self._settings != settings_of(self._options.passes):
            self._entries.clear()
        found = self._find(roots, Snapshot.holds) or self._find(roots, Snapshot.renew)
        if found is None and self._trees:
            self._trees.clear()  # An earlier tree can have a leaf where a new one has a plain value or a module.
            found = self._find(roots, Snapshot.holds)
        return found

    def _find(self, roots: dict[str, Any], holds: Callable[[Snapshot], bool]) -> tuple[T, State] | None:
        now = switches()
        held: dict[Snapshot, bool] = {}
        states: dict[tuple[tuple[str, ...], Snapshot], State] = {}
        # Each snapshot costs a walk, and the one that served the last call is the likeliest.
        for entry in sorted(self._entries, key=lambda entry: entry.snapshot is not self._last_snapshot):
            attributes, snapshot = scope = entry.guard.attributes, entry.snapshot
            if now != entry.guard.switches:
                continue
            if snapshot not in held:
                held[snapshot] = holds(snapshot)
            if not held[snapshot]:
                continue
            if scope not in states:
                states[scope] = State(roots, attributes, tree=self._trees.get(attributes), snapshot=snapshot)
                self._trees[attributes] = states[scope].tree
            if entry.guard.objection(states[scope], now) is None:
                entry.last_use, self._last_snapshot = next(self._clock), snapshot
                return entry.compiled, states[scope]
        return None

    def add(self, roots: dict[str, Any], compile: Callable[[Capture], T]) -> tuple[T, State]:
        if self._entries:
            latest = max(self._entries, key=lambda entry: entry.last_use)
            snapshot = Snapshot(latest.snapshot.lookups)
            state = State(roots, latest.guard.attributes, snapshot=snapshot)
            self._note_sizes(state)
            objection = latest.snapshot.first_difference(snapshot) or latest.guard.objection(state, switches())
            self._warn_if_frequent(roots["self"], objection)
        captured = self._capture(roots)
        self._executed, self._settings = captured.executed, settings_of(self._options.passes)
        self._traced_paths |= captured.traced_paths
        self._note_sizes(captured.state)
        compiled = compile(captured)

        self._compiles += 1
        if len(self._entries) == MOST_ENTRIES:
            del self._entries[min(range(MOST_ENTRIES), key=lambda index: self._entries[index].last_use)]
        earlier = (entry.snapshot for entry in self._entries)
        snapshot = next((each for each in earlier if each.can_replace(captured.snapshot)), captured.snapshot)
        self._entries.append(_Entry(Guard(captured), snapshot, compiled, next(self._clock)))
        return compiled, captured.state

    def _capture(self, roots: dict[str, Any]) -> Capture:
        if not (self._symbolic_works and any(self._varying.values())):
            return capture(roots, {}, self._options, self._executed)
        try:
            return capture(roots, self._varying, self._options, self._executed)
        except TracefitError as error:
            reason = str(error)
        # If this fails too, the sizes were not the cause.
        captured = capture(roots, {}, self._options, self._executed)
        self._symbolic_works = False
        warnings.warn(f"Each new size will be compiled anew, because symbolic sizes fail. {reason}", stacklevel=2)
        return captured

    def _note_sizes(self, state: State) -> None:
        cached = set(map(id, transformers.cached_tensors(state.objects)))
        for tensor, path in zip(state.tensors, state.tensor_paths, strict=True):
            path = self._traced_paths.get(path, path)
            if is_traceable(tensor) and not isinstance(tensor, torch.nn.Parameter):
                before, self._seen[path] = self._seen.get(path, ()), tensor.shape
                if len(before) == tensor.dim():
                    self._varying[path].update(dim for dim, size in enumerate(before) if size != tensor.size(dim))
                else:
                    self._varying.pop(path, None)
                if id(tensor) in cached:  # It will have grown by the next call.
                    self._varying[path].add(tensor.dim() - 2)

    def _warn_if_frequent(self, model: torch.nn.Module, objection: str | None) -> None:
        count = self._compiles + 1
        if objection is not None and count >= FIRST_WARNING and count.bit_count() == 1:
            warnings.warn(
                f"{type(model).__name__} has needed {count} compiles, the last because of a change in "
                f"{objection}. If that changes in every call, keep it in a tensor, and compute with that.",
                stacklevel=2,
            )
