"""What the patches of Thunder's interpreter share: an observer, and ways to return or raise from a lookaside.

Thunder has no public interface for watching the interpreter, or for an error that interpreted code cannot catch.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NoReturn, Protocol

from thunder.core import jit_ext
from thunder.core.interpreter import get_interpreterruntimectx, interpreter_needs_wrap
from torch import nn

from tracefit.compat.interpreter.operations import Untraceable, trace_op
from tracefit.errors import TracefitError

UNKNOWN = frozenset(
    {"grad", "register_hook", "retain_grad", "requires_grad_", "backward", "detach_", "stride", "is_contiguous"}
    | {"storage_offset", "data_ptr", "untyped_storage", "storage", "is_set_to", "dim_order", "_base", "_version"}
)


class Observer(Protocol):
    """The callbacks through which the patched interpreter reports to a capture."""

    mode: Any  # A fake mode, to try ops in.

    def read(self, name: str) -> None:
        """Note that the interpreted code has read an attribute of this name."""

    def inside(self, module: nn.Module) -> contextlib.AbstractContextManager[None]:
        """Return a context manager that stays open while `module` is being called."""

    def opaque(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return a symbol that calls `function` itself when the trace runs."""

    def results(self, value: Any) -> tuple[Any, ...]:
        """Return the proxies that the computation must output, given that the call has returned `value`."""


class Unsupported(TracefitError):
    """Code that the interpreter cannot trace correctly. `place` is its file and line number, if they are known."""

    def __init__(self, what: str) -> None:
        path, positions = get_interpreterruntimectx().get_current_user_source_location()
        super().__init__(what)
        self.place = (path, positions.lineno) if path and positions else None


class Refusal(BaseException):
    """Carries an `Unsupported` past the interpreter and the model's own `except`, which both catch any `Exception`."""


def refuse(what: str) -> NoReturn:
    """Abort the interpretation with an `Unsupported` error whose message is `what`."""
    raise Refusal(Unsupported(what))


def wrap_result(value: Any) -> Any:
    """Wrap a plain value as the interpreter expects of a lookaside's result."""
    return interpreter_needs_wrap(lambda: value)()


def as_lookaside(function: Callable[..., Any]) -> Callable[..., Any]:
    """Turn a function of plain values and proxies into a lookaside, whose ops record their source line."""
    return jit_ext.ensure_recursive_proxies(
        interpreter_needs_wrap(jit_ext.record_source_loc_in_symbol_header(function))
    )


def run_op(observer: Observer, name: str, function: Any, symbol: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Add a call of torch's `function` to the trace with `trace_op`, and `refuse` one that cannot be traced."""
    if name in UNKNOWN:
        refuse(f"It uses a tensor's `{name}`.")
    try:
        return trace_op(observer.mode, functools.partial(observer.opaque, name), function, symbol, args, kwargs)
    except Untraceable as error:
        refuse(f"Its call of `{name}` {error}.")
