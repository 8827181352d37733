"""What a warm call costs beside its kernels, on a tiny Llama: python -m benchmarks.overhead

With `--pythonpath`, transformers and its companions are copied out of site-packages, and so count as the user's code.
"""

import argparse
import importlib.util
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time

import thunder
import torch

from benchmarks.workloads import TINY
from tracefit import Fit, Materialize

ROUNDS, STEPS = 21, 20
LIBRARIES = ("transformers", "peft", "huggingface_hub")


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


def timed(run, steps=STEPS):
    start = time.perf_counter()
    for _ in range(steps):
        run()
    return (time.perf_counter() - start) / steps


def measure_on_pythonpath():
    with tempfile.TemporaryDirectory() as folder:
        for found in filter(None, map(importlib.util.find_spec, LIBRARIES)):
            shutil.copytree(os.path.dirname(found.origin), os.path.join(folder, found.name))
        path = os.pathsep.join(filter(None, (folder, os.environ.get("PYTHONPATH"))))
        subprocess.run([sys.executable, "-m", "benchmarks.overhead"], env=os.environ | {"PYTHONPATH": path}, check=True)


def measure():
    torch.set_num_threads(1)
    for task in (training, decoding):
        runs = {"eager": task(TINY.model())}
        for name, transform in {"Materialize()": Materialize(), 'Fit("1GiB")': Fit("1GiB")}.items():
            runs[name] = task(thunder.jit(TINY.model(), transforms=[transform]))
        first = [timed(run, 1) for run in runs.values()]
        times = [[*map(timed, runs.values())] for _ in range(1 + ROUNDS)][1:]
        for index, name in enumerate(runs):
            seconds, ratio = (statistics.median(x[index] / (x[0] if scaled else 1) for x in times) for scaled in (0, 1))
            print(f"{task.__name__:10}{name:16}{1000 * seconds:8.2f} ms{ratio:8.2f}   first {first[index]:.2f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pythonpath", action="store_true", help="import transformers from a copy on PYTHONPATH")
    (measure_on_pythonpath if parser.parse_args().pythonpath else measure)()
