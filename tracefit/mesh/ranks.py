"""Keeping ranks in step: they go on together or refuse together, so that none is left waiting in a collective."""

import contextlib
import copy
import hashlib
import itertools
import os
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar, TypeVar

import torch
import torch.distributed as dist

from tracefit.compat import collectives
from tracefit.errors import Again, TracefitError

_FAILED = -1
_DIGEST_TAG = 0x7D16
_MOST_PEERS = 8  # Up to here a message to each rank is quicker than gloo's all-reduce.
_SHARED = "_tracefit_shared_on"
_SAME_BATCH = (
    "Tensor-parallel ranks each compute a part of one result, so give them the same batch, in the same mode, and "
    "compute the same loss from it. Only ranks on FSDP's axis take different batches."
)
T = TypeVar("T")
_groups_in_use: "weakref.WeakSet[dist.ProcessGroup]" = weakref.WeakSet()


class Claim:
    """What a rank is about to do, in `lines` that must be the same on all ranks.

    Those for an axis must be the same only among the ranks that differ in that axis alone.
    """

    def __init__(self, lines: Iterable[str] = (), *, data: Iterable[str] = (), tensor: Iterable[str] = ()) -> None:
        self.parts = tuple(lines), tuple(data), tuple(tensor)
        self.digests = [*map(_digest, self.parts)]

    def extended(self, *, data: Iterable[str] = (), tensor: Iterable[str] = ()) -> "Claim":
        """The new lines come first, as they are likelier to be the cause of a difference."""
        claim = copy.copy(self)
        added = (), tuple(data), tuple(tensor)
        claim.parts = tuple((*new, *old) for new, old in zip(added, self.parts, strict=True))  # type: ignore[assignment]
        claim.digests = [old ^ _digest(new) if new else old for new, old in zip(added, self.digests, strict=True)]
        return claim


def _digest(lines: Iterable[str]) -> int:
    return int.from_bytes(hashlib.blake2b("\n".join(lines).encode(errors="replace"), digest_size=7).digest())


class Vote:
    """If the ranks of a data axis were allowed to differ and do, `differences` has all ranks' digests for it."""

    claim = Claim()
    differences: tuple[int, ...] | None = None


@contextlib.contextmanager
def lost_contact() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        # Others may be waiting for this rank, and not for the one that is gone.
        for group in list(_groups_in_use):
            collectives.disconnect(group)
        _groups_in_use.clear()
        raise TracefitError(
            f"Rank {dist.get_rank()} lost contact with another rank, which has died or stopped calling the model. "
            f"The cause is in that rank's output. ({error})"
        ) from error


