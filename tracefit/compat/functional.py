"""Wraps torch's private functionalization, which turns in-place ops into pure ones, and fixes the ops it gets wrong."""

import contextlib
import functools
import inspect
import operator
import weakref
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch._higher_order_ops import effects
from torch._ops import OpOverload
from torch._prims_common import is_contiguous_or_false, suggest_memory_format
from torch._subclasses import functional_tensor
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.utils import _pytree
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from tracefit.errors import TracefitError
from tracefit.patching import all_replaced, patches_from_now, replaced, swapped
from tracefit.trees import leaves_in, map_leaves

aten = torch.ops.aten

# The only in-place ops that get past functionalization. Whoever sees one must return a new tensor of the same strides.
IN_PLACE_RANDOM_OPS = {
    aten.bernoulli_,
    aten.cauchy_,
    aten.exponential_,
    aten.geometric_,
    aten.log_normal_,
    aten.normal_,
    aten.random_,
    aten.uniform_,
}


def can_be_recorded(overload: OpOverload) -> bool:
    """Whether this op can reach a trace: it is an in-place random op, or it neither mutates nor decomposes."""
    return overload.overloadpacket in IN_PLACE_RANDOM_OPS or not (
        overload._schema.is_mutable or overload._can_decompose()
    )


def _batch_norm(x: Any, weight: Any, bias: Any, mean: Any, var: Any, training: bool, momentum: Any, eps: Any) -> Any:
    if x.is_cpu:  # The kernel's result has this layout, and its fake's has the input's.
        x = x.contiguous(memory_format=suggest_memory_format(x))
    if mean is None:
        return aten._native_batch_norm_legit.no_stats(x, weight, bias, training, momentum, eps)
    if training:
        return aten._native_batch_norm_legit.default(x, weight, bias, mean, var, training, momentum, eps)
    return aten._native_batch_norm_legit_no_training.default(x, weight, bias, mean, var, momentum, eps)


def _cudnn_batch_norm(x: torch.Tensor, *rest: Any) -> Any:
    return *_batch_norm(x, *rest), x.new_empty(0, dtype=torch.uint8)


def _cudnn_batch_norm_backward(x: Any, grad: Any, weight: Any, *rest: Any) -> Any:
    *statistics, eps, _reserve = rest
    return aten.native_batch_norm_backward.default(grad, x, weight, *statistics, True, eps, [True] * 3)


# These batch norms update the running statistics without saying so in their schemas. torch.compile swaps them by
# turning on the Python dispatcher, but that also swaps dropout, matmul and upsampling for code that eager never runs.
_REWRITES: dict[OpOverload, Callable[..., Any]] = {
    aten.native_batch_norm.default: _batch_norm,
    aten.cudnn_batch_norm.default: _cudnn_batch_norm,
    aten.cudnn_batch_norm_backward.default: _cudnn_batch_norm_backward,
    aten.miopen_batch_norm.default: _batch_norm,
    aten.miopen_batch_norm_backward.default: lambda *args: _cudnn_batch_norm_backward(*args, None),
}


_FUNCTIONALIZE = inspect.unwrap(FunctionalTensorMode.__torch_dispatch__)  # See `_should_skip_dynamo`.


