"""Computing a recorded meta tensor's value on the CPU, by running only the steps that it depends on."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tracefit.compat.functional import without_callers_hooks
from tracefit.errors import TracefitError
from tracefit.materialize.log import Memory, Step, View, is_stale, view_of

Storages = dict[Memory, torch.UntypedStorage]


def is_recorded(tensor: torch.Tensor) -> bool:
    return not is_stale(tensor) and _history([view_of(tensor).memory], None) is not None


def value_of(tensor: torch.Tensor) -> torch.Tensor:
    view = view_of(tensor)
    steps = _history([view.memory], None)
    if steps is None:
        raise TracefitError(
            "The value of a meta tensor that was made outside meta_init() is needed. "
            "Build the whole model inside meta_init(), and without torch.device('meta')."
        )
    with without_callers_hooks(), torch._C.DisableTorchFunction(), torch.no_grad(), torch.random.fork_rng(devices=[]):
        return _real(view, _run(steps, view.memory))


def _history(memories: Iterable[Memory], before: Step | None) -> list[Step] | None:
    """The steps, in order, that give `memories` the contents they had at `before`. None if some were not recorded."""
    steps: dict[int, Step] = {}
    pending = [(memory, before) for memory in memories]
    while pending:
        memory, reader = pending.pop()
        for step in reversed(memory.writes):
            if reader is not None and step.time >= reader.time:
                continue
            if step.time not in steps:
                steps[step.time] = step
                pending += ((read, step) for read in step.reads)
            if memory in step.replaces:
                break
        else:
            return None
    return [steps[time] for time in sorted(steps)]


def _run(steps: list[Step], wanted: Memory | None) -> Storages:
    for step in steps:  # First, so that the draws in between are made while nothing else is allocated.
        _locate_draw(step)
    last_use = {view.memory: step for step in steps for view in _views(step)}
    storages: Storages = {}
    for step in steps:
        _execute(step, storages)
        for view in _views(step):
            if last_use[view.memory] is step and view.memory is not wanted:
                storages.pop(view.memory, None)
    return storages


def _views(step: Step) -> list[View]:
    return [leaf for leaf in tree_leaves((step.args, step.kwargs, step.results)) if isinstance(leaf, View)]


def _execute(step: Step, storages: Storages) -> None:
    args, kwargs = tree_map_only(View, lambda view: _real(view, storages), (step.args, step.kwargs))
    if step.draw is not None:
        assert step.draw.state is not None
        torch.set_rng_state(step.draw.state)
    results = tree_leaves(step.function(*args, **kwargs))
    for view, result in zip(step.results, results, strict=False):
        if view is None:
            continue
        if (result.stride(), result.storage_offset(), result.dtype) == (view.stride, view.offset, view.dtype):
            storages[view.memory] = result.untyped_storage()
        else:
            _real(view, storages).copy_(result)


def _locate_draw(step: Step) -> None:
    """Find the generator's state before `step`, by making the draws that lead up to it."""
    waiting: list[Any] = []
    while step.draw is not None and step.draw.state is None and step.draw.after is not None:
        waiting.append(step.draw)
        step = step.draw.after
    for draw in reversed(waiting):
        _run([*(_history(draw.after.reads, draw.after) or ()), draw.after], None)
        draw.state = torch.get_rng_state()


def _real(view: View, storages: Storages) -> torch.Tensor:
    if view.memory not in storages:
        storages[view.memory] = torch.UntypedStorage(view.memory.nbytes)
    tensor = torch.empty(0, dtype=view.dtype, device="cpu")
    return tensor.set_(storages[view.memory], view.offset, view.shape, view.stride)
