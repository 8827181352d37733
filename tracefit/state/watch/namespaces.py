"""Observing which names code looks up in Python modules, `globals()` and the environment. Python has no such hooks."""

import builtins
import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from types import FrameType, ModuleType
from typing import Any

from tracefit.patching import all_replaced, swapped

# A callback that gets the frame that reads, the namespace, and the name. None stands for all names.
Note = Callable[[FrameType, Any, Any], None]
_set_class = vars(object)["__class__"].__set__


class _Watched(dict[str, Any]):
    """A proxy for a namespace that code holds as a dict. It reports each access, and forwards it to the real dict."""

    def __init__(self, real: dict[str, Any], note: Note) -> None:
        super().__init__(real)
        self._real, self._note = real, note


def _reporting_method(name: str, is_keyed: bool) -> Callable[..., Any]:
    def method(self: _Watched, /, *args: Any, **kwargs: Any) -> Any:
        self._note(sys._getframe(1), self._real, args[0] if is_keyed else None)
        with contextlib.suppress(KeyError):
            getattr(dict, name)(self, *args, **kwargs)
        return getattr(self._real, name)(*args, **kwargs)

    return method


for _name in ("__getitem__", "__contains__", "get", "setdefault", "pop", "__setitem__", "__delitem__"):
    setattr(_Watched, _name, _reporting_method(_name, True))
for _name in ("__iter__", "keys", "values", "items", "copy", "update"):
    setattr(_Watched, _name, _reporting_method(_name, False))


@contextlib.contextmanager
def watching_modules(modules: Iterable[ModuleType], note: Note, is_users_file: Callable[[str], bool]) -> Iterator[None]:
    """During the block, call `note` for each attribute that code reads from one of `modules`.

    It is also called for the keys that the user's code accesses through `globals()` or through such a module's
    `__dict__`.
    """

    def opened(frame: FrameType, namespace: dict[str, Any]) -> dict[str, Any]:
        return _Watched(namespace, note) if is_users_file(frame.f_code.co_filename) else namespace

    @functools.cache
    def watching(cls: Any) -> type:
        def get(module: ModuleType, name: str) -> Any:
            namespace = ModuleType.__getattribute__(module, "__dict__")
            # C++ code asks from threads that run no Python, such as autograd's for a GPU.
            if (frame := sys._getframe().f_back) is not None:
                if name == "__dict__":
                    return opened(frame, namespace)
                note(frame, namespace, name)
            return cls.__getattribute__(module, name)

        return type(cls.__name__, (cls,), {"__getattribute__": get, "__module__": cls.__module__, "__slots__": ()})

    def watched_globals() -> dict[str, Any]:
        return opened(frame := sys._getframe(1), frame.f_globals)

    classes: dict[ModuleType, Any] = {module: type(module) for module in modules}
    try:
        for module, cls in classes.items():
            _set_class(module, watching(cls))
        with all_replaced((builtins, "globals", watched_globals)):
            yield
    finally:
        for module, cls in classes.items():
            _set_class(module, cls)


def watching_environment(note: Note) -> contextlib.AbstractContextManager[None]:
    """A context manager that calls `note` for each read of an environment variable, or of all of them.

    Their class is swapped and not patched. Once a class has been changed 1,000 times, Python 3.13 may keep calling a
    `__getitem__` that has been replaced.
    """
    cls: Any = type(os.environ)

    def one(environment: Any, name: Any) -> Any:
        note(sys._getframe(1), os.environ, os.fsdecode(name))
        return cls.__getitem__(environment, name)

    def every(environment: Any) -> Any:
        note(sys._getframe(1), os.environ, None)
        return cls.__iter__(environment)

    def become(kind: type) -> None:
        for each in (os.environ, os.environb):
            _set_class(each, kind)

    watching = type(cls.__name__, (cls,), {"__getitem__": one, "__iter__": every, "__module__": cls.__module__})
    return swapped(functools.partial(become, watching), functools.partial(become, cls))
