"""Support for a frozen reference model, as in DPO, or a teacher.

It is sharded like the trained model, and shares its memory budget.
"""

import dataclasses
import functools
import weakref
from typing import Any

import thunder
import torch
from torch import nn

from tracefit.compat import dtensor
from tracefit.compat.module import given_executors
from tracefit.planner.pieces import step_cost
from tracefit.runtime.jitted import JittedModule
from tracefit.runtime.resident import optimizer_for
from tracefit.runtime.runner import Runner
from tracefit.runtime.updates.backward import Spent
from tracefit.transforms.requests import ChunkedLoss, Fit, Float8Matmul, Materialize, Offload, Parallel

NAME = "the reference model"


def jitted_like(model: nn.Module, trained: JittedModule, is_teacher: bool = False) -> nn.Module:
    """Jit `model` with the executors of `trained`, and those of its transforms that matter for inference."""
    compiler = trained._forward_fn.compiler
    transforms: list[Any] = [Materialize(device=compiler.policy.tiers.device)]
    for each in compiler.requests:
        is_for_own_calls = isinstance(each, Float8Matmul) or (isinstance(each, Offload) and each.parameters)
        if isinstance(each, Parallel | ChunkedLoss) or (is_for_own_calls and not is_teacher):
            transforms.append(each)
        elif isinstance(each, Fit):
            transforms.append(dataclasses.replace(each, optimizer=None, offload_to=None))
    return thunder.jit(model, transforms=transforms, executors=given_executors(thunder.compile_data(trained)))


def share_budget(reference: Runner, trained: Runner) -> None:
    """Make each model's planner count the device memory that the other model holds."""
    device = trained.compiler.policy.tiers.device
    reference.count_optimizer(None)  # A copy of the trained model has that model's optimizer.
    reference.sharing.pending = trained.sharing.pending
    trained.sharing.residents[NAME] = functools.partial(_resident_bytes, weakref.ref(reference), device)
    reference.sharing.residents["the trained model"] = functools.partial(_resident_bytes, weakref.ref(trained), device)


def _resident_bytes(held: "weakref.ref[Runner]", device: torch.device) -> int:
    """Return the bytes of weights, buffers, gradients and optimizer state that stay on `device` between calls."""
    if (runner := held()) is None:
        return 0
    model, tiers, make = runner.routes.model, runner.compiler.policy.tiers, runner.compiler.optimizer
    parameters = [*model.parameters()]
    tensors = map(
        dtensor.local,
        (
            *parameters,
            *model.buffers(),
            *(x.grad for x in parameters if x.grad is not None and not isinstance(x.grad, Spent)),
        ),
    )
    rows, residence = [row for _, row in runner.residence.rows().values()], runner.residence
    if any(each.stepping for each in rows):
        state = step_cost(rows, residence.off_device, residence.profile)[0].state
    else:
        state = 0 if make is None else optimizer_for(make, parameters, device).state
    return state + sum(each.nbytes for each in tensors if each.device.type == device.type and not tiers.maps(each))
