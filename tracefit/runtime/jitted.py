"""The module that `thunder.jit` returns, made to pass for the original.

Thunder's wrapper has a class and a signature of its own, drops tied names, and runs the original's methods on the
original. Trainers choose their columns, their loss and their way to save by all of these.
"""

import contextlib
import copy
import functools
import weakref
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any, NoReturn

import thunder
from thunder.core.module import ThunderModule
from torch import nn

from tracefit.compat.module import callable_of, own
from tracefit.errors import TracefitError
from tracefit.runtime.runner import Runner

_THUNDERS = ("_model", "_forward_fn", "_overrides_parameters", "_overrides_buffers", "_module_cache", "_null")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_HOOK_OPTIONS = (
    *("_forward_hooks_with_kwargs", "_forward_hooks_always_called", "_forward_pre_hooks_with_kwargs"),
    *("_is_full_backward_hook", "_compiled_call_impl"),
)


class JittedModule(ThunderModule):
    """The module that `thunder.jit` returns with tracefit's transforms.

    Its attributes are the original's, and the original's methods run with it as `self`. Its own hooks run around the
    trace.
    """

    _forward_fn: Runner

    def __init_subclass__(cls, **options: Any) -> None:
        """Do nothing, so that the original's base classes do not register a subclass."""

    def __getattribute__(self, name: str) -> Any:
        state = own(self)
        if name in state or name in _OURS:
            return object.__getattribute__(self, name)
        model = state["_model"]
        try:
            value = getattr(model, name)
        except AttributeError:
            if name not in vars(ThunderModule):
                raise
            return object.__getattribute__(self, name)
        if type(value) is MethodType and value.__self__ is model and _can_rebind(model, value):
            value = MethodType(value.__func__, self)
        return (
            _forward_of(self, model.forward)
            if name == "forward"
            else state["_forward_fn"].methods.instead_of(name, value)
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if name in own(self) or name.startswith("_lc_"):
            object.__setattr__(self, name, value)
            return
        if type(value) is MethodType and value.__self__ is self:
            value = MethodType(_without_routing(value.__func__), self._model)
        setattr(self._model, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._model, name)

    def __del__(self) -> None:
        """Do nothing, so that the original's `__del__` runs only for the original."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        state = own(self)
        if any(map(state.get, (*_HOOKS, "_compiled_call_impl", "forward"))) or state["_forward_fn"].routes.is_plain:
            return nn.Module.__call__(self, *args, **kwargs)
        return state["_forward_fn"](*args, **kwargs)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """Load into the original. Full tensors, as from `full_state_dict`, are sliced to this rank's shards."""
        self._forward_fn.forget_updates()
        named = self._model.named_parameters(remove_duplicate=False)
        shards = {prefix + name: each for name, each in named if prefix + name in state_dict}
        state_dict.update(
            self._forward_fn.methods.own_parts(shards, state_dict, bool(args[0].get("assign_to_params_buffers")))
        )
        self._model._load_from_state_dict(state_dict, prefix, *args)

    def __deepcopy__(self, memo: dict[int, Any]) -> "JittedModule":
        jitted_copy = thunder.jit(copy.deepcopy(self._model, memo))
        take_over(jitted_copy, self._forward_fn.for_copy(jitted_copy._model, thunder.compile_stats(jitted_copy)))
        return jitted_copy

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise TracefitError("A jitted model cannot be pickled. Use tracefit.save, or save its full_state_dict.")

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        """A context manager in which backward passes accumulate full gradients without reducing them, as in DDP.

        The first backward pass after the block reduces them.
        """
        return self._forward_fn.no_sync()


_OURS = frozenset(name for name, value in vars(JittedModule).items() if callable(value))
_routing: "weakref.WeakSet[Any]" = weakref.WeakSet()


def _can_rebind(model: Any, method: Any) -> bool:
    """Whether the method can run with the jitted module as `self`.

    It cannot if the model has an attribute that Thunder's wrapper hides: its own `self._model` must not become the
    original.
    """
    has_clash = any(name in vars(model) or name in model._modules for name in _THUNDERS)
    return not has_clash or getattr(method, "__module__", None) == nn.Module.__module__


def _forward_of(jitted: Any, inner: Any) -> Callable[..., Any]:
    """The jitted module's `forward` attribute, which runs `inner` through a trace.

    It stays bound to `inner`, so a forward that is assigned later can wrap it. During capture it calls `inner`
    directly.
    """
    is_method = type(inner) is MethodType and inner.__self__ is jitted._model

    def run(jitted: Any, inner: Any, args: Any, kwargs: Any) -> Any:
        runner = jitted._forward_fn
        if runner.routes.is_plain:
            return inner(*args, **kwargs)
        return runner.call(None if inner == jitted._model.forward else inner, args, kwargs)

    if not is_method:
        return functools.wraps(inner)(lambda *args, **kwargs: run(jitted, inner, args, kwargs))
    function = inner.__func__

    @functools.wraps(function)
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(self, JittedModule):
            return run(self, MethodType(function, self._model), args, kwargs)
        return function(self, *args, **kwargs)

    _routing.add(forward)
    return MethodType(forward, jitted)


@contextlib.contextmanager
def uncompiled_forward(module: nn.Module) -> Iterator[None]:
    """A context manager in which an assigned `forward` runs around the trace, and is removed afterwards."""
    with contextlib.ExitStack() as stack:
        if isinstance(module, JittedModule) and "forward" not in own(module):
            own(module)["forward"] = module.forward
            stack.callback(own(module).pop, "forward")
        yield


def _without_routing(function: Any) -> Any:
    """Undo `_forward_of`, so that putting back an earlier forward also brings back its traces."""
    return function.__wrapped__ if function in _routing else function


@functools.lru_cache(maxsize=256)
def _class_like(cls: Any, is_subclass: bool) -> type:
    """A subclass of `JittedModule` with the name and the `forward` of `cls`, and optionally its subclass too.

    Trainers ask `type(model)` for its name and its forward, and Python looks up special methods only there.
    """
    members = {
        "forward": cls.forward,
        "__new__": lambda _, *args, **kwargs: cls(*args, **kwargs),
        "__doc__": cls.__doc__,
    }
    return type(cls.__name__, (JittedModule, cls)[: 1 + is_subclass], members)


def release_weights(jitted: Any) -> None:
    """Drop the references to the weights in Thunder's wrapper, which would keep the originals alive."""
    if isinstance(jitted, ThunderModule):
        jitted._overrides_parameters.clear()
        jitted._overrides_buffers.clear()
        jitted._module_cache.clear()


def take_over(jitted: ThunderModule, runner: Runner) -> None:
    """Turn Thunder's wrapper, in place, into a `JittedModule` whose calls go to `runner`."""
    release_weights(jitted)
    model, state = jitted._model, own(jitted)
    cls: Any = type(model)
    kept = {name: x for name, x in state.items() if name in (*_THUNDERS, *_HOOKS, *_HOOK_OPTIONS) or "_lc_" in name}
    state.clear()
    state.update(kept, _model=model, _forward_fn=runner, _compiled_call_impl=None)
    set_class = vars(object)["__class__"].__set__
    try:
        set_class(jitted, _class_like(cls, True))
    except TypeError:  # Its instances have slots, or are also dicts. `isinstance` still holds, through `__class__`.
        set_class(jitted, _class_like(cls, False))


def runner_of(jitted: object) -> Runner | None:
    """The runner of a module or function that was jitted with tracefit's transforms."""
    return runner if isinstance(runner := callable_of(jitted), Runner) else None


def runners_in(model: nn.Module) -> list[Runner]:
    """The runners of the jitted modules in a model."""
    return [each._forward_fn for each in model.modules() if isinstance(each, JittedModule)]
