"""Three AdamW steps of models that need more than recomputation: python -m benchmarks.beyond

Under torchrun, the weights are sharded by FSDP(), and so are the budgets that they fill.
"""

import functools
import os
import statistics
import tempfile
import time
from typing import NamedTuple

import thunder
import torch
import torch.distributed as dist

import tracefit
from benchmarks.meter import allocated_bytes, allocator_peak
from benchmarks.workloads import BROAD, DEEP, Workload

ADAMW, MIB = functools.partial(torch.optim.AdamW, lr=1e-3, eps=1e-6), 2**20
RANK, RANKS = (int(os.environ.get(*each)) for each in (("RANK", 0), ("WORLD_SIZE", 1)))


class Case(NamedTuple):
    workload: Workload
    mib: int
    has_folder: bool = False  # Then the loop also clips, and accumulates two batches.
    in_backward: bool = False


CASES = {
    "Deep, a folder, clipping and accumulation": Case(DEEP, 70 // RANKS, has_folder=True),
    "Deep, in_backward": Case(DEEP, 165 if RANKS == 1 else 20 + 144 // RANKS, in_backward=True),
    "Broad, tiles": Case(BROAD, 56),
}


def step(case, model, optimizer, number, ranks):
    for part in range(1 + case.has_folder):
        for rank in ranks:
            generator = torch.Generator().manual_seed(1000 * number + 100 * part + rank)
            ids = torch.randint(case.workload.vocabulary, case.workload.batch_shape, generator=generator)
            (model(input_ids=ids, labels=ids).loss / len(ranks)).backward()
    if case.has_folder:
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()


def train(case, model, optimizer, ranks, others):
    """The peak of the second step, the seconds of the next three, and the weights after the third."""
    one, times = functools.partial(step, case, model, optimizer, ranks=ranks), []
    one(0)
    peak = allocated_bytes() - others + allocator_peak(lambda: one(1))
    for number in range(2, 5):
        start = time.perf_counter()
        one(number)
        times.append((time.perf_counter() - start) / len(ranks))
        if number == 2:
            state = tracefit.full_state_dict(model) if len(ranks) < RANKS else model.state_dict()
            weights = {name: each.clone() for name, each in state.items()}
    return peak, statistics.median(times), weights


def compare(case, folder):
    fit = tracefit.Fit(case.mib * MIB, offload_to=folder if case.has_folder else None)
    others = allocated_bytes()
    model = thunder.jit(
        case.workload.model(), transforms=[*[tracefit.FSDP()] * (RANKS > 1), tracefit.ChunkedLoss(), fit]
    )
    optimizer = tracefit.attach(model, ADAMW(model.parameters()), in_backward=case.in_backward)
    peak, seconds, weights = train(case, model, optimizer, [RANK], others)
    others, eager = allocated_bytes(), case.workload.model()
    eager_peak, eager_seconds, expected = train(case, eager, ADAMW(eager.parameters()), range(RANKS), others)
    difference = max((weights[name] - each).abs().max() for name, each in expected.items())
    return f"{eager_peak / MIB:10.1f}{case.mib:8}{peak / MIB:8.1f}{seconds / eager_seconds:7.2f}{difference:12.1e}"


if __name__ == "__main__":
    torch.set_num_threads(1)
    lines = [f"{'':44}{'eager MiB':>10}{'budget':>8}{'peak':>8}{'step':>7}{'difference':>12}"]
    with tempfile.TemporaryDirectory() as scratch:
        lines += (f"{name:44}{compare(case, scratch)}" for name, case in CASES.items())
    if RANK == 0:
        print(*lines, sep="\n")
    if dist.is_initialized():
        dist.destroy_process_group()
