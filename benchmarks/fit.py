"""Peak against step time on Long, on one rank: python -m benchmarks.fit

It redraws docs/fit.svg. torch.compile needs a C++ compiler, and some minutes.
"""

import functools
import types
from pathlib import Path

import matplotlib.pyplot as plt
import thunder
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import create_selective_checkpoint_contexts

from benchmarks.compare import compare
from benchmarks.workloads import LONG, checkpointed
from tracefit import ChunkedLoss, Fit, Rematerialize

BUDGETS = (383, 253, 180, 120, 110)
PLOT = Path(__file__).parent.parent / "docs" / "fit.svg"


def chunked_by_hand(model):
    def forward(input_ids, labels):
        hidden = model.model(input_ids).last_hidden_state[:, :-1].flatten(0, 1)
        options = torch.nn.LinearCrossEntropyOptions()
        loss = F.linear_cross_entropy(hidden, model.lm_head.weight, labels[:, 1:].flatten(), options=options)
        return types.SimpleNamespace(loss=loss)

    model.forward = forward
    return model


def selectively_checkpointed(model):
    saved = [torch.ops.aten.mm.default, torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default]
    return checkpointed(model, context_fn=functools.partial(create_selective_checkpoint_contexts, saved))


def compiled(model):
    torch._functorch.config.activation_memory_budget = 0.3
    model.compile()
    return model


def jitted(*transforms):
    return lambda model: thunder.jit(model, transforms=list(transforms))


PEERS = {
    "eager": lambda model: model,
    "chunked loss by hand": chunked_by_hand,
    "selective checkpointing": selectively_checkpointed,
    "each block checkpointed": checkpointed,
    "checkpointed, chunked by hand": lambda model: chunked_by_hand(checkpointed(model)),
    "torch.compile, memory budget 0.3": compiled,
}
FITTED = {f'ChunkedLoss(), Fit("{size}MiB")': jitted(ChunkedLoss(), Fit(f"{size}MiB")) for size in BUDGETS}
OTHERS = {
    "Rematerialize()": jitted(Rematerialize()),
    'Rematerialize("model.norm")': jitted(Rematerialize("model.norm")),
}


def draw(results):
    figure, axes = plt.subplots(figsize=(7.5, 4), layout="constrained")
    axes.plot(*zip(*map(results.get, FITTED), strict=True), "o-", label="ChunkedLoss() and Fit(budget)")
    for name, marker in zip(PEERS, "s^vDPX", strict=True):
        axes.plot(*results[name], marker, label=name)
    axes.set(xlabel="peak (MiB)", ylabel="step time, as a multiple of eager's", xlim=0)
    axes.grid(alpha=0.3)
    axes.legend(frameon=False)
    with plt.rc_context({"svg.fonttype": "none", "svg.hashsalt": "tracefit"}):
        figure.savefig(PLOT, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    draw(compare(LONG, PEERS | FITTED | OTHERS))
