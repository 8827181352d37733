"""Taking over a ThunderModule: its call, and the methods that go wrong once the weights are replaced."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import thunder
from thunder.core.module import ThunderModule
from thunder.core.options import CACHE_OPTIONS
from thunder.extend import add_executor_lists, get_always_executors, get_default_executors
from torch.distributed.tensor import DTensor

from tracefit.errors import TracefitError, listing


class JittedModule(ThunderModule):
    """The original module keeps the weights. Thunder's own versions of these methods drop tied names and hooks."""

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._model.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._model.load_state_dict(*args, **kwargs)

    def named_parameters(self, *args: Any, **kwargs: Any) -> Any:
        return self._model.named_parameters(*args, **kwargs)

    def named_buffers(self, *args: Any, **kwargs: Any) -> Any:
        return self._model.named_buffers(*args, **kwargs)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        if self._is_sharded():
            raise TracefitError("no_sync() is not supported yet. Gradients accumulate in their shards without it.")
        yield

    def __getattr__(self, name: str) -> Any:
        if name == "generate" and self._is_sharded() and hasattr(self._model, name):
            return _refuse_generate
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        """Attributes are read from the original module, so a write must reach it too."""
        if name in vars(self) or name.startswith("_lc_") or name in ("forward", "_model"):
            super().__setattr__(name, value)
        else:
            setattr(self._model, name, value)

    def _is_sharded(self) -> bool:
        return any(isinstance(parameter, DTensor) for parameter in self._model.parameters())


def _refuse_generate(*args: Any, **kwargs: Any) -> None:
    raise TracefitError(
        "generate() on a sharded model is not supported yet. Load tracefit.full_state_dict(model) into an ordinary one."
    )


def take_over(jitted: ThunderModule, call: Callable[..., Any]) -> None:
    # Thunder's own references to the weights would keep the originals alive.
    jitted._overrides_parameters.clear()
    jitted._overrides_buffers.clear()
    jitted._module_cache.clear()
    jitted._forward_fn = call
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
