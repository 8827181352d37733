"""Turning on the expandable segments of CUDA's allocator in a running process, which torch has no public call for."""

import os
import sys

import torch

_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
_NEED_PLAIN_SEGMENTS = ("vllm", "sglang")  # They keep memory pools of their own, or share tensors between processes.


def expand_segments() -> bool:
    """Whether segments are expandable from now on. The user's own setting stands, whichever it is."""
    given = next(filter(None, map(os.environ.get, _VARIABLES)), "").replace(" ", "")
    if "expandable_segments" in given:
        return "expandable_segments:True" in given
    is_native = torch.cuda.get_allocator_backend() == "native" and not torch.version.hip
    if sys.platform != "linux" or not is_native or any(name in sys.modules for name in _NEED_PLAIN_SEGMENTS):
        return False
    # The call resets the options that it does not name.
    torch._C._accelerator_setAllocatorSettings(",".join(filter(None, [given, "expandable_segments:True"])))
    return True
