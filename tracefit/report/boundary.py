"""The largest batch, the longest sequence and the fewest ranks that fit, in few tries, since each is a dry run."""

import bisect
import dataclasses
import functools
import math
import sys
from collections.abc import Callable, Sequence

from tracefit.planner.refusal import NoPlan
from tracefit.report.job import Job
from tracefit.transforms.budget import format_bytes, parse_bytes

MOST_TOKENS, _MOST_RANKS = 2**27, 2**12
_GUESSES = 6  # After so many, halving is surer.
_LENGTHS, _FIRST_LENGTHS = 16, (2**15, 2**10, 0)  # Those in each doubling, and those that searches start from.


def last_fitting(
    sizes: Sequence[int], need: Callable[[int], int], budget: int, scale: Callable[[int], float], first_step: int = 1
) -> int | None:
    """The last of `sizes` whose `need` is within `budget`, or None if not even the first is.

    `need` must rise along `sizes`. The search is quickest if it is about linear in `scale(size)`.
    """
    needs = {0: need(sizes[0])}
    if needs[0] > budget:
        return None
    fits, fails = 0, len(sizes)
    while fails - fits > 1:
        other = fails if fails in needs else max((at for at in needs if at < fits), default=None)
        guess = fits + first_step
        if other is not None and needs[other] != needs[fits]:
            slope = (scale(sizes[other]) - scale(sizes[fits])) / (needs[other] - needs[fits])
            guess = bisect.bisect_right(sizes, scale(sizes[fits]) + slope * (budget - needs[fits]), key=scale) - 1
        if len(needs) >= _GUESSES:
            guess = (fits + fails) // 2 if fails in needs else 2 * fits + 1
        guess = min(max(guess, fits + 1), fails - 1)
        needs[guess] = need(sizes[guess])
        fits, fails = (guess, fails) if needs[guess] <= budget else (fits, guess)
    return sizes[fits]


def _smallest(job: Job) -> NoPlan:
    found = job.smallest()
    need = format_bytes(found.need, round_up=True)
    print(
        f"With --ranks {job.ranks} --batch {job.batch} --seq {job.length}, the smallest plan needs {need}.",
        file=sys.stderr,
    )
    return found


def _need(job: Job) -> int:
    """The device memory of the job's smallest plan, with what the host cannot hold of it."""
    found = _smallest(job)
    return found.need + max(0, found.host_bytes - (job.device.host_memory or found.host_bytes))


def longest_sequence(job: Job) -> Job:
    """The job with the longest sequence that fits, to within a sixteenth, or else with the shortest that is tried."""
    most = min(job.longest or MOST_TOKENS, MOST_TOKENS // job.batch)
    lengths = {(_LENGTHS + step) << power for power in range(most.bit_length()) for step in range(_LENGTHS)}
    sizes = sorted({each for each in lengths if each < most} | {most})
    need, budget = functools.cache(lambda x: _need(dataclasses.replace(job, length=x))), parse_bytes(job.budget)
    # Short sequences say nothing of the slope, because their peak lies elsewhere.
    starts = [*dict.fromkeys(bisect.bisect_left(sizes, min(most, each)) for each in _FIRST_LENGTHS)]
    for start, end in zip(starts, [len(sizes), *starts], strict=False):
        if (found := last_fitting(sizes[start:end], need, budget, float, _LENGTHS)) is not None:
            return dataclasses.replace(job, length=found)
    return dataclasses.replace(job, length=sizes[0])


def largest_batch(job: Job) -> Job:
    """The job with the largest batch that fits, or else with a batch of 1."""
    sizes = range(1, MOST_TOKENS // job.length + 1)
    found = last_fitting(sizes, lambda x: _need(dataclasses.replace(job, batch=x)), parse_bytes(job.budget), float)
    return dataclasses.replace(job, batch=found or 1)


def ranks_for(job: Job, failure: NoPlan) -> int | None:
    """An estimate of the ranks on which the job would fit, or None if what is not sharded is already too much."""
    sharded = sum(size for kind, size in failure.kinds if kind in ("weights", "gradients", "optimizer"))
    spare = parse_bytes(job.budget) - (failure.need - sharded)
    count = math.ceil(job.ranks * sharded / spare / job.batch_ranks) * job.batch_ranks if spare > 0 else 0
    return count if job.ranks < count <= _MOST_RANKS else None


def fewest_ranks(job: Job) -> Job:
    """The job on the fewest ranks that fit, or else on the most that were tried.

    The search starts low, since a weight with fewer rows than ranks is not sharded.
    """
    budget, step = parse_bytes(job.budget), job.batch_ranks
    smallest = functools.cache(lambda ranks: _smallest(dataclasses.replace(job, ranks=ranks)))
    too_few, ranks = 0, step
    while (failure := smallest(ranks)).need > budget:
        more = ranks_for(dataclasses.replace(job, ranks=ranks), failure)
        more = more or (2 * ranks if ranks == step else None)  # The peak of one rank may lie elsewhere.
        if more is None or (too_few and failure.need >= smallest(too_few).need):
            return dataclasses.replace(job, ranks=ranks)
        too_few, ranks = ranks, more
    found = last_fitting(range(ranks, too_few, -step), lambda x: smallest(x).need, budget, lambda x: 1 / x)
    return dataclasses.replace(job, ranks=found or ranks)
