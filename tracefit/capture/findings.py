"""What the attempts at a capture have found out. Later captures of the model start from there."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from tracefit.capture.opaque.sites import Sites
from tracefit.capture.origins import Line


@dataclass
class Findings:
    """With `generalises`, the values that the code would fix become symbols or opaque calls.

    So do the sizes that the lines in `loops` would fix.
    """

    has_symbols: bool = True
    generalises: bool = False
    loops: frozenset[Line | None] = frozenset()
    follows_sizes: bool = False  # Also those that depend on data and have a bound.
    lists_are_lazy: bool = True
    is_compiling: bool = True  # What libraries are told.
    failed_as_compiler: set[Line | None] = field(default_factory=set)
    unseen_calls: dict[CodeType, str] = field(default_factory=dict)  # The native code that each may use unseen.
    sites: Sites = field(default_factory=Sites)

    def copy(self, **changes: Any) -> "Findings":
        return dataclasses.replace(self, sites=self.sites.copy(), failed_as_compiler=set(), **changes)

    def fallbacks(self, is_symbolic: bool) -> Iterator["Findings"]:
        """These, and then ever more cautious ones."""
        yield self.copy()
        if self.generalises:
            yield self.copy(generalises=False)
        if self.has_symbols and is_symbolic:
            yield self.copy(generalises=False, has_symbols=False)
