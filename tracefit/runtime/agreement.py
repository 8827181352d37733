"""What the ranks exchange about a pass when they use different parameters: collectives, and which gradients exist."""

import functools
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from tracefit.compat import engine
from tracefit.errors import TracefitError
from tracefit.executors.gradients import add_gradient
from tracefit.executors.unsynced import Sync, Unsynced
from tracefit.mesh.claims import Claim
from tracefit.mesh.ranks import Vote
from tracefit.runtime.merged import Merged, Transfer, merge
from tracefit.runtime.program import Compiled
from tracefit.runtime.weights import REPLICAS, WeightPolicy

_MOST_KEPT = 64


class Shared(NamedTuple):
    """The facts about one pass that are combined over the ranks, and that each rank acts on."""

    transfers: Sequence[Transfer]
    unsynced: Sequence[str]  # The weights with gradients from under `no_sync()`, for which the pass makes none.
    is_uncertain: bool  # Whether some gradients exist shows only as the pass runs.

    @classmethod
    def of(cls, own: Compiled, unsynced: Sequence[str] = ()) -> "Shared":
        """The facts of this rank's `own` trace alone, which hold for all ranks if their traces agree."""
        return cls(own.transfers, unsynced, bool(own.uncertain))


class Agreement:
    """Keeps one model's passes correct when its ranks use different parameters, as with data-dependent branches."""

    def __init__(self, model: nn.Module, policy: WeightPolicy, unsynced: Unsynced) -> None:
        self._model, self._policy, self._ranks, self._unsynced = model, policy, policy.layout.ranks, unsynced
        self._known: dict[tuple[int, ...], Shared] = {}  # Keyed by all ranks' digests, so all ranks cache alike.
        self._received: dict[str, torch.Tensor] = {}  # The gradients from a pass that this rank has only joined.

    def joining(self, own: Compiled) -> Callable[[], None] | None:
        """The function that takes part in this pass's collectives if the other ranks run the pass without this one.

        It is None if the pass cannot be joined.
        """
        return functools.partial(_join, weakref.ref(self), own.transfers) if own.can_be_joined else None

    def on(
        self, vote: Vote, own: Shared, updated: Collection[str] = (), accumulates: bool = True
    ) -> tuple[Shared, Merged | None]:
        """Combine the ranks' facts about a pass, after a handshake in which their parameters were allowed to differ.

        Also returns the merged sequence of collectives, or None if the ranks did not differ. `updated` and
        `accumulates` are as in `Merged.check`.
        """
        received, self._received = self._received, {}
        if vote.differences is None:
            return own, None
        if vote.differences not in self._known:
            everyone = self._ranks.from_all(own)
            team = [everyone[rank] for rank in self._ranks.data_ranks]
            self._known = dict([*self._known.items()][-_MOST_KEPT:])
            self._known[vote.differences] = Shared(
                merge((each.transfers for each in team), REPLICAS in self._policy.links),
                sorted({name for each in team for name in each.unsynced}),
                any(each.is_uncertain for each in everyone),
            )
        shared = self._known[vote.differences]
        with self._ranks.together():
            merged = Merged(shared.transfers, own.transfers, self._policy, self._model)
            merged.gradients = received
            merged.check(updated, accumulates)
        return shared, merged

    def rest_of(self, place: str, advice: str, own: Compiled) -> tuple[Shared, Merged | None]:
        """Take part in the backward passes of the other ranks, after this rank has run its own early.

        The ranks that had a different backward pass have so far only joined this rank's, and run theirs now. Returns
        the same as `on`.
        """
        with self._ranks.starting(place, advice) as vote:
            vote.claim = Claim(own.claim.parts[0], data=["no more collectives"])
        shared, merged = self.on(vote, Shared((), (), False), accumulates=engine.accumulates_everywhere())
        assert merged is not None
        with self._ranks.ending(vote), self._ranks.or_closing():
            merged.catch_up()
        merged.own = own.transfers
        return shared, merged

    def forget(self) -> None:
        """Drop the gradients received in a joined pass, which an error may have left behind."""
        self._received = {}

    def before(self, backward: Compiled, inputs: Sequence[Any]) -> dict[int, tuple[bool, bool]]:
        """Record which parameters have gradients before a backward pass that may turn out to give them none.

        For each such input's index, the result says whether it has a `.grad`, and whether it has one from under
        `no_sync()`.
        """
        own = ((at, inputs[at]) for at in backward.uncertain if inputs[at] is not None)
        return {at: (each.grad is not None, self._unsynced.has_any([each])) for at, each in own}

    def finish(
        self,
        results: dict[str, Any],
        inputs: Sequence[Any],
        before: dict[int, tuple[bool, bool]],
        sync: Sync,
        shared: Shared,
        merged: Merged | None,
    ) -> dict[str, Any]:
        """Complete a backward trace's `results` with the gradients from other ranks' traces.

        A weight's gradient is None if no rank has computed one. Gradients that are left from under `no_sync()` are
        reduced here.
        """
        if not (shared.is_uncertain or shared.unsynced or merged):
            return results
        gradients, parameters = [*results["gradients"]], dict(self._model.named_parameters())
        names = {id(each): name for name, each in parameters.items()}
        own = {names[id(x)]: at for at, x in enumerate(inputs) if id(x) in names}
        flagged = [at for at, is_absent in enumerate(results.get("absent", ())) if is_absent]
        received = merged.gradients if merged else {}
        absent = {names[id(inputs[at])] for at in flagged if id(inputs[at]) in names and not before[at][1]}
        if sync is Sync.KEEP:
            for name in absent:
                self._unsynced.forget(parameters[name])
        elif shared.is_uncertain:
            made = {x.weight for each in (merged.own if merged else ()) if each.is_reduction() for x in each.parts}
            absent = set.intersection(*self._ranks.from_all(absent | (received.keys() - made)))
        for at in flagged:
            if id(inputs[at]) not in names or names[id(inputs[at])] in absent:
                gradients[at] = None
                if at in before and not before[at][0]:  # It may have been sent to a tier.
                    inputs[at].grad = None
        for name in [*received]:
            gradient = received.pop(name)
            if name in own and (total := gradients[own[name]]) is not None:
                gradients[own[name]] = total + gradient.to(total)
            elif name not in absent:
                add_gradient(parameters[name], gradient)
        for name in shared.unsynced:
            with self._ranks.or_closing():
                zeros = self._policy.zero_gradient(name, parameters[name])
                self._unsynced.reduce_now(parameters[name], self._policy.layout.data_dims, zeros)
        return results | {"gradients": gradients}


def _join(held: "weakref.ref[Agreement]", transfers: Sequence[Transfer]) -> None:
    if (agreement := held()) is None:
        raise TracefitError("The ranks differ: another one calls a model that this one has freed.")
    merged = Merged(transfers, (), agreement._policy, agreement._model)
    with torch.no_grad():
        merged.catch_up()
    agreement._received = merged.gradients
