"""Computing a recorded meta tensor's value on the CPU, by running only the steps that it depends on."""

from collections.abc import Callable, Iterable

import torch

from tracefit.compat import private
from tracefit.compat.functional import without_callers_hooks
from tracefit.compat.private import tree_leaves, tree_map_only
from tracefit.errors import TracefitError
from tracefit.materialize.log import LoggedCall, Memory, View, is_stale, view_of

Storages = dict[Memory, torch.UntypedStorage]


class Replay:
    """Computes the values of recorded meta tensors.

    It remembers the generator's state after each random op, so that the random ops before a tensor's own run only once.
    """

    def __init__(self) -> None:
        self._starts: dict[LoggedCall, torch.Tensor] = {}
        self._ends: dict[LoggedCall, torch.Tensor] = {}
        self._overrides: dict[Memory, LoggedCall] = {}

    def reseed(self, tensors: Iterable[torch.Tensor], seed: int) -> None:
        """Replay as if `torch.manual_seed(seed)` had come before the first random op that leads to these tensors."""
        random_ops = (step.random_op for tensor in tensors for step in self.steps_for(tensor) or () if step.random_op)
        if firsts := [random_op.first for random_op in random_ops if random_op.is_default]:
            self._starts[min(firsts, key=lambda step: step.time)] = torch.Generator().manual_seed(seed).get_state()

    def override(self, tensor: torch.Tensor, load: Callable[[], torch.Tensor]) -> None:
        """Use `load()` as the final value of `tensor`, when replaying what was computed from that value."""
        view = view_of(tensor)
        time = view.memory.writes[-1].time + 0.5 if view.memory.writes else -1
        self._overrides[view.memory] = LoggedCall(load, (), {}, [view], [], [view.memory], time=time)

    def steps_for(self, tensor: torch.Tensor) -> list[LoggedCall] | None:
        """The steps that compute the tensor, in order, or None if not all of them were recorded."""
        return None if is_stale(tensor) else self._history([view_of(tensor).memory], None)

    def value_of(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor's value on the CPU. The default generator is left as it was."""
        view = view_of(tensor)
        steps = self._history([view.memory], None)
        if steps is None:
            raise TracefitError(
                "The value of a meta tensor that was made outside meta_init() is needed. "
                "Build the whole model inside meta_init(), and without torch.device('meta')."
            )
        with without_callers_hooks(), private.without_torch_function(), torch.no_grad(), torch.random.fork_rng([]):
            return _real(view, self._run(steps, view.memory))

    def state_after(self, step: LoggedCall) -> torch.Tensor:
        """The state of the generator after the random op `step`, for which earlier ops are replayed as needed."""
        waiting: list[LoggedCall] = []
        earlier: LoggedCall | None = step
        while earlier is not None and earlier not in self._ends:
            waiting.append(earlier)
            earlier = earlier.random_op.after if earlier.random_op else None
        with torch.no_grad(), torch.random.fork_rng([]):
            for each in reversed(waiting):
                self._run([*(self._history(each.reads, each) or ()), each], None)
        return self._ends[step]

    def _history(self, memories: Iterable[Memory], before: LoggedCall | None) -> list[LoggedCall] | None:
        """The steps, in order, that give `memories` the contents they had at `before`."""
        steps: set[LoggedCall] = set()
        pending = [(memory, before) for memory in memories]
        while pending:
            memory, reader = pending.pop()
            override = self._overrides.get(memory)
            for step in reversed(memory.writes if override is None else [*memory.writes, override]):
                if reader is not None and step.time >= reader.time:
                    continue
                if step not in steps:
                    steps.add(step)
                    pending += ((read, step) for read in step.reads)
                if memory in step.replaces:
                    break
            else:
                return None
        return sorted(steps, key=lambda step: step.time)

    def _run(self, steps: list[LoggedCall], wanted: Memory | None) -> Storages:
        for step in steps:  # First, so that the random ops in between run while nothing else is allocated.
            if step.random_op and step not in self._starts:
                self._starts[step] = (
                    self.state_after(step.random_op.after) if step.random_op.after else step.random_op.state
                )
        last_use = {view.memory: step for step in steps for view in _views(step)}
        storages: Storages = {}
        for step in steps:
            if step.random_op:
                torch.set_rng_state(self._starts[step])
            _execute(step, storages)
            if step.random_op:
                self._ends[step] = torch.get_rng_state()
            for view in _views(step):
                if last_use[view.memory] is step and view.memory is not wanted:
                    storages.pop(view.memory, None)
        return storages


def _views(step: LoggedCall) -> list[View]:
    return [leaf for leaf in tree_leaves((step.args, step.kwargs, step.results)) if isinstance(leaf, View)]


def _execute(step: LoggedCall, storages: Storages) -> None:
    args, kwargs = tree_map_only(View, lambda view: _real(view, storages), (step.args, step.kwargs))
    results = tree_leaves(step.function(*args, **kwargs))
    for view, result in zip(step.results, results, strict=False):
        if view is None:
            continue
        if (result.stride(), result.storage_offset(), result.dtype) == (view.stride, view.offset, view.dtype):
            storages[view.memory] = result.untyped_storage()
        else:
            _real(view, storages).copy_(result)


def _real(view: View, storages: Storages) -> torch.Tensor:
    if view.memory not in storages:
        storages[view.memory] = torch.UntypedStorage(view.memory.nbytes)
    tensor = torch.empty(0, dtype=view.dtype, device="cpu")
    tensor.set_(storages[view.memory], view.offset, view.shape, view.stride)
    tensor = tensor.conj() if view.is_conj else tensor
    return private.neg_view(tensor) if view.is_neg else tensor
