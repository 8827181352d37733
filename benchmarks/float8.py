"""Float8Matmul beside bfloat16 and torchao.

python -m benchmarks.float8 steps   # on a GPU, or the phantom; needs torchao
python -m benchmarks.float8 curves  # fine-tunes SmolLM2 twice, and draws docs/float8.svg
"""

import argparse
import statistics
from dataclasses import replace
from pydoc_data.topics import topics

import matplotlib.pyplot as plt
import thunder
import torch
import transformers
from tqdm import tqdm

import tracefit
from benchmarks.gpu import DOCS, in_new_process, run
from benchmarks.gpu_steps import Case
from benchmarks.workloads import LLAMA_8B

MODEL, STEPS, TOKENS, LAST = "HuggingFaceTB/SmolLM2-135M-Instruct", 200, 128, 20


def steps():
    for way in "tracefit", "torch.compile":
        for option in "", ", float8", ", float8, tensorwise":
            result = in_new_process(run, Case(replace(LLAMA_8B, layers=8), way + option), False)
            figures = result.get("error") or f"{result['step_ms']} ms at {result['peak_gib']} GiB"
            print(f"{way + option:40}{figures}", flush=True)


def losses(transforms):
    """Of float32 weights under autocast, on Python's language reference. No row is seen twice."""
    ids = torch.tensor(
        transformers.AutoTokenizer.from_pretrained(MODEL)("\n".join(dict.fromkeys(topics.values())))["input_ids"]
    )
    rows = ids[: len(ids) // TOKENS * TOKENS].view(-1, 1, TOKENS)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[:STEPS]]
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, use_cache=False).train()
    model = thunder.jit(model, transforms=transforms, executors=["torchcompile"]) if transforms else model
    optimizer, found = torch.optim.AdamW(model.parameters(), 5e-5, fused=True), []
    for row in tqdm(rows):
        with torch.autocast("cpu"):
            loss = model(input_ids=row, labels=row).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        found.append(loss.item())
    return found


def curves():
    figure, axes = plt.subplots(figsize=(6, 3), layout="constrained")
    for name, transforms in {"bfloat16": [], "Float8Matmul()": [tracefit.Float8Matmul()]}.items():
        found = losses(transforms)
        means = [statistics.mean(found[max(0, at - LAST) : at]) for at in range(1, STEPS + 1)]
        axes.plot(range(1, STEPS + 1), means, label=name)
        print(
            f"{name:16}first {found[0]:.4f}, last {found[-1]:.4f}, mean of the last {LAST} {means[-1]:.4f}", flush=True
        )
    axes.set(xlabel="step", ylabel=f"loss, mean of {LAST} steps")
    axes.legend(frameon=False)
    with plt.rc_context({"svg.fonttype": "none", "svg.hashsalt": "tracefit"}):
        figure.savefig(DOCS / "float8.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["steps", "curves"])
    globals()[parser.parse_args().part]()
