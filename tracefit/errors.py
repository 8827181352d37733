"""The exception types, and the wording that refusals share."""

import traceback
from collections.abc import Iterable

OWN_PART = (
    "torch.save writes only the part that the saving rank has. Use tracefit.save and tracefit.load, which work on any "
    "number of ranks, or let each rank save and load a file of its own."
)


class TracefitError(RuntimeError):
    """A request that tracefit refuses. The message names the cause and the way out."""


class Unsupported(TracefitError):
    """What a model may not do, not even in code that runs eagerly inside a trace."""


class RecaptureNeeded(TracefitError):
    """A forward pass that has had no effect, and that another trace may serve. All ranks then call again."""


class InternalError(TracefitError):
    """A fault in tracefit itself, which no other request would have avoided."""

    def __init__(self, fault: str) -> None:
        super().__init__(f"{fault} This is a fault in tracefit; please report it with the model.")


def clear_frames(error: BaseException | None) -> None:
    """Drops the locals, and so the tensors, of the calls that it and the errors before it have ended."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


def listing(names: Iterable[object], most: int = 8) -> str:
    """`a, b, c and 40 more`."""
    texts = [str(name) for name in names]
    rest = f" and {len(texts) - most} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + rest


def printable(name: str) -> str:
    """A name is the user's text: it must not be able to start a line, or to steer a terminal."""
    return name if name.isprintable() else ascii(name)
