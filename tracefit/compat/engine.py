"""Access to the state and the hooks of torch's autograd engine, which have no public interface."""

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


def current_graph_task() -> int:
    """Return the id of the backward pass (graph task) that this thread is running, or -1 outside of one."""
    return torch._C._current_graph_task_id()


def in_forward_mode() -> bool:
    """Whether forward-mode AD or a `torch.func` transform such as `vmap` is active."""
    return torch.autograd.forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def default_device() -> torch.device:
    """Return `torch.get_default_device()`, but skip that slow call if no function mode could have changed it."""
    return torch.get_default_device() if torch._C._len_torch_function_stack() else _CPU


def move_hooks(old: Any, new: Any) -> None:
    """Move the gradient hooks of the tensor `old` to `new`. The dicts themselves move, so the handles still work."""
    if old._backward_hooks is not None:
        new._backward_hooks, old._backward_hooks = old._backward_hooks, OrderedDict()
    if old._post_accumulate_grad_hooks is not None:
        new._post_accumulate_grad_hooks = old._post_accumulate_grad_hooks


class _Gate:
    """A leaf's hook that notes whether a gradient has arrived, and lets the leaf's other hooks run only then."""

    is_open = True

    def __call__(self, gradient: torch.Tensor | None) -> None:
        self.is_open = gradient is not None

    def guard(self, hook: Callable[[Any], Any], argument: Any) -> Any:
        """Call `hook(argument)`, unless the leaf got no gradient in this backward pass."""
        is_absent = argument is None or (argument.is_leaf and argument.requires_grad and not self.is_open)
        return None if is_absent else hook(argument)


def skip_hooks_without_gradient(leaf: Any) -> None:
    """Wrap the hooks of `leaf` so that they run only when it gets a gradient.

    The engine calls the hooks of all inputs of a node, but eager PyTorch would never reach those that get no gradient.
    """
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
    """Make these `AccumulateGrad` nodes wait, in this backward pass, for the work queued on the current stream.

    A leaf's node runs on the stream on which it was created, and DDP creates them on a side stream under Lightning. The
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
    """In this block, record `set_materialize_grads(False)` for `takes_none`, since torch cannot read it back.

    It is recorded only if `counts` is true for the source file of the custom function's `backward`.
    """
    usual = vars(torch._C._FunctionBase)["materialize_grads"]

    def put(context: Any, value: bool) -> None:
        usual.__set__(context, value)
        code = getattr(context._forward_cls.backward, "__code__", None)
        vars(context)[_TAKES_NONE] = not value and code is not None and counts(code.co_filename)

    return replaced(torch.autograd.function.BackwardCFunction, "materialize_grads", property(None, put))


def takes_none(node: Any) -> bool:
    """Whether `noting_none_gradients` saw this node's custom function ask for None in the place of zero gradients."""
    return getattr(node, _TAKES_NONE, False)


def has_hooks(leaf: Any) -> bool:
    """Whether a leaf has gradient hooks. Pre-hooks on its node count only inside `counting_node_hooks`."""
    return bool(leaf._backward_hooks or leaf._post_accumulate_grad_hooks) or id(leaf) in _with_node_hooks


def has_node_hooks(accumulator: Any) -> bool:
    """Whether a leaf's node has pre-hooks from other code. They can be reached only through a new hook's handle."""
    with accumulator.register_prehook(lambda _: None) as handle:
        return any(getattr(each, "__module__", None) != __name__ for each in handle.hooks_dict_ref().values())


@contextmanager
def counting_node_hooks(nodes: Iterable[Any]) -> Iterator[None]:
    """In this block, `has_hooks` counts the pre-hooks of `nodes` whose leaves already have a `.grad` to add to."""
    leaves = ((each, leaf) for each in nodes if (leaf := getattr(each, "variable", None)) is not None)
    hooked = {id(leaf) for each, leaf in leaves if leaf.grad is not None and has_node_hooks(each)} - _with_node_hooks
    _with_node_hooks.update(hooked)
    try:
        yield
    finally:
        _with_node_hooks.difference_update(hooked)


def accumulates_everywhere() -> bool:
    """Whether this backward pass fills every leaf's `.grad`, unlike `autograd.grad` and `backward(inputs=...)`."""
    return torch.autograd._is_checkpoint_valid()


def will_run(node: Any) -> bool:
    """Whether the current backward pass will execute `node`."""
    return torch._C._will_engine_execute_node(node)


def roots() -> list[torch.Tensor]:
    """Return the tensors that `backward` was called on. On a GPU, that call is waiting in another thread."""
    code = torch.autograd.graph._engine_run_backward.__code__
    for top in (sys._getframe(), *sys._current_frames().values()):
        if calls := [frame for frame, _ in traceback.walk_stack(top) if frame.f_code is code]:
            return [x for each in calls for x in each.f_locals["t_outputs"] if isinstance(x, torch.Tensor)]
    return []


def keeps_graph() -> bool:
    """Whether the current backward pass has `retain_graph=True`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()
