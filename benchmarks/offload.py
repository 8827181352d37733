"""Long, with its activations on disk: python -m benchmarks.offload [folder]"""

import ctypes
import multiprocessing
import sys
import tempfile
from pathlib import Path

import thunder
import torch

from benchmarks.compare import compare
from benchmarks.load import resident_bytes
from benchmarks.workloads import LONG
from tracefit import ChunkedLoss, Fit, Offload, Rematerialize


def makers_for(folder):
    def jitted(*transforms):
        return lambda model: thunder.jit(model, transforms=[ChunkedLoss(), *transforms])

    return {
        "eager": lambda model: model,
        "ChunkedLoss()": jitted(),
        "and Offload(to=folder)": jitted(Offload(to=folder)),
        "and Rematerialize(), Offload(to=folder)": jitted(Rematerialize(), Offload(to=folder)),
        'and Fit("110MiB", offload_to=folder)': jitted(Fit("110MiB", offload_to=folder)),
    }


def memory_of(name, folder):
    """In a fresh process: how far RSS rises in a step, and what the files hold between forward and backward."""
    torch.set_num_threads(1)
    model = makers_for(folder)[name](LONG.model())
    LONG.step(model)
    model.zero_grad()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # This resets the high-water mark.
    before, ids = resident_bytes("VmRSS"), torch.randint(LONG.vocabulary, LONG.batch_shape)
    loss = model(input_ids=ids, labels=ids).loss
    files = sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())
    loss.backward()
    return resident_bytes("VmHWM") - before, files


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=sys.argv[1] if sys.argv[1:] else None) as scratch:
        compare(LONG, makers_for(scratch))
        print(f"{'':44}{'RSS rise MiB':>14}{'files, in the page cache, MiB':>32}")
        for name in list(makers_for(scratch))[:3]:
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                rise, files = pool.apply(memory_of, (name, scratch))
            print(f"{name:44}{rise / 2**20:14.0f}{files / 2**20:32.0f}")
