"""Checks of installed versions, since tracefit relies on private parts of torch, transformers, TRL and Lightning."""

import warnings
from importlib import metadata

from packaging.version import Version

from tracefit.errors import TracefitError

# The first and the last tested release, as in `tested` in pyproject.toml.
TESTED = {"torch": ((2, 10), (2, 16)), "transformers": ((5, 23), (5, 27))}
# These matter only once such a trainer gets a jitted model.
TRAINERS = {"trl": ((1, 17), (1, 20)), "lightning": ((2, 6), (2, 6))}


def install_command(name: str) -> str:
    """The command that installs the newest tested version of a library, for a message."""
    major, minor = (TESTED | TRAINERS)[name.removeprefix("pytorch-")][1]
    return f"`pip install '{name}=={major}.{minor}.*'`"


def _release(name: str) -> tuple[int, ...] | None:
    try:
        return Version(metadata.version(name)).release[:2]
    except metadata.PackageNotFoundError:
        return None


def _untested(name: str, ends: tuple[tuple[int, int], ...]) -> str | None:
    if (release := _release(name)) is None or ends[0] <= release <= ends[1]:
        return None
    shown = " to ".join(dict.fromkeys(f"{major}.{minor}" for major, minor in ends))
    return f"tracefit is tested with {name} {shown}, and this is {metadata.version(name)}."


def warn_if_untested() -> None:
    """Warn about an installed torch or transformers that is outside the tested range."""
    for name, ends in TESTED.items():
        if text := _untested(name, ends):
            warnings.warn(f"{text} Compare a step with eager PyTorch, or run {install_command(name)}.", stacklevel=2)


def require(name: str) -> None:
    """Refuse a trainer that is older than the tested range, and warn about a newer one."""
    ends, command = TRAINERS[name.removeprefix("pytorch-")], install_command(name)
    if (text := _untested(name, ends)) is None:
        return
    if (_release(name) or ()) < ends[0]:
        raise TracefitError(f"{text} It treats a model in ways that tracefit does not follow. Run {command}.")
    warnings.warn(f"{text} Compare a few steps with those of the original model, or run {command}.", stacklevel=2)
