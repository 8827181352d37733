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
    """The record of one meta storage: its size, and the calls that have written to it, in order."""

    nbytes: int = 0
    writes: list["LoggedCall"] = field(default_factory=list)


@dataclass(frozen=True)
class View:
    """A meta tensor, described by the record of its storage and by how it views that storage."""

    memory: Memory
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    is_conj: bool
    is_neg: bool


@dataclass(eq=False)
class RandomOp:
    """The position of a recorded random op in its generator's stream.

    The stream's `first` op starts from the generator state `state`, and this op comes directly `after` another, unless
    it is the first.
    """

    state: torch.Tensor
    first: "LoggedCall"
    after: "LoggedCall | None"
    is_default: bool  # Whether the generator is torch's default one.


@dataclass(eq=False)
class LoggedCall:
    """One recorded step: the call `function(*args, **kwargs)`, with a `View` in place of each meta tensor."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: list[View | None]  # One for each result that has a new storage, by position.
    reads: list[Memory]
    replaces: list[Memory]  # The storages whose earlier contents no longer matter.
    random_op: RandomOp | None = None
    is_blank: bool = False  # It only allocates.
    copies_real: bool = False  # It copies from a tensor that has values.
    time: float = field(default_factory=lambda: next(_clock))


_memories: "weakref.WeakKeyDictionary[torch.UntypedStorage, Memory]" = weakref.WeakKeyDictionary()
_stamps = WeakTensorKeyDictionary()


def view_of(tensor: torch.Tensor) -> View:
    """Describe a meta tensor as a `View`. A storage that is seen for the first time gets an empty record."""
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
    """End the recording of `tensor`. A later write to it, or a cast of it, will make its record stale."""
    _stamps[tensor] = _stamp(tensor)
    sealed.close(tensor)


def is_sealed(tensor: torch.Tensor) -> bool:
    """Whether a recording of the tensor has ended before, even if a later recording has reopened it."""
    return tensor in _stamps


def is_stale(tensor: torch.Tensor) -> bool:
    """Whether the tensor has been written to or cast since it was sealed, so that its record is out of date."""
    return tensor in _stamps and _stamps[tensor] != _stamp(tensor)


def was_written(tensor: torch.Tensor) -> bool:
    """Whether the tensor has been written to in place since it was sealed. A cast does not count."""
    return is_stale(tensor) and _stamps[tensor][1] is _stamp(tensor)[1]


def up_to_date() -> list[torch.Tensor]:
    """The sealed tensors that are not stale, whose records a new recording can continue."""
    return [tensor for tensor in list(_stamps) if not is_stale(tensor)]


def was_never_recorded(tensor: torch.Tensor) -> bool:
    """Whether the tensor has no record at all, not even a stale one, as under plain `torch.device("meta")`."""
    return not (is_stale(tensor) or view_of(tensor).memory.writes)
