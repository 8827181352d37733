"""Observing which module attributes a forward pass reads and writes, by patching `nn.Module`, which has no such hook.

Only the attributes that are read need a guard, so a step counter or a trainer that is attached to the model causes no
recompilation.
"""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

from torch import nn

from tracefit.patching import replaced

ALL_NAMES = "*"  # Among the names that were read: code has seen which attributes a module has.


class AttributeUse:
    """The attributes of `nn.Module`s that code has used while `watching` was active.

    `read` has attribute names, for all modules together. A read of what the code itself has written does not count.
    `written` maps a module's id and an attribute's name to that module. `on_read`, if set, is told of each read.
    """

    def __init__(self, always_read: Iterable[str]) -> None:
        self.read = set(always_read)
        self.written: dict[tuple[int, str], nn.Module] = {}
        self.on_read: Callable[[nn.Module, str, FrameType], None] | None = None
        self._is_paused = False

    def paused(self) -> contextlib.AbstractContextManager[None]:
        """A context manager in which reads are not recorded. Writes still are."""
        return replaced(self, "_is_paused", True)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Patch `nn.Module` for the block, so that the reads and writes of every module are recorded."""
        set_attribute = nn.Module.__setattr__

        def get(module: nn.Module, name: str) -> Any:
            if self._is_paused:
                return object.__getattribute__(module, name)
            if (id(module), name) not in self.written:
                self.read.add(name)
            if self.on_read is not None:
                self.on_read(module, name, sys._getframe(1))
            value = object.__getattribute__(module, name)
            if name == "__dict__" and not _is_bookkeeping(sys._getframe(1)):
                self.read.update(value, [ALL_NAMES])
            return value

        def put(module: nn.Module, name: str, value: Any) -> None:
            set_attribute(module, name, value)
            self.written[id(module), name] = module

        with replaced(nn.Module, "__getattribute__", get), replaced(nn.Module, "__setattr__", put):
            yield


def _is_bookkeeping(frame: FrameType) -> bool:
    """Whether the frame accesses a module's `__dict__` for tracefit's walk or for `nn.Module`'s own use.

    `Module`'s methods open it only to reach the parameters, buffers and children, apart from `__dir__`, which lists it.
    """
    module = frame.f_globals.get("__name__", "")
    return module.startswith("tracefit.state.") or (
        module == nn.Module.__module__ and frame.f_code.co_name != "__dir__"
    )
