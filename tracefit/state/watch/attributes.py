"""Which module attributes a forward reads and writes. Modules have no hook for that, so it patches their class.

Only what it reads needs a guard, so a step counter or a trainer that hangs on the model costs no compile.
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
    def __init__(self, always_read: Iterable[str]) -> None:
        self.read = set(always_read)
        self.written: dict[tuple[int, str], nn.Module] = {}
        self.on_read: Callable[[nn.Module, str, FrameType], None] | None = None
        self._is_paused = False

    def paused(self) -> contextlib.AbstractContextManager[None]:
        return replaced(self, "_is_paused", True)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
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
    """`Module`'s own methods open its `__dict__` only to reach its registries, apart from the one that lists it."""
    module = frame.f_globals.get("__name__", "")
    return module.startswith("tracefit.state.") or (
        module == nn.Module.__module__ and frame.f_code.co_name != "__dir__"
    )
