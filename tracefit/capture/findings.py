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
    """The settings for the next attempt at a capture, which failed attempts adjust.

    With `generalises`, the values on which the code would specialize the trace become symbols or opaque calls. So do
    the sizes on which the source lines in `loops` would specialize it.
    """

    has_symbols: bool = True
    generalises: bool = False
    loops: frozenset[Line | None] = frozenset()
    follows_sizes: bool = False  # Whether guards also compute the data-dependent sizes that have a bound.
    finds_draw: bool = False  # Whether to look for the line that uses Python's or NumPy's generator.
    lists_are_lazy: bool = True
    is_compiling: bool = True  # What `torch.compiler.is_compiling` tells libraries.
    failed_as_compiler: set[Line | None] = field(default_factory=set)
    unseen_calls: dict[CodeType, str] = field(default_factory=dict)  # The native code that each may use unseen.
    sites: Sites = field(default_factory=Sites)

    def copy(self, **changes: Any) -> "Findings":
        """A copy with these fields changed. It has its own `sites`, and an empty `failed_as_compiler`."""
        return dataclasses.replace(self, sites=self.sites.copy(), failed_as_compiler=set(), **changes)

    def fallbacks(self, is_symbolic: bool) -> Iterator["Findings"]:
        """Yield a copy of these findings, and then more cautious ones: with fixed values, and with fixed sizes too."""
        yield self.copy()
        if self.generalises:
            yield self.copy(generalises=False)
        if self.has_symbols and is_symbolic:
            yield self.copy(generalises=False, has_symbols=False)
