"""Sending a direct call of a jitted model's submodule to a trace.

Modules have no hook that can replace a call. This uses the attribute that `Module.compile` sets, which comes before
the module's hooks.
"""

import contextlib
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from tracefit.compat import engine
from tracefit.compat.calls import COMPILED_CALL, are_routes_bypassed
from tracefit.errors import InternalError, TracefitError

Call = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]  # Calls a submodule, or the model if given None.


class Routes:
    """Sends the direct calls of one model's submodules to `call`, which runs them as traces.

    The modules do not keep it alive. If it `takes_root`, the original model's own call goes to a trace too. Unless it
    `is_strict`, a submodule whose capture is refused runs eagerly, with a warning.
    """

    def __init__(self, model: nn.Module, call: Call, takes_root: bool, is_strict: bool, is_used: bool) -> None:
        self.is_strict, self._is_used = is_strict, is_used
        self.model, self.takes_root, self._thread = model, takes_root, threading.local()
        self.call: Callable[[], Call | None] = weakref.WeakMethod(call)
        self.open()

    @property
    def is_plain(self) -> bool:
        """Whether modules now run their own code, as in a capture and inside a call of the original model."""
        return getattr(self._thread, "is_plain", False) or are_routes_bypassed()

    @contextlib.contextmanager
    def plainly(self) -> Iterator[None]:
        """A context manager in which this thread's calls of the modules run their own code, not traces."""
        before, self._thread.is_plain = getattr(self._thread, "is_plain", False), True
        try:
            yield
        finally:
            self._thread.is_plain = before

    def open(self) -> None:
        """Install a route on the model, and on each submodule with parameters that it has now."""
        if not self._is_used:
            return
        close(self.model)
        for module in self.model.modules():
            if module is self.model or next(module.parameters(), None) is not None:
                vars(module)[COMPILED_CALL] = _Route(self, module)

    @contextlib.contextmanager
    def closed(self) -> Iterator[None]:
        """A context manager that removes the routes, in which Thunder's interpreter would lose track of a module."""
        closed = close(self.model)
        try:
            with self.plainly():
                yield
        finally:
            for module, route in closed:  # They may be another jitted model's.
                vars(module)[COMPILED_CALL] = route
            self.open()

    @contextlib.contextmanager
    def all_through(self, call: Call) -> Iterator[None]:
        """A context manager in which `call` gets every routed call, that of the original model included."""
        before, self.takes_root, self.call = (self.takes_root, self.call), True, lambda: call
        try:
            yield
        finally:
            self.takes_root, self.call = before


def are_open_on(module: nn.Module) -> bool:
    """Whether a jitted model that is still alive has a route on this module."""
    return isinstance(route := vars(module).get(COMPILED_CALL), _Route) and route.routes() is not None


def close(model: nn.Module) -> list[tuple[nn.Module, Any]]:
    """Remove the routes from a model and its submodules, and return each such module with its route."""
    found = [(x, route) for x in model.modules() if isinstance(route := vars(x).get(COMPILED_CALL), _Route)]
    for module, route in found:
        del vars(module)[COMPILED_CALL]
        if route.compiled is not None:
            vars(module)[COMPILED_CALL] = route.compiled
    return found


class _Route:
    """One module's replacement for `_call_impl`, which sends each call to a trace or to the module's own code."""

    def __init__(self, routes: Routes, module: nn.Module) -> None:
        self.routes, self._module = weakref.ref(routes), weakref.ref(module)
        self.compiled, self._was_plain = vars(module).get(COMPILED_CALL), True

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as None, so that a copy of the module has no route."""
        return type(None), ()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module: Any = self._module()
        plain = self.compiled or module._call_impl
        if torch.compiler.is_compiling() or (routes := self.routes()) is None or (call := routes.call()) is None:
            return plain(*args, **kwargs)
        is_root = module is routes.model
        if engine.current_graph_task() < 0:  # In a backward pass, a checkpoint must repeat what it did.
            self._was_plain = routes.is_plain or (is_root and not routes.takes_root)
        if routes.is_plain:
            return plain(*args, **kwargs)
        if self._was_plain:
            with routes.plainly():
                return plain(*args, **kwargs)
        try:
            return call(None if is_root else module, args, kwargs)
        except TracefitError as error:
            if routes.is_strict or isinstance(error, InternalError):
                raise
            warnings.warn(f"This call of {type(module).__name__} runs eagerly. {error}", stacklevel=2)
        self._was_plain = True
        with routes.plainly():
            return plain(*args, **kwargs)
