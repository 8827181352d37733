"""The devices that a dry run can plan for. Their rates serve only its estimates of time."""

import dataclasses
import difflib
import json
import math
import os
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from tracefit.errors import TracefitError, listing
from tracefit.transforms.memory.budget import parse_bytes
from tracefit.transforms.memory.costs import Profile, profile_of

_RATES = ("flops", "half_flops", "memory_bandwidth", "network_bandwidth")
_LEAST_BARE = 10**6  # A smaller number of bytes or operations was meant to have a unit.
_USABLE = 0.9  # The rest is for the CUDA context, the allocator's fragmentation and the libraries' workspaces.


@dataclass(frozen=True)
class Device:
    """Rates are what a step achieves in a second."""

    name: str
    type: str
    memory: int | None
    flops: float
    half_flops: float
    memory_bandwidth: float
    network_bandwidth: float

    def profile(self) -> Profile:
        usual = profile_of(torch.device(self.type))
        return dataclasses.replace(usual, flops=self.flops, half_flops=self.half_flops, bytes=self.memory_bandwidth)

    def usable_bytes(self) -> int | None:
        return None if self.memory is None else int(self.memory * _USABLE)


def _usual(kind: str, network_bandwidth: float) -> Device:
    profile = profile_of(torch.device(kind))
    return Device(kind, kind, None, profile.flops, profile.half_flops, profile.bytes, network_bandwidth)


def _gpu(name: str, gibibytes: int, tflops: float, half_tflops: float, memory_gbs: float, network_gbs: float) -> Device:
    """From the maker's dense peak rates, of which a step gets about these shares."""
    rates = 0.65e12 * tflops, 0.65e12 * half_tflops, 0.8e9 * memory_gbs, 0.7e9 * network_gbs
    return Device(name, "cuda", gibibytes * 2**30, *rates)


# The network is one direction of NVLink, or else of PCIe. Between machines it is slower.
NAMED = {
    each.name: each
    for each in (
        _usual("cpu", 1e9),
        _usual("cuda", 1e11),
        _gpu("a100-40gb", 40, 19.5, 312, 1555, 300),
        _gpu("a100-80gb", 80, 19.5, 312, 2039, 300),
        _gpu("h100", 79, 67, 989, 3350, 450),
        _gpu("h200", 140, 67, 989, 4800, 450),
        _gpu("l40s", 45, 91.6, 362, 864, 32),
        _gpu("rtx4090", 24, 82.6, 165, 1008, 32),
    )
}


def device_for(name: str | os.PathLike[str] | None) -> Device:
    """None is the kind that this machine has."""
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
    try:
        content = Path(path).read_text(encoding="utf-8-sig")
        return _from_fields(Path(path).stem, (json if content.lstrip().startswith("{") else tomllib).loads(content))
    except (OSError, ValueError, TracefitError) as error:
        raise TracefitError(f"The device profile {text!r}, in TOML or JSON, cannot be used: {error}") from None


def typed_bytes(amount: object, what: str) -> int:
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
    return dataclasses.replace(NAMED[kind], name=name, memory=memory, **rates)
