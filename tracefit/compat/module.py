"""Taking over a ThunderModule: its call, and the methods that go wrong once the weights are replaced."""

import contextlib
import copy
import functools
from collections.abc import Callable
from typing import Any, NoReturn

import thunder
import torch
from thunder.core.module import ThunderModule
from thunder.core.options import CACHE_OPTIONS
from thunder.extend import add_executor_lists, get_always_executors, get_default_executors
from torch import nn
from torch.distributed.tensor import DTensor, distribute_tensor

from tracefit.errors import TracefitError, listing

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


def release_weights(jitted: ThunderModule) -> None:
    """Thunder's own references to them would keep the originals alive."""
    jitted._overrides_parameters.clear()
    jitted._overrides_buffers.clear()
    jitted._module_cache.clear()


def take_over(jitted: ThunderModule, call: Callable[..., Any]) -> None:
    release_weights(jitted)
    jitted._forward_fn = call
    model = jitted._model
    vars(jitted).update({name: vars(model)[name] for name in _SHARED}, _model=model)
    jitted.__class__ = JittedModule


def check_options(jitted: ThunderModule) -> None:
    """Refuse the options of `thunder.jit` that only its own interpreter would act on."""
    data = thunder.compile_data(jitted)
    usual = add_executor_lists(get_default_executors(), get_always_executors())
    given = list(data.compile_options)
    given += ["executors"] * any(executor not in usual for executor in data.executors_list[1:])
    given += ["cache"] * (data.cache_option is not CACHE_OPTIONS.CONSTANT_VALUES)
    given += ["disable_torch_autograd"] * data.disable_torch_autograd_support
    if given:
        raise TracefitError(f"tracefit's transforms do not support thunder.jit's {listing(given)} yet. Leave it out.")
