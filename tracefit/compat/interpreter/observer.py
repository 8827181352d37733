"""What the mends share: who watches the interpreter, and how they answer or refuse inside it."""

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
    mode: Any  # A fake mode, to try ops in.

    def read(self, name: str) -> None:
        """An attribute of this name was asked for."""

    def inside(self, module: nn.Module) -> contextlib.AbstractContextManager[None]:
        """Is open while `module` is called."""

    def opaque(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        """A symbol that calls `function` itself."""

    def results(self, value: Any) -> tuple[Any, ...]:
        """The proxies that the computation must return, once the call has returned `value`."""


class Unsupported(TracefitError):
    def __init__(self, what: str) -> None:
        path, positions = get_interpreterruntimectx().get_current_user_source_location()
        super().__init__(what)
        self.place = (path, positions.lineno) if path and positions else None


class Refusal(BaseException):
    """Passes through the interpreter, and the model's own `except`, which both catch exceptions."""


def refuse(what: str) -> NoReturn:
    raise Refusal(Unsupported(what))


def answer(value: Any) -> Any:
    return interpreter_needs_wrap(lambda: value)()


def as_lookaside(function: Callable[..., Any]) -> Callable[..., Any]:
    return jit_ext.ensure_recursive_proxies(
        interpreter_needs_wrap(jit_ext.record_source_loc_in_symbol_header(function))
    )


def run_op(observer: Observer, name: str, function: Any, symbol: Any, /, *args: Any, **kwargs: Any) -> Any:
    if name in UNKNOWN:
        refuse(f"It uses a tensor's `{name}`.")
    try:
        return trace_op(observer.mode, functools.partial(observer.opaque, name), function, symbol, args, kwargs)
    except Untraceable as error:
        refuse(f"Its call of `{name}` {error}.")
