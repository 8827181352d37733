"""Liger's losses skip a multiplication in backward if the loss's gradient equals 1. A trace always multiplies."""

import contextlib
import sys

import torch

from tracefit.patching import replaced


def without_shortcut() -> contextlib.AbstractContextManager[None]:
    usual = torch.equal

    def equal(input: torch.Tensor, other: torch.Tensor) -> bool:
        frame = sys._getframe(1)
        is_ligers = frame.f_globals.get("__name__", "").startswith("liger_kernel.")
        return not (is_ligers and input is frame.f_locals.get("grad_output")) and usual(input, other)

    return replaced(torch, "equal", equal) if "liger_kernel" in sys.modules else contextlib.nullcontext()
