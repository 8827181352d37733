"""Fast traversal of an op's arguments, which nest only in tuples, lists and dicts. pytree is many times slower."""

from collections.abc import Callable
from typing import Any

_CONTAINERS = tuple, list, dict


def leaves_in(kind: Any, tree: Any) -> list[Any]:
    """Return the leaves of `tree` that are instances of `kind`, depth first. Dict keys are not leaves."""
    if not isinstance(tree, _CONTAINERS):
        return [tree] if isinstance(tree, kind) else []
    found = []
    for item in tree.values() if isinstance(tree, dict) else tree:
        if isinstance(item, _CONTAINERS):
            found += leaves_in(kind, item)
        elif isinstance(item, kind):
            found.append(item)
    return found


def map_leaves(kind: Any, function: Callable[[Any], Any], tree: Any) -> Any:
    """Rebuild `tree` from plain tuples, lists and dicts, with `function` applied to each leaf of the type `kind`."""
    if not isinstance(tree, _CONTAINERS):
        return function(tree) if isinstance(tree, kind) else tree
    if isinstance(tree, dict):
        return {key: map_leaves(kind, function, item) for key, item in tree.items()}
    return (list if isinstance(tree, list) else tuple)([map_leaves(kind, function, item) for item in tree])
