"""The cache of what was compiled from a model's captures.

A call that passes an entry's `Guard` may still be in doubt: the entry's `ReadGuard` fails, or was made after a capture
that may have written to what it compares. The call is then captured again, and compiled only if the trace differs.
"""

import itertools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from tracefit.capture.captures import Captures, Varying
from tracefit.capture.findings import Findings
from tracefit.capture.fingerprint import Fingerprint, fingerprint
from tracefit.capture.guard import Guard
from tracefit.capture.joint import Capture
from tracefit.capture.joint_passes import settings_of
from tracefit.capture.opaque.call import Call
from tracefit.capture.tracing import Options
from tracefit.state.reads import ReadGuard
from tracefit.state.signature import switches
from tracefit.state.snapshot import Snapshot
from tracefit.state.tree import Tree
from tracefit.state.walk import State

T = TypeVar("T")

MOST_ENTRIES = 64
FIRST_WARNING = 8


@dataclass(eq=False)
class _Entry(Generic[T]):
    """One compiled capture, with the guards that decide whether a call can reuse it.

    Capturing such a call with the entry's `varying` and `findings` must give its `fingerprint` again.
    """

    guard: Guard
    snapshot: Snapshot  # Entries that read the same globals share it, and so a walk.
    reads: ReadGuard
    compiled: T
    last_use: int
    varying: Varying
    findings: Findings
    fingerprint: Fingerprint
    is_confirmed: bool  # A capture leaves what `reads` compares as it is.
    calls: Sequence[Call]


class Cache(Generic[T]):
    """One model's compiled captures, looked up by their guards. When it is full, the least recently used is evicted."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._entries: list[_Entry[T]] = []
        self._trees: dict[tuple[str, ...], Tree | None] = {}
        self._clock = itertools.count()
        self._compiles, self._settings = 0, settings_of(options.passes)
        self._last_snapshot: Snapshot | None = None
        self._captures = Captures(options)
        self._doubted: list[_Entry[T]] = []

    def find(self, roots: dict[str, Any]) -> tuple[T, State] | None:
        """Return the compiled entry whose guards this call passes, and the call's state. Return None on a miss."""
        if self._options.passes and self._settings != settings_of(self._options.passes):
            self._entries.clear()
        self._doubted = []
        self._drop_failed()
        found = self._find(roots, Snapshot.holds) or self._find(roots, Snapshot.renew)
        if found is None and self._trees and not self._doubted:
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
            if entry in self._doubted or entry.guard.failure_reason(states[scope], now) is not None:
                continue
            if entry.is_confirmed and entry.reads.failure_reason() is None:
                entry.last_use, self._last_snapshot = next(self._clock), snapshot
                return entry.compiled, states[scope]
            self._doubted.append(entry)
        return None

    def add(self, roots: dict[str, Any], compile: Callable[[Capture], T]) -> tuple[T, State]:
        """Capture the call for which `find` has just missed, and return the compiled result and the call's state.

        `compile` is not called if an entry that was in doubt turns out to have the same fingerprint.
        """
        doubted, self._doubted, name = self._doubted, [], type(roots["self"]).__name__
        unconfirmed = next((each for each in doubted if each.reads.failure_reason() is None), None)
        if doubted:
            latest = unconfirmed or max(doubted, key=lambda entry: entry.last_use)
            failure_reason, varying, findings = latest.reads.failure_reason(), latest.varying, latest.findings.copy()
            captured = self._captures.like(roots, varying, findings)
        else:
            failure_reason = self._learn_from_miss(roots)
            captured, varying, findings = self._captures.new(roots)
        self._settings, reads, found = settings_of(self._options.passes), captured.reads, fingerprint(captured)
        written = None if unconfirmed is None else unconfirmed.reads.failure_reason()
        is_confirmed = not reads.may_have_written if unconfirmed is None else written is None
        if unconfirmed is None or written is not None:
            self._warn_if_frequent(name, failure_reason or written)
        same = next((each for each in doubted if each.fingerprint.whole == found.whole), None)
        compiled = compile(captured) if same is None else same.compiled

        self._entries = [each for each in self._entries if each is not same and each is not unconfirmed]
        if len(self._entries) == MOST_ENTRIES:
            del self._entries[min(range(MOST_ENTRIES), key=lambda index: self._entries[index].last_use)]
        earlier = (entry.snapshot for entry in self._entries)
        snapshot = next((each for each in earlier if each.can_replace(captured.snapshot)), captured.snapshot)
        guard, now, calls = Guard(captured), next(self._clock), same.calls if same else captured.calls
        entry = _Entry(guard, snapshot, reads, compiled, now, varying, findings, found, is_confirmed, calls)
        self._entries.append(entry)
        return compiled, captured.state

    def _drop_failed(self) -> None:
        """Drop the entries with an opaque call that has behaved differently in a run than in its probes."""
        for call in (call for entry in self._entries for call in entry.calls):
            if call.failure is not None and call.site is not None:
                self._captures.ban(call.site, call.failure, call.is_guessed)
        self._entries = [entry for entry in self._entries if not any(call.failure for call in entry.calls)]

    def _learn_from_miss(self, roots: dict[str, Any]) -> str | None:
        """Note what the next capture should make symbolic, and describe what has changed since the last call."""
        if not self._entries:
            return None
        latest = max(self._entries, key=lambda entry: entry.last_use)
        snapshot = Snapshot(latest.snapshot.lookups)
        state = State(roots, latest.guard.attributes, snapshot=snapshot)
        self._captures.note_miss(state, latest.guard)
        return latest.snapshot.first_difference(snapshot) or latest.guard.failure_reason(state, switches())

    def _warn_if_frequent(self, name: str, failure_reason: str | None) -> None:
        count = self._compiles = self._compiles + 1
        if failure_reason is not None and count >= FIRST_WARNING and count.bit_count() == 1:
            warnings.warn(
                f"{name} has needed {count} compiles, the last because of a change in "
                f"{failure_reason}. If that changes in every call, keep it in a tensor, and compute with that.",
                stacklevel=2,
            )
