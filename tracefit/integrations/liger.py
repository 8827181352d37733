"""Makes Liger's losses traceable. Their backward skips a multiplication if the loss's gradient equals 1."""

import contextlib
import sys

import torch

from tracefit.patching import replaced


def without_shortcut() -> contextlib.AbstractContextManager[None]:
    """In this block, Liger's `torch.equal` test of `grad_output` is always false, so a trace always multiplies."""
    usual = torch.equal

    def equal(input: torch.Tensor, other: torch.Tensor) -> bool:
        frame = sys._getframe(1)
        is_ligers = frame.f_globals.get("__name__", "").startswith("liger_kernel.")
        return not (is_ligers and input is frame.f_locals.get("grad_output")) and usual(input, other)

    return replaced(torch, "equal", equal) if "liger_kernel" in sys.modules else contextlib.nullcontext()
