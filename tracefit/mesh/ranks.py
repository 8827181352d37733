"""Keeping ranks in step: they go on together or refuse together, so that none is left waiting in a collective."""

import contextlib
import functools
import sys
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch.distributed as dist

from tracefit import signals
from tracefit.errors import ALL_THEN_ONE, RecaptureNeeded, TracefitError, listing
from tracefit.mesh import groups
from tracefit.mesh.claims import ALL, BATCH, DATA, Claim, digest, disagreement
from tracefit.mesh.control import ControlChannel, Row, Status, control_channel_of
from tracefit.mesh.forecast import Pass

_SHARED = "_tracefit_shared_on"
_END = "the end of a pass"
# A signal reaches the ranks at different times. A rank whose handler saves waits this many rounds for the others, and
# gives up on ranks that wait in one of the user's own collectives.
_ROUNDS_FOR_SIGNAL, _PAUSE_SECONDS, _SECONDS_FOR_SIGNAL = 15, 0.2, 8
_SAME_BATCH = (
    "Tensor-parallel and context-parallel ranks each compute a part of one result, so give them the same batch, in the "
    "same mode, and compute the same loss from it. Only ranks that differ on FSDP's axis alone take different batches. "
    "A random collator or dataset needs the same seed on these ranks, also in a DataLoader's workers."
)
_SAME_CALLS = "Every rank must make the same calls, in the same order."
T = TypeVar("T")


class Vote:
    """What one rank contributes to a handshake at a `place` in the code, and what it learns from the others.

    The ranks' claims are compared only if all ranks have the same `setting`. `number` is any integer of which the ranks
    need the least, and `generators` is a digest of the random generators' states. A pass that has a `join` may be
    forecast. `rows` has all ranks' rows, once they are known.
    """

    def __init__(self, place: str, advice: str = "", data_may_differ: bool = False) -> None:
        self.place, self.advice, self.data_may_differ = place, advice, data_may_differ
        self.claim = Claim()
        self.setting = self.number = self.generators = self.hint = self.patience = 0
        self.join: Callable[[], None] | None = None
        self.rows: list[Row] = []
        self.differences: tuple[int, ...] | None = None  # All ranks' digests, if those of a data axis differ.
        self.pending: Callable[[], list[Row]] | None = None  # Waits for the rows, if this rank has not.
        self.was_early = False  # This rank has run the pass though another rank had something else to do.

    def row(self, status: Status) -> Row:
        """The vote as the integers that are sent on the control channel."""
        numbers: Any = self.setting, self.number, self.generators, 2 * self.hint + (self.join is not None)
        return Row(_digest_of(self.place), status, self.patience, *self.claim.digests, *numbers)

    def is_settled(self) -> bool:
        """Whether all ranks have sent the same `setting`."""
        return all(each.setting == self.setting for each in self.rows)

    def least(self) -> int:
        """The smallest `number` that any rank has sent, or this rank's own if no rows have come."""
        return min((each.number for each in self.rows), default=self.number)


@functools.lru_cache(maxsize=1024)
def _digest_of(place: str) -> int:
    return digest([place])


def _caller() -> str:
    frame = sys._getframe(2)
    return f"{frame.f_code.co_name} of {frame.f_globals['__name__']}, line {frame.f_lineno}"


def _key(row: Row) -> tuple[int, ...]:
    return row.place, row.lines, row.data, row.batch, row.setting, row.hint % 2


