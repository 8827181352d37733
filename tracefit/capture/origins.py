"""Which module, and which line of the model's source, an op comes from."""

import contextlib
import itertools
import linecache
import sys
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType, TracebackType

from torch import nn

from tracefit.ir import Call, Origin
from tracefit.state.code import is_model_file


@dataclass(frozen=True)
class Line:
    """A line of a source file. It prints as the path, the number and the line's text."""

    path: str
    number: int

    def __str__(self) -> str:
        return f"{self.path}:{self.number}: `{linecache.getline(self.path, self.number).strip()}`"


def last_model_line(stack: TracebackType | None) -> Line | None:
    """The innermost line of a traceback that is in the model's code, or None."""
    lines = [Line(frame.f_code.co_filename, number) for frame, number in traceback.walk_tb(stack)]
    return next((line for line in reversed(lines) if is_model_file(line.path)), None)


class Origins:
    """Finds the module calls and the source line that the running op belongs to.

    It reads Python's stack, which unlike a module hook also shows a direct call of a module's method. Code that runs in
    the model's place sets `fixed` to say where it is.
    """

    def __init__(self, model: nn.Module) -> None:
        self._names = {id(module): name for name, module in model.named_modules()}
        self._calls = itertools.count()
        self._frames: dict[FrameType, Origin] = {}
        self._boundary: FrameType | None = None
        self.fixed: tuple[Origin, Line | None] | None = None

    def name_of(self, module: nn.Module) -> str | None:
        """The module's path in the model, or None if it is not one of the model's."""
        return self._names.get(id(module))

    def start(self) -> None:
        """Make the caller's frame the boundary of all searches. Frames outside it are not the model's."""
        self._boundary = sys._getframe(1)

    def stop(self) -> None:
        """Release the frames, and with them the tensors in their local variables."""
        self._frames.clear()
        self._boundary = None

    def line(self) -> Line | None:
        """The innermost line of the model's code that is running, or None."""
        if self.fixed is not None:
            return self.fixed[1]
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame is not self._boundary:
            if is_model_file(frame.f_code.co_filename):
                return Line(frame.f_code.co_filename, frame.f_lineno)
            frame = frame.f_back
        return None

    def frames(self) -> list[FrameType]:
        """The frames from the caller's out to the boundary, innermost first."""
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
        return [*itertools.takewhile(lambda frame: frame is not self._boundary, frames)]

    @contextlib.contextmanager
    def inside(self, module: object) -> Iterator[None]:
        """Attribute the ops in this block to a call of `module`, if it is one of the model's."""
        before, origin, name = self.fixed, self.origin(), self._names.get(id(module))
        if name is not None and origin.module != name:
            self.fixed = Origin((*origin.calls, Call(name, next(self._calls)))), self.line()
        try:
            yield
        finally:
            self.fixed = before

    def origin(self) -> Origin:
        """The module calls that are in progress, outermost first."""
        return self._origin(sys._getframe(1)) if self.fixed is None else self.fixed[0]

    def _origin(self, frame: FrameType | None) -> Origin:
        while frame is not None and frame is not self._boundary:
            code = frame.f_code
            if code.co_argcount and (code.co_name in ("forward", "_call_impl") or is_model_file(code.co_filename)):
                if frame not in self._frames:
                    outer = self._origin(frame.f_back)
                    name = self._names.get(id(frame.f_locals.get(code.co_varnames[0])))
                    entered = name is not None and not (outer.calls and outer.module == name)
                    self._frames[frame] = (
                        Origin((*outer.calls, Call(name or "", next(self._calls)))) if entered else outer
                    )
                return self._frames[frame]
            frame = frame.f_back
        return Origin()
