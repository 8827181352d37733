"""The time that Fit takes to choose a plan, by depth: python -m benchmarks.planning"""

import dataclasses
import time

import thunder
import torch

from benchmarks.workloads import LONG
from tracefit import ChunkedLoss, Fit
from tracefit.planner.fit import Fitter


def timed(method, spent):
    def run(*args):
        start = time.perf_counter()
        try:
            return method(*args)
        finally:
            spent.append(time.perf_counter() - start)

    return run


if __name__ == "__main__":
    torch.set_num_threads(1)
    spent = []
    Fitter.__init__, Fitter.highest_level = timed(Fitter.__init__, spent), timed(Fitter.highest_level, spent)
    print(f"{'layers':>6}{'planning s':>12}{'first step s':>14}")
    for layers in (20, 40, 80):
        workload = dataclasses.replace(
            LONG, layers=layers, hidden=64, feed_forward=176, batch_shape=(1, 256), vocabulary=512
        )
        model = thunder.jit(workload.model(), transforms=[ChunkedLoss(), Fit(2**20 + layers * 0.65 * 2**20)])
        spent.clear()
        start = time.perf_counter()
        workload.step(model)
        print(f"{layers:6}{sum(spent):12.1f}{time.perf_counter() - start:14.1f}", flush=True)
