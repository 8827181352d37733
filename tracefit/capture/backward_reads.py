"""A guard on the Python state that hooks and custom backward functions read.

In eager mode they read that state during the backward pass. A trace has the values from the end of the forward pass.
"""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Mapping
from operator import is_
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import torch
from torch import nn

from tracefit.errors import TracefitError
from tracefit.state.checks import PLAIN, is_equal
from tracefit.state.kinds import holds_state
from tracefit.state.reads import Reached, ReadGuard
from tracefit.state.stores import Absent
from tracefit.state.walk import State

_CODE = type, BuiltinFunctionType, FunctionType, ModuleType, nn.Module, property, staticmethod, classmethod


class BackwardReads:
    """The Python state that a capture's backward pass read, which must not change between forward and backward.

    Stores that are in `state` are known by their positions, so that each call supplies its own. `written` has the keys
    that the forward pass wrote, each with the id of its store's target.
    """

    def __init__(
        self, reached: Mapping[Reached, Any], state: State, guard: ReadGuard, written: Collection[tuple[int, Any]]
    ) -> None:
        items: dict[tuple[int, Any], None] = {}  # In the dicts of the state, which are nearly all.
        self._others: dict[tuple[int, Any], tuple[int | None, Any]] = {}
        for (kind, identity, keys, is_users), own_target in reached.items():
            at, names = state.position.get(identity), None if keys is None else [*keys]
            if (target := guard.owners.get(identity, own_target) if at is None else state.objects[at]) is None:
                continue  # The call has made it.
            store = kind(target) if names is None else kind(target, names)
            contents = store.read()
            if names is not None:  # Libraries do not replace their own code, or add to it, in the middle of a step.
                names = [x for x in names if is_users or (x in contents and not isinstance(contents[x], _CODE))]
                names = [x for x in names if is_users or (identity, x) not in written]
            if at is not None and type(target) is dict and not (names is None and is_users):
                items |= dict.fromkeys((at, name) for name in (contents if names is None else names))
            elif names is None or names:
                own = (target if at is None else None, *[names] * (names is not None))
                self._others[identity, None if names is None else tuple(names)] = at, kind(*own)
        self._positions, self._names = [at for at, _ in items], [name for _, name in items]
        self._made = [index for index, (at, name) in enumerate(items) if (id(state.objects[at]), name) in written]

    def __bool__(self) -> bool:
        return bool(self._names or self._others)

    def check_for(self, state: State) -> Callable[[], None]:
        """Record the values at the end of a forward pass, and return a function that raises if any has changed.

        Call that function before the backward pass.
        """
        owners = [*map(state.objects.__getitem__, self._positions)]
        others = [
            store if at is None else dataclasses.replace(store, target=state.objects[at])
            for at, store in self._others.values()
        ]
        values, contents = self._values(owners), [each.read() for each in others]
        insides = self._insides(values)

        def check() -> None:
            now = self._values(owners)
            pairs = () if all(map(is_, now, values)) else zip(self._names, now, values, strict=True)
            changed = [name for name, new, old in pairs if not _is_same(new, old)]
            for store, old in zip(others, contents, strict=True):
                if (new := store.read()).keys() == old.keys() and all(map(is_, new.values(), old.values())):
                    continue
                keys = (key for key in new | old if not _is_same(new.get(key, Absent.KEY), old.get(key, Absent.KEY)))
                changed += (key if key != "cell_contents" else "a variable of a closure" for key in keys)
            changed += (name for name, key in self._insides(now).items() if key != insides.get(name))
            if changed:
                what = changed[0] if isinstance(changed[0], str) else f"the item {changed[0]!r} of a container"
                raise TracefitError(
                    f"A hook, a custom backward or a checkpointed module reads {what} in the backward pass, and that "
                    "has changed since the forward pass, whose value the trace has. Set it before the forward pass, or "
                    "after the backward pass. A hook on a parameter, or on a result of the model, may read anything."
                )

        return check

    def _values(self, owners: list[dict[Any, Any]]) -> list[Any]:
        return [*map(dict.get, owners, self._names, itertools.repeat(Absent.KEY))]

    def _insides(self, values: list[Any]) -> dict[Any, Any]:
        """The guard keys of the objects that the forward pass has made, by name. They are new objects in each call."""
        made = ((self._names[index], values[index]) for index in self._made)
        holders = (
            (name, x) for name, x in made if type(x) not in PLAIN and not isinstance(x, torch.Tensor | nn.Module)
        )
        return {name: State({"value": x}, code=False).key for name, x in holders if holds_state(x.__class__)}


def _is_same(one: Any, other: Any) -> bool:
    """Whether two values are equal. Lists compare by their items, since peft puts back an equal list of adapters."""
    return is_equal(tuple(one), tuple(other)) if type(one) is type(other) is list else is_equal(one, other)
