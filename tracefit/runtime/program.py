"""Turning lowered traces into functions: inserting frees, verifying, applying other transforms, and generating code."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from tracefit.executors import opaque, unsynced, updates
from tracefit.executors.collectives import is_collective
from tracefit.executors.experts import expert_mm
from tracefit.executors.sizes import is_arithmetic
from tracefit.ir import Payload, Random, Tag, loops_in, make_trace, ops_of, origin_of, results_of, tag_of
from tracefit.ir.free import del_last_used
from tracefit.ir.verify import verify, verify_effects
from tracefit.mesh.claims import Claim
from tracefit.mesh.ranks import Ranks
from tracefit.progress import stage
from tracefit.runtime.extensions import Extensions
from tracefit.runtime.lockstep import Lockstep
from tracefit.runtime.merged import Transfer, transfers_in
from tracefit.transforms.check import verify_all
from tracefit.transforms.lower import Lowered
from tracefit.transforms.views import merge_views


@dataclass(frozen=True)
class Compiled:
    """A forward or backward trace as a `function`, with the facts that running it needs.

    `traces` has each pass's result, and ends in the trace that runs.
    """

    traces: list[TraceCtx]
    function: Lockstep
    claim: Claim
    random_ops: tuple[Random, ...]
    differentiated: frozenset[int]  # The inputs that it computes a gradient for.
    updated: tuple[int, ...]  # The inputs that it updates.
    uncertain: tuple[int, ...]  # The inputs whose gradients may turn out to be absent.
    transfers: tuple[Transfer, ...]
    can_be_joined: bool  # A rank that runs no trace can take part in all its collectives, and it can be run twice.


class Program:
    """The functions for one plan. `bindings` has the groups, tiers and stores that its traces name."""

    def __init__(
        self, name: str, lowered: Lowered, ranks: Ranks, extensions: Extensions, bindings: Mapping[str, object]
    ) -> None:
        self.name, self.lowered = name, lowered
        self._ranks, self._extensions, self._bindings = ranks, extensions, bindings
        self._backward: dict[tuple[int, unsynced.Sync], Compiled] = {}

    @functools.cached_property
    def forward(self) -> Compiled:
        """The forward pass, which is verified and compiled on first use."""
        lowered, joints = self.lowered, self.lowered.joints
        verify_all(joints)
        verify_effects(joints[-1], lowered.forward[0], verify(lowered.unpruned))
        return self._compiled(f"a forward pass of {self.name}", [*lowered.joint.traces, *joints[1:]], lowered.forward)

    def backward(self, sync: unsynced.Sync, present: int | None = None) -> Compiled:
        """The backward pass for the outputs in the bit mask `present`, which is compiled on first use.

        By default, it is the backward pass from the loss.
        """
        key = self.lowered.joint.likely if present is None else present, sync
        if key not in self._backward:
            what = f"a backward pass of {self.name}" + " under no_sync()" * (sync is unsynced.Sync.KEEP)
            unpruned, *own = self.lowered.backward(*key)
            self._backward[key] = self._compiled(what, [unpruned], own)
        return self._backward[key]

    @stage(lambda: "writing code")
    def _compiled(self, what: str, verified: Sequence[TraceCtx], own: Sequence[TraceCtx]) -> Compiled:
        traces = [*own, merged := merge_views(own[-1]), del_last_used(merged)]
        verify_all(traces)
        last, ops = traces[-1], ops_of(traces[-1])
        for loop in loops_in(ops):
            verify_all([make_trace("tile", "", (), (), ()), loop.body])
        self._extensions.finish(traces)
        collectives = (
            f"{op.sym.name} for {', '.join(payload.weights)}"
            for op in ops
            if (payload := tag_of(op, Payload)) and (is_collective(op) or op.sym is unsynced.keep.symbol)
        )
        others = (
            f"{op.sym.name} in {origin_of(op).module or 'the model'}"
            for op in ops
            if is_collective(op) and not tag_of(op, Payload)
        )
        random_ops = tuple(dict.fromkeys(filter(None, (tag_of(op, Random) for op in ops))))
        results = results if isinstance(results := results_of(last), dict) else {}
        gradients = results.get("gradients", ())
        uncertain = tuple(index for index, each in enumerate(results.get("absent", ())) if each is not None)
        data = [*collectives, *["gradients that may be absent"] * bool(uncertain)]
        claim = Claim(
            [what, *_in_turn_with_experts(ops)],
            data=data,
            batch=[*others, f"random ops on {len(random_ops)} generators"],
        )
        differentiated = frozenset(index for index, each in enumerate(gradients) if each is not None)
        updated = tuple(op.args[3] for op in ops if op.sym is updates.update.symbol)
        function, transfers = Lockstep(traces[-1], self._ranks, self._bindings), transfers_in(ops)
        is_plain = not (updated or uncertain or any(map(_has_outer_effect, ops)))
        can_be_joined = is_plain and 0 < len(transfers) == sum(map(is_collective, ops))
        return Compiled(
            [*verified, *traces],
            function,
            claim,
            random_ops,
            differentiated,
            updated,
            uncertain,
            transfers,
            can_be_joined,
        )


def _in_turn_with_experts(ops: Sequence[BoundSymbol]) -> list[str]:
    """All collectives in their order, if some move tokens to experts. No rank can join those of another trace."""
    if not any(op.sym is expert_mm.symbol for op in ops):
        return []

    def subject(op: BoundSymbol) -> str:
        payload = tag_of(op, Payload)
        return ", ".join(payload.weights) if payload else origin_of(op).module or "the model"

    return [f"{op.sym.name} for {subject(op)}, under ExpertParallel" for op in ops if is_collective(op)]


def _has_outer_effect(op: BoundSymbol) -> bool:
    is_foreign = op.sym is opaque.forward.symbol or not op.flat_proxy_outs
    return Tag.EFFECT in op.tags and is_foreign and not is_arithmetic(op)
