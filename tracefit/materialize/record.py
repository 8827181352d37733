"""`meta_init`: constructors make meta tensors, and what they would have written is recorded."""

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._ops import OpOverload
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from tracefit.compat.functional import replaced, without_callers_hooks
from tracefit.materialize.log import Step, seal, view_of
from tracefit.materialize.replay import Replay
from tracefit.materialize.streams import Streams

aten = torch.ops.aten
_META, _CPU = torch.device("meta"), torch.device("cpu")

# These write every element of their first argument without reading it.
_OVERWRITES = {aten.bernoulli_, aten.copy_, aten.fill_, aten.normal_, aten.random_, aten.uniform_, aten.zero_}
_NEEDS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_READS_MEMORY = {torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__array__}
_FROM_DATA = {torch.tensor, torch.as_tensor, torch.asarray, torch.Tensor.new_tensor}


@contextlib.contextmanager
def meta_init() -> Iterator[None]:
    """Build a model on the meta device, allocating no weights.

    Unlike `torch.device("meta")`, this lets constructors read the values of their tensors, and lets `Materialize`
    give each tensor the value that ordinary construction would have.
    """
    if any(isinstance(mode, _Recording) for mode in _get_current_dispatch_mode_stack()):
        yield
        return
    recording = _Recording()
    truncated_normal = functools.partial(recording.draw_into, torch.nn.init._no_grad_trunc_normal_)
    try:
        with (
            _PythonLevel(recording.real),
            recording,
            replaced(torch.nn.init, "_no_grad_trunc_normal_", truncated_normal),
        ):
            yield
    finally:
        for reference in recording.made:
            if (tensor := reference()) is not None:
                seal(tensor)


class _PythonLevel(TorchFunctionMode):
    """The calls that read or drop a tensor's data without dispatching an op."""

    def __init__(self, real: Callable[[Any], Any]) -> None:
        super().__init__()
        self._real = real

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _READS_MEMORY and args[0].is_meta:
            with without_callers_hooks():
                return func(self._real(args[0]), *args[1:], **kwargs)
        if func in _FROM_DATA:  # On the meta device these ignore their data.
            first = 1 if func is torch.Tensor.new_tensor else 0
            if args[first:] and not isinstance(args[first], torch.Tensor):
                plain = {name: value for name, value in kwargs.items() if name != "requires_grad"} | {"device": _CPU}
                with without_callers_hooks():
                    real = func(*args[:first], self._real(args[first]), *args[first + 1 :], **plain)
                return aten.lift_fresh.default(real).requires_grad_(bool(kwargs.get("requires_grad")))
        asks_if_meta = getattr(func, "__self__", None) is torch.Tensor.is_meta
        if asks_if_meta and sys._getframe(1).f_globals is vars(torch.nn.init):
            return False  # Or `orthogonal_` and others would skip their work.
        return func(*args, **kwargs)


