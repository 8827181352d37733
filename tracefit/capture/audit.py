"""When to capture a call again though no guard objects, to catch what no guard can see."""

import time
import warnings

# Each wait is twice the last, and at least this many times a capture. So audits take under 0.5% of a run.
_LEAST_WAIT = 200
_SHORTEST_SECONDS = 60


class Audit:
    """That of a capture which took so many `seconds`. If it `is_urgent`, it is due at the next call."""

    def __init__(self, seconds: float, last_wait: float = 0) -> None:
        self._wait = max(_SHORTEST_SECONDS, _LEAST_WAIT * seconds, 2 * last_wait)
        self._due, self._calls = time.monotonic() + self._wait, 0
        self.is_urgent = False

    def is_due(self) -> bool:
        """If not, the call counts as served."""
        is_due = self.is_urgent or time.monotonic() >= self._due
        self._calls += not is_due
        return is_due

    def passed(self, seconds: float) -> "Audit":
        return Audit(seconds, self._wait if time.monotonic() >= self._due else self._wait / 2)

    def warn_of_difference(self, name: str) -> None:
        stale = f"Up to {self._calls} earlier calls have used an old value. " if self._calls else ""
        warnings.warn(
            f"{name} now computes something else, though no guard has seen a change. It reads a file, the clock or the "
            f"state of a C extension. {stale}Each call is captured anew while that goes on. Read the value outside the "
            "model, and pass it as an argument.",
            stacklevel=3,
        )
