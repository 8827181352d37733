"""Timing several models in turn, so that all meet the same noise."""

import statistics
import time

import torch
import torch.distributed as dist

from benchmarks.meter import Peak, live_bytes


def compare(workload, makers, rounds=7):
    """Print each model's peak, and its median step as a multiple of the first one's."""
    torch.set_num_threads(1)
    rank = dist.get_rank() if dist.is_initialized() else 0
    models, peaks, first_calls = {}, {}, {}
    for name, make in makers.items():
        others = live_bytes()
        model = models[name] = make(workload.model())
        first_calls[name] = _timed(workload, model, rank)
        with Peak() as peak:
            workload.step(model, rank)
        peaks[name] = peak.bytes - others

    times = [[_timed(workload, model, rank) for model in models.values()] for _ in range(rounds)]
    if rank == 0:
        print(f"{'':36}{'peak MiB':>10}{'step':>8}{'first call s':>14}")
        for index, name in enumerate(models):
            ratio = statistics.median(each[index] / each[0] for each in times)
            print(f"{name:36}{peaks[name] / 2**20:10.0f}{ratio:8.2f}{first_calls[name]:14.1f}")


def _timed(workload, model, seed):
    start = time.perf_counter()
    workload.step(model, seed)
    return time.perf_counter() - start
