"""The conditions on a call's objects, sizes and values under which a capture is right for it."""

import itertools
import operator
from typing import Any

import torch

from tracefit.capture.joint import Capture
from tracefit.state.signature import as_captured, gaps, switches
from tracefit.state.stores import join
from tracefit.state.walk import State

_SHAPE = operator.attrgetter("shape")


class Guard:
    """The conditions for reusing a capture, apart from its snapshot. It holds no tensor of the captured call."""

    def __init__(self, captured: Capture) -> None:
        self.attributes = captured.attributes
        self.switches = switches()
        self._key, self._pinned = [*captured.state.key], captured.pinned
        self._symbols, self._size_guard = captured.symbols, captured.size_guard
        self._values = captured.values
        self._gaps = {at: gaps(captured.state.tensors[at]) for at in captured.strided}
        symbolic = set(captured.symbols.values())
        self._sizes = [
            tuple(None if (index, dim) in symbolic else size for dim, size in enumerate(_sizes(tensor)))
            for index, tensor in enumerate(captured.state.tensors)
        ]
        self._has_nested = any(each.is_nested for each in captured.state.tensors)
        self._read = {x.proxy.name: x.position for x in captured.inputs if x.proxy.name in captured.values.inputs}

    def failure_reason(self, state: State, now: dict[str, Any]) -> str | None:
        """Describe what has changed since the capture, or return None if the trace is right for this call.

        On success it sets `state.derived` to the guard values, which are those of the symbols derived from tensors.
        """
        if now != self.switches:
            return next(name for name in now if now[name] != self.switches[name])
        if state.key != self._key:
            return self._first_difference(state)
        self._key[0] = state.key[0]  # The modules' part. Later walks share it, so it then compares by identity.
        if any(state.objects[at] is not each for at, each in self._pinned.items()):
            return "an object that code which runs eagerly is given"
        actual = [*map(_sizes if self._has_nested else _SHAPE, state.tensors)]
        for at in itertools.compress(itertools.count(), map(operator.ne, actual, self._sizes)):
            if any(size not in (None, real) for size, real in zip(self._sizes[at], actual[at], strict=True)):
                return f"the size of {state.tensor_paths[at]}"
        for at, strides in self._gaps.items():
            if gaps(state.tensors[at]) != strides:
                return f"the strides of {state.tensor_paths[at]}"
        values: dict[str, Any] = {name: state.tensors[at].size(dim) for name, (at, dim) in self._symbols.items()}
        if not self._size_guard(*values.values()):
            return "a size that the model's code compares or loops over"
        values |= {name: as_captured(state.tensors[at]) for name, at in self._read.items()}
        if isinstance(guard_values := self._values.guard_values(values), str):
            return guard_values
        state.derived = guard_values
        return None

    def is_too_narrow(self, state: State) -> bool:
        """Whether the capture specialized on numbers that the code read, and this call has other sizes or values."""
        if not self._values.fixes_numbers:
            return False
        if state.key != self._key:
            return [*map(_sizes, state.tensors)] != self._sizes
        return self.failure_reason(state, self.switches) is not None

    def _first_difference(self, state: State) -> str:
        for path, new, old in zip(state.store_paths, state.key, self._key, strict=False):
            if new != old:
                key = next(key for key in new | old if new.get(key, ...) != old.get(key, ...))
                return path if isinstance(key, type) else join(path, key)
        return "the model's structure"


def _sizes(tensor: torch.Tensor) -> tuple[int, ...]:
    return () if tensor.is_nested else tensor.shape
