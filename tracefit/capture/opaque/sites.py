"""Choosing the sites of graph breaks: the modules and functions that run eagerly.

A site is the smallest module or function around a line that cannot be traced, or not for all sizes.
"""

import traceback
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

from torch import nn

from tracefit.capture.origins import Line
from tracefit.compat import calls
from tracefit.state.code import Author, author_of

Kind = Callable[[nn.Module], Hashable]
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


class Restart(BaseException):
    """The call must be traced again, with other sites. The model's own `except Exception` must not stop this."""


@dataclass(frozen=True)
class Cause:
    """Why a site runs eagerly: the source line that could not be traced, and the reason."""

    line: Line | None
    reason: str
    error: type | None = None  # None if it can be traced, though only for one size.
    has_effect: bool = False  # It reads or changes the world outside, so it must run exactly once in each call.

    def __str__(self) -> str:
        return f"{f'At {self.line}: ' if self.line else ''}{self.reason}"


def kind_of(module: nn.Module, attributes: Mapping[str, object]) -> Any:
    """A key that is equal for modules that are likely to fail alike.

    One capture for each module would take too long.
    """

    def token(value: object) -> object:
        return value if isinstance(value, bool | str | None) else getattr(value, "__code__", type(value))

    own = {name: value for name, value in attributes.items() if not name.startswith("_")}
    hooks = (token(each) for name in _HOOKS for each in vars(module).get(name, {}).values())
    return type(module), *((name, token(x)) for name, x in own.items()), *hooks, *map(type, module.children())


def has_blocks(module: nn.Module) -> bool:
    """Whether the module contains a `ModuleList` with parameters, such as a stack of transformer blocks.

    As one op, all its weights would be gathered at once, and no block could be recomputed alone.
    """
    return any(
        isinstance(each, nn.ModuleList) and next(each.parameters(), None) is not None for each in module.modules()
    )


@dataclass
class Sites:
    """The sites that are chosen to run eagerly, and those that have been ruled out.

    A site is a kind of module, or a function's code. A module with blocks is a last resort, for a line that fails at
    fixed sizes. `followed` has the writes to Python state that the trace must see.
    """

    chosen: dict[Hashable, Cause] = field(default_factory=dict)
    rejected: dict[Hashable, str] = field(default_factory=dict)
    followed: set[tuple[int, object]] = field(default_factory=set)  # By the id of a store's target, and a key.
    banned: dict[Hashable, str] = field(default_factory=dict)  # Rejected for good, by a run.
    last_rejection: str | None = None
    is_hopeless: bool = False  # The error is the model's own.
    write_retries: int = 0  # The captures that have added to `followed`.

    def copy(self) -> "Sites":
        """A copy for a new capture, in which only the banned sites are still rejected."""
        last = next(reversed(self.banned.values()), None)
        return Sites(dict(self.chosen), dict(self.banned), set(self.followed), dict(self.banned), last)

    def ban(self, site: Hashable, why: str) -> None:
        """Rule out a site for all later captures."""
        self.chosen.pop(site, None)
        self.banned[site] = why

    def choose(self, callers: Iterable[nn.Module | CodeType], cause: Cause, kind: Kind, takes_large: bool) -> bool:
        """Choose the first of `callers` that is not rejected, and return whether there was one.

        `callers` go from the innermost outwards. Unless `takes_large`, the search stops at a module with blocks.
        """
        for each in () if self.is_hopeless else callers:
            site = kind(each) if isinstance(each, nn.Module) else each
            if isinstance(each, nn.Module) and not takes_large and has_blocks(each):
                return False
            if site in self.chosen:  # It was chosen already, so its calls bypass the interception.
                self.reject(site, "")
            if site not in self.rejected:
                self.chosen[site] = cause
                return True
        return False

    def reject(self, site: Hashable, why: str) -> None:
        """Rule out a chosen site for this capture. `why` is kept for the error message, unless it is empty."""
        del self.chosen[site]
        self.rejected[site] = why
        self.last_rejection = why or self.last_rejection


def callers_in(frames: Sequence[FrameType], inner: set[int]) -> Iterator[nn.Module | CodeType]:
    """Yield the modules and functions in `frames` that could be sites, from the innermost outwards.

    `frames` must be in that order, and `inner` has the ids of the submodules.
    """
    for frame in frames:
        code = frame.f_code
        if code is calls.MODULE_CALL and id(module := frame.f_locals.get("self")) in inner:
            yield module  # type: ignore[misc]
        elif author_of(code.co_filename) in (Author.USER, Author.LIBRARY) and _is_named_function(code):
            yield code


def _is_named_function(code: CodeType) -> bool:
    is_called_for_it = code.co_name in ("forward", "backward", "setup_context") or code.co_name.startswith("__")
    return calls.can_intercept(code) and not is_called_for_it


def frames_of(error: BaseException) -> list[FrameType]:
    """The frames of an exception's traceback, from the innermost outwards."""
    return [frame for frame, _ in traceback.walk_tb(error.__traceback__)][::-1]
