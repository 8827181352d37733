"""Expresses TRL's chunked log-probabilities as a function of rows of logits, for tracefit's chunked loss."""

import contextlib
import functools
import sys
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch

from tracefit.errors import TracefitError
from tracefit.patching import all_replaced

# Takes a function of some rows of logits and of their targets, the dtype of each of its results with whether that has
# a gradient, and the hidden states, the transposed weight, the bias and the targets.
OfRows = Callable[[Callable[..., Any], Sequence[tuple[torch.dtype, bool]], Any, Any, Any, Any], list[torch.Tensor]]

_RESULTS = {
    "log_probs": (torch.float32, True),
    "entropy": (torch.float32, True),
    "log_sum_sq_probs": (torch.float32, False),
    "mean_logits": (torch.float32, False),
    "is_top1": (torch.bool, False),
}


def _statistics(
    names: Sequence[str],
    scale: float,
    cap: float | None,
    temperature: float,
    logits: torch.Tensor,
    targets: torch.Tensor,
) -> list[torch.Tensor]:
    logits = logits.float() if scale == 1 else logits.float() * scale
    logits = logits if cap is None else cap * torch.tanh(logits / cap)
    logits = logits if temperature == 1 else logits / temperature
    normaliser, vocabulary = logits.logsumexp(1, keepdim=True), torch.arange(logits.size(1), device=logits.device)
    formulas = {
        "log_probs": lambda: torch.where(vocabulary == targets, logits, 0).sum(1, keepdim=True) - normaliser,
        "entropy": lambda: normaliser - ((logits - normaliser).exp() * logits).sum(1, keepdim=True),
        "log_sum_sq_probs": lambda: (2 * logits.detach()).logsumexp(1, keepdim=True) - 2 * normaliser,
        "mean_logits": lambda: logits.mean(1, keepdim=True),
        "is_top1": lambda: logits.argmax(1, keepdim=True) == targets,
    }
    return [formulas[name]() for name in names]


def _log_probabilities(
    compute: OfRows,
    hidden: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    targets: torch.Tensor,
    temperature: float,
    _chunk_size: int,
    cap: float | None = None,
    scale: float = 1.0,
    outputs: Sequence[str] = ("log_probs",),
    *ids: torch.Tensor | None,
) -> list[torch.Tensor | None]:
    if any(each is not None for each in ids):
        raise TracefitError(
            "TRL's `support_ids` and `score_ids` are not supported. Turn off the option that passes them."
        )
    kind = hidden.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else hidden.dtype
    names = [name for name in _RESULTS if name == "log_probs" or name in outputs]
    function = functools.partial(_statistics, names, scale, cap, temperature)
    factors = hidden.to(dtype), weight.to(dtype).T, None if bias is None else bias.to(dtype)
    found = dict(zip(names, compute(function, [*map(_RESULTS.__getitem__, names)], *factors, targets), strict=True))
    return [*(found[name][:, 0] if name in found else None for name in _RESULTS), *[None] * max(0, len(ids) - 1)]


def with_our_chunks(compute: OfRows) -> contextlib.AbstractContextManager[None]:
    """In this block, TRL computes its chunked log-probabilities through `compute`.

    TRL's own version is a Python loop over the rows, with Triton kernels on a GPU.
    """
    utils = sys.modules.get("trl.trainer.utils")
    function = SimpleNamespace(apply=functools.partial(_log_probabilities, compute))
    changes = {"_ChunkedLogProbFunction": function, "_use_triton": lambda device: False}
    return all_replaced(*((utils, name, value) for name, value in changes.items() if hasattr(utils, name)))
