"""Works around Thunder 0.2.6's import of one function from `nvfuser`: nvFuser's wheels have only `nvfuser_direct`."""

import functools
import sys
from collections.abc import Iterable, Sequence
from typing import Any


def patch_if_among(executors: Iterable[Any]) -> None:
    """Patch Thunder's `compute_contiguity` if its nvFuser executor is among `executors`."""
    thunders: Any = sys.modules.get("thunder.executors.nvfuserex_impl")
    if thunders is not None and thunders.ex in executors:
        thunders.compute_contiguity = _contiguity_and_order


@functools.lru_cache(maxsize=2048)
def _contiguity_and_order(shape: Sequence[int], strides: Sequence[int]) -> tuple[tuple[Any, ...], ...]:
    nvfuser = sys.modules["thunder.executors.nvfuserex_impl"].nvfuser  # Whichever of the two Thunder has chosen.
    return tuple(map(tuple, nvfuser.compute_tensor_descriptor(shape, strides)))
