"""The split of a job's ranks among the kinds of parallelism that trains on most tokens in a second."""

import dataclasses
import sys
from collections.abc import Iterator
from typing import NamedTuple

from tracefit.errors import InternalError, TracefitError
from tracefit.planner.refusal import NoPlan
from tracefit.report.explain import Report
from tracefit.report.job import Job

_MOST_TENSOR_RANKS = 8  # They wait for each other in every layer, and so must share a machine.


class Split(NamedTuple):
    """One division of the ranks among the axes. If it does not fit, `peak_bytes` is that of its smallest plan."""

    data_ranks: int
    context_ranks: int
    tensor_ranks: int
    fits: bool
    peak_bytes: int
    tokens_per_second: float | None
    expert_ranks: int | None = None  # None unless the search is about experts.

    def __str__(self) -> str:
        result = f"about {self.tokens_per_second:,.0f} tokens a second" if self.fits else "does not fit"
        if self.expert_ranks is not None:
            how = "Moving tokens" if self.expert_ranks > 1 else "Gathering experts"
            return f"{how} (--expert-parallel {self.expert_ranks}): {result}."
        return f"Data {self.data_ranks} x context {self.context_ranks} x tensor {self.tensor_ranks}: {result}."


def fastest_split(job: Job, tensor_ranks: int | None) -> tuple[Job, Report | NoPlan, list[Split]]:
    """The fastest job, its result, and all splits that were tried. If none fits, it is the one that needs least."""
    return _fastest([*_dry_runs(job, tensor_ranks)])


def faster_for_experts(job: Job) -> tuple[Job, Report | NoPlan, list[Split]]:
    """The same for the choice between gathering the experts and moving the tokens, which wins for fewer tokens."""
    tried = []
    for count in dict.fromkeys((1, job.ranks // job.tensor_ranks)):
        print(f"Trying --expert-parallel {count}.", file=sys.stderr)
        result = (own := dataclasses.replace(job, expert_ranks=count)).run()
        tried.append((own, result, _split(own, result)._replace(expert_ranks=count)))
    return _fastest(tried)


def _split(job: Job, result: Report | NoPlan) -> Split:
    counts = data, _, _ = job.ranks // job.batch_ranks, job.context_ranks, job.tensor_ranks
    if isinstance(result, NoPlan):
        return Split(*counts, False, result.need, None)
    rate = data * job.batch * job.length / result._data(with_steps=False)["estimated_seconds"]["step"]
    return Split(*counts, True, result.peak_bytes, rate)


def _fastest(tried: list[tuple[Job, Report | NoPlan, Split]]) -> tuple[Job, Report | NoPlan, list[Split]]:
    own, result, _ = max(tried, key=lambda each: (each[2].tokens_per_second or 0, -each[2].peak_bytes))
    return own, result, [each[2] for each in tried]


def _dry_runs(job: Job, tensor_ranks: int | None) -> Iterator[tuple[Job, Report | NoPlan, Split]]:
    """For each count of tensor ranks, fewer and fewer context ranks, until the sequence no longer fits."""
    for tensor in [tensor_ranks] if tensor_ranks else [x for x in _divisors(job.ranks) if x <= _MOST_TENSOR_RANKS]:
        for context in (each for each in reversed(_divisors(job.ranks // tensor)) if each <= job.length):
            own = dataclasses.replace(job, tensor_ranks=tensor, context_ranks=context)
            print(f"Trying --context-parallel {context} --tensor-parallel {tensor}.", file=sys.stderr)
            try:
                result = own.run()
            except TracefitError as error:  # The model cannot be split so.
                if isinstance(error, InternalError) or (context == 1 and tensor == (tensor_ranks or 1)):
                    raise
                continue
            yield own, result, _split(own, result)
            if isinstance(result, NoPlan):
                break


def _divisors(count: int) -> list[int]:
    return [each for each in range(1, count + 1) if count % each == 0]
