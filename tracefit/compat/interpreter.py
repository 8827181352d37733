"""Thunder's interpreter, mended for the length of one call.

Its proxies answer some questions otherwise than tensors, and it runs torch's own switches for real, once, without a
word in the trace. Both would be silently wrong, so here it gives eager's answer or refuses.
"""

import contextlib
import functools
import inspect
import operator
import re
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sized
from types import FunctionType, MemberDescriptorType, ModuleType
from typing import Any, NoReturn, Protocol

import thunder
import torch
from thunder.core import interpreter, jit_ext
from thunder.core.compile_data import compile_data_and_stats, get_compile_data
from thunder.core.interpreter import (
    INTERPRETER_SIGNALS,
    WrappedValue,
    _interpret_call,
    get_interpreterruntimectx,
    interpreter_needs_wrap,
    is_opaque,
    unwrap,
)
from thunder.core.proxies import TensorProxy
from thunder.core.symbol import Symbol
from thunder.core.trace import TraceCtx, get_tracectx
from thunder.core.transforms import _grad_fn_map, augmented_forward_impls
from thunder.torch import _torch_to_thunder_function_map
from torch import nn

from tracefit.compat import fake
from tracefit.compat.functional import replaced
from tracefit.compat.operations import Untraceable, as_in_torch, is_builtin_op, seems_to_require_grad, trace_op
from tracefit.errors import TracefitError

