"""Works around torch's slow fake-tensor cache with a simpler one.

Most ops in a model's later blocks are repeats.

torch's own cache also serves symbolic sizes and higher-order ops, and a hit there takes four times as long.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, in_kernel_invocation_manager

from tracefit.trees import leaves_in

_PLAIN = {int, float, bool, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format}


class _Layout(NamedTuple):
    """All that an ordinary fake tensor consists of: its storage offset, shape, strides, dtype and device."""

    offset: int
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


class _Uncacheable(Exception):
    """Raised for a value that cannot be cached, since a kernel may see more of it than a `_Layout` records."""


def _described(value: Any) -> Any:
    kind = type(value)
    if kind in _PLAIN:
        return kind, value
    if kind is list or kind is tuple:
        return tuple(map(_described, value))
    if kind is not FakeTensor or value.constant is not None or value._has_symbolic_sizes_strides:
        raise _Uncacheable
    if value.layout is not torch.strided or value.is_conj() or value.is_neg() or value._is_zerotensor():
        raise _Uncacheable
    return _Layout(value.storage_offset(), value.shape, value.stride(), value.dtype, value.fake_device)


class RepeatedResults:
    """A cache of the fake results of aten ops that return only new tensors, or only views of their first argument."""

    def __init__(self, mode: FakeTensorMode) -> None:
        self._mode = mode
        self._known: dict[Hashable, tuple[type, bool, list[_Layout]] | None] = {}

    def of(self, op: OpOverload, args: Any, kwargs: dict[str, Any], run: Callable[[], Any]) -> Any:
        """Return the op's fake result, from the cache if an equal call was seen before, or else from `run()`."""
        try:
            key = op, _described((args, *kwargs.items())), torch.get_default_dtype(), torch.is_inference_mode_enabled()
        except _Uncacheable:
            return run()
        if known := self._known.get(key):
            kind, is_view, layouts = known
            results = [self._made(each, args[0] if is_view else None) for each in layouts]
            return results[0] if kind is FakeTensor else kind(results)
        result = run()
        if key not in self._known:
            self._known[key] = _summary(op, leaves_in(FakeTensor, (args, kwargs)), args, result)
        return result

    def _made(self, layout: _Layout, base: torch.Tensor | None) -> FakeTensor:
        with in_kernel_invocation_manager(self._mode):
            meta = torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device="meta")
            if base is not None:
                meta.set_(base.untyped_storage(), *layout[:3])
        return FakeTensor(self._mode, meta, layout.device)


def _summary(op: OpOverload, given: list[Any], args: Any, result: Any) -> tuple[type, bool, list[_Layout]] | None:
    results = result if type(result) in (list, tuple) else [result]
    if op.namespace != "aten" or op._schema.is_mutable or {*map(type, results)} != {FakeTensor}:
        return None
    try:
        layouts = [*map(_described, results)]
    except _Uncacheable:
        return None
    old, new = ([each.untyped_storage()._cdata for each in tensors] for tensors in (given, results))
    is_view = bool(given) and given[0] is args[0] and {*new} == {old[0]} and all(x is not args[0] for x in results)
    is_new = len({*new} - {*old}) == len(new) and not any(each.offset for each in layouts)
    return (type(result), is_view, layouts) if is_view or is_new else None
