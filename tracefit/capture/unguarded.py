"""Reads that no guard can check. The submodule that makes one runs eagerly, and otherwise the call is refused."""

import re
from collections.abc import Sequence
from types import FrameType
from typing import Any

import torch
from torch import nn

from tracefit.capture.opaque.sites import Cause, callers_in
from tracefit.capture.origins import Line
from tracefit.compat.calls import MODULE_CALL
from tracefit.state import natives
from tracefit.state.code import is_model_file, is_users_file

ADVICE = "Do that outside the model, and pass the result as an argument."
_SETTER = re.compile(r"_?set_\w*(tf32|precision|default_dtype|flush_denormal|fp16_accumulation)\w*")


class Unguarded(BaseException):
    """Ends an attempt at a capture at a read that no guard can check. The model's `except Exception` cannot stop it.

    `modules` are the modules around the read that could run eagerly, from the innermost outwards.
    """

    def __init__(self, reason: str, frames: Sequence[FrameType], inner: set[int]) -> None:
        super().__init__(reason)
        self.cause = Cause(_line_in(frames), reason, Unguarded, has_effect=True)
        self.modules = [each for each in callers_in(frames, inner) if isinstance(each, nn.Module)]

    @classmethod
    def of_call(cls, name: str, frames: Sequence[FrameType], inner: set[int]) -> "Unguarded":
        """The exception for a call of the function `name`.

        If that call consumes something, no module may run eagerly, since the module's probes would consume it too.
        """
        reason = f"It uses {name}, whose result no guard can check, so a trace would keep the first one."
        return cls(reason, frames, set() if natives.consumes(name) else inner)


def _line_in(frames: Sequence[FrameType]) -> Line | None:
    """The line to report: the user's own if the innermost module call has one, or else the innermost model line."""
    end = next((at for at, each in enumerate(frames) if each.f_code is MODULE_CALL), len(frames))
    users = [each for each in frames[:end] if is_users_file(each.f_code.co_filename)]
    found = users or [each for each in frames if is_model_file(each.f_code.co_filename)]
    return Line(found[0].f_code.co_filename, found[0].f_lineno) if found else None


def sets_precision(function: Any) -> bool:
    """Whether a native function is one of torch's setters for TF32, the default dtype or another precision setting."""
    return bool(_SETTER.fullmatch(function.__name__)) and natives.name_of(function).startswith("torch.")


def precision_settings() -> tuple[Any, ...]:
    """The current global precision settings. Kernels read them as they run, so a trace does not hold them."""
    matmul, cudnn, mkldnn = torch.backends.cuda.matmul, torch.backends.cudnn, torch.backends.mkldnn
    reductions = matmul.allow_bf16_reduced_precision_reduction, matmul.allow_fp16_reduced_precision_reduction
    owners: Any = matmul, cudnn.conv, mkldnn.matmul  # type: ignore[attr-defined]
    return torch.get_default_dtype(), *reductions, *(each.fp32_precision for each in owners)