class Ranks:
    """The processes of `group`; None is this process alone. `subgroups` are those that their traces also use.

    `grid` has their ranks in `group`, with a row for each place on the tensor axis.
    """

    # The exchange runs on CPU tensors, so that it never waits for a GPU.
    _side_groups: ClassVar["weakref.WeakKeyDictionary[dist.ProcessGroup, Any]"] = weakref.WeakKeyDictionary()

    def __init__(
        self,
        group: dist.ProcessGroup | None = None,
        subgroups: Iterable[dist.ProcessGroup] = (),
        grid: Sequence[Sequence[int]] | None = None,
    ) -> None:
        self.group, self._side = group, None
        self.rank, self.count = (0, 1) if group is None else (group.rank(), group.size())
        grid = grid or [range(self.count)]
        self._teams = [range(self.count)], grid, list(zip(*grid, strict=True))  # For each part of a claim.
        self.data_team = next(team for team in grid if self.rank in team)
        self.leader = next(team[0] for team in self._teams[2] if self.rank in team)  # The first on its tensor axis.
        if isinstance(group, dist.ProcessGroup) and self.count > 1:  # A dry run's groups are not.
            if dist.get_backend(group) != "gloo" and group not in self._side_groups:
                members = dist.get_process_group_ranks(group)
                with lost_contact():
                    self._side_groups[group] = dist.new_group(members, backend="gloo", use_local_synchronization=True)
            self._side = self._side_groups.get(group, group)
            _groups_in_use.update((group, self._side, *subgroups))

    @contextlib.contextmanager
    def together(self, advice: str = "", data_may_differ: bool = False) -> Iterator[Vote]:
        """If the block raises on any rank, or the claims that it sets differ, every rank raises."""
        vote = Vote()
        if self._side is None:
            yield vote
            return
        try:
            yield vote
        except Exception as error:
            if vars(error).setdefault(_SHARED, None) != id(self._side):  # Else an inner block has told the others.
                vars(error)[_SHARED] = id(self._side)
                text = str(error) if isinstance(error, TracefitError) else f"{type(error).__name__}: {error}"
                details: dict[int, Any] = {}
                with contextlib.suppress(TracefitError):  # This rank's own error says more than a lost connection.
                    self._digests([_FAILED] * 3)
                    details = self._details(None if isinstance(error, Again) else text)
                if isinstance(error, Again) and (failure := _failure_in(details.items())):
                    raise self._shared(TracefitError(failure)) from None
            raise
        digests = self._digests(vote.claim.digests)
        for part, teams in enumerate(self._teams):
            for team in teams:
                differ = len({digests[rank][part] for rank in team}) > 1
                if differ and part == 1 and data_may_differ:
                    vote.differences = tuple(each[0] ^ each[1] for each in digests)
                elif differ:
                    details = self._details(vote.claim.parts)
                    if (failure := _failure_in(details.items())) is None and None in details.values():
                        raise self._shared(Again("Another rank must capture this call anew."))
                    advice = _SAME_BATCH if part == 2 else advice
                    raise self._shared(TracefitError(failure or _disagreement([*details.items()], team, part, advice)))

    def _shared(self, error: TracefitError) -> TracefitError:
        vars(error)[_SHARED] = id(self._side)
        return error

    def from_first(self, value: T) -> T:
        return self.from_all(value)[0]

    def from_all(self, value: T) -> list[T]:
        return [value] if self._side is None else list(self._details(value).values())

    def least(self, value: int) -> int:
        return value if self._side is None else min(self._digests([value] * 3))[0]

    @property
    def cpu_group(self) -> dist.ProcessGroup | None:
        return self._side

    def _digests(self, own: Sequence[int]) -> list[list[int]]:
        assert self._side is not None
        side, rank, count = self._side, self._side.rank(), self._side.size()
        digests = torch.zeros(count, len(own), dtype=torch.int64, device="cpu")
        digests.numpy()[rank] = own
        with lost_contact():
            if count > _MOST_PEERS:
                dist.all_reduce(digests, group=side)
            else:
                rows, peers = digests.unbind(), [peer for peer in range(count) if peer != rank]
                works = [side.recv([rows[peer]], peer, _DIGEST_TAG) for peer in peers]
                for work in [*(side.send([rows[rank]], peer, _DIGEST_TAG) for peer in peers), *works]:
                    work.wait()
        return digests.tolist()

    def _details(self, own: object) -> dict[int, Any]:
        assert self._side is not None
        details: list[Any] = [None] * self._side.size()
        with lost_contact(), torch.device("cpu"):
            dist.all_gather_object(details, own, group=self._side)
        return dict(zip(dist.get_process_group_ranks(self._side), details, strict=True))


def _failure_in(details: Iterable[tuple[int, Any]]) -> str | None:
    return next((f"Rank {rank} cannot go on: {each}" for rank, each in details if isinstance(each, str)), None)


def _disagreement(details: Sequence[tuple[int, Any]], team: Iterable[int], part: int, advice: str) -> str:
    (first, ours), *others = ((details[member][0], details[member][1][part]) for member in team)
    rank, theirs = next((rank, lines) for rank, lines in others if lines != ours)
    pairs = itertools.zip_longest(ours, theirs, fillvalue="nothing more")
    one, other = next(pair for pair in pairs if pair[0] != pair[1])
    return f"The ranks differ. Where rank {first} has {one}, rank {rank} has {other}. {advice}"


def is_launched() -> bool:
    return dist.is_available() and (dist.is_initialized() or int(os.environ.get("WORLD_SIZE", "1")) > 1)


def local_device() -> torch.device:
    """`cuda:LOCAL_RANK` where there is a GPU."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    index = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
    if index >= torch.cuda.device_count():
        raise TracefitError(
            f"Local rank {index} has no GPU: this machine has {torch.cuda.device_count()}. "
            "Start fewer ranks, or hide the GPUs with CUDA_VISIBLE_DEVICES= to run on the CPU."
        )
    return torch.device("cuda", index)


def start_process_group(device: torch.device, also_for_cpu: bool) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if not dist.is_initialized():
        try:
            backend = dist.get_default_backend_for_device(device)
            dist.init_process_group(
                f"cpu:gloo,{device.type}:{backend}" if also_for_cpu and backend != "gloo" else backend
            )
        except ValueError as error:
            raise TracefitError(
                f"WORLD_SIZE is set, but no process group could be started: {error}. Launch the script with torchrun."
            ) from error