class Ranks:
    """The processes of `group`, and the handshakes that keep them in step. A group of None is this process alone.

    `subgroups` are the other groups that their traces use. `grid` has their ranks in `group`, with a row for each index
    on the tensor-parallel axis.
    """

    def __init__(
        self,
        group: dist.ProcessGroup | None = None,
        subgroups: Iterable[dist.ProcessGroup] = (),
        grid: Sequence[Sequence[int]] | None = None,
    ) -> None:
        self.group = group
        self.control: ControlChannel | None = None
        self.rank, self.count = (0, 1) if group is None else (group.rank(), group.size())
        grid = grid or [range(self.count)]
        self._teams: list[Any] = [[range(self.count)], grid, [*zip(*grid, strict=True)]]  # For each part of a claim.
        self.data_ranks = next(each for each in grid if self.rank in each)
        if isinstance(group, dist.ProcessGroup) and self.count > 1:  # A dry run's groups are not.
            self.control = control_channel_of(group)
            groups.use((group, self.control.group, *subgroups))

    @property
    def batch_groups(self) -> Sequence[Sequence[int]]:
        """The ranks, partitioned so that the ranks of each part take the same batch."""
        teams: Sequence[Sequence[int]] = self._teams[BATCH]
        return teams

    @property
    def batch_group(self) -> Sequence[int]:
        """The ranks that take the same batch as this one, itself included."""
        return next(each for each in self.batch_groups if self.rank in each)

    def share_batches(self, others: Collection[int]) -> None:
        """Merge the `batch_groups` of the `others`, which are ranks that take this rank's batch. All ranks call it."""
        own = sorted(rank for team in self.batch_groups if not set(team).isdisjoint(others) for rank in team)
        self._teams[BATCH] = sorted(set(self.from_all(tuple(own))))

    def together(self, advice: str = "") -> contextlib.AbstractContextManager[Vote]:
        """A context manager that yields a `Vote`, and ends with a handshake.

        If the block raises on any rank, or the claims that it sets differ, every rank raises. `advice` ends the message
        about a difference.
        """
        vote = Vote(_caller(), advice)
        vote.patience = _ROUNDS_FOR_SIGNAL if self.control is not None and advice and signals.is_handling() else 0
        return self._voting(vote, self._meet)

    def starting(self, place: str, advice: str) -> contextlib.AbstractContextManager[Vote]:
        """Like `together`, for the block that prepares a pass, in which ranks may use different parameters.

        If the block gives the vote a `join`, the handshake may be left pending, so `ending` must follow.
        """
        return self._voting(Vote(place, advice, data_may_differ=True), self._start)

    @contextlib.contextmanager
    def ending(self, start: Vote) -> Iterator[None]:
        """Wrap a pass's collectives, and end with a handshake that raises on all ranks if any has failed.

        It first completes the handshake of `start`, if that is still pending.
        """
        try:
            with self._voting(Vote(_END), self._meet):
                try:
                    yield
                finally:
                    if start.pending is not None and self.control is not None:
                        start.rows, start.pending = start.pending(), None
                        start.was_early = any(each.status != Status.RUNNING for each in start.rows)
                        self.control.forecast.note_difference(has_cost=True) if start.was_early else self._note(start)
        finally:
            start.pending = None

    def from_first(self, value: T) -> T:
        """Rank 0's `value`, on every rank. All ranks must call it."""
        return self._from_all(value if self.rank == 0 else None, _caller())[0]

    def from_all(self, value: T) -> list[T]:
        """Every rank's `value`, in the order of the ranks. All ranks must call it."""
        return self._from_all(value, _caller())

    def least(self, value: int) -> int:
        """The minimum of `value` over the ranks. All ranks must call it."""
        vote = Vote(_caller())
        vote.number = value
        if self.control is not None:
            self._meet(vote)
        return vote.least()

    def or_closing(self) -> contextlib.AbstractContextManager[None]:
        """A context manager for collectives outside a trace. It closes the groups if the block raises."""
        return groups.closing_on_error(self.control is not None)

    def signals_held(self) -> contextlib.AbstractContextManager[None]:
        """A context manager that defers signals to the block's end. With other ranks it defers Ctrl-C too."""
        return signals.held(takes_interrupts=self.control is not None)

    def _from_all(self, value: Any, place: str) -> list[Any]:
        if self.control is None:
            return [value]
        self._meet(Vote(place))
        return self.control.objects(value)

    @contextlib.contextmanager
    def _voting(self, vote: Vote, meet: Callable[[Vote], None]) -> Iterator[Vote]:
        if self.control is None:
            yield vote
            return
        try:
            yield vote
        except BaseException as error:
            if vars(error).get(_SHARED) != id(self.control) and not isinstance(error, groups.LostContact):
                self._tell(vote, error)  # Otherwise an inner block has told the others.
            raise
        meet(vote)

    def _tell(self, vote: Vote, error: BaseException) -> None:
        vars(error)[_SHARED] = id(self.control)
        text = str(error) if isinstance(error, TracefitError) else f"{type(error).__name__}: {error}"
        try:
            self._meet(vote, Status.FAILED, None if isinstance(error, RecaptureNeeded) else text)
        except TracefitError as others:  # This rank's own error says more, unless it only asks for a recapture.
            if isinstance(error, RecaptureNeeded) and not isinstance(others, RecaptureNeeded):
                raise

    def _start(self, vote: Vote) -> None:
        assert self.control is not None
        row, expected = vote.row(Status.RUNNING), self.control.forecast.next()
        if expected is not None and expected.key == _key(row):
            vote.pending = self.control.post(row)
        else:
            self._meet(vote)
            self._note(vote)

    def _note(self, vote: Vote) -> None:
        assert self.control is not None
        if len({(_key(each), each.hint) for each in vote.rows}) > 1:
            self.control.forecast.note_difference()
        else:
            run = Pass(_key(vote.rows[0]), vote.join or (lambda: None))
            self.control.forecast.note(run, vote.hint, may_forecast=vote.join is not None)

    def _meet(self, vote: Vote, status: Status = Status.WAITING, failure: str | None = None) -> None:
        """Run a handshake. It raises unless all ranks are at this place, none has failed, and their claims agree."""
        control = self.control
        assert control is not None
        while True:
            vote.rows = rows = control.round(vote.row(status), _SECONDS_FOR_SIGNAL if vote.patience else None)
            if absent := [x for x, row in zip(control.members, rows, strict=True) if row.status == Status.ABSENT]:
                raise self._shared(
                    TracefitError(
                        f"Rank {dist.get_rank()} needs all ranks here, but rank {listing(absent)} waits in a barrier "
                        f"or another collective of the script's own. {vote.advice or _SAME_CALLS} {ALL_THEN_ONE}"
                    )
                )
            if any(each.status == Status.RUNNING for each in rows):
                self._join(control)
            elif any(each.status == Status.FAILED for each in rows):
                raise self._shared(self._failure(control, failure if status is Status.FAILED else vote))
            elif len({each.place for each in rows}) == 1:
                return self._compare(vote, control) if vote.is_settled() else None
            elif (patience := max(each.patience for each in rows)) > 1:
                vote.patience = vote.patience and patience - 1
                time.sleep(_PAUSE_SECONDS)
                signals.run_pending()
            else:
                said = [*zip(control.members, control.objects([*vote.claim.parts[ALL][:1], vote.place]), strict=True)]
                raise self._shared(TracefitError(f"{disagreement(said)} {vote.advice or _SAME_CALLS}"))

    def _join(self, control: ControlChannel) -> None:
        """Take part in the collectives of the forecast pass, which other ranks have begun."""
        expected = control.forecast.next()
        control.forecast.note_difference(has_cost=True)
        with groups.closing_on_error():
            assert expected is not None
            expected.join()
        self._meet(Vote(_END))

    def _failure(self, control: ControlChannel, own: Vote | str | None) -> TracefitError:
        texts = zip(control.members, control.objects(None if isinstance(own, Vote) else own), strict=True)
        message = next((f"Rank {rank} cannot go on: {text}" for rank, text in texts if text is not None), None)
        return (
            RecaptureNeeded("Another rank must capture this call anew.") if message is None else TracefitError(message)
        )

    def _compare(self, vote: Vote, control: ControlChannel) -> None:
        digests, claims = [(each.lines, each.data, each.batch) for each in vote.rows], None
        for part, teams in enumerate(self._teams):
            for team in (each for each in teams if len({digests[rank][part] for rank in each}) > 1):
                if part == DATA and vote.data_may_differ:
                    vote.differences = tuple(each.place ^ each.lines ^ each.data for each in vote.rows)
                    continue
                claims = claims or control.objects(vote.claim.parts)
                if found := disagreement([(control.members[rank], claims[rank][part]) for rank in team]):
                    raise self._shared(TracefitError(f"{found} {_SAME_BATCH if part == BATCH else vote.advice}"))

    def _shared(self, error: TracefitError) -> TracefitError:
        assert self.control is not None
        self.control.forecast.note_difference()
        vars(error)[_SHARED] = id(self.control)
        return error
