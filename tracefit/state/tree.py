"""The part of a guard's walk that is the same from call to call: modules, their registries and their plain attributes.

It is most of the walk, so it is described once and then only checked. A `Tree` holds no object of the model.
"""

import copyreg
from collections import OrderedDict
from collections.abc import Callable, Collection, Sequence
from operator import is_, itemgetter
from typing import Any, NamedTuple

from thunder.core.module import ThunderModule
from torch import nn

from tracefit.state.code import is_users_module
from tracefit.state.stores import REGISTRIES

_PLAIN = frozenset({type(None), bool, int, float, str})
Getter = Callable[[dict[str, Any]], Sequence[Any]]


class Traversal(NamedTuple):
    """What one traversal of a module tree has found.

    `objects` are the modules and their dicts. `leaves` are the values, by path, with which the rest of the walk
    continues.
    """

    objects: list[Any]
    leaves: dict[str, Any]


class _Node(NamedTuple):
    """The description of one module: its class, the attributes that it must lack, and getters for those that it has."""

    cls: type
    absent: frozenset[str]
    plain: Getter
    tables: Getter  # The registries, and the dicts of hooks that are empty.
    others: Getter | None  # These three are None where there is nothing to get.
    children: Getter | None
    leaf_children: Getter | None  # The children that are None, or met before, or not plain.


def is_plain_module(value: object) -> bool:
    """Whether a `Tree` can describe this value.

    It must be an `nn.Module` with ordinary registries and no slots, and neither a builtin container nor jitted.
    """
    if not isinstance(value, nn.Module) or isinstance(value, dict | list | set | tuple | ThunderModule):
        return False
    has_registries = all(type(vars(value).get(name)) in (dict, OrderedDict) for name in REGISTRIES)
    return has_registries and not copyreg._slotnames(type(value))  # type: ignore[attr-defined]


def _getter(names: Sequence[str]) -> Getter:
    return itemgetter(*names) if len(names) > 1 else (lambda x: (x[names[0]],)) if names else lambda _: ()


class Tree:
    """A description of a model's modules and plain attributes, against which a model can be checked quickly.

    Only the attributes in `names` count. Two models with equal `key`s differ at most in their leaves.
    """

    def __init__(self, root: nn.Module, names: Collection[str]) -> None:
        self.key: dict[str, Any] = {}
        self._nodes: list[_Node] = []
        self._plain: list[Any] = []
        self._tables: list[Any] = []
        self._paths: list[str] = []
        pending, seen = [(root, "self")], {id(root)}
        for module, path in pending:
            children: dict[str, Any] = {}
            for name, child in module._modules.items():
                if id(child) not in seen and is_plain_module(child):
                    seen.add(id(child))
                    children[name] = child
            pending += ((child, f"{path}.{name}") for name, child in children.items())
            self._describe(module, path, names, [*children])
        self._tables = _shapes(self._tables)

        classes = dict.fromkeys(node.cls for node in self._nodes)
        self.users_classes = [x for x in classes if any(is_users_module(base.__module__) for base in x.__mro__)]
        # Replacing a library module's forward is common enough to watch for.
        bases = (base for each in classes if each not in self.users_classes for base in each.__mro__)
        self._bases = [each for each in dict.fromkeys(bases) if issubclass(each, nn.Module)]
        self._paths += (self._note(f"{each.__name__}.forward", each) for each in self._bases)

    def _describe(self, module: nn.Module, path: str, names: Collection[str], children: list[str]) -> None:
        own = {name: vars(module)[name] for name in names if name in vars(module) and name not in REGISTRIES}
        plain = [name for name, value in own.items() if type(value) in _PLAIN]
        empty = [name for name, value in own.items() if type(value) in (dict, OrderedDict) and not value]
        others = [name for name in own if name not in plain and name not in empty]
        leaf_children = [name for name in module._modules if name not in children]
        tables = {name: vars(module)[name] for name in (*REGISTRIES, *empty)}

        self._note(path, (type(module), *children))
        for name in plain:
            self._note(f"{path}.{name}", (type(own[name]), own[name].hex() if type(own[name]) is float else own[name]))
        for name, table in tables.items():
            self._note(f"{path}.{name}", (type(table), *table))
        self._plain += (own[name] for name in plain)
        self._tables += tables.values()
        leaves = *others, *module._parameters, *module._buffers, *leaf_children
        self._paths += [self._note(f"{path}.{name}", None) for name in leaves]
        absent = frozenset(names).difference(vars(module))
        getters = (_getter(each) if each else None for each in (others, children, leaf_children))
        self._nodes.append(_Node(type(module), absent, _getter(plain), _getter([*tables]), *getters))

    def _note(self, path: str, token: Any) -> str:
        while path in self.key:
            path += "'"
        self.key[path] = token
        return path

    def traverse(self, root: nn.Module) -> Traversal | None:
        """Check `root` against the description, and return its objects and leaves.

        It returns None if this is not the tree of `root`, and also if a plain value is equal but no longer the same
        object.
        """
        modules: list[Any] = [root]
        objects: list[Any] = []
        plain: list[Any] = []
        tables: list[Any] = []
        leaves: list[Any] = []
        try:
            for module, node in zip(modules, self._nodes, strict=True):  # The first grows as the loop runs.
                cls, absent, plain_of, tables_of, others_of, children_of, leaf_children_of = node
                if type(module) is not cls or not absent.isdisjoint(own := module.__dict__):
                    return None
                objects.append(own)
                plain += plain_of(own)
                tables += tables_of(own)
                if others_of:
                    leaves += others_of(own)
                if table := own["_parameters"]:
                    leaves += table.values()
                if table := own["_buffers"]:
                    leaves += table.values()
                if children_of:
                    modules += children_of(own["_modules"])
                if leaf_children_of:
                    leaves += leaf_children_of(own["_modules"])
            if not all(map(is_, plain, self._plain)) or _shapes(tables) != self._tables:
                return None
        except (KeyError, AttributeError, TypeError):
            return None
        leaves += [each.__dict__.get("forward") for each in self._bases]
        return Traversal([*modules, *objects, *tables], dict(zip(self._paths, leaves, strict=True)))


def _shapes(tables: list[Any]) -> list[Any]:
    return [*map(type, tables), *map(len, tables), *map(tuple, filter(None, tables))]
