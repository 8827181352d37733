"""For a job that does not fit: the changes to its command that would, each tried in a dry run of its own."""

import dataclasses
import sys
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from tracefit.errors import InternalError, TracefitError
from tracefit.planner.refusal import NoPlan
from tracefit.report.boundary import ranks_for
from tracefit.report.explain import Report
from tracefit.report.job import Job
from tracefit.transforms.budget import enough_for, format_bytes, parse_bytes


class Remedy(NamedTuple):
    """A change to the command with which the job would fit, and the figures of that plan."""

    change: str
    peak_bytes: int
    host_bytes: int
    disk_bytes: int
    estimated_seconds: float

    def __str__(self) -> str:
        away = {"on the host": self.host_bytes, "on disk": self.disk_bytes}
        parts = [format_bytes(self.peak_bytes), *(f"{format_bytes(x)} {where}" for where, x in away.items() if x)]
        return f"{self.change} would fit: {', '.join(parts)}, and about {self.estimated_seconds:.3g} s in each step."


def remedies(job: Job, failure: NoPlan) -> Iterator[Remedy]:
    """The changes that would make the job fit."""
    if failure.is_tier_full:
        change = f"--host-memory {enough_for(failure.host_bytes)}"
    else:
        change = f"--budget {enough_for(failure.need)}"
    if failure.is_tier_full or failure.need <= (job.usable_bytes or failure.need):
        yield Remedy(change, failure.need, failure.host_bytes, failure.disk_bytes, failure.seconds)
    for change, other in _candidates(job, failure) if job.budget else ():
        print(f"Trying {change}.", file=sys.stderr)
        try:
            result = other.run()
        except InternalError:
            raise
        except TracefitError:  # This model cannot run so.
            continue
        if isinstance(result, Report):
            data = result._data(with_steps=False)
            sizes = (data[key] for key in ("peak_bytes", "host_bytes", "disk_bytes"))
            yield Remedy(change, *sizes, estimated_seconds=data["estimated_seconds"]["step"])  # type: ignore[misc]


def _candidates(job: Job, failure: NoPlan) -> Iterator[tuple[str, Job]]:
    """The changes that are worth a dry run, since they act on enough of what fills the peak."""
    kinds, is_gpu = Counter(dict(failure.kinds)), job.device.type == "cuda"
    excess, activations = failure.need - parse_bytes(job.budget), kinds["activations"] + failure.held_output_bytes
    if failure.is_tier_full:
        excess, activations = failure.host_bytes - (job.device.host_memory or 0), failure.offloaded_bytes

    def changed(**changes: object) -> Job:
        return dataclasses.replace(job, **changes)  # type: ignore[arg-type]

    if job.optimizer == "adamw" and failure.temporaries >= excess:
        yield "--optimizer adamw-fused", changed(optimizer="adamw-fused")
    frees_gradients = failure.is_tier_full or kinds["gradients"] + failure.temporaries >= excess
    if job.optimizer != "none" and not job.in_backward and frees_gradients:
        yield "--in-backward", changed(in_backward=True)
    if job.offload is None and (job.optimizer != "none" or activations > excess):
        yield "--offload" + " FOLDER" * (not is_gpu), changed(offload="cpu" if is_gpu else "FOLDER")
    if failure.is_tier_full and job.offload == "cpu":
        yield "--offload FOLDER", changed(offload="FOLDER")
    if not failure.is_tier_full and (count := ranks_for(job, failure)) is not None:
        yield f"--ranks {count}", changed(ranks=count)
    if activations <= excess:
        return
    if not job.chunks_loss:
        yield "--chunked-loss", changed(chunks_loss=True)
    if job.executors == ["torch"] and is_gpu:
        yield "Leaving out --no-fuse", changed(executors=None)
    if job.ranks > job.batch_ranks:
        yield f"--context-parallel {(count := job.ranks // job.tensor_ranks)}", changed(context_ranks=count)
    if job.tensor_ranks == 1 and job.ranks % (2 * job.context_ranks) == 0:
        yield "--tensor-parallel 2", changed(tensor_ranks=2)
    share = 0.9 * (1 - excess / activations)  # Some buffers do not shrink with the batch.
    if batch := int(share * job.batch):
        yield f"--batch {batch}", changed(batch=batch)
    elif (length := int(share * job.batch * job.length)) > 1:
        length = 1 << length.bit_length() - 1
        yield "--batch 1 " * (job.batch > 1) + f"--seq {length}", changed(batch=1, length=length)
