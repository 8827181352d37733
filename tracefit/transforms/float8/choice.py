"""Which weights are multiplied in float8, and why the others are not."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn

from tracefit.errors import TracefitError
from tracefit.executors.float8 import ALIGNMENT, E4M3
from tracefit.executors.rules.base import kernel_time
from tracefit.executors.rules.device import Device
from tracefit.executors.rules.matmul import matmul_time
from tracefit.integrations import quantized
from tracefit.ir import Tensor
from tracefit.transforms.matrices import matrices_of, skipped_by
from tracefit.transforms.requests import Float8Matmul

# The choice is made for this many tokens, whatever the batch, so that a model's numbers do not depend on which batch
# came first, and all ranks choose alike. An expert gets a share of them.
_TOKENS, _EXPERTS_TOKENS = 2**14, 2**11
# What the casts of a step read and write for each element of a layer's input, of its result, and of its weight.
_INPUT_BYTES, _RESULT_BYTES, _WEIGHT_BYTES = 4, 6, 6
_CASTS = 6
NO_CANDIDATE = "it is an adapter, a router or outside the blocks"


@dataclass(frozen=True)
class NotInFloat8:
    """The tag of a matmul by a weight that stays in the model's dtype. The `reason` is for `explain`."""

    reason: str


class Float8Choice(NamedTuple):
    """What the float8 pass knows of a trace. `weights` has each parameter's argument, with any reason to leave it."""

    is_rowwise: bool
    weights: Mapping[str, str | None]
    profile: Device
    has_grouped_kernel: bool

    def obstacle(self, weight: Tensor, dtype: torch.dtype) -> str | None:
        """Why a matmul by this weight, with a result in `dtype`, stays as it is. None if it runs in float8."""
        if reason := self.weights[weight.name]:
            return reason
        if dtype not in (torch.bfloat16, torch.float16, torch.float32):
            return f"its result is in {dtype}"
        if (
            weight.ndim == 3
            and self.profile.type != "cpu"
            and not (self.has_grouped_kernel and dtype is torch.bfloat16)
        ):
            return "torch's grouped float8 kernel is for bfloat16 on Hopper and on Blackwell's data-centre cards"
        if not _gains(weight, self.profile):
            return "it is too small to gain"
        if any(each % ALIGNMENT for each in weight.shape[-2:]):
            return f"its weight's sizes on a rank are not multiples of {ALIGNMENT}"
        return None


def _gains(weight: Tensor, profile: Device) -> bool:
    """Whether the matmuls of a step save more time in float8 than the casts take."""
    *groups, results, features = weight.shape
    count, tokens, matmuls = (groups[0], _EXPERTS_TOKENS, 2) if groups else (1, _TOKENS, 3)
    flops = 2 * count * tokens * features * results
    wide, narrow = (matmul_time(profile, flops, 0, dtype).device for dtype in (torch.bfloat16, E4M3))
    moved = count * (tokens * (_INPUT_BYTES * features + _RESULT_BYTES * results) + _WEIGHT_BYTES * features * results)
    return matmuls * (wide - narrow) > _CASTS * kernel_time(profile, moved * matmuls / 3 / _CASTS).device


def candidates_for(request: Float8Matmul, model: nn.Module) -> dict[str, str | None]:
    """For each of the blocks' matrices and stacks, by name, any reason to leave it. It raises if all are left."""
    skipped, found = skipped_by(request.skip, model), dict[str, str | None]()
    for name, each in matrices_of(model).items():
        is_foreign = quantized.is_packed(each)
        found[name] = "`skip` selects it" if id(each) in skipped else "bitsandbytes packs it" if is_foreign else None
    if all(found.values()):
        raise TracefitError(
            f"Float8Matmul finds no matrix in the blocks of {type(model).__name__} that is neither skipped nor packed "
            "by bitsandbytes. Shorten `skip`, quantize with Quantize, or leave Float8Matmul out."
        )
    return found


def check_device(profile: Device, device: torch.device | None) -> bool:
    """Raise unless the real `device`, or else the profile's, can multiply float8. Return whether also in groups."""
    if device is None or device.type != "cuda":
        name, can, is_grouped = profile.name, profile.float8_flops > 0, profile.name in ("cpu", "cuda", "h100", "h200")
    else:
        version = torch.cuda.get_device_capability(device)
        name, can, is_grouped = torch.cuda.get_device_name(device), version >= (8, 9), version[0] in (9, 10)
    if not can:
        raise TracefitError(
            f"Float8Matmul needs tensor cores that multiply float8, which the {name} lacks. They begin with compute "
            "capability 8.9: an RTX 4090, an L40S or an H100. Leave Float8Matmul out."
        )
    return is_grouped
