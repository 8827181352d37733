"""The one capture from which `TensorParallel` decides how to split a model's weights."""

from collections.abc import Mapping

import torch
from torch import nn

from tracefit.capture.joint import capture
from tracefit.capture.tracing import Options
from tracefit.errors import TracefitError
from tracefit.transforms.requests import TensorParallel
from tracefit.transforms.tensor_parallel.plan import Placed, asked_for, plan_weights


def plan_for(request: TensorParallel, model: nn.Module, ranks: int, device: torch.device) -> dict[str, Placed]:
    """Trace the model on the request's example inputs, and decide how each parameter is sharded, by name."""
    asked = asked_for(model, request.plan or {})
    if ranks == 1:
        return {name: Placed("whole, because there is one rank") for name, _ in model.named_parameters()}
    inputs = getattr(model, "dummy_inputs", None) if request.example_inputs is None else request.example_inputs
    if inputs is None:
        raise TracefitError(
            f"TensorParallel must see a call of {type(model).__name__}, which has no dummy_inputs. "
            "Pass example_inputs: a dict of keyword arguments, or a tuple of positional ones."
        )
    args, kwargs = ((), dict(inputs)) if isinstance(inputs, Mapping) else (tuple(inputs), {})
    try:
        with torch.enable_grad():
            captured = capture(
                {"self": model, "entry": None, "args": args, "kwargs": kwargs}, {}, Options(survey_on=device)
            )
    except TracefitError as error:
        which = "the model's dummy_inputs" if request.example_inputs is None else "its example_inputs"
        raise TracefitError(
            f"TensorParallel cannot trace {which}. Pass example_inputs that the model accepts.\n{error}"
        ) from error
    names = {id(each): name for name, each in model.named_parameters()}
    weights = {each.proxy.name: names[id(each.real)] for each in captured.inputs if id(each.real) in names}
    return plan_weights(captured.trace, weights, model, ranks, asked)
