"""Making `type(x)` return for a capture's fake tensors what it returns in eager mode.

No class can overload `type`, so a Python module gets a replacement for it in its globals.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from types import GenericAlias
from typing import Any

from tracefit.patching import swapped

_override = threading.local()


class _LikeType(type):
    """The metaclass that makes calls, comparisons and instance checks of `EagerType` act like those of `type`."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls is not EagerType:  # A metaclass that the model has derived from it.
            return super().__call__(*args, **kwargs)
        if len(args) != 1 or kwargs:
            caller = sys._getframe(1).f_globals.get("__name__")
            return type(*args[:2], *({"__module__": caller, **each} for each in args[2:]), **kwargs)
        found = getattr(_override, "class_of", type)(args[0])
        return EagerType if found is type else found

    def __eq__(cls, other: object) -> bool:
        return cls is other or (cls is EagerType and other is type)

    def __hash__(cls) -> int:
        return hash(type) if cls is EagerType else id(cls)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, type) if cls is EagerType else super().__instancecheck__(value)

    def __subclasscheck__(cls, other: Any) -> bool:
        return issubclass(other, type) if cls is EagerType else super().__subclasscheck__(other)


class EagerType(type, metaclass=_LikeType):
    """A replacement for the builtin `type`, whose result for one argument `overriding_type` sets."""

    def __class_getitem__(cls, item: Any) -> GenericAlias:
        return GenericAlias(type, item)


EagerType.__name__ = EagerType.__qualname__ = "type"


@contextlib.contextmanager
def overriding_type(class_of: Callable[[Any], type]) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Make `EagerType(x)` return `class_of(x)` in this thread during the block.

    It yields a function that installs `EagerType` as `type` in a module's globals for the rest of the block, unless
    they define that name.
    """
    with contextlib.ExitStack() as stack:

        def lend(namespace: dict[str, Any]) -> None:
            if "type" not in namespace:
                put = functools.partial(namespace.__setitem__, "type", EagerType)
                stack.enter_context(swapped(put, functools.partial(namespace.__delitem__, "type")))

        before, _override.class_of = getattr(_override, "class_of", type), class_of
        stack.callback(setattr, _override, "class_of", before)
        yield lend
