"""An attached optimizer's `step` and `load_state_dict`, which never have all of its state on the device."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from tracefit.compat import dtensor, optimizers
from tracefit.errors import TracefitError
from tracefit.mesh.ranks import Ranks
from tracefit.planner.pieces import pieces_of
from tracefit.runtime.updates.attached import Attached, all_or_told
from tracefit.runtime.updates.residence import Residence
from tracefit.runtime.updates.staging import Staging
from tracefit.transforms.parameters import Parameter, Update

Piece = Sequence[tuple[torch.Tensor, Parameter]]


class Stepper:
    """Runs one attached optimizer's step in pieces of a few parameters, and stages what each needs from a tier."""

    def __init__(self, residence: Residence, attached: Attached, ranks: Ranks) -> None:
        self.attached, self._residence, self.ranks = attached, residence, ranks
        self._pieces: list[Piece] = []
        self._partitioned_for: tuple[object, object] = None, None  # The residence's `rows` and `off_device`.
        self._has_stepped = False
        self._loading: list[tuple[torch.Tensor, str, torch.Tensor]] = []

    def check(self) -> None:
        """Raise if another optimizer has replaced this one, or if an earlier step was interrupted."""
        if self.attached not in self._residence.attached:
            raise TracefitError(
                "Another optimizer has been attached for this one's parameters since. Attach this one again to use it."
            )
        self.attached.check_not_interrupted()

    def step(self, parameters: Sequence[torch.Tensor], *args: Any, **kwargs: Any) -> None:
        """Update these parameters, which must have gradients. While one piece is updated, the next is prefetched."""
        residence, attached, wanted = self._residence, self.attached, set(map(id, parameters))
        pieces = [*filter(None, ([pair for pair in piece if id(pair[0]) in wanted] for piece in self._all_pieces()))]
        outside = [each for each in parameters if id(each) not in residence.rows()]
        ranks = self.ranks if any(residence.off_device) else Ranks()  # Only a tier can fail on one rank alone.
        with (
            all_or_told([attached], len(parameters), "Fix the cause, and call step() again."),
            ranks.together(),
            self.synchronized(),
        ):
            if not self._has_stepped:  # No rank may go ahead of one whose tier has no space for the state.
                with ranks.together():
                    residence.reserve_states(parameters)
            self._has_stepped = True
            residence.reserve_states(parameters)
            residence.relocate_all([pair for piece in pieces for pair in piece])
            with optimizers.hidden_gradients(attached.optimizer) as gradients, contextlib.ExitStack() as in_flight:
                stagings = (in_flight.enter_context(self._staged(piece, gradients)) for piece in pieces)
                coming, finish = next(stagings, None), None
                for piece in pieces:
                    staging = coming and coming.arrived()
                    coming = next(stagings, None)
                    self.update(piece, staging, gradients, *args, **kwargs)
                    before, finish = finish, staging and in_flight.callback(staging.send())
                    if before:
                        before()
                if outside:
                    attached.update(outside, gradients, *args, **kwargs)

    def _all_pieces(self) -> list[Piece]:
        rows, off_device = self._residence.rows(), self._residence.off_device
        if self._partitioned_for[0] is not rows or self._partitioned_for[1] is not off_device:
            own = {row.name: (x, row) for x, row in rows.values() if row.stepping and self._is_own(row)}
            pieces = pieces_of([row for _, row in own.values()], off_device, self._residence.profile)
            self._pieces, self._partitioned_for = (
                [[own[row.name] for row in piece] for piece in pieces],
                (rows, off_device),
            )
        return self._pieces

    def _is_own(self, row: Parameter) -> bool:
        return row.stepping is not None and row.stepping.optimizer == self.attached.number

    @contextlib.contextmanager
    def synchronized(self) -> Iterator[None]:
        """A context manager that waits for all copies to the tiers when its block ends."""
        try:
            yield
        finally:
            self._residence.tiers.synchronize()

    @contextlib.contextmanager
    def _staged(self, piece: Piece, gradients: Mapping[int, torch.Tensor]) -> Iterator[Staging | None]:
        """Start a piece's staging, and wait for it on exit, so that after an error no copy arrives in freed memory."""
        staging = self.staging(piece, gradients)
        try:
            yield staging
        finally:
            with contextlib.suppress(RuntimeError):
                staging and staging.arrived()

    def staging(self, piece: Piece, gradients: Mapping[int, torch.Tensor]) -> Staging | None:
        """Start to copy a piece's offloaded tensors to the device. Returns None if its update needs no copies."""
        residence, row = self._residence, piece[0][1]
        if row.update(residence.off_device) is not Update.STREAMED:
            return None
        written = (each for tensor, _ in piece for each in (tensor, *self.attached.bulk_of(tensor)))
        read = (gradients[id(tensor)] for tensor, _ in piece if id(tensor) in gradients)
        return Staging(residence.tier_of(row), [*filter(residence.holds, written)], [*filter(residence.holds, read)])

    def update(
        self, piece: Piece, staging: Staging | None, gradients: Mapping[int, Any], *args: Any, **kwargs: Any
    ) -> None:
        """Update one piece, through its `staging` if it has one, and move any new state to its tier."""
        residence, attached, tensors = self._residence, self.attached, [tensor for tensor, _ in piece]
        on_host = [each for each in tensors if each.device.type != residence.tiers.device.type]
        groups = attached.groups() if on_host else {}
        for each in on_host:
            attached.move_counters(each, groups[id(each)], residence.tiers.device if staging else each.device)
        here = optimizers.scalers_tensors_on_host(attached.optimizer) if on_host else contextlib.nullcontext()
        with staging.on_device() if staging else here:
            attached.update(tensors, gradients, *args, **kwargs)
        for tensor, row in piece if any(piece[0][1].away(residence.off_device)) else ():
            residence.relocate(tensor, row)  # Its first state.
            for each in filter(residence.holds, (tensor, gradients[id(tensor)], *attached.bulk_of(tensor))):
                residence.tiers.release(dtensor.local(each))

    def before_load(self, optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        """A pre-hook of `load_state_dict` that takes the entries that belong on a tier out of the `saved` state.

        torch would move all of the state to the parameters' devices.
        """
        own, given = (
            [x for each in groups for x in each["params"]] for groups in (optimizer.param_groups, saved["param_groups"])
        )
        state, self._loading = (
            {key: dict(each) if type(each) is dict else each for key, each in saved["state"].items()},
            [],
        )
        for key, parameter in zip(given, own, strict=True) if len(own) == len(given) else ():
            for name, value in list(state.get(key, {}).items()):
                if torch.is_tensor(kept := self._residence.loaded(parameter, name, value)) and self._residence.holds(
                    kept
                ):
                    self._loading.append((parameter, name, kept))
                    del state[key][name]
        return saved | {"state": state}

    def after_load(self, optimizer: torch.optim.Optimizer) -> None:
        """A post-hook of `load_state_dict` that puts back the entries that `before_load` took out."""
        for parameter, name, value in self._loading:
            optimizer.state[parameter][name] = value
        self._loading, self._residence.is_settled = [], False
        if self.attached.fault is not None:
            self.attached.fault.has_state = True
