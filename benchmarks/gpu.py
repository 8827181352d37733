"""Llamas on one 80 GB GPU, beside eager, checkpointing, Liger and torch.compile: python -m benchmarks.gpu

Each case has a process of its own. The results go to docs/gpu.json, and their plot to docs/gpu.svg.
"""

import argparse
import importlib.metadata
import json
import multiprocessing
import subprocess
import sys
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import matplotlib.pyplot as plt
import torch

from benchmarks.gpu_steps import Case, Training
from benchmarks.workloads import LLAMA_1B, LLAMA_8B, LLAMA_135M

DOCS = Path(__file__).parent.parent / "docs"
PEERS = ["eager", "checkpointing", "Liger", "Liger, checkpointing", "torch.compile", "torch.compile, checkpointing"]
IN_BACKWARD = ["Liger, checkpointing, in backward", "Liger, host checkpoints, in backward"]
TILED, OFFLOADED = "Liger, host checkpoints, tiles", "Liger, checkpointing, FSDP2 offload"
LONGEST = "8B LoRA, 1 x 524288"  # A step takes about ten minutes, so it runs only if it is asked for.
# The peers that run out of memory are left out. Each budget has the options that go with it.
WORKLOADS = {
    "135M, 8 x 512": (LLAMA_135M, ["eager", "checkpointing", "Liger", "torch.compile"], {"3.2GiB": []}),
    "1B, 4 x 4096": (LLAMA_1B, PEERS[:5], {"26.3GiB": [], "10.7GiB": []}),
    "8B, 1 x 8192": (
        LLAMA_8B,
        [*(x for x in PEERS if "checkpointing" in x), *IN_BACKWARD, OFFLOADED],
        {"70GiB": [], "60.5GiB": [], "48.3GiB": ["in backward"], "21.6GiB": ["offload"]},
    ),
    "8B LoRA, 1 x 8192": (LLAMA_8B, ["checkpointing", "Liger", "torch.compile"], {"49.8GiB": []}),
    "8B LoRA, 1 x 65536": (replace(LLAMA_8B, batch_shape=(1, 2**16)), [TILED], {"21GiB": ["offload"]}),
    LONGEST: (replace(LLAMA_8B, batch_shape=(1, 2**19)), [TILED], {"71GiB": ["offload"]}),
}
_pools = []


def cases():
    for name, (workload, peers, budgets) in WORKLOADS.items():
        ours = ((", ".join(["tracefit", *options]), budget) for budget, options in budgets.items())
        for way, budget in (*((each, None) for each in peers), *ours):
            yield name, Case(workload, way, budget, lora="LoRA" in name)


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


def draw(rows, path):
    names = list(dict.fromkeys(row["workload"] for row in rows))
    figure, grid = plt.subplots(1, len(names), figsize=(2.9 * len(names), 3.6), layout="constrained", squeeze=False)
    marks = {
        way: {"marker": x, "color": f"C{at % 9 + 1}", "linestyle": ""}
        for at, (way, x) in enumerate(zip([*PEERS, *IN_BACKWARD, TILED, OFFLOADED], "s^vDPX<>*h", strict=True))
    }
    lines = {}
    for axes, name in zip(grid[0], names, strict=True):
        for way, style in {"tracefit": {"marker": "o", "color": "C0"}, **marks}.items():
            own = [row for row in rows if row["workload"] == name and "error" not in row]
            own = [row for row in own if way == ("tracefit" if row["budget"] else row["way"])]
            if own:
                (lines[way],) = axes.plot([x["peak_gib"] for x in own], [x["step_ms"] for x in own], **style)
        axes.margins(0.12)
        axes.set(title=name, xlabel="peak (GiB)", xlim=0, ylim=0)
        axes.grid(alpha=0.3)
    grid[0][0].set_ylabel("step (ms)")
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=4, frameon=False)
    with plt.rc_context({"svg.fonttype": "none", "svg.hashsalt": "tracefit"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="the workloads whose name has this, such as 1B")
    parser.add_argument("--kernels", action="store_true", help="also keep each step's longest kernels")
    parser.add_argument("--output", type=Path, default=DOCS, help="a folder for gpu.json and gpu.svg")
    parser.add_argument("--commit", help="what is measured (default: git's HEAD)")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU.")
    chosen = [(name, case) for name, case in cases() if options.only.lower() in name.lower()]
    if not (chosen := [each for each in chosen if each[0] != LONGEST] or chosen):
        parser.error(f"--only matches none of {', '.join(map(repr, WORKLOADS))}")
    results = {
        "commit": options.commit
        or subprocess.check_output(["git", "describe", "--always", "--dirty"], text=True).strip(),
        "device": in_new_process(torch.cuda.get_device_name),
        "versions": {name: importlib.metadata.version(name) for name in ("torch", "transformers", "liger_kernel")},
        "steps": [],
    }
    options.output.mkdir(parents=True, exist_ok=True)
    for name, case in chosen:
        try:
            result = in_new_process(run, case, options.kernels)
        except BrokenExecutor:
            result = {"error": "its process was killed, perhaps for the host's memory"}
        results["steps"].append({"workload": name, "way": case.way, "budget": case.budget, **result})
        (options.output / "gpu.json").write_text(json.dumps(results, indent=1) + "\n")
        figures = result.get("error") or f"{result['step_ms']:8.1f} ms{result['peak_gib']:8.2f} GiB"
        print(f"{name:20}{case.way:40}{case.budget or '':9}{figures}", flush=True)
    draw(results["steps"], options.output / "gpu.svg")


if __name__ == "__main__":
    main()
