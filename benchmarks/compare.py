"""Timing several models in turn, so that all meet the same noise."""

import statistics
import time
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.meter import Peak, allocator_peak, live_bytes


def compare(workload, makers, rounds=7):
    """Print and return each model's peak, and its median step as a multiple of the first one's."""
    torch.set_num_threads(1)
    rank = dist.get_rank() if dist.is_initialized() else 0
    models, peaks, first_calls, sent = {}, {}, {}, {}
    for name, make in makers.items():
        others = live_bytes()
        model = models[name] = make(workload.model())
        first_calls[name] = _timed(workload, model, rank)
        model.zero_grad()
        peaks[name] = _peak(workload, model, rank) - others
        sent[name] = _sent(workload, model, rank)
        model.zero_grad()

    times = [[_timed(workload, model, rank) for model in models.values()] for _ in range(rounds)]
    steps = {name: statistics.median(each[index] / each[0] for each in times) for index, name in enumerate(models)}
    if rank == 0:
        print(f"{'':44}{'peak MiB':>10}{'step':>8}{'first call s':>14}{'sent MiB':>10}")
        for name in models:
            print(f"{name:44}{peaks[name] / 2**20:10.0f}{steps[name]:8.2f}{first_calls[name]:14.1f}", end="")
            print(f"{sent[name] / 2**20:10.1f}")
    return {name: (peaks[name] / 2**20, steps[name]) for name in models}


def _peak(workload, model, seed):
    if not dist.is_initialized():
        return live_bytes() + allocator_peak(lambda: workload.step(model, seed))
    with Peak() as peak:
        workload.step(model, seed)
    return peak.bytes


def _sent(workload, model, seed):
    """By each rank in a step, as Linux counts them on the loopback interface."""

    def so_far():
        dist.barrier()
        lines = Path("/proc/net/dev").read_text().splitlines()
        count = next(int(line.split(":")[1].split()[8]) for line in lines if line.strip().startswith("lo:"))
        dist.barrier()
        return count

    if not dist.is_initialized():
        return 0
    before = so_far()
    workload.step(model, seed)
    return (so_far() - before) / dist.get_world_size()


def _timed(workload, model, seed):
    if dist.is_initialized():
        dist.barrier()
    start = time.perf_counter()
    workload.step(model, seed)
    return time.perf_counter() - start
