"""Works around the slowness of Thunder's `BoundSymbol`, which flattens its arguments with general pytrees.

It does so eight times for each printed line, which would take a third of the compile time.
"""

import functools
from typing import Any

from thunder.core import codeutils
from thunder.core.proxies import Proxy
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import get_tracectx

from tracefit.trees import leaves_in, map_leaves

_FIELDS = ("sym", "args", "kwargs", "output", "source_filename", "source_positions", "_call_ctx")
proxies_in, map_proxies = functools.partial(leaves_in, Proxy), functools.partial(map_leaves, Proxy)


def _is_plain(tree: Any) -> bool:
    if type(tree) in (tuple, list):
        return all(map(_is_plain, tree))
    return tree is None or type(tree) in (int, bool, float, str) or isinstance(tree, Proxy)


class Bound(BoundSymbol):
    """A `BoundSymbol` that collects its proxies once, when it is built, and prints plain arguments without pytrees."""

    flat_proxy_args: Any = None  # These hide Thunder's properties.
    flat_proxy_outs: Any = None

    def __post_init__(self) -> None:
        self.args: tuple[Any, ...] = tuple(self.args)
        self.flat_proxy_args = *proxies_in(self.args), *proxies_in(self.kwargs)
        self.flat_proxy_outs = tuple(proxies_in(self.output))

    def from_bsym(self, **changes: Any) -> "Bound":
        return Bound(**{name: getattr(self, name) for name in _FIELDS} | {"tags": self.tags.copy()} | changes)

    @property
    def _out_printables(self) -> Any:
        return self.output

    @property
    def _arg_printables(self) -> tuple[Any, ...]:
        return tuple(map(self._printable, self.args))

    @property
    def _kwarg_printables(self) -> dict[str, Any]:
        return {name: self._printable(value) for name, value in self.kwargs.items()}

    def _printable(self, value: Any) -> Any:
        if _is_plain(value):
            return value
        return codeutils.to_printable(get_tracectx(), value, import_ctx=self._import_ctx, object_ctx=self._object_ctx)
