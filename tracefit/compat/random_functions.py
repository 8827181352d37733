"""Patches of the random functions that torch does not dispatch as one op, which no dispatch mode can intercept."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from tracefit.patching import all_replaced, replaced

Function = Callable[..., Any]


def generator_calls(get: Function, put: Function, manual_seed: Function) -> AbstractContextManager[None]:
    """In this block, replace torch's `get_rng_state`, `set_rng_state` and `manual_seed`.

    The first two become `get(device)` and `put(state, device)`, for the CPU and for CUDA.
    """

    def on_cuda(device: int | str | torch.device) -> torch.device:
        return torch.device("cuda", device) if isinstance(device, int) else torch.device(device)

    cpu = {
        "get_rng_state": lambda: get(torch.device("cpu")),
        "set_rng_state": lambda new_state: put(new_state, torch.device("cpu")),
        "manual_seed": manual_seed,
    }
    return all_replaced(
        *((owner, *each) for owner in (torch, torch.random) for each in cpu.items()),
        (torch.cuda, "get_rng_state", lambda device="cuda": get(on_cuda(device))),
        (torch.cuda, "set_rng_state", lambda new_state, device="cuda": put(new_state, on_cuda(device))),
    )


def truncated_normal_through(call: Function) -> AbstractContextManager[None]:
    """In this block, `trunc_normal_` runs `call(original, ...)`.

    The original loops on random values, so its ops vary.
    """
    name = "_no_grad_trunc_normal_"
    return replaced(torch.nn.init, name, functools.partial(call, getattr(torch.nn.init, name)))
