"""What `meta_init` records: for each meta storage, the steps that would have written it.

Tensors are described by storage and strides, so views, `.data` and `nn.Parameter` need no record of their own.
"""

import itertools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from tracefit.materialize import sealed

_clock = itertools.count()


@dataclass(eq=False)
class Memory:
    nbytes: int = 0
    writes: list["LoggedCall"] = field(default_factory=list)


@dataclass(frozen=True)
class View:
    memory: Memory
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    is_conj: bool
    is_neg: bool


@dataclass(eq=False)
class RandomOp:
    """Where in a generator's stream a random step stands. The stream's `first` step starts from `state`."""

    state: torch.Tensor
    first: "LoggedCall"
    after: "LoggedCall | None"
    is_default: bool  # Of torch's default generator.


@dataclass(eq=False)
class LoggedCall:
    """`function(*args, **kwargs)`, with `View`s for the meta tensors."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: list[View | None]  # One for each result that has a new storage, by position.
    reads: list[Memory]
    replaces: list[Memory]  # Those whose earlier contents no longer matter.
    random_op: RandomOp | None = None
    is_blank: bool = False  # It only allocates.
    copies_real: bool = False  # From a tensor that has values.
    time: float = field(default_factory=lambda: next(_clock))


_memories: "weakref.WeakKeyDictionary[torch.UntypedStorage, Memory]" = weakref.WeakKeyDictionary()
_stamps = WeakTensorKeyDictionary()


def view_of(tensor: torch.Tensor) -> View:
    storage = tensor.untyped_storage()
    memory = _memories.get(storage) or _memories.setdefault(storage, Memory())
    memory.nbytes = max(memory.nbytes, storage.nbytes())
    return View(
        memory,
        tensor.dtype,
        tuple(tensor.shape),
        tensor.stride(),
        int(tensor.storage_offset()),
        tensor.is_conj(),
        tensor.is_neg(),
    )


def _stamp(tensor: torch.Tensor) -> tuple[int, Memory]:
    return 0 if tensor.is_inference() else tensor._version, view_of(tensor).memory


def seal(tensor: torch.Tensor) -> None:
    """Recording ends. A later write to `tensor`, or a cast of it, will make its record stale."""
    _stamps[tensor] = _stamp(tensor)
    sealed.close(tensor)


def is_sealed(tensor: torch.Tensor) -> bool:
    return tensor in _stamps


def is_stale(tensor: torch.Tensor) -> bool:
    return tensor in _stamps and _stamps[tensor] != _stamp(tensor)


def was_written(tensor: torch.Tensor) -> bool:
    """Since its recording ended. A cast does not count."""
    return is_stale(tensor) and _stamps[tensor][1] is _stamp(tensor)[1]


def up_to_date() -> list[torch.Tensor]:
    """The tensors of earlier recordings that a new one can go on with."""
    return [tensor for tensor in list(_stamps) if not is_stale(tensor)]


def was_never_recorded(tensor: torch.Tensor) -> bool:
    return not (is_stale(tensor) or view_of(tensor).memory.writes)
