"""Tracking a random generator through random ops that are recorded instead of run.

For each such op, the real generator is advanced by a few numbers. Its state then identifies that op, so the next op is
known to follow it, unless someone has seeded the generator in between.
"""

import torch

from tracefit.materialize.log import LoggedCall, RandomOp

_STRIDE = 211  # Any number that ordinary code is unlikely to draw.

# Where the last recording left the default generator, so that the next one goes on from there.
_latest: dict[tuple[int, bytes], LoggedCall] = {}


def state_of(generator: torch.Generator) -> bytes:
    """The generator's state as bytes, which can be hashed and compared."""
    return generator.get_state().numpy().tobytes()


def _name_of(generator: torch.Generator) -> tuple[int, bytes]:
    return generator._cdata, state_of(generator)  # type: ignore[attr-defined]


def last_random_op() -> LoggedCall | None:
    """The last recorded random op of the default generator, or None if that has been seeded or used since."""
    return _latest.get(_name_of(torch.default_generator))


class Streams:
    """Links each recorded random op to the one before it on the same generator."""

    def __init__(self) -> None:
        self._random_ops = dict(_latest)

    def before(self, generator: torch.Generator) -> LoggedCall | None:
        """The recorded random op that has left the generator in its present state, if there is one."""
        return self._random_ops.get(_name_of(generator))

    def enter(self, step: LoggedCall, generator: torch.Generator) -> None:
        """Append the random op `step` to the generator's stream, and advance the generator to mark that."""
        is_default = generator._cdata == torch.default_generator._cdata  # type: ignore[attr-defined]
        after = self.before(generator)
        if after is not None and after.random_op is not None:
            step.random_op = RandomOp(after.random_op.state, after.random_op.first, after, is_default)
        else:
            step.random_op = RandomOp(generator.get_state(), step, None, is_default)
        torch.rand(_STRIDE, generator=generator, device=generator.device, dtype=torch.float32)
        name = _name_of(generator)
        self._random_ops[name] = step
        if is_default:
            _latest.clear()
            _latest[name] = step
