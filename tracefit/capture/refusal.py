"""Why a call cannot be captured, in the user's terms."""

import linecache
import re

import torch

from tracefit.capture.origins import Line, last_model_line
from tracefit.capture.randomness import HostDraw
from tracefit.compat import symbolic
from tracefit.errors import TracefitError
from tracefit.integrations.transformers import tracing as transformers

_STACK = "\nException raised from"  # What follows is a C++ stack.
_LINES_BEFORE = 4
_VALUE = "It needs the value of a tensor that depends on weights or on random numbers, for a branch or a size."


def cannot_capture(model: torch.nn.Module, where: object, reason: str) -> TracefitError:
    """The error that says that `model` cannot be captured. `where` is a source line or a path, if one is known."""
    return TracefitError(f"Cannot capture {type(model).__name__}{f' at {where}' if where else ''}\n{reason}")


def reason_for(model: torch.nn.Module, error: Exception) -> str:
    """Describe an error from a capture. If a tensor's value was needed, also name config settings that may avoid it."""
    if isinstance(error, symbolic.DataDependent):
        return _VALUE + _settings_near(model, last_model_line(error.__traceback__))
    if isinstance(error, HostDraw) and error.line:
        return str(error) + _advice(transformers.switches_among(model.modules(), error.names))
    message = str(error).partition(_STACK)[0]
    return message if isinstance(error, TracefitError) else f"{type(error).__name__}: {message}"


def refusal(
    model: torch.nn.Module, error: Exception, dtype: torch.dtype | None, rejection: str | None
) -> TracefitError:
    """The error to raise for a failed capture, with the model's source line, the reason and advice.

    `dtype` is the `param_dtype`, and `rejection` says why the code around the line cannot run eagerly.
    """
    lines = [reason_for(model, error), *filter(None, [rejection])]
    if isinstance(error, symbolic.DataDependent):
        lines.append("Use torch.where or a mask there, or move it into a submodule whose results have fixed sizes.")
    elif not isinstance(error, TracefitError):
        lines.append(
            f"With param_dtype={dtype}, weights and arguments have that dtype, and buffers keep theirs. "
            "Cast the buffers, or use torch.autocast instead."
            if dtype is not None and "type" in str(error)
            else "If the same call works in eager PyTorch, this code needs real tensors: write it with torch "
            "operations, or wrap it in a torch.library.custom_op that has a fake implementation."
        )
    line = error.line if isinstance(error, HostDraw) else last_model_line(error.__traceback__)
    return cannot_capture(model, line, "\n".join(lines))


def _settings_near(model: torch.nn.Module, line: Line | None) -> str:
    if line is None:
        return ""
    text = "".join(linecache.getline(line.path, line.number - back) for back in range(_LINES_BEFORE))
    return _advice(transformers.settings_behind(model.modules(), set(re.findall(r"\.(\w+)", text)), line.path))


def _advice(settings: list[str]) -> str:
    return f" The config may avoid that with {' and '.join(settings)}." if settings else ""
