"""`meta_init`: constructors make meta tensors, and what they would have written is recorded."""

import contextlib
import functools
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import numpy
import torch
from torch import nn
from torch.nn.modules.module import (
    register_module_buffer_registration_hook,
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)
from torch.overrides import TorchFunctionMode

from tracefit.compat import random_functions
from tracefit.compat.functional import without_callers_hooks
from tracefit.compat.private import OpOverload, TorchDispatchMode, dispatch_modes, tree_map_only
from tracefit.errors import TracefitError
from tracefit.integrations.transformers import pretrained
from tracefit.materialize import history, sealed
from tracefit.materialize.log import LoggedCall, is_sealed, is_stale, seal, up_to_date, view_of, was_never_recorded
from tracefit.materialize.replay import Replay
from tracefit.materialize.streams import Streams
from tracefit.patching import replaced
from tracefit.trees import leaves_in, map_leaves

aten = torch.ops.aten
_tensors = functools.partial(leaves_in, torch.Tensor)
_META, _CPU = torch.device("meta"), torch.device("cpu")

# These write every element of their first argument without reading it.
_OVERWRITES = {aten.bernoulli_, aten.copy_, aten.fill_, aten.normal_, aten.random_, aten.uniform_, aten.zero_}
_NEEDS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_READS_MEMORY = {torch.Tensor.tolist, torch.Tensor.__format__, torch.Tensor.numpy, torch.Tensor.__array__}
_WRITES_MEMORY = {torch.Tensor.apply_, torch.Tensor.map_, torch.Tensor.map2_}
_INDEXES = {torch.Tensor.__getitem__, torch.Tensor.__setitem__}
_KNOW_META = ("torch", "tracefit", "transformers", "peft", "accelerate", "bitsandbytes")
_FROM_DATA = {torch.tensor, torch.as_tensor, torch.asarray, torch.Tensor.new_tensor}


