"""The arguments and results of an opaque call, as pickles in which tensors and sizes are references.

Like an epilogue's, they are made and read here, and never leave memory.
"""

import dis
import io
import pickle
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum
from types import CellType, CodeType, FunctionType
from typing import Any

import torch

from tracefit.capture.epilogue import BY_REFERENCE, Referring, Unpacker
from tracefit.compat import functional
from tracefit.compat.symbolic import Symbolic
from tracefit.state.kinds import has_attributes, has_dict, slots_of
from tracefit.state.stores import Elements, Fields, Items, Store


class Slot(Enum):
    """What a reference in an opaque call's pickle refers to."""

    TENSOR = "one of the op's tensors"
    NUMBER = "one of its numbers"
    HOLDER = "an object among the arguments, which the call may change"
    CONSTANT = "the same object in every call"


@dataclass(frozen=True)
class Packed:
    """A pickle with its references, which can be loaded around other tensors and numbers."""

    data: bytes
    references: tuple[tuple[Slot, Any], ...]

    def opened(self, tensors: Sequence[Any], numbers: Sequence[Any], holders: Sequence[Any] = ()) -> Unpacker:
        """An unpickler that resolves the references to these tensors, numbers and holders."""
        tables = {Slot.TENSOR: tensors, Slot.NUMBER: numbers, Slot.HOLDER: holders}
        values = [value if slot is Slot.CONSTANT else tables[slot][value] for slot, value in self.references]
        return Unpacker(io.BytesIO(self.data), values)

    def key(self) -> tuple[Any, ...]:
        """A key that is equal for two pickles that differ only in their tensors and numbers."""
        constants = (getattr(x, "__code__", x) for slot, x in self.references if slot is Slot.CONSTANT)
        return self.data, *(x if isinstance(x, torch.dtype | torch.device) else id(x) for x in constants)


class _Packer(Referring):
    """The base of the picklers for opaque calls, which collects the `tensors` and `numbers` that they refer to.

    Objects for which `is_kept` is true stay the same objects, as do modules, classes and plain functions. All else is
    copied, closures too.
    """

    def __init__(self, is_kept: Callable[[Any], bool]) -> None:
        super().__init__()
        self.tensors: list[Any] = []
        self.numbers: list[Any] = []
        self._is_kept = is_kept

    def packed(self) -> Packed:
        """Finish pickling, and return the pickle with its references."""
        self.clear_memo()
        return Packed(self.file.getvalue(), tuple(self.references))

    def _added(self, slot: Slot, value: Any) -> tuple[Slot, int]:
        table = self.tensors if slot is Slot.TENSOR else self.numbers
        table.append(value)
        return slot, len(table) - 1

    def _constant(self, value: Any) -> tuple[Slot, Any] | None:
        is_closure = type(value) is FunctionType and value.__closure__ and not hasattr(value, "__wrapped__")
        is_shared = isinstance(value, (*BY_REFERENCE, CodeType, torch.nn.Module)) and not is_closure
        return (Slot.CONSTANT, value) if is_shared or self._is_kept(value) else None

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not FunctionType:
            return super().reducer_override(value)
        code = value.__code__
        if any(op.opname == "STORE_DEREF" and op.argval in code.co_freevars for op in dis.get_instructions(code)):
            raise pickle.PicklingError(f"{value.__name__} assigns to a variable outside it")
        with_globals = FunctionType(_closure.__code__, value.__globals__)  # As a dict, its globals would be copied.
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return _closure, (code, with_globals, value.__defaults__, value.__kwdefaults__, cells)


def _closure(
    code: CodeType, with_globals: FunctionType, defaults: Any, keywords: Any, cells: Iterable[Any]
) -> FunctionType:
    function = FunctionType(code, with_globals.__globals__, None, defaults, tuple(map(CellType, cells)))
    function.__kwdefaults__ = keywords
    return function


class CallPacker(_Packer):
    """Pickles what a capture passes to a call. `holders` collects the copied objects for which `can_change` is true."""

    def __init__(self, is_kept: Callable[[Any], bool], can_change: Callable[[Any], bool]) -> None:
        super().__init__(is_kept)
        self.holders: dict[int, Any] = {}
        self._can_change, self._indices = can_change, dict[int, tuple[Slot, int]]()

    def index_of(self, tensor: torch.Tensor) -> int:
        """The tensor's index among the op's inputs, to which it is added if it is new."""
        if id(tensor) not in self._indices:
            self._indices[id(tensor)] = self._added(Slot.TENSOR, tensor)
        return self._indices[id(tensor)][1]

    def reference_to(self, value: Any) -> tuple[Slot, Any] | None:
        if functional.is_wrapped(value):
            return Slot.TENSOR, self.index_of(value)
        if issubclass(type(value), Symbolic):
            return self._added(Slot.NUMBER, value)
        if (constant := self._constant(value)) is None and self._can_change(value):
            self.holders[id(value)] = value
        return constant


class OutcomePacker(_Packer):
    """Pickles what a real call returns and stores. Each mention of a tensor or an int is a result of its own."""

    def __init__(self, is_kept: Callable[[Any], bool], holders: Sequence[Any]) -> None:
        super().__init__(is_kept)
        self._holders = {id(each): at for at, each in enumerate(holders)}

    def reference_to(self, value: Any) -> tuple[Slot, Any] | None:
        if isinstance(value, torch.Tensor) or type(value) is int:
            return self._added(Slot.NUMBER if type(value) is int else Slot.TENSOR, value)
        return (Slot.HOLDER, self._holders[id(value)]) if id(value) in self._holders else self._constant(value)


def stores_of(holder: Any) -> list[Store]:
    """The stores through which an object can be mutated: its items or elements, its `__dict__` and its slots."""
    cls = type(holder)
    stores: list[Store] = [Items(holder)] if isinstance(holder, dict) else []
    stores += [Elements(holder)] if isinstance(holder, list | set | deque) else []
    if has_attributes(cls):
        stores += [Items(vars(holder))] if has_dict(cls) else []
        stores += [Fields(holder, slots)] if (slots := slots_of(cls)) else []
    return stores