class Functionalize(FunctionalTensorMode):
    """torch's functionalization mode, with fixes for batch norm, ops with effects and the strides of in-place ops.

    It records `label()` for each tensor that it creates, so that `survivors` can tell which are still referenced.
    """

    # Called before each op. It returns the function to call with the op's result.
    observer: Callable[[OpOverload, Any, Any], Callable[[Any], None]] | None = None
    around: Any = operator.call  # Runs each op.

    def __init__(self, label: Callable[[], object]) -> None:
        super().__init__()
        self._label = label
        self._made: list[tuple[weakref.ref[torch.Tensor], object]] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Leave out torch's wrapper that disables Dynamo. It costs time in every op, and a capture has Dynamo off."""
        return False

    def _can_decompose(self, func: OpOverload, *args: Any) -> bool:
        """Whether `func` decomposes, with the cheap test first.

        torch 2.14 asks this of every op, and inspects all its arguments before it looks for a decomposition.
        """
        return _has_decomposition(func) and super()._can_decompose(func, *args)

    def survivors(self) -> list[object]:
        """Return the labels of the tensors created in this mode that are still alive."""
        return [label for tensor, label in self._made if tensor() is not None]

    def __torch_dispatch__(self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.around(self._observed, func, types, args, kwargs)

    def _observed(self, func: OpOverload, types: Any, args: Any, kwargs: Any) -> Any:
        after = self.observer(func, args, kwargs) if self.observer else None
        result = self._dispatch(func, types, args, kwargs)
        if after is not None:
            after(result)
        for item in result if isinstance(result, tuple | list) else (result,):
            if isinstance(item, FunctionalTensor):
                self._made.append((weakref.ref(item), self._label()))
        return result

    def _dispatch(self, func: OpOverload, types: Any, args: Any, kwargs: Any) -> Any:
        if func in _REWRITES:
            with self:
                return _REWRITES[func](*args, **(kwargs or {}))
        if func is aten.set_.source_Tensor and args[0] is args[1]:  # A parametrization does this to its tensor.
            return args[0]
        if effects.has_effects(func):
            # torch would thread tokens through a higher-order op. A trace keeps its effects in order without them.
            args, kwargs = tree_map_only(FunctionalTensor, unwrap, (args, kwargs or {}))
            result = func(*args, **kwargs)
            with self:
                return tree_map_only(torch.Tensor, wrap, result)
        if func.namespace not in ("aten", "c10d") and func._schema.is_mutable:
            raise TracefitError(f"{func} writes to its arguments. Register a variant that returns its results.")
        if args and is_wrapped(args[0]) and func._schema.is_mutable and not is_contiguous_or_false(args[0]):
            return self._keeping_strides(func, types, args, kwargs)
        return _FUNCTIONALIZE(self, func, types, args, kwargs)

    def _keeping_strides(self, func: OpOverload, types: Any, args: Any, kwargs: Any) -> Any:
        """Run an in-place op on a non-contiguous tensor, and preserve that tensor's strides.

        The op's pure variant may choose another layout, and random ops fill a tensor in memory order.
        """
        target, before = args[0], unwrap(args[0])
        if func.overloadpacket in IN_PLACE_RANDOM_OPS:
            result, value = target, func(*tree_map_only(FunctionalTensor, unwrap, args), **(kwargs or {}))
        else:
            result = _FUNCTIONALIZE(self, func, types, args, kwargs)
            value = unwrap(target)
            if torch.Tag.inplace_view in func.tags or not target.is_base_tensor() or _same_strides(value, before):
                return result
            value = aten.copy.default(before, value)
        put(target, value)
        return result


@functools.cache
def _has_decomposition(func: OpOverload) -> bool:
    return torch._C._dispatch_has_kernel(func.name()) and func._can_decompose()


def _same_strides(one: torch.Tensor, other: torch.Tensor) -> bool:
    return statically_known_true(sym_eq(one.stride(), other.stride()))


def wrap(fake: torch.Tensor) -> torch.Tensor:
    """Wrap a fake tensor in a `FunctionalTensor`, whose in-place ops become pure ones."""
    return FunctionalTensor.to_functional(fake)


def is_wrapped(value: object) -> bool:
    """Whether `value` is a `FunctionalTensor`."""
    return isinstance(value, FunctionalTensor)


def unwrap(tensor: torch.Tensor) -> torch.Tensor:
    """Return a functional tensor's current value, with all writes to it and its aliases applied.

    Others pass through.
    """
    return tensor.from_functional() if isinstance(tensor, FunctionalTensor) else tensor


def was_reshaped(tensor: Any) -> bool:
    """Whether an in-place op has changed a functional tensor's sizes, strides or storage."""
    inner = tensor.elem
    return torch._functionalize_has_metadata_mutation(inner) or torch._functionalize_was_storage_changed(inner)


def pose_as_parameter(tensor: torch.Tensor) -> None:
    """Set the flag that makes `isinstance(tensor, nn.Parameter)` true for a tensor subclass."""
    vars(tensor)["_is_param"] = True


def _refuse_data(tensor: torch.Tensor, value: object) -> None:
    raise TracefitError("It assigns to a tensor's `.data`. Write `tensor.data.copy_(value)` instead.")


def _tolist(tensor: torch.Tensor) -> Any:
    return tensor.item() if tensor.dim() == 0 else [_tolist(row) for row in tensor.unbind()]


def functional_tensor_fixes() -> contextlib.AbstractContextManager[None]:
    """Patch `FunctionalTensor` in this block: `x.data = y` raises, and `tolist()` sees writes through an alias.

    Unpatched, both are silently lost.

    The mode also spends a third of its time in pytree and in reading schemas, so both get faster replacements.
    """
    quick = {"tree_map_only": map_leaves, "tree_leaves": functools.partial(leaves_in, object)}
    return all_replaced(
        (FunctionalTensor, "data", property(vars(torch._C.TensorBase)["data"].__get__, _refuse_data)),
        (FunctionalTensor, "tolist", _tolist),
        (functional_tensor, "pytree", SimpleNamespace(**vars(_pytree) | quick)),
        (effects, "has_effects", functools.cache(effects.has_effects)),
    )


@contextlib.contextmanager
def without_callers_hooks() -> Iterator[None]:
    """Hide the dispatch modes and saved-tensor hooks around the call: they are meant for its real tensors."""
    autograd: Any = torch._C._autograd
    with contextlib.ExitStack() as undo:
        while hooks := autograd._top_saved_tensors_default_hooks(True):
            autograd._pop_saved_tensors_default_hooks()
            undo.callback(autograd._push_saved_tensors_default_hooks, *hooks)
        with _disable_current_modes():
            yield


def is_in_dispatch_mode() -> bool:
    """Whether any `TorchDispatchMode` is active in this thread."""
    return bool(torch._C._len_torch_dispatch_stack())


def outside_from_now() -> Callable[[Callable[[], Any]], Any]:
    """Return a function that runs a callback on real tensors, without the modes and patches begun after this call."""
    undone, depth = patches_from_now(), torch._C._len_torch_function_stack()

    def run(function: Callable[[], Any]) -> Any:
        with contextlib.ExitStack() as stack:
            for _ in range(torch._C._len_torch_function_stack() - depth):
                stack.enter_context(torch.overrides._pop_mode_temporarily())
            with undone(), without_callers_hooks():
                return function()

    return run


def put(target: Any, value: torch.Tensor) -> None:
    """Make the fake tensor `value` the value of the functional tensor `target`, without an op or an autograd node."""
    target.replace_(value)
    target.commit_update()
    target.sync()


def as_compiler(is_compiling: bool) -> contextlib.AbstractContextManager[None]:
    """Set `torch.compiler.is_compiling()` in this block. Libraries keep to traceable code while it is true."""
    compiler: Any = torch.compiler
    if hasattr(compiler, "_is_compiling_flag"):  # Before torch 2.16, which keeps it for each thread.
        return replaced(compiler, "_is_compiling_flag", is_compiling)
    session, flags = contextlib.ExitStack(), [compiler._IS_COMPILING] * is_compiling
    return swapped(lambda: session.enter_context(compiler._session_flags(*flags)), session.close)
