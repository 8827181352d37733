"""Unwrapping accelerate's `AcceleratedOptimizer`, without importing accelerate."""

from typing import Any

import torch


def unwrapped(optimizer: Any) -> torch.optim.Optimizer:
    """Return the optimizer inside any `AcceleratedOptimizer` wrappers, or `optimizer` itself."""
    return unwrapped(optimizer.optimizer) if type(optimizer).__name__ == "AcceleratedOptimizer" else optimizer
