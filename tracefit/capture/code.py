"""Whose code is this, and which names does it use?"""

import dis
import functools
import os
import site
import sys
import sysconfig
from types import CodeType

import torch

_PACKAGE = os.path.dirname(os.path.dirname(__file__))


def _folders(*paths: str) -> tuple[str, ...]:
    return tuple(os.path.join(path, "") for path in paths)


_INSTALLED = _folders(sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
_FRAMEWORK = _folders(os.path.dirname(torch.__file__), _PACKAGE)


@functools.cache
def is_users_file(path: str) -> bool:
    """True for scripts, notebooks and checkouts; false for the standard library and installed packages."""
    return not path.startswith((*_INSTALLED, *_FRAMEWORK, "<frozen"))


@functools.cache
def is_model_file(path: str) -> bool:
    """True where a source line says something about the model: the user's code, or a library of models."""
    return not path.startswith((*_FRAMEWORK, "<string>")) and (is_users_file(path) or "-packages" in path)


@functools.cache
def is_users_module(name: str) -> bool:
    if name.partition(".")[0] in sys.stdlib_module_names:
        return False
    path = getattr(sys.modules.get(name), "__file__", None)
    return is_users_file(path) if path else name == "__main__" or name not in sys.modules


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The globals, and all the global and attribute names, that `code` and the functions inside it mention."""
    global_names = [step.argval for step in dis.get_instructions(code) if step.opname.endswith("_GLOBAL")]
    all_names = list(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            inner_globals, inner_names = names_in(constant)
            global_names += inner_globals
            all_names += inner_names
    return tuple(dict.fromkeys(global_names)), tuple(dict.fromkeys(all_names))
