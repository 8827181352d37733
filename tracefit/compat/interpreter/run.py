"""Runs the steps of Thunder's front end one by one and without its cache, for which Thunder has no public interface."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import thunder
import torch
from thunder.core.compile_data import compile_data_and_stats
from thunder.core.trace import TraceCtx, get_tracectx
from thunder.core.transforms import _grad_fn_map, augmented_forward_impls

from tracefit.compat.interpreter.calls import patched
from tracefit.compat.interpreter.observer import Observer, Refusal


def interpret(jitted: Any, args: Any, kwargs: Any, observer: Observer) -> tuple[TraceCtx, TraceCtx, TraceCtx]:
    """Interpret one call of `jitted`, and return its prologue, computation and epilogue before any transform."""
    data, stats = thunder.compile_data(jitted), thunder.compile_stats(jitted)
    data.is_grad_enabled = torch.is_grad_enabled()
    try:
        with patched(observer), in_context(jitted):
            return data.acquire_initial_trace(data.fn, args, kwargs, data, stats, data.executors_list[0])
    except Refusal as refusal:
        raise refusal.args[0] from None
    except Exception as error:
        if isinstance(error.__cause__, Refusal):
            raise error.__cause__.args[0] from None
        raise


def build(jitted: Any, traces: tuple[TraceCtx, TraceCtx, TraceCtx]) -> Any:
    """Apply the transforms of `jitted` to the traces from `interpret`, and return Thunder's cache entry for them."""
    data = thunder.compile_data(jitted)
    with in_context(jitted):
        return data.apply_transforms_and_build_cache_entry(data, thunder.compile_stats(jitted), _info(), *traces)


def current_ops() -> list[Any]:
    """Return the live list of bound symbols in the innermost scope of the trace that is being recorded."""
    return get_tracectx().peek_scope()


def _info() -> dict[str, Any]:
    return {"default_dtype": torch.get_default_dtype(), "default_device": torch.get_default_device()}


@contextlib.contextmanager
def in_context(jitted: Any) -> Iterator[None]:
    """Enter the language, compile-data and cache contexts that Thunder sets up around a call of `jitted`."""
    data, token = thunder.compile_data(jitted), thunder._cache_info_ctx.set(_info())
    try:
        with thunder.core.langctxs.langctx(data.langctx), compile_data_and_stats(data, thunder.compile_stats(jitted)):
            yield
    finally:
        thunder._cache_info_ctx.reset(token)


def has_own_gradient(symbol: Any, executors: Iterable[Any]) -> bool:
    """Whether a user's symbol has a custom gradient rule. Thunder's own rules do not count: they agree with torch's."""
    if (getattr(symbol.meta, "__module__", None) or "").startswith(("thunder.", "tracefit.")):
        return False
    rules = (each.get_grad_transform(symbol) for each in (*executors, symbol.executor) if each is not None)
    return symbol.id in _grad_fn_map or symbol.id in augmented_forward_impls or any(rules)
