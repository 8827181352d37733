"""CUDA's allocator, where torch has no public call: turning on expandable segments, and the sizes of its blocks."""

import functools
import sys

import torch

_NEED_PLAIN_SEGMENTS = ("vllm", "sglang")  # They keep memory pools of their own, or share tensors between processes.


def expand_segments() -> bool:
    """Whether segments are expandable from now on. The user's own setting stands, whichever it is."""
    torch.cuda.init()
    if torch.cuda.get_allocator_backend() != "native":
        return False
    settings = torch.cuda.memory._snapshot()["allocator_settings"]  # As torch has read them, from whichever variable.
    if "expandable_segments" in (given := settings["PYTORCH_CUDA_ALLOC_CONF"]):
        return settings["expandable_segments"]
    if sys.platform != "linux" or torch.version.hip or any(name in sys.modules for name in _NEED_PLAIN_SEGMENTS):
        return False
    # The call resets the options that it does not name.
    torch._C._accelerator_setAllocatorSettings(",".join(filter(None, [given, "expandable_segments:True"])))
    return True


def unused_bytes_by_address(device: torch.device) -> dict[int, int]:
    """What each block has beyond the 512-byte units of its tensor. A plain segment gives away up to 1 MiB so."""
    if device.type != "cuda" or torch.cuda.get_allocator_backend() != "native":
        return {}
    segments = (each for each in torch.cuda.memory_snapshot() if each["device"] == device.index)
    blocks = (each for segment in segments for each in segment["blocks"] if each["state"] == "active_allocated")
    return {each["address"]: (each["size"] - each["requested_size"]) // 512 * 512 for each in blocks}


@functools.cache
def cpu_widens_matmuls(dtype: torch.dtype) -> bool:
    """With AVX-512 but no instructions for bfloat16, oneDNN makes all of a product in float32 first."""
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return dtype is torch.bfloat16 and has_avx512 and not torch.cpu._is_avx512_bf16_supported()
