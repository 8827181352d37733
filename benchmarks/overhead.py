"""What a warm call costs beside its kernels, on a tiny Llama: python -m benchmarks.overhead"""

import statistics
import time

import thunder
import torch

from benchmarks.workloads import TINY
from tracefit import Fit, Materialize

ROUNDS, STEPS = 21, 20


def training(model):
    return lambda: TINY.step(model)


def decoding(model):
    ids = torch.arange(8)[None]

    @torch.no_grad()
    def run():
        cache, tokens = None, ids
        for _ in range(8):
            result = model(input_ids=tokens, past_key_values=cache, use_cache=True)
            cache, tokens = result.past_key_values, result.logits[:, -1:].argmax(-1)

    return run


def timed(run):
    start = time.perf_counter()
    for _ in range(STEPS):
        run()
    return (time.perf_counter() - start) / STEPS


if __name__ == "__main__":
    torch.set_num_threads(1)
    for task in (training, decoding):
        runs = {"eager": task(TINY.model())}
        for name, transform in {"Materialize()": Materialize(), 'Fit("1GiB")': Fit("1GiB")}.items():
            runs[name] = task(thunder.jit(TINY.model(), transforms=[transform]))
        times = [[*map(timed, runs.values())] for _ in range(1 + ROUNDS)][1:]
        for index, name in enumerate(runs):
            seconds, ratio = (statistics.median(x[index] / (x[0] if scaled else 1) for x in times) for scaled in (0, 1))
            print(f"{task.__name__:10}{name:16}{1000 * seconds:8.2f} ms{ratio:8.2f}")
