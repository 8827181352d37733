"""Llamas on one 80 GB GPU, beside eager, checkpointing, Liger and torch.compile: python -m benchmarks.gpu

Each case has a process of its own. The results go to docs/gpu.json, and their plot to docs/gpu.svg. Under the phantom
GPU, peaks are counted and times are estimated.
"""

import argparse
import importlib.metadata
import json
import math
import multiprocessing
import sys
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import matplotlib.pyplot as plt
import torch

from benchmarks.gpu_steps import Case, Training
from benchmarks.workloads import LLAMA_1B, LLAMA_8B, LLAMA_135M
from tests import phantom

DOCS = Path(__file__).parent.parent / "docs"
PEERS = ["eager", "checkpointing", "Liger", "Liger, checkpointing", "torch.compile", "torch.compile, checkpointing"]
UNCHECKPOINTED = ["eager", "Liger", "torch.compile"]
IN_BACKWARD = ["Liger, checkpointing, in backward", "Liger, host checkpoints, in backward"]
TILED, OFFLOADED = "Liger, host checkpoints, tiles, bfloat16 adapters", "Liger, checkpointing, FSDP2 offload"
NARROW, NVFUSER = "Liger, bfloat16 adapters", "tracefit, nvFuser"
LONGEST = "8B LoRA, 1 x 524288"  # A step takes about ten minutes, so it runs only if it is asked for.
# The peers that run out of memory are left out. Each budget has the options that go with it.
WORKLOADS = {
    "135M, 8 x 512": (LLAMA_135M, ["eager", "checkpointing", "Liger", "torch.compile"], {"3.2GiB": []}),
    "1B, 4 x 4096": (LLAMA_1B, PEERS[:5], {"26.3GiB": [], "10.7GiB": [], "30.2GiB": ["nvFuser"]}),
    "1B padded, 8 x 2048": (replace(LLAMA_1B, batch_shape=(8, 2048)), UNCHECKPOINTED, {"26.3GiB": []}),
    "1B packed, 1 x 16384": (replace(LLAMA_1B, batch_shape=(1, 2**14)), UNCHECKPOINTED, {"26.3GiB": []}),
    "8B, 1 x 8192": (
        LLAMA_8B,
        [*(x for x in PEERS if "checkpointing" in x), *IN_BACKWARD, OFFLOADED],
        {"70GiB": [], "60.5GiB": [], "48.3GiB": ["in backward"], "21.6GiB": ["offload"]},
    ),
    "8B LoRA, 1 x 8192": (LLAMA_8B, ["checkpointing", "Liger", NARROW, "torch.compile"], {"49.8GiB": []}),
    "8B LoRA, 1 x 65536": (replace(LLAMA_8B, batch_shape=(1, 2**16)), [TILED], {"21GiB": ["offload"]}),
    LONGEST: (replace(LLAMA_8B, batch_shape=(1, 2**19)), [TILED], {"71GiB": ["offload"]}),
}
_pools = []


def cases():
    for name, (workload, peers, budgets) in WORKLOADS.items():
        ours = ((", ".join(["tracefit", *options]), budget) for budget, options in budgets.items())
        for way, budget in (*((each, None) for each in peers), *ours):
            rows = next((each for each in ("padded", "packed") if each in name), "full")
            yield name, Case(workload, way, budget, lora="LoRA" in name, rows=rows)


def run(case, with_kernels):
    try:
        training = Training(case)
        return training.measure() | ({"kernels": training.kernels()} if with_kernels else {})
    except torch.OutOfMemoryError:
        return {"error": "out of memory"}
    except Exception as error:  # The other rows are still worth having.
        return {"error": f"{type(error).__name__}: {error}"}


