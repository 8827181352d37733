"""Amounts of memory, as people type and read them."""

import math
import re
from decimal import Decimal
from numbers import Real

from tracefit.errors import TracefitError

_TEXT = re.compile(r"(\d[\d_]*\.?\d*(?:e\d{1,2})?|\.\d+)\s*(?:([kmgt])(i?)b?|b|bytes?)?", re.IGNORECASE)


def parse_bytes(amount: object, what: str = "A budget", least: int = 1) -> int:
    """The number of bytes in `amount`, which is a number or text such as "20GiB".

    kB, MB, GB and a bare k, M or G are powers of 1000, which is the safer reading. KiB, MiB and GiB are powers of 1024.
    An amount that is unreadable or below `least` raises an error that calls it `what`.
    """
    size = -1
    if isinstance(amount, str) and (match := _TEXT.fullmatch(amount.strip())):
        number, prefix, is_binary = match.groups()
        size = int(Decimal(number) * (1024 if is_binary else 1000) ** (" kmgt".index(prefix.lower()) if prefix else 0))
    elif isinstance(amount, Real) and not isinstance(amount, bool) and math.isfinite(amount):
        size = int(float(amount))
    if size < least:
        raise TracefitError(
            f'{what} is a{" positive" * least} number of bytes, or text such as "20GiB" or "1.5 GB", not {amount!r}.'
        )
    return size


def unit_for(size: int) -> tuple[str, int]:
    """The name and the bytes of the unit in which to show `size`: KiB below 1 MiB, MiB below 10 GiB, or else GiB."""
    return ("KiB", 2**10) if size < 2**20 else ("MiB", 2**20) if size < 10 * 2**30 else ("GiB", 2**30)


def format_bytes(size: int, *, round_up: bool = False) -> str:
    """A number of bytes as text with one decimal, such as "1.5 MiB"."""
    name, unit = unit_for(size)
    return f"{math.ceil(10 * size / unit) / 10 if round_up else size / unit:.1f} {name}"


def enough_for(size: int) -> str:
    """A budget of at least `size` bytes as a user would type it, such as "1.5MiB"."""
    name, unit = unit_for(size)
    return f"{math.ceil(10 * size / unit) / 10:g}{name}"
