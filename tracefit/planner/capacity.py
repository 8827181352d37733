"""How many bytes of live tensors a GPU can safely hold."""

import warnings

import torch

from tracefit.compat.allocator import expand_segments
from tracefit.errors import TracefitError
from tracefit.executors.rules.device import Device
from tracefit.transforms.budget import format_bytes

# Outside torch's allocator: the context, and the kernels that are loaded as they are first used.
_CONTEXT, _KERNELS = 2**29, 3 * 2**28
# NCCL's buffers for a group: all of them, and those that it adds when large messages take other routes.
_NCCL_GROUP, _NCCL_GROWTH = 2**30, 2**28
# What the allocator reserves for each live byte. Expandable segments waste only parts of pages.
_EXPANDABLE, _PLAIN = 1.02, 1.17
_PAGES = 12 * 20 * 2**20  # Those that are partly used, however few tensors there are.
NEEDS_A_BUDGET = 'Fit() takes what a GPU can give. On {}, name a budget, as in Fit("20GiB").'


def check_budget(budget: int | None, device: torch.device) -> None:
    """Raise if a budget is more than the GPU can give, or is missing on a device that is not a GPU.

    What torch has reserved, and what the device has free, is all that tensors can ever get.
    """
    if device.type != "cuda" and budget is None:
        raise TracefitError(NEEDS_A_BUDGET.format(f"the {device.type.upper()}"))
    if device.type == "cuda" and budget is not None and budget > (usable := min(_limits(device))):
        raise TracefitError(
            f"Fit's budget of {format_bytes(budget)} is more than the {format_bytes(usable)} that are usable on "
            f"{device}. Lower it, or leave it out: Fit() takes what the device can give."
        )


def _limits(device: torch.device) -> tuple[int, int]:
    """The bytes that torch can have: by the device's free memory, and by `set_per_process_memory_fraction`."""
    free, total = torch.cuda.mem_get_info(device)
    return free + torch.cuda.memory_reserved(device), int(total * torch.cuda.get_per_process_memory_fraction(device))


def nccl_reserve(connected: int, unconnected: int) -> int:
    """The bytes that NCCL may still take, for so many groups that have run a collective and that have not."""
    return connected * _NCCL_GROWTH + unconnected * _NCCL_GROUP


def _safe(usable: int, allowed: int, reserve: int, is_expandable: bool) -> int:
    reservable = min(usable - _KERNELS - reserve, allowed) - _PAGES
    return max(1, int(reservable / (_EXPANDABLE if is_expandable else _PLAIN)))


def safe_budget(budget: int | None, device: torch.device, reserve: int, own_bytes: int | None = None) -> int:
    """The bytes to plan for: `budget`, or less if the allocator's reserve and other tensors would not fit beside it.

    The model must be in place, where it takes `own_bytes`. Without a budget, each call counts the other tensors.
    `reserve` is left free outside the allocator.
    """
    if device.type != "cuda":
        assert budget is not None
        return budget
    is_expandable = expand_segments()
    torch.cuda.empty_cache()
    usable, allowed = _limits(device)
    # Only tensors that happen to fit can use the gaps in the segments that there are.
    gaps = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    safe = _safe(usable - gaps, allowed - gaps, reserve, is_expandable)
    if budget is not None and own_bytes is not None:
        safe = max(1, safe - max(0, torch.cuda.memory_allocated(device) - own_bytes))
    if budget is not None and budget > safe:
        advice = "" if is_expandable else " PYTORCH_ALLOC_CONF=expandable_segments:True would leave more."
        warnings.warn(
            f"Fit plans for {format_bytes(safe)}, not {format_bytes(budget)}: the rest of {device} is needed for "
            f"kernels, other tensors and the allocator's reserve.{advice}",
            stacklevel=2,
        )
    return safe if budget is None else min(budget, safe)


def safe_bytes_of(profile: Device, has_ranks: bool) -> int | None:
    """The `safe_budget` of an empty device with this profile, or None if the profile gives no memory size."""
    if profile.memory is None or profile.type != "cuda":
        return profile.memory
    return _safe(profile.memory - _CONTEXT, profile.memory, nccl_reserve(0, has_ranks), is_expandable=True)
