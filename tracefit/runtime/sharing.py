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
    is_followed: bool = False  # By another one, whose backward pass may leave gradients first.


class Sharing:
    """A plan leaves room for these if it can. Otherwise it is the smallest, and there is a warning.

    No call knows that another will follow it, unless a trainer says so. After a warning, such calls leave room for one
    under `no_grad`, or else take their smallest plan.
    """

    def __init__(self) -> None:
        self.pending: weakref.WeakSet[Pending] = weakref.WeakSet()
        self.residents: dict[str, Callable[[], int]] = {}  # By what a message calls them.
        self.expects_inference, self._followed, self._has_given_up = False, 0, False

    def add_fixed(self, name: str, size: int) -> None:
        self.residents[name] = lambda: size

    def bytes(self) -> int:
        return sum(each.saved_bytes for each in self.pending) + sum(count() for count in self.residents.values())

    def expects_more(self) -> bool:
        return len(self.pending) < self._followed

    def add(self, saved_bytes: int) -> Pending:
        for each in self.pending:
            each.is_followed = True
        self.pending.add(pending := Pending(saved_bytes))
        return pending

    def check(self, need: int, budget: int, calls: int, is_inference: bool = False) -> None:
        """`need` includes what is shared. So many `calls` have been followed by another before their backward pass."""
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
