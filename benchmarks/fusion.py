"""Long with Thunder's torch.compile executor, beside torch.compile with checkpointing: python -m benchmarks.fusion"""

import math

import thunder
import torch

from benchmarks.compare import compare
from benchmarks.workloads import LONG, checkpointed
from tracefit import ChunkedLoss, Fit

BASELINE = "torch.compile, each block checkpointed"


def ours(*transforms, executors=None):
    return lambda model: thunder.jit(model, transforms=list(transforms), executors=executors)


if __name__ == "__main__":
    makers = {BASELINE: lambda model: torch.compile(checkpointed(model))}
    peak = int(compare(LONG, makers, rounds=1)[BASELINE][0])
    # A budget also covers the logits that are returned, which these steps drop at once.
    logits = 4 * math.prod(LONG.batch_shape) * LONG.vocabulary // 2**20
    budget, with_logits = f"{peak}MiB", f"{peak + logits}MiB"
    makers |= {
        f"Fit({with_logits}), fused": ours(Fit(with_logits), executors=["torchcompile"]),
        f"ChunkedLoss(), Fit({budget}), fused": ours(ChunkedLoss(), Fit(budget), executors=["torchcompile"]),
        f"ChunkedLoss(), Fit({budget})": ours(ChunkedLoss(), Fit(budget)),
        "eager": lambda model: model,
    }
    compare(LONG, makers)