# Thunder does not follow these through a trace, so it knows them only for the tensors that it starts from.
_OF_INPUTS = frozenset({"requires_grad", "is_leaf", "grad_fn"})
_UNKNOWN = frozenset(
    {"grad", "register_hook", "retain_grad", "requires_grad_", "backward", "detach_", "stride", "is_contiguous"}
    | {"storage_offset", "data_ptr", "untyped_storage", "storage", "is_set_to", "dim_order", "_base", "_version"}
)
_QUESTION = re.compile(r"_*(is|are|has|get|log)_|.*_(enabled|available)$|__(?!enter|exit)|(promote|result)_type|numel$")
_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor", "lshift", "rshift")
_OPERATORS = (
    *(f"__{name}__" for name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs", "invert")),
    *("__getitem__", "__setitem__"),
    *(f"__{side}{name}__" for name in _BINARY for side in ("", "r", "i")),
)
_VALUES = (torch.Size, torch.device, torch.dtype, torch.finfo, torch.iinfo)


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


class _Refusal(BaseException):
    """Passes through the interpreter, and the model's own `except`, which both catch exceptions."""


def _refuse(what: str) -> NoReturn:
    raise _Refusal(Unsupported(what))


class _Method:
    """A tensor's method, bound to a proxy."""

    def __init__(self, observer: Observer, proxy: TensorProxy, name: str) -> None:
        self._observer, self._proxy, self.__name__ = observer, proxy, name

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        method = _method(self.__name__)
        return _op(self._observer, self.__name__, method, method, self._proxy, *args, **kwargs)


def _method(name: str) -> Callable[..., Any]:
    return lambda tensor, /, *args, **kwargs: getattr(tensor, name)(*args, **kwargs)


def _op(observer: Observer, name: str, function: Any, symbol: Any, /, *args: Any, **kwargs: Any) -> Any:
    if name in _UNKNOWN:
        _refuse(f"It uses a tensor's `{name}`.")
    try:
        return trace_op(observer.mode, functools.partial(observer.opaque, name), function, symbol, args, kwargs)
    except Untraceable as error:
        _refuse(f"Its call of `{name}` {error}.")


def _getattr(usual: Callable[..., Any], observer: Observer, owner: Any, name: Any, *default: Any) -> Any:
    value, key = unwrap(owner), unwrap(name)
    if not isinstance(value, TensorProxy):
        observer.read(key)
        _forget_if_stale(owner, key)
        if key == "__dict__" and isinstance(value, nn.Module):
            for each in vars(value) if _caller() != nn.Module.__module__ else ():
                observer.read(each)
        elif isinstance(
            type(value).__getattribute__, FunctionType
        ):  # Thunder passes over it, and configs rename by it.
            plain = getattr(value, key, value)
            if plain is None or isinstance(plain, int | float | str):
                return _answer(plain)
    elif key in ("dtype", "device", "shape"):  # Thunder's own are never equal to torch's.
        return _answer(torch.Size(value.shape) if key == "shape" else as_in_torch(getattr(value, key)))
    elif key == "data":
        return _interpret_call(_detached, owner)
    elif key in _OF_INPUTS and isinstance(owner.original_value, torch.Tensor):
        return _answer(getattr(owner.original_value, key))
    elif key == "requires_grad":
        return _as_lookaside(functools.partial(_requires_grad, observer))(owner)
    elif key in _OF_INPUTS or key in _UNKNOWN:
        _refuse(f"It uses a tensor's `{key}`.")
    elif key == "__class__" and not _is_thunders_code():
        return _answer(_class_of(owner))
    elif hasattr(torch.Tensor, key) and (key in _OPERATORS or not key.startswith("_")) and key != "ndim":
        if callable(getattr(torch.Tensor, key)):
            return _answer(_Method(observer, value, key))
        read = operator.attrgetter(key)
        return _as_lookaside(functools.partial(_op, observer, key, read, read))(owner)
    return usual(owner, name, *default)


def _forget_if_stale(owner: Any, name: str) -> None:
    """Thunder remembers each attribute that it has read, and only `setattr` renews that.

    So it would miss a write by `object.__setattr__` or to `__dict__`, a `del`, and a property's new value.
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
    """The answer is read off the ops so far, and checked against torch's when the trace runs."""
    answer = seems_to_require_grad(proxy)
    refusal = Unsupported("It asks for a tensor's `requires_grad`, which is not what the ops that made it suggest.")

    def check(tensor: torch.Tensor) -> None:
        if not fake.is_fake(tensor) and tensor.requires_grad != answer:
            raise refusal

    observer.opaque("check_requires_grad", check)(proxy)
    return answer


def _class_of(tensor: Any) -> type:
    return nn.Parameter if isinstance(tensor.original_value, nn.Parameter) else torch.Tensor


def _type(usual: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if len(args) == 1 and isinstance(unwrap(args[0]), TensorProxy) and not _is_thunders_code():
        return _answer(_class_of(args[0]))
    return usual(*args, **kwargs)


def _is_thunders_code() -> bool:
    return (_caller() or "").startswith("thunder.")


def _detached(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach()


def _caller() -> str | None:
    return unwrap(get_interpreterruntimectx().peek_frame_stack().globals).get("__name__")


def _answer(value: Any) -> Any:
    return interpreter_needs_wrap(lambda: value)()


def _hasattr(usual: Callable[..., Any], observer: Observer, owner: Any, name: Any) -> Any:
    observer.read(unwrap(name))
    return (
        _answer(hasattr(torch.Tensor, unwrap(name))) if isinstance(unwrap(owner), TensorProxy) else usual(owner, name)
    )


def _setattr(usual: Callable[..., Any], owner: Any, name: Any, value: Any) -> Any:
    if isinstance(unwrap(owner), TensorProxy):
        _refuse(f"It sets a tensor's `{unwrap(name)}`.")
    return usual(owner, name, value)


def _isinstance(usual: Callable[..., Any], value: Any, classes: Any) -> Any:
    if isinstance(value.original_value, torch.Tensor):
        return _answer(isinstance(value.original_value, unwrap(classes)))
    if isinstance(unwrap(value), TensorProxy):
        return _answer(issubclass(torch.Tensor, unwrap(classes)))
    return usual(value, classes)


def _call_module(observer: Observer, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    with observer.inside(unwrap(module)):
        return _interpret_call(nn.Module._call_impl, module, *args, **kwargs)


def _enter_autocast(usual: Callable[..., Any], manager: Any) -> Any:
    if unwrap(manager)._enabled:
        _refuse("It turns autocast on, and Thunder would cast other ops than torch does.")
    return usual(manager)


def _lookaside(usual: Callable[..., Any], observer: Observer, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    name, first = getattr(function, "__name__", ""), unwrap(args[0]) if args else None
    owner = getattr(function, "__self__", first) if name == "apply" else None
    if isinstance(owner, type) and issubclass(owner, torch.autograd.Function):
        # Thunder would put the function's forward into the trace, and torch would then differentiate that.
        skipped = int(owner is first and not hasattr(function, "__self__"))
        return _as_lookaside(
            lambda *args, **kwargs: observer.opaque(owner.__name__, owner.apply)(*args[skipped:], **kwargs)
        )
    if isinstance(function, _Method):
        return _as_lookaside(function.__call__)
    if function is torch.is_grad_enabled:  # Thunder only notes a change, and `no_grad` asks what to go back to.
        return lambda: _answer(get_compile_data().is_grad_enabled)
    if function is torch.Tensor or (is_builtin_op(function) and not _has_lookaside(function)):
        return _as_lookaside(functools.partial(_op, observer, name, function, None))
    try:
        found = usual(function, *args, **kwargs)
    except (KeyError, AttributeError, RuntimeError):  # Thunder has tried to make a symbol of it.
        _refuse(f"It gives a tensor to `{getattr(function, '__qualname__', function)}`.")
    if function is type and found is not None:
        return functools.partial(_type, found)
    if found is None and is_opaque(function) and _changes_torch(function, name):
        _refuse(f"It calls torch's `{getattr(function, '__qualname__', name)}`.")
    return found and functools.partial(_in_torchs_terms, found)


def _has_lookaside(function: Any) -> bool:
    context = jit_ext.get_jit_ctx()
    return function in jit_ext._general_jit_lookaside_map or function in context._executor_lookasides


def _in_torchs_terms(lookaside: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    result = lookaside(*args, **kwargs)
    is_thunders = isinstance(getattr(result, "value", None), thunder.dtypes.dtype | thunder.devices.Device)
    return _answer(as_in_torch(result.value)) if is_thunders else result


def _set_plainly(usual: Callable[..., Any], owner: Any, name: Any, value: Any) -> Any:
    """Thunder would prepare the owner for its epilogue, and the prologue then fails where there is none."""
    with replaced(jit_ext, "should_register_for_prologue", lambda *_: False):
        return usual(owner, name, value)


def _is_op(function: Any) -> bool:
    """Thunder also has symbols for collectives and for torch's switches."""
    module = getattr(function, "__module__", None)
    return is_builtin_op(function) or module in ("torch.nn.functional", "torch.functional", "torch._tensor")


def _as_lookaside(function: Callable[..., Any]) -> Callable[..., Any]:
    return jit_ext.ensure_recursive_proxies(
        interpreter_needs_wrap(jit_ext.record_source_loc_in_symbol_header(function))
    )


def _is_usual(table: dict[Any, Any], function: Any) -> bool:
    """Unlike `checkpoint`, which has a lookaside of its own."""
    return getattr(table.get(function), "__code__", None) is table[torch.cat].__code__


def _starred(usual: Callable[..., Any], values: Any) -> Any:
    """Thunder asks for the length of what follows a star, which an iterator lacks."""
    if not isinstance(unwrap(values), Sized):
        values = _interpret_call(_listed, values)
        if isinstance(values, INTERPRETER_SIGNALS):
            raise get_interpreterruntimectx().curexc
    return usual(values)


def _listed(values: Iterable[Any]) -> list[Any]:
    return [each for each in values]  # noqa: C416  (The loop must be interpreted.)


def _bind_copies(symbol: Symbol, usual: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """An op would keep the model's own list, and change with it."""
    kwargs = {name: _copied(each) for name, each in kwargs.items()}
    return usual(symbol, *map(_copied, args), **kwargs)


def _copied(value: Any) -> Any:
    return type(value)(map(_copied, value)) if type(value) in (list, tuple) else value


def _note_copy(wrapped: Any, usual: Callable[..., None], copies: list[tuple[Any, Any]], proxy: Any) -> None:
    if isinstance(wrapped.value, list | dict):
        copies.append((wrapped.value, proxy))
    usual(wrapped, proxy)


def _results(observer: Observer, copies: list[tuple[Any, Any]], result: Any) -> tuple[Any, ...]:
    """Once a container has been given to an op, the interpreter's writes go to a copy of it."""
    for original, copy in copies:
        original.clear()
        (original.update if isinstance(original, dict) else original.extend)(copy)
    return observer.results(unwrap(result))


def _changes_torch(function: Any, name: str) -> bool:
    owner = getattr(function, "__objclass__", None)
    module = getattr(owner or function, "__module__", None) or ""
    return module.partition(".")[0] == "torch" and not (
        function in _VALUES or owner in _VALUES or _QUESTION.match(name)
    )


def _global(usual: Callable[..., Any], known: dict[Any, Any], namespace: Any, name: Any) -> Any:
    """Thunder interprets a lambda for each lookup. Functions, classes and modules need that only once."""
    table, key = unwrap(namespace), unwrap(name)
    value, wrapped = known.get((id(table), key), (known, None))
    if value is not table.get(key):
        wrapped = usual(namespace, name)
        if not isinstance(wrapped, INTERPRETER_SIGNALS) and isinstance(unwrap(wrapped), Callable | ModuleType):  # type: ignore[arg-type]
            known[id(table), key] = table.get(key), wrapped
    return wrapped


@contextlib.contextmanager
def _mended(observer: Observer) -> Iterator[None]:
    table, partial = jit_ext._general_jit_lookaside_map, functools.partial
    copies: list[tuple[Any, Any]] = []
    operators = (name for name in _OPERATORS if hasattr(TensorProxy, name) and hasattr(torch.Tensor, name))
    changes = {
        **{
            each: _as_lookaside(partial(_op, observer, each.__name__, each, symbol))
            for each, symbol in _torch_to_thunder_function_map.items()
            if _is_op(each) and _is_usual(table, each)
        },
        **{
            (own := getattr(TensorProxy, name)): _as_lookaside(partial(_op, observer, name, _method(name), own))
            for name in operators
        },
        # Thunder's would write to a copy, for its epilogue.
        **dict.fromkeys((dict.__setitem__, OrderedDict.__setitem__)),
        getattr: partial(_getattr, table[getattr], observer),
        hasattr: partial(_hasattr, table[hasattr], observer),
        setattr: partial(_setattr, table[setattr]),
        object.__setattr__: partial(_set_plainly, table[object.__setattr__]),
        isinstance: partial(_isinstance, table[isinstance]),
        nn.Module._wrapped_call_impl: partial(_call_module, observer),
        torch.autocast.__enter__: partial(_enter_autocast, table[torch.autocast.__enter__]),
        torch.inference_mode.__enter__: lambda _: _refuse("It enters inference mode. `torch.no_grad()` works."),
        torch.manual_seed: lambda *_, **__: _refuse("It calls `torch.manual_seed`. Seed before the call."),
        torch.random.fork_rng: lambda *_, **__: _refuse("It calls `torch.random.fork_rng`."),
        nn.Parameter.__new__: lambda *_, **__: _refuse("It makes an nn.Parameter. Build modules before the call."),
        torch.autograd.grad: lambda *_, **__: _refuse("It calls `torch.autograd.grad`."),
        torch.autograd.profiler.record_function.__enter__: lambda manager: manager,
        torch.autograd.profiler.record_function.__exit__: lambda *_: _answer(None),
    }
    with (
        replaced(jit_ext, "_general_jit_lookaside_map", table | changes),
        replaced(jit_ext, "general_jit_lookaside", partial(_lookaside, jit_ext.general_jit_lookaside, observer)),
        replaced(interpreter, "globals_lookup", partial(_global, interpreter.globals_lookup, {})),
        replaced(interpreter, "wrap_args_from_list", partial(_starred, interpreter.wrap_args_from_list)),
        replaced(Symbol, "bind", functools.partialmethod(_bind_copies, Symbol.bind)),
        # It iterates over each argument of this class, even one whose `__init__` is yet to run.
        replaced(jit_ext, "Sequence", (list, tuple)),
        # Thunder's epilogue can rebuild few results and writes. The caller reads both from the objects themselves.
        replaced(jit_ext, "process_recorded_modifications", lambda *_: None),
        replaced(jit_ext, "build_value_from_wrapped", partial(_results, observer, copies)),
        replaced(
            WrappedValue, "register_proxy", functools.partialmethod(_note_copy, WrappedValue.register_proxy, copies)
        ),
    ):
        yield


def interpret(jitted: Any, args: Any, kwargs: Any, observer: Observer) -> tuple[TraceCtx, TraceCtx, TraceCtx]:
    """The prologue, computation and epilogue of this call of `jitted`, before any transform."""
    data, stats = thunder.compile_data(jitted), thunder.compile_stats(jitted)
    data.is_grad_enabled = torch.is_grad_enabled()
    try:
        with _mended(observer), in_context(jitted):
            return data.acquire_initial_trace(data.fn, args, kwargs, data, stats, data.executors_list[0])
    except _Refusal as refusal:
        raise refusal.args[0] from None
    except Exception as error:
        if isinstance(error.__cause__, _Refusal):
            raise error.__cause__.args[0] from None
        raise


def build(jitted: Any, traces: tuple[TraceCtx, TraceCtx, TraceCtx]) -> Any:
    """Thunder's cache entry for them, with the transforms of `jitted` applied."""
    data = thunder.compile_data(jitted)
    with in_context(jitted):
        return data.apply_transforms_and_build_cache_entry(data, thunder.compile_stats(jitted), _info(), *traces)


def current_ops() -> list[Any]:
    return get_tracectx().peek_scope()


def _info() -> dict[str, Any]:
    return {"default_dtype": torch.get_default_dtype(), "default_device": torch.get_default_device()}


@contextlib.contextmanager
def in_context(jitted: Any) -> Iterator[None]:
    data, token = thunder.compile_data(jitted), thunder._cache_info_ctx.set(_info())
    try:
        with thunder.core.langctxs.langctx(data.langctx), compile_data_and_stats(data, thunder.compile_stats(jitted)):
            yield
    finally:
        thunder._cache_info_ctx.reset(token)


def has_own_gradient(symbol: Any, executors: Iterable[Any]) -> bool:
    """Whether somebody has given a symbol of their own a rule. Thunder's own rules agree with torch's."""
    if (getattr(symbol.meta, "__module__", None) or "").startswith(("thunder.", "tracefit.")):
        return False
    rules = (each.get_grad_transform(symbol) for each in (*executors, symbol.executor) if each is not None)
    return symbol.id in _grad_fn_map or symbol.id in augmented_forward_impls or any(rules)
