"""Taking over a ThunderModule: its call, and the methods that go wrong once the weights are replaced."""

import contextlib
import copy
import functools
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import thunder
import torch
from thunder.core.module import ThunderModule
from thunder.core.options import CACHE_OPTIONS
from thunder.extend import FusionExecutor, add_executor_lists, get_always_executors, get_default_executors
from torch import nn
from torch.distributed.tensor import DTensor, distribute_tensor

from tracefit.errors import TracefitError

_SHARED = ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set", "_load_state_dict_post_hooks")


class JittedModule(ThunderModule):
    """It has the original module's own children and tensors, so every name is the same inside and outside it.

    Thunder's versions of these methods drop tied names and hooks, and put `_model.` into the names that a parent sees.
    """

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._model.state_dict(*args, **kwargs)

    def load_state_dict(self, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        """Whole tensors, as from `full_state_dict`, are cut to this rank's shards."""
        state_dict = copy.copy(state_dict)
        for key, own in self._model.named_parameters(remove_duplicate=False):
            value = state_dict.get(key)
            if isinstance(own, DTensor) and isinstance(value, torch.Tensor) and not isinstance(value, DTensor):
                state_dict[key] = distribute_tensor(value.detach(), own.device_mesh, own.placements, src_data_rank=None)
        return self._model.load_state_dict(state_dict, *args, **kwargs)

    def _load_from_state_dict(self, *args: Any) -> None:
        self._model._load_from_state_dict(*args)

    def named_parameters(self, *args: Any, **kwargs: Any) -> Any:
        return self._model.named_parameters(*args, **kwargs)

    def named_buffers(self, *args: Any, **kwargs: Any) -> Any:
        return self._model.named_buffers(*args, **kwargs)

    def train(self, mode: bool = True) -> "JittedModule":
        self._model.train(mode)
        return self

    def apply(self, fn: Callable[[nn.Module], None]) -> "JittedModule":
        self._model.apply(fn)
        return self

    def _apply(self, *args: Any, **kwargs: Any) -> "JittedModule":
        self._model._apply(*args, **kwargs)
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> "JittedModule":
        twin = thunder.jit(copy.deepcopy(self._model, memo))
        take_over(twin, self._forward_fn.for_copy(twin._model, thunder.compile_stats(twin)))
        return twin

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise TracefitError("A jitted model cannot be pickled. Use tracefit.save, or save its full_state_dict.")

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        """Backward passes in this block keep their gradients whole. The first one after it reduces them."""
        return self._forward_fn.no_sync()

    def __getattr__(self, name: str) -> Any:
        value = getattr(vars(self)["_model"], name)
        if name == "generate" and self._forward_fn.holds_weights:
            return functools.wraps(value)(functools.partial(self._forward_fn.generate))
        # transformers reads it off a weight, which may be offloaded.
        return (self._forward_fn.device or value) if name == "device" and isinstance(value, torch.device) else value

    def __setattr__(self, name: str, value: Any) -> None:
        """Attributes are read from the original module, so a write must reach it too."""
        if name in vars(self) or name.startswith("_lc_") or name in ("forward", "_model"):
            super().__setattr__(name, value)
        else:
            setattr(self._model, name, value)


def release_weights(jitted: Any) -> None:
    """Thunder's own references to them would keep the originals alive."""
    if isinstance(jitted, ThunderModule):
        jitted._overrides_parameters.clear()
        jitted._overrides_buffers.clear()
        jitted._module_cache.clear()


def take_over(jitted: ThunderModule, call: Callable[..., Any]) -> None:
    release_weights(jitted)
    jitted._forward_fn = call
    model = jitted._model
    vars(jitted).update({name: vars(model)[name] for name in _SHARED}, _model=model)
    jitted.__class__ = JittedModule


def overridden_weights(jitted: ThunderModule) -> list[str]:
    """Those that a transform has replaced or added in the jitted module alone, as Thunder's quantization does."""
    own = dict(jitted._model.named_parameters()) | dict(jitted._model.named_buffers())
    tables = jitted._overrides_parameters | jitted._overrides_buffers
    return [name for name, tensor in tables.items() if own.get(name) is not tensor]


def on_jit_of_function(replace: Callable[[Any, Any], Callable[..., Any] | None]) -> None:
    """`replace(compile data, compile stats)` may give what `thunder.jit` is to return for a function.

    Transforms get no hook before a function's first call has been through the interpreter. But `jit` passes its result
    through `wraps`, which it looks up each time, so this also works after `from thunder import jit`.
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
    """`notify` comes just before the transforms' own `transform_module`. All that `jit` does there is to set this."""

    def put(jitted: ThunderModule, transforms: list[Any]) -> None:
        vars(jitted)["_lc_transforms"] = transforms
        notify(jitted)

    ThunderModule._lc_transforms = property(lambda jitted: vars(jitted)["_lc_transforms"], put)


def on_missing_executor(explain: Callable[[Any, list[Any]], None]) -> None:
    """`explain(transforms, executors)` may raise a better error than the one that `thunder.jit` is about to."""
    code, usual = thunder.jit.__code__, thunder.resolve_executors

    def resolve_executors(executors: Any) -> Any:
        try:
            return usual(executors)
        except ValueError:
            if (frame := sys._getframe(1)).f_code is code:
                explain(frame.f_locals["transforms"], [executors] if isinstance(executors, str) else list(executors))
            raise

    thunder.resolve_executors = resolve_executors


def chosen_executors(data: Any) -> list[Any]:
    """Those that the user has asked for. Thunder's defaults stand for kernels that a capture gets from torch."""
    usual, given = add_executor_lists(get_default_executors(), get_always_executors()), list(data.executors_list[1:])
    return [] if given == list(usual) else [x for x in given if x not in usual or isinstance(x, FusionExecutor)]


def names_only_torch(data: Any) -> bool:
    """Thunder adds its own executors to any list, so `executors=["torch"]` shows as the lack of its default ones."""
    return set(data.executors_list[1:]) <= set(get_always_executors())


def unsupported_options(data: Any) -> list[str]:
    """Those of `thunder.jit` that only its own pipeline would act on."""
    given = list(data.compile_options)
    given += ["cache"] * (data.cache_option is not CACHE_OPTIONS.CONSTANT_VALUES)
    return given + ["disable_torch_autograd"] * data.disable_torch_autograd_support
