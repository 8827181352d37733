"""Fixes how Thunder's interpreter handles calls, by replacing its lookasides (its substitutes for functions).

For example, it would run the functions that change torch's global state just once, and record nothing in the trace.
"""

import contextlib
import functools
import re
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import thunder
import torch
from thunder.core import interpreter, jit_ext
from thunder.core.compile_data import get_compile_data
from thunder.core.interpreter import WrappedValue, _interpret_call, is_opaque, unwrap
from thunder.core.proxies import TensorProxy
from thunder.core.symbol import Symbol
from thunder.torch import _torch_to_thunder_function_map
from torch import nn

from tracefit.compat.interpreter.attributes import (
    OPERATORS,
    Method,
    get_attribute,
    has_attribute,
    is_instance,
    method_named,
    set_attribute,
    set_plainly,
    type_of,
)
from tracefit.compat.interpreter.containers import bind_copies, look_up_global, note_copy, results, starred
from tracefit.compat.interpreter.observer import Observer, as_lookaside, refuse, run_op, wrap_result
from tracefit.compat.interpreter.operations import as_in_torch, is_builtin_op
from tracefit.patching import replaced

_QUERY = re.compile(r"_*(is|are|has|get|log)_|.*_(enabled|available)$|__(?!enter|exit)|(promote|result)_type|numel$")
_VALUES = (torch.Size, torch.device, torch.dtype, torch.finfo, torch.iinfo)


