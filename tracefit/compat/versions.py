"""The versions that the tests have passed with. tracefit reads internals of both libraries."""

import re
import warnings
from importlib import metadata

# The first and the last, as in `tested` in pyproject.toml.
TESTED = {"torch": ((2, 10), (2, 14)), "transformers": ((5, 23), (5, 27))}


def warn_if_untested() -> None:
    for name, (first, last) in TESTED.items():
        try:
            version = metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
        if not first <= tuple(map(int, re.findall(r"\d+", version)[:2])) <= last:
            ends = " to ".join(".".join(map(str, each)) for each in (first, last))
            warnings.warn(
                f"tracefit is tested with {name} {ends}, and this is {version}. "
                "Compare a step with eager PyTorch, or run `pip install 'tracefit[tested]'`.",
                stacklevel=2,
            )