class _Recording(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.made: list[weakref.ref[torch.Tensor]] = []
        self._streams = Streams()
        self._replay = Replay()

    def __torch_dispatch__(self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = _tensors((args, kwargs))
        if func is aten.lift_fresh.default:
            # transformers skips its initialisation if `torch.tensor([])` comes out on the meta device.
            return args[0] if args[0].is_meta or not args[0].numel() else self._constant(args[0])
        if tensors and not any(tensor.is_meta for tensor in tensors) and kwargs.get("device") != _META:
            return func(*args, **kwargs)
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)

        named = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | kwargs
        written = _tensors([named.get(each.name) for each in func._schema.arguments if each.is_write])
        if not all(tensor.is_meta for tensor in written) or (_NEEDS_VALUES.intersection(func.tags) and not written):
            return self._for_real(func, args, kwargs, written)
        overwrites = func.overloadpacket in _OVERWRITES
        try:
            result = args[0] if overwrites else self._on_meta(func, args, kwargs)
        except NotImplementedError:  # There is no meta kernel.
            if not written:
                return self._for_real(func, args, kwargs, written)
            result = written[0]

        name = func.overloadpacket.__name__
        only_shape = name.endswith("_like") or name.startswith("new_")
        is_random = torch.Tag.nondeterministic_seeded in func.tags
        unread = 1 if only_shape or (overwrites and _fills_storage(args[0])) else 0
        self._record(_for_replay(func), args, kwargs, result, written, _tensors((args[unread:], kwargs)), is_random)
        return result

    def real(self, tree: Any) -> Any:
        return tree_map_only(torch.Tensor, lambda each: self._replay.value_of(each) if each.is_meta else each, tree)

    def draw_into(self, function: Callable[..., Any], tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        """Record a whole function as one step. `trunc_normal_` loops on the values that it draws."""
        if not tensor.is_meta:
            return function(tensor, *args, **kwargs)
        with without_callers_hooks():
            self._record(
                function, (tensor, *args), kwargs, None, [tensor], [] if _fills_storage(tensor) else [tensor], True
            )
        return tensor

    def _on_meta(self, func: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        args, kwargs = tree_map_only(
            torch.Tensor, lambda tensor: tensor.to(_META) if tensor.dim() else tensor, (args, kwargs)
        )
        if any(each.name == "device" and each.kwarg_only for each in func._schema.arguments):
            kwargs = {**kwargs, "device": _META, **({"pin_memory": False} if "pin_memory" in kwargs else {})}
        return func(*args, **kwargs)

    def _for_real(self, func: OpOverload, args: Any, kwargs: dict[str, Any], written: list[torch.Tensor]) -> Any:
        result = func(*self.real(args), **_on_cpu(self.real(kwargs)))
        return result if written else tree_map_only(torch.Tensor, self._constant, result)

    def _constant(self, real: torch.Tensor) -> torch.Tensor:
        result = torch.empty_like(real, device=_META)
        self._record(aten.clone.default, (real,), {}, result, [], [], False)
        return result

    def _record(
        self,
        function: Callable[..., Any],
        args: Any,
        kwargs: dict[str, Any],
        result: Any,
        written: list[torch.Tensor],
        read: list[torch.Tensor],
        is_random: bool,
    ) -> None:
        def describe(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                return view_of(value) if value.is_meta else value.clone()
            return None if isinstance(value, torch.Generator) else value  # The step draws from a state of its own.

        given = [view_of(tensor).memory for tensor in _tensors((args, kwargs)) if tensor.is_meta]
        views = [
            view_of(leaf) if isinstance(leaf, torch.Tensor) and leaf.is_meta else None for leaf in tree_leaves(result)
        ]
        new = [None if view is None or view.memory in given else view for view in views]
        reads = [view_of(tensor).memory for tensor in read if tensor.is_meta]
        targets = [*(view.memory for view in new if view), *(view_of(tensor).memory for tensor in written)]
        replaces = [memory for memory in targets if memory not in reads]
        step = Step(function, tree_map(describe, args), tree_map(describe, _on_cpu(kwargs)), new, reads, replaces)
        if is_random:
            generators = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Generator)]
            self._streams.enter(step, generators[0] if generators else torch.default_generator)
        for memory in targets:
            memory.writes.append(step)
        self.made += map(weakref.ref, _tensors(result))


def _for_replay(func: OpOverload) -> Callable[..., Any]:
    """With today's default dtype, by which transformers builds a bfloat16 model, and with no leftover memory."""
    dtype, is_blank = torch.get_default_dtype(), "empty" in func.overloadpacket.__name__

    def run(*args: Any, **kwargs: Any) -> Any:
        present = torch.get_default_dtype()
        torch.set_default_dtype(dtype)
        try:
            return func(*args, **kwargs).zero_() if is_blank else func(*args, **kwargs)
        finally:
            torch.set_default_dtype(present)

    return run


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _on_cpu(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {**kwargs, "device": _CPU} if "device" in kwargs else kwargs


def _fills_storage(tensor: torch.Tensor) -> bool:
    return tensor.nbytes == tensor.untyped_storage().nbytes() and 0 not in tensor.stride()
