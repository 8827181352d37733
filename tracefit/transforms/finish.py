"""The last steps, for a trace that is to run: frees, the checks, other people's transforms, and code."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from thunder.core.trace import TraceCtx

from tracefit.executors import unsynced
from tracefit.executors.collectives import is_collective
from tracefit.executors.lockstep import in_lockstep
from tracefit.ir import Cargo, Random, ops_of, origin_of, results_of, tag_of
from tracefit.progress import stage
from tracefit.ranks import Claim, Ranks
from tracefit.transforms.extensions import Extensions
from tracefit.transforms.free import del_last_used
from tracefit.transforms.verify import verify, verify_effects


@dataclass(frozen=True)
class Compiled:
    """`traces` has each pass's result, and `function` runs the last of them."""

    traces: list[TraceCtx]
    function: Callable[..., Any]
    claim: Claim
    draws: tuple[Random, ...]
    differentiated: frozenset[int] = frozenset()  # The inputs that it computes a gradient for.


@dataclass(frozen=True)
class Finishing:
    ranks: Ranks
    extensions: Extensions

    def __call__(self, what: str, earlier: Sequence[TraceCtx], own: Sequence[TraceCtx]) -> Compiled:
        """The `earlier` traces have been verified."""
        with stage(lambda: "writing code"):
            return self._compiled(what, earlier, own)

    def _compiled(self, what: str, earlier: Sequence[TraceCtx], own: Sequence[TraceCtx]) -> Compiled:
        traces = [*own, del_last_used(own[-1])]
        verify_all(traces)
        last, ops = traces[-1], ops_of(traces[-1])
        self.extensions.finish(traces)
        collectives = (
            f"{op.sym.name} for {', '.join(cargo.weights)}"
            for op in ops
            if (cargo := tag_of(op, Cargo)) and (is_collective(op) or op.sym is unsynced.keep.symbol)
        )
        others = (
            f"{op.sym.name} in {origin_of(op).module or 'the model'}"
            for op in ops
            if is_collective(op) and not tag_of(op, Cargo)
        )
        draws = tuple(dict.fromkeys(filter(None, (tag_of(op, Random) for op in ops))))
        claim = Claim([what], data=collectives, tensor=[*others, f"draws from {len(draws)} generators"])
        gradients = results["gradients"] if isinstance(results := results_of(last), dict) else ()
        differentiated = frozenset(index for index, each in enumerate(gradients) if each is not None)
        return Compiled([*earlier, *traces], in_lockstep(traces[-1], self.ranks), claim, draws, differentiated)


def verify_all(traces: Sequence[TraceCtx]) -> None:
    for trace in traces:
        verify(trace)
    for before, after in itertools.pairwise(traces):
        verify_effects(before, after)
