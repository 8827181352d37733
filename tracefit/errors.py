"""The exception types, and helpers that format error messages."""

import traceback
from collections.abc import Iterable

OWN_PART = (
    "torch.save writes only the part that the saving rank has. Use tracefit.save and tracefit.load, which work on any "
    "number of ranks, or let each rank save and load a file of its own."
)
ALL_THEN_ONE = (
    "Move the call out of `if is_main_process`, or gather with tracefit.full_state_dict(model) on every rank, and let "
    "the main process use the result."
)


class TracefitError(RuntimeError):
    """The error that tracefit raises for a model, argument or memory budget that it cannot handle.

    It is a `RuntimeError` whose one argument is a message that names the cause and the remedy, and it is the base class
    of tracefit's more specific errors.

        try:
            model(batch).loss.backward()
        except tracefit.TracefitError as error:
            print(error)  # For example, that the step does not fit the budget given to Fit.
    """


class Unsupported(TracefitError):
    """The model does something that is not allowed even in a graph break (code that runs eagerly inside a trace)."""


class RecaptureNeeded(TracefitError):
    """A forward pass was abandoned without any effect, and may succeed with another trace.

    All ranks then repeat the call.
    """


class InternalError(TracefitError):
    """A bug in tracefit itself, which no other arguments would have avoided. The message asks for a report."""

    def __init__(self, fault: str) -> None:
        super().__init__(f"{fault} This is a fault in tracefit; please report it with the model.")


def clear_frames(error: BaseException | None) -> None:
    """Drop the locals, and so the tensors, of the finished frames in the tracebacks of `error` and its context."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


def listing(names: Iterable[object], most: int = 8) -> str:
    """Join the first `most` names for a message, as in `a, b, c and 40 more`."""
    texts = [str(name) for name in names]
    rest = f" and {len(texts) - most} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + rest


def printable(name: str) -> str:
    """Escape a user's name if it has unprintable characters, which could start a new line or control a terminal."""
    return name if name.isprintable() else ascii(name)
