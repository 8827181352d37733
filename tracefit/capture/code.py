"""Whose code is this, and which names does it use?"""

import dis
import functools
import os
import site
import sys
import sysconfig
from collections.abc import Callable, Iterator
from dataclasses import dataclass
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


@dataclass(frozen=True)
class Names:
    """What a piece of code, with the functions inside it, refers to by name."""

    globals: tuple[str, ...]
    mentioned: tuple[str, ...]  # Globals, attributes and imports alike.
    imports: tuple[str, ...]
    environment: tuple[str, ...]  # What could be environment variables that it reads.

    def modules(self, package: str | None) -> list[str]:
        """What its import statements could mean. Whether one is relative is not worth finding out."""
        outer = (package or "").split(".")
        packages = [".".join(outer[:count]) for count in range(len(outer) + 1)] if self.imports else []
        full = (f"{package}.{name}".strip(".") for package in packages for name in self.imports)
        return [name for name in dict.fromkeys(full) if name in sys.modules and is_users_module(name)]


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    steps = [step for step in _instructions(code) if isinstance(step.argval, str)]

    def named_by(accepts: Callable[[dis.Instruction], bool]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(step.argval for step in steps if accepts(step)))

    mentioned = named_by(lambda step: step.opcode in dis.hasname)
    reads_environment = "environ" in mentioned or "getenv" in mentioned
    return Names(
        named_by(lambda step: step.opname.endswith("_GLOBAL")),
        mentioned,
        named_by(lambda step: step.opname == "IMPORT_NAME"),
        named_by(lambda step: reads_environment and step.opcode in dis.hasconst and step.argval.isidentifier()),
    )
