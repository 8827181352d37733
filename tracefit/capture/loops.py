"""Noticing a Python loop that is too long to unroll, such as a scan over the chunks of a long sequence."""

from collections.abc import Callable, Collection, Sequence
from types import FrameType

from thunder.core.symbol import BoundSymbol

MOST_OPS = 1000


class LongLoops:
    """Calls `found` with the frames around each run of `MOST_OPS` ops that read none of the `weights`.

    A loop over layers or experts reads weights, and stays in the trace so that they can be sharded and planned.
    """

    def __init__(
        self,
        weights: Collection[str],
        frames: Callable[[], list[FrameType]],
        found: Callable[[Sequence[FrameType]], None],
    ) -> None:
        self._weights, self._frames, self._found = weights, frames, found
        self._count, self._halfway = 0, set[FrameType]()

    def note(self, op: BoundSymbol) -> None:
        """Count the next op of the forward pass."""
        self._count = 0 if any(each.name in self._weights for each in op.flat_proxy_args) else self._count + 1
        if self._count == MOST_OPS // 2:
            self._halfway = set(self._frames())
        elif self._count in (0, MOST_OPS) and self._halfway:
            # The frames of the functions that the loop calls have come and gone since.
            around, self._halfway = [each for each in self._frames() if each in self._halfway], set()
            if self._count:
                self._found(around)

    def stop(self) -> None:
        """Release the frames, and with them the tensors in their local variables."""
        self._halfway = set()
