"""Which globals, class attributes and modules the user's code may look up by name."""

import functools
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import nn

from tracefit.state.code import is_users_module, names_in
from tracefit.state.stores import Fields, Items, Store

_CALLED_BY_PYTHON = ("__call__", "__getattr__", "__getitem__")
_OPENS_GLOBALS = frozenset({"globals", "eval", "exec"})
Found = list[tuple[Store, str]]


@dataclass
class Namespace:
    """A class or a module's globals, and the names that count in it, whether or not it has them now."""

    owner: type | dict[str, Any] = field(compare=False)
    path: str = field(compare=False)
    names: dict[str, str] = field(default_factory=dict)  # Each with the path of what it was looked up in.
    is_open: bool = False  # Code can hold it in a variable, and so read it by any name that it mentions.
    is_whole: bool = False  # All of its attributes count.

    @property
    def contents(self) -> Mapping[str, Any]:
        """A live mapping of the class's own attributes, or of the module's globals."""
        return vars(self.owner) if isinstance(self.owner, type) else self.owner


@dataclass(frozen=True)
class Narrowing:
    """What a second walk needs to limit itself to the code that ran during a capture.

    `executed` is that code. `wide` and `functions` are the lookups and the functions that a walk through all code
    found.
    """

    executed: frozenset[CodeType]
    wide: "Lookups"
    functions: Sequence[FunctionType]

    @functools.cached_property
    def tried_an_import(self) -> bool:
        """Whether Python's import machinery ran during the capture.

        If not, the import of a module that is missing lies in a branch that was not taken.
        """
        return any(each.co_filename.startswith("<frozen importlib") for each in self.executed)

    def is_idle(self, value: object) -> bool:
        """Whether the value is code that did not run: such a function, a class with only those, or any module."""
        if isinstance(value, type):
            return all(self.is_idle(each) for each in vars(value).values() if type(each) is FunctionType)
        return isinstance(value, ModuleType) or (type(value) is FunctionType and value.__code__ not in self.executed)


class Lookups:
    """The globals, class attributes and imports that the code found by a walk may look up.

    A walk reports each function, class and module that it meets, and gets back the stores to continue with. With a
    `narrowing`, only the functions that ran count. Without `follows_names`, only classes do.
    """

    def __init__(self, narrowing: Narrowing | None = None, *, follows_names: bool = True) -> None:
        self.narrowing, self._follows_names = narrowing, follows_names
        self.namespaces: dict[int, Namespace] = {}
        self.classes: dict[int, type] = {}
        self.code: set[CodeType] = set()
        self.mentioned: set[str] = set()
        self.imports: dict[str, None] = {}
        self.unreferenced: list[FunctionType] = []  # They ran, though no function that ran names them.
        self._met: set[tuple[int, bool]] = set()

    def reads_the_same(self, other: "Lookups") -> bool:
        """Whether both have found the same namespaces, classes, names, imports and unreferenced functions."""
        parts = ("namespaces", "classes", "mentioned", "imports", "unreferenced")
        return all(getattr(self, part) == getattr(other, part) for part in parts)

    def of_function(self, code: CodeType, its_globals: dict[str, Any]) -> Found:
        """Record the globals and imports that a function names, and return the new stores to walk, with their paths."""
        narrowing = self.narrowing
        if narrowing is not None and code not in narrowing.executed:
            return []
        names, namespace = names_in(code), self._namespace(its_globals, "")
        self.code.add(code)
        self.mentioned.update(names.mentioned)
        if narrowing is not None:
            self.mentioned.update(narrowing.wide.mentioned.intersection(names.strings))
        found = self._follow(namespace, names.globals, "")
        if narrowing is not None and not _OPENS_GLOBALS.isdisjoint(names.globals):
            wide = narrowing.wide.namespaces.get(id(its_globals), namespace)
            found += self._follow(namespace, wide.names, "")
        for name in names.modules(its_globals.get("__package__")):
            if name not in sys.modules:
                if narrowing is None or narrowing.tried_an_import:
                    self.imports[name] = None
            elif is_users_module(name):
                self.imports[name] = None
                self.note_module(sys.modules[name])
                if not isinstance(sys.modules[name], ModuleType):  # Any object can stand in for a module.
                    found.append((Items({name: sys.modules[name]}), ""))
        return found

    def of_class(self, cls: type, names: tuple[str, ...] | None) -> Found:
        """Record the attributes of a class and its bases that code may read, and return the new stores to walk.

        `names` are the attributes that code has read from its instances, or None if that is not known.
        """
        if (id(cls), names is None) in self._met:
            return []
        self._met.add((id(cls), names is None))
        found: Found = []
        for base in cls.__mro__:
            if is_users_module(base.__module__):
                self.classes[id(cls)] = cls
                namespace = self._namespace(base, base.__name__)
                namespace.is_open = self._follows_names
                found += self._follow(namespace, (*(names or ()), *_CALLED_BY_PYTHON), base.__name__)
                if names is None and not namespace.is_whole:
                    namespace.is_whole = True
                    found.append((Fields(base, public_names(base)), base.__name__))
            elif issubclass(base, nn.Module):  # Replacing a library module's forward is common enough to watch for.
                found += self._follow(self._namespace(base, base.__name__), ("forward",), base.__name__)
        return found

    def note_module(self, module: object) -> None:
        """If this is one of the user's Python modules, record that code may read it by any name that it mentions."""
        if self._follows_names and isinstance(module, ModuleType) and is_users_module(module.__name__):
            namespace = self._namespace(vars(module), module.__name__)
            namespace.is_open, namespace.path = True, module.__name__

    def late(self) -> Found:
        """The further stores to walk that depend on all the code seen so far, such as attributes of the user's modules.

        The walk asks for them whenever it has run out of stores.
        """
        found: Found = []
        for namespace in self.namespaces.values():
            if namespace.is_open:
                contents = namespace.contents
                names = (name for name, value in contents.items() if self._may_read(name, value))
                found += self._follow(namespace, names, namespace.path)
        if not found and self.narrowing is not None:
            return self._find_unreferenced(self.narrowing)
        return found

    def _find_unreferenced(self, narrowing: Narrowing) -> Found:
        missed = (narrowing.wide.code & narrowing.executed) - self.code
        unreferenced = [
            each for each in narrowing.functions if each.__code__ in missed and each not in self.unreferenced
        ]
        self.unreferenced += unreferenced
        return [(Items({each.__name__: each}), "") for each in unreferenced]

    def _may_read(self, name: str, value: object) -> bool:
        if name in self.mentioned:
            return not name.startswith("__")
        # Code that ran may have computed a name that only the other code spells out.
        if self.narrowing is None or name not in self.narrowing.wide.mentioned:
            return False
        return not (name.startswith("__") or self.narrowing.is_idle(value))

    def _namespace(self, owner: type | dict[str, Any], path: str) -> Namespace:
        if id(owner) not in self.namespaces:
            self.namespaces[id(owner)] = Namespace(owner, path)
        return self.namespaces[id(owner)]

    def _follow(self, namespace: Namespace, names: Iterable[str], path: str) -> Found:
        new = {name: path for name in names if name not in namespace.names}
        namespace.names.update(new)
        store = Fields if isinstance(namespace.owner, type) else Items
        return [(store(namespace.owner, [*new]), path)] if new else []


def public_names(cls: type) -> list[str]:
    """The names of a class's own attributes, apart from dunder names and `abc`'s. A single underscore is included."""
    return [name for name in vars(cls) if not name.startswith(("__", "_abc_"))]