def _call_module(observer: Observer, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    with observer.inside(unwrap(module)):
        return _interpret_call(nn.Module._call_impl, module, *args, **kwargs)


def _enter_autocast(usual: Callable[..., Any], manager: Any) -> Any:
    if unwrap(manager)._enabled:
        refuse("It turns autocast on, and Thunder would cast other ops than torch does.")
    return usual(manager)


def _lookaside(usual: Callable[..., Any], observer: Observer, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    name, first = getattr(function, "__name__", ""), unwrap(args[0]) if args else None
    owner = getattr(function, "__self__", first) if name == "apply" else None
    if isinstance(owner, type) and issubclass(owner, torch.autograd.Function):
        # Thunder would put the function's forward into the trace, and torch would then differentiate that.
        skipped = int(owner is first and not hasattr(function, "__self__"))
        return as_lookaside(
            lambda *args, **kwargs: observer.opaque(owner.__name__, owner.apply)(*args[skipped:], **kwargs)
        )
    if isinstance(function, Method):
        return as_lookaside(function.__call__)
    if function is torch.is_grad_enabled:  # Thunder only notes a change, and `no_grad` asks what to go back to.
        return lambda: wrap_result(get_compile_data().is_grad_enabled)
    if function is torch.Tensor or (is_builtin_op(function) and not _has_lookaside(function)):
        return as_lookaside(functools.partial(run_op, observer, name, function, None))
    try:
        found = usual(function, *args, **kwargs)
    except (KeyError, AttributeError, RuntimeError):  # Thunder has tried to make a symbol of it.
        refuse(f"It gives a tensor to `{getattr(function, '__qualname__', function)}`.")
    if function is type and found is not None:
        return functools.partial(type_of, found)
    if found is None and is_opaque(function) and _changes_torch(function, name):
        refuse(f"It calls torch's `{getattr(function, '__qualname__', name)}`.")
    return found and functools.partial(_in_torchs_terms, found)


def _has_lookaside(function: Any) -> bool:
    context = jit_ext.get_jit_ctx()
    return function in jit_ext._general_jit_lookaside_map or function in context._executor_lookasides


def _in_torchs_terms(lookaside: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    result = lookaside(*args, **kwargs)
    is_thunders = isinstance(getattr(result, "value", None), thunder.dtypes.dtype | thunder.devices.Device)
    return wrap_result(as_in_torch(result.value)) if is_thunders else result


def _is_op(function: Any) -> bool:
    """Whether `function` is a tensor op. Thunder also has symbols for collectives and for torch's global settings."""
    module = getattr(function, "__module__", None)
    return is_builtin_op(function) or module in ("torch.nn.functional", "torch.functional", "torch._tensor")


def _is_usual(table: dict[Any, Any], function: Any) -> bool:
    """Whether `function` has Thunder's generic lookaside for ops, unlike `checkpoint`, which has its own."""
    return getattr(table.get(function), "__code__", None) is table[torch.cat].__code__


def _changes_torch(function: Any, name: str) -> bool:
    owner = getattr(function, "__objclass__", None)
    module = getattr(owner or function, "__module__", None) or ""
    return module.partition(".")[0] == "torch" and not (function in _VALUES or owner in _VALUES or _QUERY.match(name))


@contextlib.contextmanager
def patched(observer: Observer) -> Iterator[None]:
    """Apply all of this package's patches to Thunder's interpreter in this block, reporting to `observer`."""
    table, partial = jit_ext._general_jit_lookaside_map, functools.partial
    copies: list[tuple[Any, Any]] = []
    operators = (name for name in OPERATORS if hasattr(TensorProxy, name) and hasattr(torch.Tensor, name))
    changes = {
        **{
            each: as_lookaside(partial(run_op, observer, each.__name__, each, symbol))
            for each, symbol in _torch_to_thunder_function_map.items()
            if _is_op(each) and _is_usual(table, each)
        },
        **{
            (own := getattr(TensorProxy, name)): as_lookaside(partial(run_op, observer, name, method_named(name), own))
            for name in operators
        },
        # Thunder's lookasides for these would write to a copy, for its epilogue.
        **dict.fromkeys((dict.__setitem__, OrderedDict.__setitem__)),
        getattr: partial(get_attribute, table[getattr], observer),
        hasattr: partial(has_attribute, table[hasattr], observer),
        setattr: partial(set_attribute, table[setattr]),
        object.__setattr__: partial(set_plainly, table[object.__setattr__]),
        isinstance: partial(is_instance, table[isinstance]),
        nn.Module._wrapped_call_impl: partial(_call_module, observer),
        torch.autocast.__enter__: partial(_enter_autocast, table[torch.autocast.__enter__]),
        torch.inference_mode.__enter__: lambda _: refuse("It enters inference mode. `torch.no_grad()` works."),
        torch.manual_seed: lambda *_, **__: refuse("It calls `torch.manual_seed`. Seed before the call."),
        torch.random.fork_rng: lambda *_, **__: refuse("It calls `torch.random.fork_rng`."),
        nn.Parameter.__new__: lambda *_, **__: refuse("It makes an nn.Parameter. Build modules before the call."),
        torch.autograd.grad: lambda *_, **__: refuse("It calls `torch.autograd.grad`."),
        torch.autograd.profiler.record_function.__enter__: lambda manager: manager,
        torch.autograd.profiler.record_function.__exit__: lambda *_: wrap_result(None),
    }
    with (
        replaced(jit_ext, "_general_jit_lookaside_map", table | changes),
        replaced(jit_ext, "general_jit_lookaside", partial(_lookaside, jit_ext.general_jit_lookaside, observer)),
        replaced(interpreter, "globals_lookup", partial(look_up_global, interpreter.globals_lookup, {})),
        replaced(interpreter, "wrap_args_from_list", partial(starred, interpreter.wrap_args_from_list)),
        replaced(Symbol, "bind", functools.partialmethod(bind_copies, Symbol.bind)),
        # Thunder iterates over each argument of this class, even one whose `__init__` is yet to run.
        replaced(jit_ext, "Sequence", (list, tuple)),
        # Thunder's epilogue can rebuild few results and writes. The caller reads both from the objects themselves.
        replaced(jit_ext, "process_recorded_modifications", lambda *_: None),
        replaced(jit_ext, "build_value_from_wrapped", partial(results, observer, copies)),
        replaced(
            WrappedValue, "register_proxy", functools.partialmethod(note_copy, WrappedValue.register_proxy, copies)
        ),
    ):
        yield