@contextlib.contextmanager
def meta_init() -> Iterator[None]:
    """Build a model on the meta device, allocating no weights, and record how its constructors initialise them.

    Unlike `torch.device("meta")`, this context manager lets constructors read the values of their tensors, and lets
    `Materialize` give each tensor the value that ordinary construction would have. Make casts and other changes to the
    model inside such a block too, since changes outside one are not recorded.

    Example:
        with tracefit.meta_init():
            model = MyModel().to(torch.bfloat16)
        model = thunder.jit(model, transforms=[tracefit.FSDP(), tracefit.Materialize()])
    """
    if _is_recording():
        yield
        return
    load = nn.Module.load_state_dict

    def load_state_dict(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        history.watch(module)
        return load(module, *args, **kwargs)

    with (
        pretrained.noting_commits(),
        replaced(nn.Module, "load_state_dict", load_state_dict),
        register_module_parameter_registration_hook(_watch),
        register_module_buffer_registration_hook(_watch),
        register_module_module_registration_hook(_watch),
        recording(up_to_date()) as own,
    ):
        try:
            yield
        finally:  # No op makes a parameter, or the copy of one.
            held = (each for module in [*history.watched] for each in history.tensors_of(module).values())
            own.made += (weakref.ref(each) for each in held if not is_sealed(each) and _has_record(each))
    own.check_arrays()


def _watch(module: nn.Module, *_: Any) -> None:
    history.watch(module)


def _is_recording() -> bool:
    return any(isinstance(mode, _Recording) for mode in dispatch_modes())


def _has_record(tensor: torch.Tensor) -> bool:
    return not nn.parameter.is_lazy(tensor) and tensor.is_meta and not was_never_recorded(tensor)


@contextlib.contextmanager
def recording(earlier: list[torch.Tensor]) -> Iterator["_Recording"]:
    """Record the ops in the block, also those on the `earlier` tensors, and then seal those and the new tensors.

    Inside another recording, it yields that one and does nothing else.
    """
    if open_ones := [mode for mode in dispatch_modes() if isinstance(mode, _Recording)]:
        yield open_ones[0]
        return
    own = _Recording()
    while earlier:
        sealed.reopen(earlier[-1])
        own.made.append(weakref.ref(earlier.pop()))
    try:
        with _PythonLevel(own.real), own, random_functions.truncated_normal_through(own.record_random_fill):
            yield own
    finally:
        for reference in own.made:
            if (tensor := reference()) is not None and tensor.is_meta and not nn.parameter.is_lazy(tensor):
                seal(tensor)


def _copy_recorded(tensor: torch.Tensor, memo: dict[int, Any]) -> torch.Tensor:
    """`copy.deepcopy` of a sealed tensor. The copy has its record, or is as stale as it is."""
    was_stale = is_stale(tensor)
    sealed.reopen(tensor)
    try:
        with recording([]):
            result = tensor.__deepcopy__(memo)
    finally:
        sealed.close(tensor)
    if result.is_meta and (was_stale or not _is_recording()):
        seal(result)
        torch.autograd.graph.increment_version([result] * was_stale)
    return result


sealed.SealedTensor.copy_recorded = _copy_recorded


class _PythonLevel(TorchFunctionMode):
    """A torch function mode for the calls that read or drop a tensor's data without dispatching an op.

    Examples are `tensor.tolist()` and `torch.tensor(data)`.
    """

    def __init__(self, real: Callable[[Any], Any]) -> None:
        super().__init__()
        self._real = real

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _READS_MEMORY and args[0].is_meta and not (func is torch.Tensor.__format__ and args[0].dim()):
            with without_callers_hooks():
                result = func(self._real(args[0]), *args[1:], **kwargs)
            if isinstance(result, numpy.ndarray):
                result.flags.writeable = False  # It is a copy, so a write would be lost.
            return result
        if func in _WRITES_MEMORY and args[0].is_meta:
            raise TracefitError(f"meta_init cannot record {func.__name__}. Use torch's own operations.")
        if func in _INDEXES and args[0].is_meta:  # torch would turn a list into a meta tensor, without its data.
            index = tuple(map(_as_index, args[1])) if isinstance(args[1], tuple) else _as_index(args[1])
            return func(args[0], index, *args[2:])
        if func is torch.Tensor.new and len(args) == 2 and isinstance(args[1], list):
            func = torch.Tensor.new_tensor
        if func in _FROM_DATA:  # On the meta device these ignore their data.
            first = 1 if func is torch.Tensor.new_tensor else 0
            if args[first:] and not isinstance(args[first], torch.Tensor):
                plain = {name: value for name, value in kwargs.items() if name != "requires_grad"} | {"device": _CPU}
                with without_callers_hooks():
                    real = func(*args[:first], self._real(args[first]), *args[first + 1 :], **plain)
                return aten.lift_fresh.default(real).requires_grad_(bool(kwargs.get("requires_grad")))
        attribute = getattr(func, "__self__", None)
        if attribute is torch.Tensor.data:
            history.note_use_of_data(sys._getframe(1))
        elif (attribute is torch.Tensor.is_meta or attribute is torch.Tensor.device) and _may_skip(sys._getframe(1)):
            return False if attribute is torch.Tensor.is_meta else _CPU if args[0].is_meta else args[0].device
        return func(*args, **kwargs)


def _may_skip(caller: FrameType) -> bool:
    """Whether the frame is initialisation code, which might skip its work if it learnt that a tensor is on meta."""
    if caller.f_globals is vars(nn.init):
        return True
    if caller.f_globals.get("__name__", "").partition(".")[0] in _KNOW_META:
        return False
    callers = (frame for frame, _ in traceback.walk_stack(caller) if frame.f_code.co_name == "__init__")
    return any(isinstance(each.f_locals.get("self"), nn.Module) for each in callers)


def _is_skipped() -> bool:
    """Whether the caller runs inside `skip_init`, which builds a module on the meta device and so runs no random op."""
    return any(frame.f_code is nn.utils.skip_init.__code__ for frame, _ in traceback.walk_stack(None))


def _as_index(index: Any) -> Any:
    if isinstance(index, list | range | numpy.ndarray) and len(index) and numpy.asarray(index).dtype.kind in "biu":
        with without_callers_hooks():
            return torch.tensor(numpy.asarray(index), device=_CPU)
    return index


class _Recording(TorchDispatchMode):
    """The dispatch mode of `meta_init`, which runs ops on the meta device and logs them for replay.

    An op that needs values, or that has no meta kernel, runs on the CPU with replayed inputs.
    """

    def __init__(self) -> None:
        super().__init__()
        self.made: list[weakref.ref[torch.Tensor]] = []
        # For each meta storage, the real tensor that it represents, and the values that have been recorded.
        self._arrays = weakref.WeakKeyDictionary[torch.UntypedStorage, tuple[torch.Tensor, torch.Tensor]]()
        self._streams = Streams()
        self._replay = Replay()

    def __torch_dispatch__(self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = _tensors((args, kwargs))
        if func is aten.lift_fresh.default:
            # transformers skips its initialisation if `torch.tensor([])` comes out on the meta device.
            if args[0].is_meta or not args[0].numel():
                return args[0]
            storage = (constant := self._constant(args[0])).untyped_storage()
            self._arrays[storage] = args[0], view_of(constant).memory.writes[0].args[0]
            return constant
        if tensors and not any(tensor.is_meta for tensor in tensors) and kwargs.get("device") != _META:
            self._advance_generator(func, args, kwargs)
            return func(*args, **kwargs)
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)

        named = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | kwargs
        written = _tensors([named.get(each.name) for each in func._schema.arguments if each.is_write])
        if func is aten.native_batch_norm.default and named["training"]:  # Its schema does not say so.
            written += _tensors([named["running_mean"], named["running_var"]])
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
        if (is_random := torch.Tag.nondeterministic_seeded in func.tags) and _is_skipped():
            return result
        unread = 1 if only_shape or (overwrites and _fills_storage(args[0])) else 0
        self._record(_Replayed(func), args, kwargs, result, written, _tensors((args[unread:], kwargs)), is_random)
        return result

    def check_arrays(self) -> None:
        """Raise if a NumPy array has changed since `from_numpy`, since a real tensor would have changed with it."""
        if not all(torch.allclose(now, then, 0, 0, equal_nan=True) for now, then in self._arrays.values()):
            raise TracefitError(
                "A NumPy array has changed after a tensor was made from it, which meta_init cannot record. "
                "Fill the array first, or write to the tensor."
            )

    def _advance_generator(self, func: OpOverload, args: Any, kwargs: dict[str, Any]) -> None:
        """Before a real random op, set its generator to the state in which the recorded ones would have left it."""
        generator = _generator_in((args, kwargs))
        if torch.Tag.nondeterministic_seeded in func.tags and (last := self._streams.before(generator)):
            generator.set_state(self._replay.state_after(last))

    def real(self, tree: Any) -> Any:
        """`tree` with each meta tensor replaced by its replayed value on the CPU."""
        return tree_map_only(torch.Tensor, lambda each: self._replay.value_of(each) if each.is_meta else each, tree)

    def record_random_fill(
        self, function: Callable[..., Any], tensor: torch.Tensor, *args: Any, **kwargs: Any
    ) -> torch.Tensor:
        """Record a whole function that fills `tensor` with random numbers as one step.

        This is for `trunc_normal_`, which loops on the values that it generates.
        """
        if not tensor.is_meta:
            return function(tensor, *args, **kwargs)
        with without_callers_hooks():
            self._record(
                function, (tensor, *args), kwargs, None, [tensor], [] if _fills_storage(tensor) else [tensor], True
            )
        return tensor

    def _on_meta(self, func: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        args, kwargs = map_leaves(torch.Tensor, lambda x: x.to(_META) if x.dim() else x, (args, kwargs))
        if any(each.name == "device" and each.kwarg_only for each in func._schema.arguments):
            kwargs = {**kwargs, "device": _META, **({"pin_memory": False} if "pin_memory" in kwargs else {})}
        return func(*args, **kwargs)

    def _for_real(self, func: OpOverload, args: Any, kwargs: dict[str, Any], written: list[torch.Tensor]) -> Any:
        args, kwargs = self.real((args, kwargs))
        self._advance_generator(func, args, kwargs)
        result = func(*args, **_on_cpu(kwargs))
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
            return None if isinstance(value, torch.Generator) else value  # Replay sets the generator's state.

        given = [view_of(tensor).memory for tensor in _tensors((args, kwargs)) if tensor.is_meta]
        views = [view_of(x) if isinstance(x, torch.Tensor) and x.is_meta else None for x in leaves_in(object, result)]
        new = [None if view is None or view.memory in given else view for view in views]
        reads = [view_of(tensor).memory for tensor in read if tensor.is_meta]
        targets = [*(view.memory for view in new if view), *(view_of(tensor).memory for tensor in written)]
        replaces = [memory for memory in targets if memory not in reads]
        described, named = map_leaves(object, describe, (args, _on_cpu(kwargs)))
        step = LoggedCall(function, described, named, new, reads, replaces)
        if is_random:
            self._streams.enter(step, _generator_in((args, kwargs)))
        step.is_blank = getattr(function, "is_blank", False)
        step.copies_real = bool(written) and any(not x.is_meta and x.dim() for x in _tensors(args[1:]))
        for memory in targets:
            memory.writes.append(step)
        self.made += map(weakref.ref, _tensors(result))


class _Replayed:
    """An aten op that is replayed under the default dtype with which it was recorded.

    transformers builds a bfloat16 model by setting that dtype. The result of an op such as `empty` is zeroed, so that
    it holds no leftover memory.
    """

    def __init__(self, func: OpOverload) -> None:
        self._func, self._dtype = func, torch.get_default_dtype()
        self.is_blank = "empty" in func.overloadpacket.__name__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        present = torch.get_default_dtype()
        torch.set_default_dtype(self._dtype)
        try:
            result = self._func(*args, **kwargs)
        finally:
            torch.set_default_dtype(present)
        return result.zero_() if self.is_blank else result


def _generator_in(tree: Any) -> torch.Generator:
    return next(iter(leaves_in(torch.Generator, tree)), torch.default_generator)


def _on_cpu(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {**kwargs, "device": _CPU} if "device" in kwargs else kwargs


def _fills_storage(tensor: torch.Tensor) -> bool:
    return tensor.nbytes == tensor.untyped_storage().nbytes() and 0 not in tensor.stride()
