"""accelerate's wrapper of an optimizer."""

from typing import Any

import torch


def unwrapped(optimizer: Any) -> torch.optim.Optimizer:
    return unwrapped(optimizer.optimizer) if type(optimizer).__name__ == "AcceleratedOptimizer" else optimizer
