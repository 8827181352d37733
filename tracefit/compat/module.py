"""Hooks into `thunder.jit` and readers of its arguments, for which Thunder has no public interface."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import thunder
from thunder.core.module import ThunderModule
from thunder.core.options import CACHE_OPTIONS
from thunder.extend import FusionExecutor, add_executor_lists, get_always_executors, get_default_executors
from torch import nn

# The attributes of Thunder's wrapper itself, where `vars` may give the original's.
own: Callable[[nn.Module], dict[str, Any]] = vars(nn.Module)["__dict__"].__get__


def overridden_weights(jitted: ThunderModule) -> list[str]:
    """Name the weights that a transform replaced or added only in the jitted module, as Thunder's quantization does."""
    held = dict(jitted._model.named_parameters()) | dict(jitted._model.named_buffers())
    tables = jitted._overrides_parameters | jitted._overrides_buffers
    return [name for name, tensor in tables.items() if held.get(name) is not tensor]


def on_jit_of_function(replace: Callable[[Any, Any], Callable[..., Any] | None]) -> None:
    """Let `replace(compile data, compile stats)` supply what `thunder.jit` returns for a function.

    If it returns None, Thunder's own result stands. Transforms get no hook before a function's first call has been
    through the interpreter. But `jit` passes its result through `wraps`, which it looks up each time, so this also
    works after `from thunder import jit`.
    """
    code = thunder.jit.__code__

    def wraps(wrapped: Any, *args: Any, **kwargs: Any) -> Callable[[Any], Any]:
        frame, usual = sys._getframe(1), functools.wraps(wrapped, *args, **kwargs)
        if frame.f_code is not code or isinstance(wrapped, nn.Module):
            return usual
        call = replace(frame.f_locals["cd"], frame.f_locals["cs"])
        return usual if call is None else lambda _: usual(call)

    thunder.wraps = wraps


def on_jit_of_module(notify: Callable[[ThunderModule], None]) -> None:
    """Call `notify(jitted)` whenever `thunder.jit` wraps a module, just before the transforms' `transform_module`.

    All that `jit` does at that point is to set `_lc_transforms`, so that attribute becomes a property.
    """

    def put(jitted: ThunderModule, transforms: list[Any]) -> None:
        own(jitted)["_lc_transforms"] = transforms
        notify(jitted)

    ThunderModule._lc_transforms = property(lambda jitted: own(jitted)["_lc_transforms"], put)


def on_missing_executor(explain: Callable[[Any, list[Any]], None]) -> None:
    """Let `explain(transforms, executors)` raise a better error when `thunder.jit` cannot resolve an executor."""
    code, usual = thunder.jit.__code__, thunder.resolve_executors

    def resolve_executors(executors: Any) -> Any:
        try:
            return usual(executors)
        except ValueError:
            if (frame := sys._getframe(1)).f_code is code:
                explain(frame.f_locals["transforms"], [executors] if isinstance(executors, str) else list(executors))
            raise

    thunder.resolve_executors = resolve_executors


def given_executors(data: Any) -> list[Any]:
    """Return the executors to pass to another `thunder.jit`, without the one that Thunder has put before them."""
    return list(data.executors_list[1:])


def chosen_executors(data: Any) -> list[Any]:
    """Return the executors that the user asked for. Thunder's defaults cover kernels that a capture gets from torch."""
    usual, given = add_executor_lists(get_default_executors(), get_always_executors()), given_executors(data)
    return [] if given == list(usual) else [x for x in given if x not in usual or isinstance(x, FusionExecutor)]


def names_only_torch(data: Any) -> bool:
    """Whether the user passed `executors=["torch"]`.

    Thunder adds its own executors to any list, so this shows only as the absence of its default ones.
    """
    return set(given_executors(data)) <= set(get_always_executors())


def unsupported_options(data: Any) -> list[str]:
    """Name the options given to `thunder.jit` that only Thunder's own pipeline would act on."""
    given = list(data.compile_options)
    given += ["cache"] * (data.cache_option is not CACHE_OPTIONS.CONSTANT_VALUES)
    return given + ["disable_torch_autograd"] * data.disable_torch_autograd_support


def callable_of(jitted: object) -> object:
    """Return what a jitted module or function calls (under tracefit, its runner), or None for any other object."""
    if isinstance(jitted, nn.Module):
        return own(jitted).get("_forward_fn") if isinstance(jitted, ThunderModule) else None
    return getattr(jitted, "__dict__", {}).get("_forward_fn")
