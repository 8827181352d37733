"""The versions that the tests have passed with. tracefit reads internals of both libraries."""

import re
import warnings
from importlib import metadata

from tracefit.errors import TracefitError

# The first and the last, as in `tested` in pyproject.toml.
TESTED = {"torch": ((2, 10), (2, 16)), "transformers": ((5, 23), (5, 27))}
# These matter only once such a trainer gets a jitted model.
TRAINERS = {"trl": ((1, 17), (1, 20)), "lightning": ((2, 6), (2, 6))}


def _untested(name: str, ends: tuple[tuple[int, int], ...]) -> str | None:
    try:
        version = metadata.version(name)
    except metadata.PackageNotFoundError:
        return None
    if ends[0] <= tuple(map(int, re.findall(r"\d+", version)[:2])) <= ends[1]:
        return None
    shown = " to ".join(dict.fromkeys(".".join(map(str, each)) for each in ends))
    return f"tracefit is tested with {name} {shown}, and this is {version}."


def warn_if_untested() -> None:
    for name, ends in TESTED.items():
        if text := _untested(name, ends):
            advice = "Compare a step with eager PyTorch, or run `pip install 'tracefit[tested]'`."
            warnings.warn(f"{text} {advice}", stacklevel=2)


def require(name: str) -> None:
    """An older trainer is refused, and a newer one gets a warning."""
    first, last = TRAINERS[name.removeprefix("pytorch-")]
    if (text := _untested(name, (first, last))) is None:
        return
    advice = f"`pip install '{name}=={last[0]}.{last[1]}.*'`"
    if _untested(name, (first, (10**9, 0))):
        raise TracefitError(f"{text} It treats a model in ways that tracefit does not follow. Run {advice}.")
    warnings.warn(f"{text} Compare a few steps with those of the original model, or run {advice}.", stacklevel=2)
