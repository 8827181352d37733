"""Questions to which a stand-in would give another answer than the real thing: answered as in eager, or refused."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from tracefit.capture.inputs import StandIn
from tracefit.compat.functional import replaced
from tracefit.errors import TracefitError
from tracefit.state.code import is_model_file, is_users_file


def _asked_from(accepts: Callable[[str], bool]) -> bool:
    return accepts(sys._getframe(2).f_code.co_filename)


def _posing_as(number: type) -> Callable[[Any, str], Any]:
    """`isinstance` falls back on `__class__`."""

    def get(value: Any, name: str) -> Any:
        return number if name == "__class__" and _asked_from(is_model_file) else object.__getattribute__(value, name)

    return get


def _as_text(size: torch.SymInt, spec: str = "") -> str:
    """Text may be a key, so it fixes the size. Libraries only put sizes into messages."""
    return format(int(size), spec) if size.node.hint is not None and _asked_from(is_users_file) else repr(size)


@contextlib.contextmanager
def eager_answers(stand_ins: Sequence[StandIn]) -> Iterator[None]:
    paths = {id(each.visible): each.path for each in stand_ins}
    grad = vars(torch._C.TensorBase)["grad"]

    def get_grad(tensor: torch.Tensor) -> Any:
        if id(tensor) in paths and _asked_from(is_model_file):
            raise TracefitError(f"It reads {paths[id(tensor)]}.grad. Read that outside, and pass it as an argument.")
        return grad.__get__(tensor)

    changes: list[tuple[Any, str, Any]] = [
        (torch.SymInt, "__getattribute__", _posing_as(int)),
        (torch.SymFloat, "__getattribute__", _posing_as(float)),
        (torch.SymInt, "__str__", _as_text),
        (torch.SymInt, "__format__", _as_text),
        (torch.distributions.Distribution, "_validate_args", False),  # It would branch on every value.
    ]
    changes += [(type(each.visible), "grad", property(get_grad, grad.__set__)) for each in stand_ins[:1]]
    with contextlib.ExitStack() as stack:
        for change in changes:
            stack.enter_context(replaced(*change))
        yield
