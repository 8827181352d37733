"""Questions to which a stand-in would give another answer than the real thing: answered as in eager, or refused."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from tracefit.compat.functional import all_replaced
from tracefit.errors import Unsupported

FileTest = Callable[[str], bool]


def _asker() -> str:
    return sys._getframe(2).f_code.co_filename


@contextlib.contextmanager
def eager_answers(stand_ins: Sequence[Any], is_model_file: FileTest, is_users_file: FileTest) -> Iterator[None]:
    """Each stand-in has its `visible` tensor and its `path`. Libraries still get the true answers."""
    paths = {id(each.visible): each.path for each in stand_ins}
    grad, version = (vars(torch._C.TensorBase)[name] for name in ("grad", "_version"))

    def posing_as(number: type) -> Callable[[Any, str], Any]:
        """`isinstance` falls back on `__class__`."""
        return lambda x, name: (
            number if name == "__class__" and is_model_file(_asker()) else object.__getattribute__(x, name)
        )

    def as_text(size: torch.SymInt, spec: str = "") -> str:
        """Text may be a key, so it fixes the size. Libraries only put sizes into messages."""
        return format(int(size), spec) if size.node.hint is not None and is_users_file(_asker()) else repr(size)

    def get_grad(tensor: torch.Tensor) -> Any:
        if id(tensor) in paths and is_model_file(_asker()):
            raise Unsupported(f"It reads {paths[id(tensor)]}.grad. Read that outside, and pass it as an argument.")
        return grad.__get__(tensor)

    def get_version(tensor: torch.Tensor) -> int:
        if id(tensor) in paths and is_model_file(_asker()):
            raise Unsupported(
                f"It reads {paths[id(tensor)]}._version, as a cache of what it makes of that tensor would. "
                "A trace cannot see that change. Compute the value in each call."
            )
        return version.__get__(tensor)

    with all_replaced(
        (torch.SymInt, "__getattribute__", posing_as(int)),
        (torch.SymFloat, "__getattribute__", posing_as(float)),
        (torch.SymInt, "__str__", as_text),
        (torch.SymInt, "__format__", as_text),
        (torch.distributions.Distribution, "_validate_args", False),  # It would branch on every value.
        *((type(each.visible), "grad", property(get_grad, grad.__set__)) for each in stand_ins[:1]),
        *((type(each.visible), "_version", property(get_version)) for each in stand_ins[:1]),
    ):
        yield
