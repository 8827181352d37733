"""Patches of transformers' `generate` that keep ranks in step, and let one trace serve every cache length."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

Poll = Callable[[bool], bool]
_COUNTERS = "cumulative_length", "cumulative_length_int"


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


class _TimeLimit:
    """A replacement for `MaxTimeCriteria`, which reads this rank's own clock, that reports what the ranks agreed on."""

    def __init__(self, criterion: Any) -> None:
        self.criterion, self.has_passed = criterion, False

    def __call__(self, input_ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        return input_ids.new_full((len(input_ids),), self.has_passed, dtype=torch.bool)


@contextlib.contextmanager
def synced(model: nn.Module, any_unfinished: Poll | None, any_late: Poll | None) -> Iterator[dict[str, Any]]:
    """Make `generate` stop at the same step on all ranks in this block, and yield the options to pass to it.

    `any_unfinished` and `any_late` poll the ranks that generate together, whereas transformers' own `synced_gpus` would
    wait for all ranks of the job. With `any_late`, a time limit is read before each step, and ends that step on all
    ranks if it has passed on one. transformers' automatic `torch.compile` is turned off.
    """
    loops: list[Any] = [each for each in model.modules() if hasattr(type(each), "_has_unfinished_sequences")]
    if not loops:
        yield {}
        return

    limits: list[_TimeLimit] = []

    def criteria_from(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        criteria, timer = original(*args, **kwargs), sys.modules["transformers"].MaxTimeCriteria
        criteria = type(criteria)(_TimeLimit(x) if any_late and isinstance(x, timer) else x for x in criteria)
        limits[:] = (each for each in criteria if isinstance(each, _TimeLimit))
        return criteria

    def has_unfinished(this_peer_finished: bool, *_: Any, **__: Any) -> bool:
        for limit in limits:
            assert any_late is not None
            limit.has_passed = any_late(bool(limit.criterion(torch.empty(1, 0, device="cpu"), None)))
        return any_unfinished(bool(this_peer_finished)) if any_unfinished else not this_peer_finished

    getters = [(each, functools.partial(criteria_from, each._get_stopping_criteria)) for each in loops]
    with (
        _attribute_set("_get_stopping_criteria", getters),
        _attribute_set("_has_unfinished_sequences", [(each, has_unfinished) for each in loops]),
        _attribute_set("_valid_auto_compile_criteria", [(each, lambda *_, **__: False) for each in loops]),
    ):
        yield {"synced_gpus": any_unfinished is not None}


def _kept_as_size(name: str) -> property:
    def read(layer: Any) -> Any:
        return vars(layer)[name].size(0)

    def write(layer: Any, count: Any) -> None:
        vars(layer)[name] = torch.empty(count, 0, device="cpu")

    return property(read, write)


def _mask_sizes(layer: Any, query_length: Any) -> tuple[Any, Any]:
    """Return a sliding window's length and offset, without the branches that would each cause a recompile."""
    offset = torch.sym_max(layer.cumulative_length - layer.sliding_window + 1, 0)
    return layer.cumulative_length - offset + query_length, offset


def _update(layer: Any, keys: torch.Tensor, values: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Update a sliding-window cache layer as transformers does, but with an index in the place of a slice.

    A slice would compile once for lengths below the window's, and again for those above.
    """
    caches: Any = sys.modules["transformers.cache_utils"]
    if getattr(layer, "record_past", False) or layer.sliding_window == 1:
        return caches.DynamicSlidingWindowLayer.update(layer, keys, values, *args, **kwargs)
    layer.cumulative_length += keys.size(-2)
    keys, values = caches.DynamicLayer.update(layer, keys, values, *args, **kwargs)
    count = torch.sym_min(keys.size(-2), layer.sliding_window - 1)
    kept = torch.arange(count, device=keys.device) + (keys.size(-2) - count)
    layer.keys, layer.values = keys.index_select(-2, kept), values.index_select(-2, kept)
    return keys, values


@functools.cache
def _counting_in_sizes(cls: Any, counters: tuple[str, ...]) -> type:
    members: dict[str, Any] = {"__module__": cls.__module__} | {name: _kept_as_size(name) for name in counters}
    stock = sys.modules["transformers.cache_utils"].DynamicSlidingWindowLayer
    if (cls.get_mask_sizes, cls.update) == (stock.get_mask_sizes, stock.update):
        members |= {"get_mask_sizes": _mask_sizes, "update": _update}
    return type(cls.__name__, (cls,), members)


@contextlib.contextmanager
def symbolic_counters(arguments: Iterable[object]) -> Iterator[None]:
    """In this block, store the token count of each cache in `arguments` as the size of an empty tensor.

    A sliding-window cache counts its tokens in a Python int, which would cause a recompile for each token. Sizes are
    symbolic, so one trace serves all counts.
    """
    cache_class = getattr(sys.modules.get("transformers.cache_utils"), "Cache", ())
    caches = (getattr(each, "self_attention_cache", each) for each in arguments if isinstance(each, cache_class))
    with contextlib.ExitStack() as stack:
        for layer in (layer for cache in caches for layer in getattr(cache, "layers", ())):
            if counters := tuple(name for name in _COUNTERS if type(vars(layer).get(name)) is int):
                cls: Any = type(layer)
                stack.callback(_recast, layer, cls, counters)
                _recast(layer, _counting_in_sizes(cls, counters), counters)
        yield


def _recast(layer: Any, cls: type, counters: Iterable[str]) -> None:
    counts = {name: getattr(layer, name) for name in counters}
    layer.__class__ = cls
    for name, count in counts.items():
        setattr(layer, name, count)
