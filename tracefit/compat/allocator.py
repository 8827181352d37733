"""Memory facts and settings for which torch has no public interface.

These are the CUDA allocator's expandable segments and block sizes, and oneDNN's hidden buffer in a CPU matmul.
"""

import functools
import sys

import torch

_NEED_PLAIN_SEGMENTS = ("vllm", "sglang")  # They keep memory pools of their own, or share tensors between processes.


def expand_segments() -> bool:
    """Turn on expandable segments where that is safe, and return whether they are on. A user's own setting wins."""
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
    """Map the address of each allocated CUDA block to its bytes beyond the tensor's size, rounded up to 512.

    A segment that is not expandable wastes up to 1 MiB per block in this way.
    """
    if device.type != "cuda" or torch.cuda.get_allocator_backend() != "native":
        return {}
    segments = (each for each in torch.cuda.memory_snapshot() if each["device"] == device.index)
    blocks = (each for segment in segments for each in segment["blocks"] if each["state"] == "active_allocated")
    return {each["address"]: (each["size"] - each["requested_size"]) // 512 * 512 for each in blocks}


@functools.cache
def cpu_widens_matmuls(dtype: torch.dtype) -> bool:
    """Whether oneDNN first computes a whole matmul result in float32, as for bfloat16 on AVX-512 without BF16."""
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return dtype is torch.bfloat16 and has_avx512 and not torch.cpu._is_avx512_bf16_supported()
