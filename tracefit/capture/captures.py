"""Deciding how general a model's next capture should be, as automatic dynamic shapes do in `torch.compile`.

The first capture has fixed sizes and values. A dimension that has been seen with two sizes is symbolic from then on,
and so are the numbers that the code reads. A loop over a size that has changed the trace's length runs eagerly.
"""

import warnings
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Mapping
from types import CodeType
from typing import Any

import torch

from tracefit.capture.findings import Findings
from tracefit.capture.guard import Guard
from tracefit.capture.joint import Capture, capture
from tracefit.capture.tracing import FixedSizes, Options
from tracefit.errors import TracefitError
from tracefit.executors.sizes import is_arithmetic
from tracefit.integrations.transformers import tracing as transformers
from tracefit.ir import halves, is_view
from tracefit.state.signature import is_traceable
from tracefit.state.walk import State

Varying = Mapping[str, Collection[int]]  # The symbolic dimensions, by a tensor's path.
_MOST_GUESSES = 2


class Captures:
    """Makes one model's captures, and remembers the sizes and the findings of the earlier ones."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._executed: frozenset[CodeType] = frozenset()
        self._traced_paths: dict[str, str] = {}
        self._seen: dict[str, tuple[int, ...]] = {}
        self._varying: dict[str, set[int]] = defaultdict(set)
        self._findings = Findings(has_symbols=options.interpreter is None)  # Thunder's proxies have fixed sizes.
        self._may_generalise, self._wrong_guesses = True, Counter[Hashable]()
        self._kept_loops: set[Any] = set()
        self._last: tuple[FixedSizes, int] = {}, 0  # With the length of its trace.

    def note_miss(self, state: State, guard: Guard) -> None:
        """Learn from a cache miss which sizes and values vary. `guard` is the one that served the last call."""
        self._note_sizes(state)
        if self._may_generalise and self._findings.has_symbols and guard.is_too_narrow(state):
            self._findings.generalises = True

    def ban(self, site: Hashable, why: str, was_guess: bool) -> None:
        """Stop running a site as an opaque call, because one of its runs has differed from its probes.

        If the sizes of its results were only guessed, it first gets up to `_MOST_GUESSES` more tries, on calls with
        other sizes.
        """
        self._wrong_guesses[site] += 1
        if not was_guess or self._wrong_guesses[site] > _MOST_GUESSES:
            self._findings.sites.ban(site, why)

    def like(self, roots: dict[str, Any], varying: Varying, findings: Findings) -> Capture:
        """Capture the call with the given symbolic dimensions and findings, such as those of an earlier capture."""
        captured = capture(roots, varying, self._options, self._executed, findings)
        self._executed = captured.executed
        self._traced_paths |= captured.traced_paths
        self._note_sizes(captured.state)
        return captured

    def new(self, roots: dict[str, Any]) -> tuple[Capture, Varying, Findings]:
        """Capture the call as generally as the calls so far suggest. Also return the dimensions and findings used."""
        captured, varying, findings = self._most_general(roots)
        (fixed, length), now = self._last, captured.fixed_sizes
        self._last = now, sum(not (is_arithmetic(op) or is_view(op)) for op in halves(captured.trace)[0])
        loops = (
            {line for line in now.keys() & fixed.keys() if now[line] != fixed[line]} - findings.loops - self._kept_loops
        )
        if loops and length != self._last[1]:
            self._findings = findings.copy(loops=findings.loops | loops)
            general = self._most_general(roots)
            if general[0].lacks_loss <= captured.lacks_loss:
                return general
            self._findings, self._kept_loops = findings.copy(), self._kept_loops | loops  # The loss is made in there.
        return captured, varying, findings

    def _most_general(self, roots: dict[str, Any]) -> tuple[Capture, Varying, Findings]:
        """Capture with the most general findings that work, falling back on more cautious ones.

        A cautious capture may find the sites with which a general one works, so the general one is then tried again.
        """
        wanted, varying = self._findings, {path: {*dims} for path, dims in self._varying.items() if dims}
        errors: list[TracefitError] = []
        for findings in wanted.fallbacks(is_symbolic=bool(varying)):
            own = varying if findings.has_symbols else {}
            try:
                captured = self.like(roots, own, findings)
            except TracefitError as error:
                errors.append(error)
                continue
            if errors and findings.sites.chosen.keys() - wanted.sites.chosen.keys():
                wanted.sites = findings.sites
                return self._most_general(roots)
            if findings.has_symbols != wanted.has_symbols:
                reason = f"Each new size will be compiled anew, because symbolic sizes fail. {errors[-1]}"
                warnings.warn(reason, stacklevel=2)
            self._may_generalise &= findings.generalises == wanted.generalises
            self._findings = findings.copy()
            return captured, own, findings
        raise errors.pop()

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
