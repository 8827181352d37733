"""What a rank says that it is about to do, and the message if the ranks say different things."""

import copy
import hashlib
import itertools
from collections.abc import Iterable, Sequence

ALL, DATA, BATCH = range(3)


class Near(str):
    """A line of a claim that is compared approximately.

    It counts as equal to another line of the same `subject` whose `numbers` are within the `tolerance`.
    """

    subject: str
    numbers: Sequence[float]
    tolerance: float


class Claim:
    """A description of what a rank is about to do, in `lines` of text that must be the same on all ranks.

    The lines in `data` must be the same only along FSDP's axes, and those in `batch` only among the ranks that take one
    batch. Ranks exchange the `digests`, and the text only if those differ.
    """

    def __init__(self, lines: Iterable[str] = (), *, data: Iterable[str] = (), batch: Iterable[str] = ()) -> None:
        self.parts = tuple(lines), tuple(data), tuple(batch)
        self.digests = [*map(digest, self.parts)]

    def extended(self, *, data: Iterable[str] = (), batch: Iterable[str] = ()) -> "Claim":
        """A copy of the claim with more lines. They come first, as they are likelier to cause a difference."""
        claim = copy.copy(self)
        added = (), tuple(data), tuple(batch)
        claim.parts = tuple((*new, *old) for new, old in zip(added, self.parts, strict=True))  # type: ignore[assignment]
        claim.digests = [old ^ digest(new) if new else old for new, old in zip(added, self.digests, strict=True)]
        return claim


def digest(lines: Iterable[str]) -> int:
    """A 56-bit hash of the lines, which is the same in every process and fits in an int64."""
    return int.from_bytes(hashlib.blake2b("\n".join(lines).encode(errors="replace"), digest_size=7).digest())


def disagreement(lines_by_rank: Sequence[tuple[int, Sequence[str]]]) -> str | None:
    """A message that quotes the first line in which some rank differs from the first rank, or None if all agree."""
    (first, ours), *others = lines_by_rank
    for rank, theirs in others:
        for one, other in itertools.zip_longest(ours, theirs, fillvalue="nothing more"):
            if one != other and not _are_near(one, other):
                return f"The ranks differ. Where rank {first} has {one}, rank {rank} has {other}."
    return None


def _are_near(one: str, other: str) -> bool:
    if not (isinstance(one, Near) and isinstance(other, Near) and one.subject == other.subject):
        return False
    return all(abs(x - y) <= one.tolerance for x, y in zip(one.numbers, other.numbers, strict=True))
