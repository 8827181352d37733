"""Long with Thunder's torch.compile executor, beside torch.compile with checkpointing: python -m benchmarks.fusion"""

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
    budget = f"{int(compare(LONG, makers, rounds=1)[BASELINE][0])}MiB"
    makers |= {
        f"Fit({budget}), fused": ours(Fit(budget), executors=["torchcompile"]),
        f"ChunkedLoss(), Fit({budget}), fused": ours(ChunkedLoss(), Fit(budget), executors=["torchcompile"]),
        f"ChunkedLoss(), Fit({budget})": ours(ChunkedLoss(), Fit(budget)),
        "eager": lambda model: model,
    }
    compare(LONG, makers)
