"""Aliases for private names of torch that have no public equivalent, kept in one place for when torch moves one."""

import torch
from torch._ops import OpOverload, OpOverloadPacket
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

__all__ = ["OpOverload", "OpOverloadPacket", "TorchDispatchMode", "tree_leaves", "tree_map", "tree_map_only"]

without_autocast = torch._C._DisableAutocast
without_torch_function = torch._C.DisableTorchFunction
without_subclass_torch_function = torch._C.DisableTorchFunctionSubclass
NO_TORCH_FUNCTION = torch._C._disabled_torch_function_impl  # For a subclass that only has `__torch_dispatch__`.
TENSOR_DESCRIPTORS = vars(torch._C.TensorBase)  # Those of `data`, `grad` and the like, below any subclass.
dispatch_modes = _get_current_dispatch_mode_stack
check = torch._check  # It tells a capture that a condition on symbolic sizes holds.
nn_functions = torch._C._nn  # What `torch.nn.functional` calls.
scaled_mm, scaled_grouped_mm = torch._scaled_mm, torch._scaled_grouped_mm
neg_view = torch._neg_view
is_all_true = torch._is_all_true
