"""Intercepting the calls of a module or a Python function, under whatever name they are made.

torch has no public way to replace a module's call together with its hooks, and Python has none for a function that is
already imported elsewhere.
"""

import contextlib
import functools
import gc
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import torch
from torch import nn

from tracefit.patching import replaced, swapped

COMPILED_CALL = "_compiled_call_impl"  # The attribute that redirects a module's call, before its hooks.
_thread = threading.local()
MODULE_CALL = nn.Module._call_impl.__code__
Handler = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]  # Takes the callee, args and kwargs.
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


def modules_through(takes: Callable[[nn.Module], bool], handler: Handler) -> contextlib.AbstractContextManager[None]:
    """In this block, send the calls of each module for which `takes` is true to `handler(module, args, kwargs)`."""
    usual = nn.Module._call_impl

    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return handler(module, args, kwargs) if takes(module) else usual(module, *args, **kwargs)

    return replaced(nn.Module, "_call_impl", call)


def can_intercept(code: CodeType) -> bool:
    """Whether `code` is that of exactly one ordinary function: not nested, a lambda, a generator or a coroutine."""
    return bool(code.co_flags & inspect.CO_NEWLOCALS) and "<" not in code.co_qualname and not code.co_flags & _SUSPENDS


def function_of(code: CodeType) -> FunctionType | None:
    """Find the function whose code object is `code`, or return None."""
    return next((x for x in _candidates_for(code) if type(x) is FunctionType and x.__code__ is code), None)


def _candidates_for(code: CodeType) -> Iterator[object]:
    """Yield what has the qualified name of `code` in the modules of its file, and then all that refers to `code`.

    The garbage collector knows what a decorator or a notebook hides. But it walks the whole heap, and misses all from
    before a `gc.freeze()`.
    """
    for module in list(sys.modules.values()):
        if isinstance(module, ModuleType) and vars(module).get("__file__") == code.co_filename:
            found: Any = module
            for name in code.co_qualname.split("."):
                found = inspect.getattr_static(found, name, None)
            yield inspect.unwrap(found)
    yield from gc.get_referrers(code)


@contextlib.contextmanager
def function_through(function: Any, handler: Handler) -> Iterator[None]:
    """In this block, send every call of `function` to `handler(function, args, kwargs)`.

    Its code object is swapped for one with as many free variables: none, or a method's `__class__`.
    """
    cell = None

    def plain(*args: Any, **kwargs: Any) -> Any:
        target: Any = "handler"
        return target(args, kwargs)

    def method(*args: Any, **kwargs: Any) -> Any:
        target: Any = "handler"
        return target(args, kwargs) if target else cell

    held = [functools.partial(handler, function)]  # The collector does not see what code holds.
    code, target = (method if function.__closure__ else plain).__code__, lambda *call: held[0](*call)
    code = code.replace(co_consts=tuple(target if each == "handler" else each for each in code.co_consts))
    try:
        with swapped(*(functools.partial(setattr, function, "__code__", each) for each in (code, function.__code__))):
            yield
    finally:
        held.clear()


def without_dynamo() -> contextlib.AbstractContextManager[None]:
    """In this block, functions under `torch.compile` run as plain Python."""
    if (frames := sys.modules.get("torch._dynamo.eval_frame")) is None:
        return contextlib.nullcontext()
    return replaced(frames, "_stance", frames.DynamoStance("force_eager"))


def is_higher_order(op: object) -> bool:
    """Whether `op` is one of torch's operators that take functions as arguments, such as `cond`."""
    return isinstance(op, torch._ops.HigherOrderOperator)


def are_routes_bypassed() -> bool:
    """Whether this thread is inside `bypassing_routes`."""
    return getattr(_thread, "bypasses", False)


@contextlib.contextmanager
def bypassing_routes() -> Iterator[None]:
    """In this block, this thread's module calls are not routed to a trace. It is for the code of a graph break."""
    before, _thread.bypasses = are_routes_bypassed(), True
    try:
        yield
    finally:
        _thread.bypasses = before


def is_device_kernel(frame: FrameType) -> bool:
    """Whether the dispatcher has called this frame's function as an operator's kernel for real tensors on a device."""
    arguments = (frame.f_locals.get(name) for name in frame.f_code.co_varnames[: frame.f_code.co_argcount])
    keys = (each.highestPriorityTypeId() for each in arguments if type(each) is torch._C.DispatchKeySet)
    return any(each in (torch._C.DispatchKey.CPU, torch._C.DispatchKey.CUDA) for each in keys)
