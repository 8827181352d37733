"""Rebuilding a call's Python results, and its changes to Python state, around each call's real tensors.

Results can be of any class, so they are kept as a pickle in which tensors, symbolic numbers and the objects that
existed before the call are references. The pickle is made and read here, and never leaves memory.
"""

import io
import pickle
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from tracefit.compat import functional
from tracefit.compat.symbolic import Symbolic
from tracefit.errors import TracefitError
from tracefit.state.stores import Contents, Store
from tracefit.state.walk import State

BY_REFERENCE = (type, FunctionType, ModuleType, Enum, torch.Tensor, torch.Generator, torch.dtype, torch.device)


class FoundIn(Enum):
    """Where the epilogue finds the value of a reference in its pickle."""

    OUTPUT = "a result of the trace"
    STATE = "an object that the call could reach"
    CONSTANT = "the same object in every call"


class Referring(pickle.Pickler):
    """A pickler that stores chosen values as references, in `references`, instead of copying them."""

    def __init__(self) -> None:
        self.file = io.BytesIO()
        super().__init__(self.file)
        self.references: list[tuple[Any, Any]] = []

    def reference_to(self, value: Any) -> tuple[Any, Any] | None:
        """The kind and the key of the reference that replaces `value`, or None to pickle it as usual."""
        raise NotImplementedError

    def persistent_id(self, value: Any) -> int | None:
        """Record the reference to `value` and return its index, or return None if `value` is to be pickled."""
        if (reference := self.reference_to(value)) is None:
            return None
        self.references.append(reference)
        return len(self.references) - 1

    def reducer_override(self, value: Any) -> Any:
        """Pickle live weak references and bound methods by their parts, so that those parts can be references."""
        if type(value) is weakref.ref and value() is not None:
            return weakref.ref, (value(),)
        if isinstance(value, MethodType):
            return MethodType, (value.__func__, value.__self__)
        return NotImplemented


class Packer(Referring):
    """Pickles a traced call's result and its writes to Python state, and collects the trace's `outputs` from them.

    `real` maps the id of each fake input to its real tensor. A value for which `is_dropped` is true is returned as
    None.
    """

    def __init__(self, state: State, real: dict[int, torch.Tensor], is_dropped: Callable[[Any], bool]) -> None:
        super().__init__()
        self.outputs: list[Any] = []
        self._output_index: dict[int, int] = {}
        self._state = state
        self._real = real
        self._is_dropped = is_dropped
        self._in_result = False

    def pack(self, result: Any, writes: Sequence[tuple[Store, Contents]]) -> None:
        """Pickle the writes and then the result, which is the order in which `Epilogue` loads them."""
        try:
            self.dump(writes)
            self._in_result = True
            self.dump(result)
        except (TypeError, AttributeError, pickle.PicklingError) as error:
            raise TracefitError(
                f"Its result, or something that it stores, cannot be rebuilt for each call ({error}). "
                "Return tensors in containers or in objects that can be pickled."
            ) from None
        finally:
            self.clear_memo()

    def output(self, value: Any) -> int:
        """Make `value` an output of the trace, if it is not one yet, and return its index."""
        if id(value) not in self._output_index:
            self._output_index[id(value)] = len(self.outputs)
            self.outputs.append(value)
        return self._output_index[id(value)]

    def reference_to(self, value: Any) -> tuple[FoundIn, Any] | None:
        real = self._real.get(id(value))
        if real is not None and not (self._in_result and isinstance(real, DTensor)):
            return FoundIn.STATE, real
        if self._in_result and self._is_dropped(value):
            return FoundIn.CONSTANT, None
        if functional.is_wrapped(value) or isinstance(value, Symbolic):
            if real is None and isinstance(value, torch.nn.Parameter):
                raise TracefitError("It creates a parameter. Call the model once, eagerly, before thunder.jit.")
            return FoundIn.OUTPUT, self.output(value)
        if id(value) in self._state.position:
            return FoundIn.STATE, value
        return (FoundIn.CONSTANT, value) if isinstance(value, BY_REFERENCE) else None

    def epilogue(self) -> "Epilogue":
        """The epilogue for what has been packed. It needs `located_in` before it can be called."""
        return Epilogue(self.file.getvalue(), tuple(self.references))


@dataclass(frozen=True)
class Epilogue:
    """A callable that repeats a call's writes to Python state, and builds its result from a trace's outputs."""

    data: bytes
    references: tuple[tuple[FoundIn, Any], ...]

    def located_in(self, state: State) -> "Epilogue":
        """A copy that refers to the objects of `state` by position, so that a later call supplies its own."""

        def locate(source: FoundIn, value: Any) -> tuple[FoundIn, Any]:
            if source is not FoundIn.STATE:
                return source, value
            return (source, state.position[id(value)]) if id(value) in state.position else (FoundIn.CONSTANT, value)

        return Epilogue(self.data, tuple(locate(*reference) for reference in self.references))

    def __call__(self, outputs: Sequence[Any], state: State) -> Any:
        tables = {FoundIn.OUTPUT: outputs, FoundIn.STATE: state.objects}
        values = [value if source is FoundIn.CONSTANT else tables[source][value] for source, value in self.references]
        unpacker = Unpacker(io.BytesIO(self.data), values)
        for store, changes in unpacker.load():
            store.write(changes)
        return unpacker.load()


class Unpacker(pickle.Unpickler):
    """An unpickler for what `Referring` wrote, which replaces each reference by the item of `values` at its index."""

    def __init__(self, file: io.BytesIO, values: Sequence[Any]) -> None:
        super().__init__(file)
        self._values = values

    def persistent_load(self, index: int) -> Any:
        return self._values[index]
