"""Predicted against measured peaks: python -m benchmarks.dry_run, or under torchrun for Wide.

On one rank it first times `tracefit plan` for a Llama of 70 billion parameters.
"""

import os
import resource
import subprocess
import sys
import tempfile
import time

import thunder
import torch
import torch.distributed as dist

import tracefit
from benchmarks.meter import allocator_peak, live_bytes
from benchmarks.workloads import LONG, WIDE, Workload
from tracefit import FSDP, ChunkedLoss, Fit, Materialize, Rematerialize

HUGE = Workload(layers=80, hidden=8192, heads=(64, 8), feed_forward=28672, vocabulary=128256)


def predicted_and_measured(workload, transforms, ranks):
    with tracefit.meta_init():
        model = workload.model()
    ids = torch.zeros(workload.batch_shape, dtype=torch.long)
    report = tracefit.plan(model, {"input_ids": ids, "labels": ids}, transforms=transforms, ranks=ranks, device="cpu")
    others = live_bytes()
    model = thunder.jit(model, transforms=[Materialize(device="cpu"), *transforms])
    workload.step(model)
    model.zero_grad()
    return report.peak_bytes, live_bytes() - others + allocator_peak(lambda: workload.step(model))


def time_the_command():
    with tempfile.TemporaryDirectory() as folder:
        HUGE.config().save_pretrained(folder)
        options = "--ranks", "64", "--batch", "1", "--seq", "8192", "--budget", "70GiB"
        start = time.perf_counter()
        subprocess.run([sys.executable, "-m", "tracefit", "plan", folder, *options], check=True, capture_output=True)
    rss = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024
    print(f"70B on 64 ranks: {time.perf_counter() - start:.0f} s, {rss:.0f} MiB of RSS")


if __name__ == "__main__":
    torch.set_num_threads(1)
    ranks = int(os.environ.get("WORLD_SIZE", "1"))
    if ranks == 1:
        time_the_command()  # A child's peak RSS starts at its parent's, so this goes before the real steps.
        name, workload, cases = "Long", LONG, [[], [Rematerialize()], [ChunkedLoss(), Fit("120MiB")]]
    else:
        dist.init_process_group("gloo")
        name, workload, cases = "Wide", WIDE, [[FSDP()], [FSDP(), ChunkedLoss(), Fit("125MiB")]]
    for transforms in cases:
        predicted, measured = predicted_and_measured(workload, transforms, ranks)
        if ranks == 1 or dist.get_rank() == 0:
            names = ", ".join(type(each).__name__ for each in transforms)
            print(f"{name}  {names:28}{predicted / 2**20:8.1f}{measured / 2**20:8.1f} MiB{predicted / measured:8.3f}")
    if ranks > 1:
        dist.destroy_process_group()
