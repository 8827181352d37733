"""The places where tracefit steps into a model's own `generate`."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from torch import nn


@contextlib.contextmanager
def _attribute_set(name: str, values: Sequence[tuple[nn.Module, Any]]) -> Iterator[None]:
    before = [vars(module).get(name) for module, _ in values]
    for module, value in values:
        vars(module)[name] = value
    try:
        yield
    finally:
        for (module, _), value in zip(values, before, strict=True):
            if value is None:
                del vars(module)[name]
            else:
                vars(module)[name] = value


def calls_replaced(calls: Sequence[tuple[nn.Module, Callable[..., Any]]]) -> contextlib.AbstractContextManager[None]:
    """Through the attribute that `Module.compile` sets, which comes before the module's hooks."""
    return _attribute_set("_compiled_call_impl", calls)


@contextlib.contextmanager
def synced(model: nn.Module, any_unfinished: Callable[[bool], bool] | None) -> Iterator[dict[str, Any]]:
    """The options for transformers' `generate`. Its own `synced_gpus` would wait for all ranks of the job."""
    loops = [each for each in model.modules() if hasattr(type(each), "_has_unfinished_sequences")]
    if not loops:
        yield {}
        return

    def has_unfinished(this_peer_finished: bool, *_: Any, **__: Any) -> bool:
        return any_unfinished(bool(this_peer_finished)) if any_unfinished else not this_peer_finished

    with (
        _attribute_set("_has_unfinished_sequences", [(each, has_unfinished) for each in loops]),
        _attribute_set("_valid_auto_compile_criteria", [(each, lambda *_, **__: False) for each in loops]),
    ):
        yield {"synced_gpus": any_unfinished is not None}


def without_step_counters(arguments: Iterable[object]) -> None:
    """A sliding window's cache counts its tokens in a Python number, which would cost a compile for each.

    So an empty one becomes an ordinary cache, and the mask alone keeps attention inside the window.
    """
    caches: Any = sys.modules.get("transformers.cache_utils")
    for argument in arguments if caches else ():
        cache: Any = getattr(argument, "self_attention_cache", argument)
        for index, layer in enumerate(cache.layers if isinstance(cache, caches.DynamicCache) else ()):
            if type(layer) is caches.DynamicSlidingWindowLayer and not layer.is_initialized:
                cache.layers[index] = caches.DynamicLayer()
