"""What the ranks must tell each other about a pass, beyond its claim: their collectives, and which gradients exist."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from torch import nn

from tracefit.executors.gradients import add_gradient
from tracefit.executors.unsynced import Sync, Unsynced
from tracefit.mesh.ranks import Vote
from tracefit.runtime.merged import Merged, Transfer, merge
from tracefit.runtime.program import Compiled
from tracefit.runtime.weights import REPLICAS, WeightPolicy

_MOST_KEPT = 64


class Shared(NamedTuple):
    """What holds for all ranks in one pass."""

    transfers: Sequence[Transfer]
    unsynced: Sequence[str]  # The weights with gradients from under `no_sync()`, for which the pass makes none.
    is_uncertain: bool  # Whether some gradients exist shows only as the pass runs.


class Agreement:
    def __init__(self, model: nn.Module, policy: WeightPolicy, unsynced: Unsynced) -> None:
        self._model, self._policy, self._ranks, self._unsynced = model, policy, policy.layout.ranks, unsynced
        self._known: dict[tuple[int, ...], Shared] = {}  # By all ranks' digests, so all have the same.

    def on(
        self,
        vote: Vote,
        own: Compiled,
        unsynced: Collection[str] = (),
        updated: Collection[str] = (),
        accumulates: bool = True,
    ) -> tuple[Shared, Merged | None]:
        """After a handshake in which the ranks' parameters were allowed to differ."""
        shared = Shared(own.transfers, [*unsynced], bool(own.uncertain))
        if vote.differences is None:
            return shared, None
        if vote.differences not in self._known:
            everyone = self._ranks.from_all(shared)
            team = [everyone[rank] for rank in self._ranks.data_team]
            self._known = dict([*self._known.items()][-_MOST_KEPT:])
            self._known[vote.differences] = Shared(
                merge((each.transfers for each in team), REPLICAS in self._policy.links),
                sorted({name for each in team for name in each.unsynced}),
                any(each.is_uncertain for each in everyone),
            )
        shared = self._known[vote.differences]
        with self._ranks.together():
            merged = Merged(shared.transfers, own.transfers, self._policy, self._model)
            merged.check(updated, accumulates)
        return shared, merged

    def before(self, backward: Compiled, inputs: Sequence[Any]) -> dict[int, tuple[bool, bool]]:
        """For each uncertain gradient of a parameter: whether it has a `.grad`, and one from under `no_sync()`."""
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
        """A weight gets the others' gradients too, and none if no rank has made one."""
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
            zeros = self._policy.zero_gradient(name, parameters[name])
            self._unsynced.reduce_now(parameters[name], self._policy.layout.data_dims, zeros)
        return results | {"gradients": gradients}
