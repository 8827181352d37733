"""Amounts of memory, as people type and read them."""

import math
import re
from decimal import Decimal
from numbers import Real

from tracefit.errors import TracefitError

_TEXT = re.compile(r"(\d[\d_]*\.?\d*(?:e\d{1,2})?|\.\d+)\s*(?:([kmgt])(i?)b?|b|bytes?)?", re.IGNORECASE)


def parse_bytes(amount: object, what: str = "A budget", least: int = 1) -> int:
    """kB, MB, GB and a bare k, M or G are powers of 1000, which is the safer reading; KiB, MiB and GiB of 1024."""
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
    return ("KiB", 2**10) if size < 2**20 else ("MiB", 2**20) if size < 10 * 2**30 else ("GiB", 2**30)


def format_bytes(size: int, *, round_up: bool = False) -> str:
    name, unit = unit_for(size)
    return f"{math.ceil(10 * size / unit) / 10 if round_up else size / unit:.1f} {name}"


def enough_for(size: int) -> str:
    """A budget to type."""
    name, unit = unit_for(size)
    return f"{math.ceil(10 * size / unit) / 10:g}{name}"
