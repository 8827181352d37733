"""Long, on one rank: python -m benchmarks.rematerialize"""

import thunder

from benchmarks.compare import compare
from benchmarks.workloads import LONG, checkpointed
from tracefit import Rematerialize

if __name__ == "__main__":
    makers = {
        "eager": lambda model: model,
        "torch.utils.checkpoint, each block": checkpointed,
        "Rematerialize()": lambda model: thunder.jit(model, transforms=[Rematerialize()]),
        'Rematerialize("model.norm")': lambda model: thunder.jit(model, transforms=[Rematerialize("model.norm")]),
    }
    compare(LONG, makers)
