"""Deciding what to change for the next attempt at a capture."""

import functools
from collections.abc import Iterable, Mapping
from types import CodeType
from typing import Any

from thunder.core.symbol import BoundSymbol
from torch import nn

from tracefit.capture.findings import Findings
from tracefit.capture.opaque.call import Call
from tracefit.capture.opaque.sites import Cause, callers_in, frames_of, kind_of
from tracefit.capture.origins import Line, last_model_line
from tracefit.capture.randomness import HostDraw
from tracefit.capture.refusal import cannot_capture, reason_for
from tracefit.capture.tracing import Tracer
from tracefit.capture.unguarded import ADVICE, Unguarded
from tracefit.compat import symbolic
from tracefit.errors import InternalError, TracefitError, Unsupported
from tracefit.ir import Origin, origin_of
from tracefit.state.reads import Reads
from tracefit.state.snapshot import Snapshot
from tracefit.state.walk import State

_MOST_WRITE_RETRIES = 8
_UNBOUNDED = "It makes a tensor whose size depends on weights or on random numbers, and that has no bound to plan with."


class Retry:
    """Updates the findings after one attempt. A method that returns a bool says whether to make another attempt.

    With `has_sites`, code may be chosen to run eagerly. Where a method has `takes_large`, that allows even a module
    that contains blocks to be chosen.
    """

    def __init__(self, roots: dict[str, Any], tracer: Tracer, findings: Findings, has_sites: bool) -> None:
        self._roots, self._tracer, self._findings, self._has_sites = roots, tracer, findings, has_sites

    def after(self, failure: Exception, takes_large: bool) -> bool:
        """Respond to an exception from the attempt: change a setting, or else choose code around it to run eagerly."""
        tracer, findings = self._tracer, self._findings
        if isinstance(failure, Unsupported | InternalError):
            return False
        if isinstance(failure, HostDraw) and not findings.finds_draw:
            findings.finds_draw = True
            return True
        if isinstance(failure, symbolic.DataDependent) and tracer.could_follow_sizes:
            findings.follows_sizes = True
            return True
        if tracer.has_lazy_lists and isinstance(failure, TypeError):
            findings.lists_are_lazy = False
            return True
        if isinstance(failure, AttributeError | TypeError) and self._for_libraries(
            last_model_line(failure.__traceback__)
        ):
            return True
        if tracer.own_writes and self.for_writes(State(self._roots, tuple(tracer.use.read))):
            return True
        if findings.generalises:  # That may be the cause, and is the first thing to do without.
            return False
        callers = [*callers_in(frames_of(failure), tracer.inner), *self._modules_of(tracer.recorder.failed_in)]
        reason = reason_for(self._roots["self"], failure).partition("\n")[0]
        return self._choose(callers, Cause(last_model_line(failure.__traceback__), reason, type(failure)), takes_large)

    def _for_libraries(self, line: Line | None) -> bool:
        """Toggle whether libraries are told that a compiler is running, and return whether it was toggled.

        Some libraries leave out a default under a compiler, and then fail on None. If the same line fails again, that
        was not the cause, and the change is undone.
        """
        findings = self._findings
        if findings.is_compiling == (line in findings.failed_as_compiler):
            return False
        findings.failed_as_compiler.add(line)
        findings.is_compiling = not findings.is_compiling
        return True

    def for_unguarded(self, read: Unguarded, takes_large: bool) -> bool:
        """Choose a module to run eagerly around a read that no guard can check."""
        return self._choose(read.modules, read.cause, takes_large)

    def for_unseen(self, unseen: Mapping[str, str], reads: Reads) -> None:
        """Make the next attempt stop at the functions that can reach native code which the profile hook cannot see.

        `unseen` maps each name by which they reach it to a description. It raises if a name gives no new function.
        """
        known = self._findings.unseen_calls
        for name, use in unseen.items():
            if not (found := [each for each in reads.naming(name) if each not in known]):
                reason = f"It can reach {use}, whose result no guard can check. {ADVICE}"
                raise cannot_capture(self._roots["self"], name, reason)
            self._findings.unseen_calls = self._findings.unseen_calls | dict.fromkeys(found, use)

    def for_unbounded(self, ops: Iterable[BoundSymbol]) -> bool:
        """Choose a module to run eagerly around the first op that makes a data-dependent size without a bound."""
        symbols = self._tracer.recorder.symbols
        for op in ops:
            sizes = (size for each in op.flat_proxy_outs for size in getattr(each, "sizes", ()))
            unknowns = (x for size in sizes for x in getattr(size, "free_symbols", ()) if x not in symbols.inputs)
            if not all(map(symbols.has_bound, unknowns)):
                line = op.source_filename and Line(op.source_filename, op.source_positions.lineno)
                return self._choose(self._modules_of(origin_of(op)), Cause(line, _UNBOUNDED, Exception), False)
        return False

    def for_writes(self, state: State, snapshot: Snapshot | None = None, calls: Iterable[Call] = ()) -> bool:
        """Make the trace follow those writes of opaque calls to Python state that the traced code can see.

        An opaque call keeps its other writes to itself. It raises if attempt after attempt finds new writes.
        """
        keys: dict[int, Any] = {id(each): None for each in state.objects}
        keys |= {id(store.target): getattr(store, "names", None) for store in state.stores}
        keys |= {target: each.names for target, each in (snapshot.lookups.namespaces if snapshot else {}).items()}
        keys |= {id(vars(each)): self._tracer.used for each in state.objects if isinstance(each, nn.Module)}
        is_seen = functools.partial(_is_seen, keys)
        for each in calls:
            each.is_seen = is_seen
        new = {*filter(is_seen, self._tracer.own_writes)} - self._findings.sites.followed
        self._findings.sites.followed |= new
        self._findings.sites.write_retries += bool(new)
        if self._findings.sites.write_retries > _MOST_WRITE_RETRIES:
            raise TracefitError(
                f"Cannot capture {type(self._roots['self']).__name__}. A part of it that runs eagerly stores values "
                "under new keys in every call, as registering a hook does, and the code around that part reads them. "
                "Call the model once before thunder.jit, or return those values."
            )
        return bool(new)

    def _modules_of(self, origin: Origin | None) -> list[nn.Module]:
        named = dict(self._roots["self"].named_modules())
        modules = (named[each.module] for each in reversed(origin.calls if origin else ()))
        return [each for each in modules if id(each) in self._tracer.inner]

    def _choose(self, callers: Iterable[nn.Module | CodeType], cause: Cause, takes_large: bool) -> bool:
        return self._has_sites and self._findings.sites.choose(
            callers, cause, lambda x: kind_of(x, vars(x)), takes_large
        )


def _is_seen(keys: dict[int, Any], write: tuple[int, Any]) -> bool:
    """Whether the traced code can see a write. `keys` has each store's visible keys, or None if all are visible."""
    target, key = write
    return target in keys and (keys[target] is None or key in keys[target])
