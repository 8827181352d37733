"""Fixes lists, dicts and globals in Thunder's interpreter, which keeps copies or references where it should not."""

from collections.abc import Callable, Iterable, Sized
from types import ModuleType
from typing import Any

from thunder.core.interpreter import INTERPRETER_SIGNALS, _interpret_call, get_interpreterruntimectx, unwrap
from thunder.core.symbol import Symbol

from tracefit.compat.interpreter.observer import Observer


def starred(usual: Callable[..., Any], values: Any) -> Any:
    """Unpack `*values` even if it is an iterator. Thunder asks for its length, so it is first turned into a list."""
    if not isinstance(unwrap(values), Sized):
        values = _interpret_call(_listed, values)
        if isinstance(values, INTERPRETER_SIGNALS):
            raise get_interpreterruntimectx().curexc
    return usual(values)


def _listed(values: Iterable[Any]) -> list[Any]:
    return [each for each in values]  # noqa: C416  (The loop must be interpreted.)


def bind_copies(symbol: Symbol, usual: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Bind a symbol to copies of its list arguments. The op would keep the model's own list, and change with it."""
    kwargs = {name: _copied(each) for name, each in kwargs.items()}
    return usual(symbol, *map(_copied, args), **kwargs)


def _copied(value: Any) -> Any:
    return type(value)(map(_copied, value)) if type(value) in (list, tuple) else value


def note_copy(wrapped: Any, usual: Callable[..., None], copies: list[tuple[Any, Any]], proxy: Any) -> None:
    """Register a proxy, and add `(original, proxy)` to `copies` if it replaces a list or dict."""
    if isinstance(wrapped.value, list | dict):
        copies.append((wrapped.value, proxy))
    usual(wrapped, proxy)


def results(observer: Observer, copies: list[tuple[Any, Any]], result: Any) -> tuple[Any, ...]:
    """Write the copied containers back to their originals, and return the proxies that the trace must output.

    Once a container has been given to an op, the interpreter's writes go to a copy of it.
    """
    for original, copy in copies:
        original.clear()
        (original.update if isinstance(original, dict) else original.extend)(copy)
    return observer.results(unwrap(result))


def look_up_global(usual: Callable[..., Any], known: dict[Any, Any], namespace: Any, name: Any) -> Any:
    """Look up a global, caching functions, classes and modules. Thunder interprets a lambda for each lookup."""
    table, key = unwrap(namespace), unwrap(name)
    value, wrapped = known.get((id(table), key), (known, None))
    if value is not table.get(key):
        wrapped = usual(namespace, name)
        if not isinstance(wrapped, INTERPRETER_SIGNALS) and isinstance(unwrap(wrapped), Callable | ModuleType):  # type: ignore[arg-type]
            known[id(table), key] = table.get(key), wrapped
    return wrapped
