"""Finding the profile that a dry run is to plan for, by its name or in a file."""

import dataclasses
import difflib
import json
import math
import os
import tomllib
from pathlib import Path
from typing import Any

import torch

from tracefit.errors import TracefitError, listing
from tracefit.executors.rules.device import NAMED, Device
from tracefit.transforms.budget import parse_bytes

_RATES = ("flops", "half_flops", "memory_bandwidth", "network_bandwidth", "host_bandwidth", "host_memory_bandwidth")
_LEAST_BARE = 10**6  # A smaller number of bytes or operations was meant to have a unit.
_USABLE = 0.9
_MOST_BYTES = 10**5


def usable_bytes(device: Device) -> int | None:
    """The command's default budget. It leaves memory for what a dry run does not see, such as a padded batch's mask."""
    return None if device.memory is None else int(device.memory * _USABLE)


def device_for(name: str | os.PathLike[str] | None) -> Device:
    """The profile with this name, or in this file. None gives that of this machine's kind of device."""
    if name is None:
        return NAMED["cuda" if torch.cuda.is_available() else "cpu"]
    if (text := os.fspath(name) if isinstance(name, os.PathLike) else str(name)).lower() in NAMED:
        return NAMED[text.lower()]
    if not os.path.isfile(path := os.path.expanduser(text)):
        family = text.lower().partition("-")[0]
        close = [x for x in NAMED if x.partition("-")[0] == family] or difflib.get_close_matches(
            text.lower(), NAMED, 2, 0.5
        )
        hint = f"Did you mean {' or '.join(close)}?" if close else f"The names are {', '.join(NAMED)}."
        raise TracefitError(f"The device {text!r} is neither a named profile nor a file. {hint}")
    is_json = Path(path).suffix.lower() == ".json"
    try:
        if (size := os.path.getsize(path)) > _MOST_BYTES:
            raise TracefitError(f"It takes {size:,} bytes, and the limit is {_MOST_BYTES:,}.")
        content = Path(path).read_text(encoding="utf-8-sig")
        return _from_fields(Path(path).stem, (json if is_json else tomllib).loads(content))
    except (OSError, ValueError, RecursionError, TracefitError) as error:
        kind = "JSON" if is_json else "TOML since its name does not end in .json"
        raise TracefitError(f"The device profile {text!r}, read as {kind}, cannot be used: {error}") from None


def typed_bytes(amount: object, what: str) -> int:
    """The bytes of an amount that a user has typed. A small number without a unit is refused as a mistake."""
    size = parse_bytes(amount, what)
    if size < _LEAST_BARE and not str(amount).strip()[-1].isalpha():
        raise TracefitError(f'{what} has no unit, so it is {size} bytes. Write it like "70GiB".')
    return size


def _from_fields(name: str, fields: dict[str, Any]) -> Device:
    if unknown := sorted(fields.keys() - {"type", "memory", *_RATES}):
        raise TracefitError(f"It has {listing(unknown)}, and the keys are type, memory, {', '.join(_RATES)}.")
    if not fields:
        raise TracefitError("It is empty.")
    if (kind := fields.get("type", "cuda")) not in ("cpu", "cuda"):
        raise TracefitError(f'Its type must be "cuda" or "cpu", not {kind!r}.')
    rates = {key: fields[key] for key in _RATES if key in fields}
    for key, rate in rates.items():
        if type(rate) not in (int, float) or not _LEAST_BARE <= rate < math.inf:
            raise TracefitError(f"Its {key} counts single operations or bytes in a second, as in 4e13, not {rate!r}.")
    memory = typed_bytes(fields["memory"], "Its memory") if "memory" in fields else None
    usual = NAMED[kind]
    rates["float8_flops"] = usual.float8_flops * rates.get("half_flops", usual.half_flops) / usual.half_flops
    return dataclasses.replace(usual, name=name, memory=memory, **rates)
