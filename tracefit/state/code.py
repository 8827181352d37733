"""Classifying Python code by its author (the user, a library, torch), and finding the names that its bytecode uses."""

import dis
import functools
import itertools
import os
import re
import site
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from types import CodeType

import torch

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_LOAD_GLOBAL = dis.opmap["LOAD_GLOBAL"]
_NAMED_OPS = frozenset(op for name, op in dis.opmap.items() if name.endswith("_GLOBAL") or name == "IMPORT_NAME")
_WRITES = frozenset(op for name, op in dis.opmap.items() if re.fullmatch(r"(STORE|DELETE)_(?!FAST).*", name))
_ON_ALL_KEYS = frozenset(
    (
        *(
            "GET_ITER",
            "CONTAINS_OP",
            "DICT_MERGE",
            "DICT_UPDATE",
            "get",
            "items",
            "keys",
            "values",
            "copy",
            "len",
            "itemgetter",
        ),
        *("dict", "list", "sorted", "min", "max", "sum", "any", "all", "reduce", "map"),
    )
)
_CHANGES = frozenset(
    (
        *("add", "append", "appendleft", "clear", "discard", "extend", "insert", "pop", "popleft", "remove"),
        *("rotate", "setattr", "setdefault", "update"),
    )
)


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
    """Whether the Python module of this name is the user's own code. One that is not imported counts as such."""
    if name.partition(".")[0] in sys.stdlib_module_names:
        return False
    path = getattr(sys.modules.get(name), "__file__", None)
    return is_users_file(path) if path else name == "__main__" or name not in sys.modules


class Author(Enum):
    """Who a piece of code belongs to, which decides how closely the guards follow it."""

    USER = "scripts, notebooks and checkouts"
    LIBRARY = "any other installed package"
    LAYER = "torch's own modules, whose functions users patch as they do a library's"
    FRAMEWORK = "the rest of torch, and what it and tracefit capture with"
    PYTHON = "the standard library"

    __hash__ = object.__hash__


_LAYERS = _folders(os.path.dirname(torch.nn.modules.__file__))
_MACHINERY = ("torch", "tracefit", "thunder", "sympy", "mpmath", "triton")


@functools.cache
def author_of(path: str) -> Author:
    """The author of the source file at `path`, which is a code object's `co_filename`."""
    if path.startswith(_LAYERS) and path != torch.nn.modules.module.__file__:
        return Author.LAYER
    if path.startswith(_FRAMEWORK) or any(f"-packages{os.sep}{name}{os.sep}" in path for name in _MACHINERY):
        return Author.FRAMEWORK
    if path == "<string>" or not is_users_file(path):  # Python writes a dataclass's methods so.
        return Author.LIBRARY if path == "<string>" or "-packages" in path else Author.PYTHON
    return Author.USER


def author_of_module(name: str) -> Author:
    """The author of the Python module of this name. All of torch counts as `FRAMEWORK`, never as `LAYER`."""
    if (package := name.partition(".")[0]) in _MACHINERY or package in sys.stdlib_module_names:
        return Author.FRAMEWORK if package in _MACHINERY else Author.PYTHON
    return Author.USER if is_users_module(name) else Author.LIBRARY


@dataclass(frozen=True)
class Mentions:
    """What a piece of code, with the functions inside it, refers to by name."""

    globals: tuple[str, ...]
    mentioned: tuple[str, ...]  # Globals, attributes and imports alike.
    imports: tuple[str, ...]
    strings: tuple[str, ...]  # The constants that could be names of attributes.
    computes_keys: bool  # It may read an item that no constant in its code names.
    may_write: bool  # It may write to an object or a variable that is not its own.

    def modules(self, package: str | None) -> list[str]:
        """The absolute names that the code's import statements could mean, if the code is in `package`.

        It is not worth finding out whether an import is relative, so each name is tried under every enclosing package.
        """
        outer = (package or "").split(".")
        packages = [".".join(outer[:count]) for count in range(len(outer) + 1)] if self.imports else []
        return [f"{package}.{name}".strip(".") for package in packages for name in self.imports]


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner(constant)


def _named_ops(code: CodeType) -> Iterator[tuple[str, str]]:
    """Each op on a global or a module, with its name. `dis.get_instructions` takes ten times as long."""
    high = 0
    for op, low in zip(code.co_code[::2], code.co_code[1::2], strict=True):
        if op in _NAMED_OPS:
            yield dis.opname[op], code.co_names[(high | low) >> (op == _LOAD_GLOBAL)]  # Its lowest bit is a flag.
        high = (high | low) << 8 if op == dis.EXTENDED_ARG else 0


def _computes_keys(code: CodeType) -> bool:
    ops = [dis.opname[op] for op in code.co_code[::2] if op]  # Without the inline caches.
    pairs = (before for before, op in itertools.pairwise(ops) if op == "BINARY_SUBSCR")
    return not (_ON_ALL_KEYS.isdisjoint((*ops, *code.co_names)) and all(each == "LOAD_CONST" for each in pairs))


@functools.lru_cache(maxsize=1 << 16)
def names_in(code: CodeType) -> Mentions:
    """The names that a code object and the functions inside it refer to, read from their bytecode and cached."""
    codes = list(_with_inner(code))
    ops = dict.fromkeys(op for each in codes for op in _named_ops(each))
    return Mentions(
        tuple(name for op, name in ops if op != "IMPORT_NAME"),
        tuple(name for each in codes for name in each.co_names),
        tuple(name for op, name in ops if op == "IMPORT_NAME"),
        tuple(x for each in codes for x in each.co_consts if isinstance(x, str) and x.isidentifier()),
        any(map(_computes_keys, codes)),
        any(not (_WRITES.isdisjoint(x.co_code[::2]) and _CHANGES.isdisjoint(x.co_names)) for x in codes),
    )