def in_new_process(function, *args):
    """The next process does its imports while this one works."""
    while len(_pools) < 2:
        _pools.append(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
        _pools[-1].submit(int)
    with _pools.pop(0) as pool:
        return pool.submit(function, *args).result()


def label_of(row):
    return "tracefit" if row["budget"] and row["way"] != NVFUSER else row["way"]


def draw(rows, path, is_estimated):
    names = list(dict.fromkeys(row["workload"] for row in rows))
    shape = math.ceil(len(names) / 3), min(3, len(names))
    figure, grid = plt.subplots(*shape, figsize=(10, 3.2 * shape[0]), layout="constrained", squeeze=False)
    others = [*PEERS, *IN_BACKWARD, TILED, OFFLOADED, NARROW, NVFUSER]
    marks = {
        way: {"marker": x, "color": f"C{at % 9 + 1}", "linestyle": ""}
        for at, (way, x) in enumerate(zip(others, "s^vDPX<>*hdp", strict=True))
    }
    lines = {}
    for axes, name in zip(grid.flat, names, strict=False):
        for way, style in {"tracefit": {"marker": "o", "color": "C0"}, **marks}.items():
            own = [row for row in rows if row["workload"] == name and "error" not in row]
            own = [row for row in own if way == label_of(row)]
            if own:
                (lines[way],) = axes.plot([x["peak_gib"] for x in own], [x["step_ms"] for x in own], **style)
        axes.margins(0.12)
        axes.set(title=name, xlabel="peak (GiB)", xlim=0, ylim=0)
        axes.grid(alpha=0.3)
    for axes in grid.flat[len(names) :]:
        axes.remove()
    figure.supylabel("estimated step (ms)" if is_estimated else "step (ms)")
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=4, frameon=False)
    with plt.rc_context({"svg.fonttype": "none", "svg.hashsalt": "tracefit"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def chosen_cases(only, with_nvfuser):
    """nvFuser needs another torch, so its cases have a run of their own."""
    chosen = [(name, case) for name, case in cases() if only.lower() in name.lower()]
    chosen = [each for each in chosen if each[0] != LONGEST] or chosen
    chosen = [(name, case) for name, case in chosen if case.has("nvFuser") == with_nvfuser]
    return [(name, case) for name, case in chosen if not (phantom.IS_ACTIVE and case.uses_the_host)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="the workloads whose name has this, such as 1B")
    parser.add_argument("--nvfuser", action="store_true", help="the cases that are fused by nvFuser, and no others")
    parser.add_argument("--kernels", action="store_true", help="also keep each step's longest kernels")
    parser.add_argument("--output", type=Path, default=DOCS, help="a folder for gpu.json and gpu.svg")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU, or the phantom: `make bench-gpu` runs it on either.")
    if not (chosen := chosen_cases(options.only, options.nvfuser)):
        parser.error(f"no case can run here for --only {options.only!r}. The workloads: {', '.join(WORKLOADS)}")
    device, path = in_new_process(torch.cuda.get_device_name), options.output / "gpu.json"
    versions = {name: importlib.metadata.version(name) for name in ("torch", "transformers", "liger_kernel")}
    earlier = json.loads(path.read_text()) if path.exists() else {}
    kept = earlier["steps"] if earlier.get("device") == device else []  # The rows that this run does not repeat stay.
    rows = {(row["workload"], row["way"], row["budget"]): row for row in kept}
    options.output.mkdir(parents=True, exist_ok=True)
    for name, case in chosen:
        try:
            result = in_new_process(run, case, options.kernels)
        except BrokenExecutor:
            result = {"error": "its process was killed, perhaps for the host's memory"}
        row = {"workload": name, "way": case.way, "budget": case.budget, **result, "versions": versions}
        rows[name, case.way, case.budget] = row
        results = {
            "device": device,
            "times": "estimated" if phantom.IS_ACTIVE else "measured",
            "steps": [*rows.values()],
        }
        path.write_text(json.dumps(results, indent=1) + "\n")
        figures = result.get("error") or f"{result['step_ms']:8.1f} ms {results['times']}{result['peak_gib']:8.2f} GiB"
        print(f"{name:22}{case.way:52}{case.budget or '':9}{figures}", flush=True)
    _pools.pop().shutdown()
    draw([*rows.values()], options.output / "gpu.svg", phantom.IS_ACTIVE)


if __name__ == "__main__":
    main()
