"""Patching a library when the program imports it, since importing a trainer takes seconds."""

import functools
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any


class _Finder:
    def __init__(self, name: str, action: Callable[[Any], None]) -> None:
        self._name, self._action, self._is_looking = name, action, False

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name != self._name or self._is_looking:
            return None
        self._is_looking = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_looking = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module
            vars(spec.loader)["exec_module"] = lambda module: (execute(module), self._action(module))
        return spec


def after_import(name: str, action: Callable[[Any], None]) -> None:
    """`action` gets the module, now if it is there."""
    if name in sys.modules:
        action(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, action))


def around(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` takes the function that it replaces, and then that one's arguments."""
    usual = getattr(owner, name)
    setattr(owner, name, functools.wraps(usual)(lambda *args, **kwargs: wrapper(usual, *args, **kwargs)))
