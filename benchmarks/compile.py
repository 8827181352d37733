"""The first step of a Llama, by depth, each in a process of its own: python -m benchmarks.compile"""

import dataclasses
import multiprocessing
import time

import thunder
import torch

from benchmarks.workloads import LONG
from tracefit import Fit, Materialize, Rematerialize

MAKERS = {
    "aot_eager": lambda model: torch.compile(model, backend="aot_eager"),
    "Materialize()": lambda model: thunder.jit(model, transforms=[Materialize()]),
    "Rematerialize()": lambda model: thunder.jit(model, transforms=[Rematerialize()]),
    'Fit("1GiB")': lambda model: thunder.jit(model, transforms=[Fit("1GiB")]),
}


def first_steps(name, layers):
    """The second has another length, which makes both compile for symbolic sizes."""
    torch.set_num_threads(1)
    workload = dataclasses.replace(LONG, layers=layers, hidden=64, feed_forward=176, vocabulary=512)
    model, seconds = workload.model(), []
    for length in (64, 48):
        start = time.perf_counter()
        model = model if seconds else MAKERS[name](model)
        dataclasses.replace(workload, batch_shape=(2, length)).step(model)
        seconds.append(time.perf_counter() - start)
    return seconds


if __name__ == "__main__":
    print(f"{'layers':>6}{'':20}{'fixed s':>10}{'ratio':>8}{'symbolic s':>12}{'ratio':>8}")
    for layers in (2, 24, 80):
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            times = {name: pool.apply(first_steps, (name, layers)) for name in MAKERS}
        for name, (fixed, symbolic) in times.items():
            ratios = [own / other for own, other in zip(times[name], times["aot_eager"], strict=True)]
            print(f"{layers:6}  {name:18}{fixed:10.1f}{ratios[0]:8.2f}{symbolic:12.1f}{ratios[1]:8.2f}", flush=True)
