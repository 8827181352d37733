"""Fixes attribute and type queries in Thunder's interpreter, where a proxy would behave differently from a tensor."""

import functools
import inspect
import operator
from collections.abc import Callable
from types import FunctionType, MemberDescriptorType
from typing import Any

import torch
from thunder.core import jit_ext
from thunder.core.interpreter import _interpret_call, get_interpreterruntimectx, unwrap
from thunder.core.proxies import TensorProxy
from torch import nn

from tracefit.compat import fake
from tracefit.compat.interpreter.observer import (
    UNKNOWN,
    Observer,
    Unsupported,
    as_lookaside,
    refuse,
    run_op,
    wrap_result,
)
from tracefit.compat.interpreter.operations import as_in_torch, seems_to_require_grad
from tracefit.patching import replaced

# Thunder does not follow these through a trace, so it knows them only for the tensors that it starts from.
_OF_INPUTS = frozenset({"requires_grad", "is_leaf", "grad_fn"})
_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor", "lshift", "rshift")
OPERATORS = (
    *(f"__{name}__" for name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs", "invert")),
    *("__getitem__", "__setitem__"),
    *(f"__{side}{name}__" for name in _BINARY for side in ("", "r", "i")),
)


class Method:
    """A tensor method bound to a proxy. Calling it adds a call of torch's own method to the trace."""

    def __init__(self, observer: Observer, proxy: TensorProxy, name: str) -> None:
        self._observer, self._proxy, self.__name__ = observer, proxy, name

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        method = method_named(self.__name__)
        return run_op(self._observer, self.__name__, method, method, self._proxy, *args, **kwargs)


def method_named(name: str) -> Callable[..., Any]:
    """Return a function that calls the method `name` of its first argument with the remaining arguments."""
    return lambda tensor, /, *args, **kwargs: getattr(tensor, name)(*args, **kwargs)


def get_attribute(usual: Callable[..., Any], observer: Observer, owner: Any, name: Any, *default: Any) -> Any:
    """The lookaside for `getattr`. On a proxy it returns what a tensor would, or raises if that cannot be known."""
    value, key = unwrap(owner), unwrap(name)
    if not isinstance(value, TensorProxy):
        observer.read(key)
        _forget_if_stale(owner, key)
        if key == "__dict__" and isinstance(value, nn.Module):
            for each in vars(value) if _caller() != nn.Module.__module__ else ():
                observer.read(each)
        elif isinstance(type(value).__getattribute__, FunctionType):  # Thunder passes over it; configs rename by it.
            plain = getattr(value, key, value)
            if plain is None or isinstance(plain, int | float | str):
                return wrap_result(plain)
    elif key in ("dtype", "device", "shape"):  # Thunder's own are never equal to torch's.
        return wrap_result(torch.Size(value.shape) if key == "shape" else as_in_torch(getattr(value, key)))
    elif key == "data":
        return _interpret_call(_detached, owner)
    elif key in _OF_INPUTS and isinstance(owner.original_value, torch.Tensor):
        return wrap_result(getattr(owner.original_value, key))
    elif key == "requires_grad":
        return as_lookaside(functools.partial(_requires_grad, observer))(owner)
    elif key in _OF_INPUTS or key in UNKNOWN:
        refuse(f"It uses a tensor's `{key}`.")
    elif key == "__class__" and not _is_thunders_code():
        return wrap_result(_class_of(owner))
    elif hasattr(torch.Tensor, key) and (key in OPERATORS or not key.startswith("_")) and key != "ndim":
        if callable(getattr(torch.Tensor, key)):
            return wrap_result(Method(observer, value, key))
        read = operator.attrgetter(key)
        return as_lookaside(functools.partial(run_op, observer, key, read, read))(owner)
    return usual(owner, name, *default)


def _forget_if_stale(owner: Any, name: str) -> None:
    """Drop Thunder's cached copy of an attribute if the real one has changed.

    Thunder caches each attribute that it has read, and only `setattr` renews that. So it would miss a write by
    `object.__setattr__` or to `__dict__`, a `del`, and a property's new value.
    """
    known = owner.attribute_wrappers.get(name)
    if known is None or name.startswith("__") or isinstance(owner.value, type | super):
        return
    held = inspect.getattr_static(owner.value, name, owner)
    if isinstance(held, MemberDescriptorType):
        held = getattr(owner.value, name, owner)
    is_method = isinstance(held, FunctionType) and getattr(known.value, "__func__", None) is held
    if not (is_method or held is known.value or held is known.original_value):
        del owner.attribute_wrappers[name]


def _requires_grad(observer: Observer, proxy: TensorProxy) -> bool:
    """Infer a proxy's `requires_grad` from the ops so far, and add an op that checks it when the trace runs."""
    guess = seems_to_require_grad(proxy)
    refusal = Unsupported("It asks for a tensor's `requires_grad`, which is not what the ops that made it suggest.")

    def check(tensor: torch.Tensor) -> None:
        if not fake.is_fake(tensor) and tensor.requires_grad != guess:
            raise refusal

    observer.opaque("check_requires_grad", check)(proxy)
    return guess


def _class_of(tensor: Any) -> type:
    return nn.Parameter if isinstance(tensor.original_value, nn.Parameter) else torch.Tensor


def type_of(usual: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The lookaside for `type`. Outside Thunder's own code, a proxy's type is `torch.Tensor` or `nn.Parameter`."""
    if len(args) == 1 and isinstance(unwrap(args[0]), TensorProxy) and not _is_thunders_code():
        return wrap_result(_class_of(args[0]))
    return usual(*args, **kwargs)


def _is_thunders_code() -> bool:
    return (_caller() or "").startswith("thunder.")


def _detached(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach()


def _caller() -> str | None:
    return unwrap(get_interpreterruntimectx().peek_frame_stack().globals).get("__name__")


def has_attribute(usual: Callable[..., Any], observer: Observer, owner: Any, name: Any) -> Any:
    """The lookaside for `hasattr`. A proxy has exactly the attributes of `torch.Tensor`."""
    observer.read(unwrap(name))
    return (
        wrap_result(hasattr(torch.Tensor, unwrap(name)))
        if isinstance(unwrap(owner), TensorProxy)
        else usual(owner, name)
    )


def set_attribute(usual: Callable[..., Any], owner: Any, name: Any, value: Any) -> Any:
    """The lookaside for `setattr`, which rejects setting an attribute of a proxy."""
    if isinstance(unwrap(owner), TensorProxy):
        refuse(f"It sets a tensor's `{unwrap(name)}`.")
    return usual(owner, name, value)


def set_plainly(usual: Callable[..., Any], owner: Any, name: Any, value: Any) -> Any:
    """The lookaside for `object.__setattr__`, which does not register the owner for the prologue.

    Thunder would do that to prepare for its epilogue, and the prologue then fails where there is no epilogue.
    """
    with replaced(jit_ext, "should_register_for_prologue", lambda *_: False):
        return usual(owner, name, value)


def is_instance(usual: Callable[..., Any], value: Any, classes: Any) -> Any:
    """The lookaside for `isinstance`. A proxy counts as the tensor that it stands for."""
    if isinstance(value.original_value, torch.Tensor):
        return wrap_result(isinstance(value.original_value, unwrap(classes)))
    if isinstance(unwrap(value), TensorProxy):
        return wrap_result(issubclass(torch.Tensor, unwrap(classes)))
    return usual(value, classes)
