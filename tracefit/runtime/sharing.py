"""What shares a budget with a call: the saved tensors of earlier calls, and a trainer's other models."""

import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass

from tracefit.transforms.budget import enough_for, format_bytes


@dataclass(eq=False)
class Pending:
    """A forward pass that awaits its backward pass. Its autograd graph keeps this alive."""

    saved_bytes: int
    is_followed: bool = False  # Another forward pass came after it, whose backward may leave gradients first.


class Sharing:
    """Tracks the memory that shares one model's budget with its current call.

    A plan reserves that memory if it can. Otherwise the smallest plan is used, and there is a warning.

    No call knows that another will follow it, unless a trainer says so. After a warning, such calls reserve memory for
    a call under `no_grad`, or else take their smallest plan.
    """

    def __init__(self) -> None:
        self.pending: weakref.WeakSet[Pending] = weakref.WeakSet()
        self.residents: dict[str, Callable[[], int]] = {}  # Counts of bytes, by their names in warnings.
        self.expects_inference, self._followed, self._has_given_up = False, 0, False

    def add_fixed(self, name: str, size: int) -> None:
        """Count `size` bytes against the budget from now on, under the `name` that warnings use for them."""
        self.residents[name] = lambda: size

    def bytes(self) -> int:
        """The number of bytes that pending calls have saved, and that the `residents` take."""
        return sum(each.saved_bytes for each in self.pending) + sum(count() for count in self.residents.values())

    def expects_more(self) -> bool:
        """Whether earlier steps suggest that another forward pass will come before the next call's backward pass."""
        return len(self.pending) < self._followed

    def add(self, saved_bytes: int) -> Pending:
        """Record a forward pass that awaits its backward pass. It counts at most as long as the result is alive."""
        for each in self.pending:
            each.is_followed = True
        self.pending.add(pending := Pending(saved_bytes))
        return pending

    def check(self, need: int, budget: int, calls: int, is_inference: bool = False) -> None:
        """Warn if `need` exceeds the budget, and remember the cause so that later calls can plan for it.

        `need` includes the shared bytes. `calls` is the number of calls that have been followed by another before their
        backward pass.
        """
        if need <= budget:
            return
        parts = [f"{name} {format_bytes(size)}" for name, count in self.residents.items() if (size := count())]
        parts += ["a second forward pass before the first one's backward pass"] * bool(calls)
        if is_new := bool(calls) and is_inference and not self.expects_inference:
            self.expects_inference, advice = True, "From now on the first leaves room for it."
        elif is_new := calls > self._followed:
            self._followed = calls
            advice = "From now on the first saves as little as it can. If it needs no gradient, use torch.no_grad()."
        else:
            advice = f'No smaller plan exists. Try Fit("{enough_for(need)}"), or a smaller batch.'
        if is_new or not self._has_given_up:
            self._has_given_up = not is_new
            warnings.warn(
                f"This step exceeds Fit's budget of {format_bytes(budget)}: it needs "
                f"{format_bytes(need, round_up=True)}, with {' and '.join(parts)}. {advice}",
                stacklevel=2,
            )
