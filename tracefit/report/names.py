"""Folding the names of repeated blocks into one."""

import itertools
import re
from collections.abc import Hashable, Iterable
from typing import TypeVar

K = TypeVar("K", bound=Hashable)
_NUMBER = re.compile(r"(?<![^.])(0|[1-9][0-9]*)(?![^.])")


def alike(named: Iterable[tuple[str, K]]) -> list[tuple[list[str], K]]:
    """Groups of names that have the same key, and differ only in their first number."""
    groups: dict[Hashable, tuple[list[str], K]] = {}
    for name, key in named:
        groups.setdefault((tuple(_NUMBER.split(name, maxsplit=1)[::2]), key), ([], key))[0].append(name)
    return list(groups.values())


def folded(names: list[str]) -> str:
    """One name for a group of names from `alike`, such as `layers.[0-2,5].mlp`."""
    if len(names) == 1:
        return names[0]
    parts = [_NUMBER.split(name, maxsplit=1) for name in names]
    numbers = sorted(int(each[1]) for each in parts)
    runs = ([number for _, number in run] for _, run in itertools.groupby(enumerate(numbers), lambda x: x[1] - x[0]))
    ranges = (str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)
    return f"{parts[0][0]}[{','.join(ranges)}]{parts[0][2]}"
