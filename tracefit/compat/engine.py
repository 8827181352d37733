"""torch's autograd engine, where it has no public interface."""

import functools
import sys
import traceback
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch

from tracefit.patching import replaced

_CPU, _TAKES_NONE = torch.device("cpu"), "_tracefit_takes_none"
_with_node_hooks: set[int] = set()  # The ids of leaves.


def current_run() -> int:
    return torch._C._current_graph_task_id()


def in_forward_mode() -> bool:
    return torch.autograd.forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def default_device() -> torch.device:
    """Only a mode can change it, and torch's own function is slow."""
    return torch.get_default_device() if torch._C._len_torch_function_stack() else _CPU


def move_hooks(old: Any, new: Any) -> None:
    """The dicts themselves move, so that the handles of their hooks still remove them."""
    if old._backward_hooks is not None:
        new._backward_hooks, old._backward_hooks = old._backward_hooks, OrderedDict()
    if old._post_accumulate_grad_hooks is not None:
        new._post_accumulate_grad_hooks = old._post_accumulate_grad_hooks


class _Gate:
    """Registered as a leaf's hook, it sees whether a gradient arrives, and lets the other hooks run only then."""

    is_open = True

    def __call__(self, gradient: torch.Tensor | None) -> None:
        self.is_open = gradient is not None

    def guard(self, hook: Callable[[Any], Any], argument: Any) -> Any:
        is_absent = argument is None or (argument.is_leaf and argument.requires_grad and not self.is_open)
        return None if is_absent else hook(argument)


def skip_hooks_without_gradient(leaf: Any) -> None:
    """The engine calls the hooks of all inputs of a node. Eager would never reach those that get no gradient."""
    tables = [table for table in (leaf._backward_hooks, leaf._post_accumulate_grad_hooks) if table]
    if not tables:
        return
    gate = next((hook for hook in (leaf._backward_hooks or {}).values() if isinstance(hook, _Gate)), None)
    if gate is None:
        leaf.register_hook(gate := _Gate())
    for table in tables:
        for key, hook in table.items():
            if hook is not gate and getattr(hook, "func", None) != gate.guard:
                table[key] = functools.partial(gate.guard, hook)


def order_after_current_stream(accumulators: Iterable[Any]) -> None:
    """Makes these nodes wait, in this run of the engine, for what has been queued on the current stream.

    A leaf's node runs on the stream on which it was made, and DDP makes them on a side stream under Lightning. The
    engine orders that stream after a gradient's kernel only if a gradient is passed, and not if it was added in place.
    """
    stream, waited = torch.cuda.current_stream(), set[int]()
    done, index = stream.record_event(), stream.device.index
    waited.add(stream.cuda_stream)

    def wait(_: Any) -> None:
        if (own := torch._C._cuda_getCurrentRawStream(index)) not in waited:
            waited.add(own)
            torch.cuda.current_stream(index).wait_event(done)

    hooks = ExitStack()
    for each in accumulators:
        hooks.enter_context(each.register_prehook(wait))
    weakref.finalize(end := functools.partial(hooks.close), hooks.close)  # A run that fails only drops its callbacks.
    torch.autograd.Variable._execution_engine.queue_callback(end)


def noting_none_gradients(counts: Callable[[str], bool]) -> AbstractContextManager[None]:
    """A custom function's `materialize_grads` cannot be read back. `counts` is given the file of that function."""
    usual = vars(torch._C._FunctionBase)["materialize_grads"]

    def put(context: Any, value: bool) -> None:
        usual.__set__(context, value)
        code = getattr(context._forward_cls.backward, "__code__", None)
        vars(context)[_TAKES_NONE] = not value and code is not None and counts(code.co_filename)

    return replaced(torch.autograd.function.BackwardCFunction, "materialize_grads", property(None, put))


def takes_none(node: Any) -> bool:
    return getattr(node, _TAKES_NONE, False)


def has_hooks(leaf: Any) -> bool:
    return bool(leaf._backward_hooks or leaf._post_accumulate_grad_hooks) or id(leaf) in _with_node_hooks


def has_node_hooks(accumulator: Any) -> bool:
    """Whether a leaf's node has pre-hooks. Only the handle of another leads to them."""
    with accumulator.register_prehook(lambda _: None) as handle:
        return any(getattr(each, "__module__", None) != __name__ for each in handle.hooks_dict_ref().values())


@contextmanager
def minding_node_hooks(nodes: Iterable[Any]) -> Iterator[None]:
    """In this block they count for `has_hooks`, where a leaf has a gradient to which a new one could be added."""
    leaves = ((each, leaf) for each in nodes if (leaf := getattr(each, "variable", None)) is not None)
    hooked = {id(leaf) for each, leaf in leaves if leaf.grad is not None and has_node_hooks(each)} - _with_node_hooks
    _with_node_hooks.update(hooked)
    try:
        yield
    finally:
        _with_node_hooks.difference_update(hooked)


def accumulates_everywhere() -> bool:
    """False in `torch.autograd.grad`, and in a `backward` with `inputs`."""
    return torch.autograd._is_checkpoint_valid()


def will_run(node: Any) -> bool:
    """In the backward pass that is under way."""
    return torch._C._will_engine_execute_node(node)


def roots() -> list[torch.Tensor]:
    """The tensors that `backward` was called on. On a GPU, that call is waiting in another thread."""
    code = torch.autograd.graph._engine_run_backward.__code__
    for top in (sys._getframe(), *sys._current_frames().values()):
        if calls := [frame for frame, _ in traceback.walk_stack(top) if frame.f_code is code]:
            return [x for each in calls for x in each.f_locals["t_outputs"] if isinstance(x, torch.Tensor)]
    return []


def keeps_graph() -> bool:
    return torch._C._autograd._get_current_graph_task_keep_graph()
