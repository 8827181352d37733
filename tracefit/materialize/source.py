"""Where each tensor of a model comes from: a checkpoint, or what `meta_init` recorded."""

import itertools
import os
from collections.abc import Collection, Sequence

import torch
from torch import nn

from tracefit.errors import TracefitError, listing
from tracefit.materialize import replay
from tracefit.materialize.files import find_files
from tracefit.materialize.slots import Slot
from tracefit.materialize.stored import Stored, tensors_in

_WRAPPERS = ("module.", "_orig_mod.", "model.", "transformer.")


class Source:
    """Making one checks the whole checkpoint against the model, and allocates nothing."""

    def __init__(self, model: nn.Module, slots: Sequence[Slot], checkpoint: str | os.PathLike[str]) -> None:
        stored = _open(checkpoint)
        saved = [slot for slot in slots if slot.keys or slot.is_parameter]
        prefixes = (*_WRAPPERS, f"{getattr(model, 'base_model_prefix', '') or 'model'}.")
        matches = _match(saved, stored, prefixes, checkpoint)
        self._stored = {slot: [stored[key] for key in keys] for slot, keys in zip(saved, matches, strict=True)}

        if missing := [slot.name for slot in saved if not self._stored[slot]]:
            unused = sorted(stored.keys() - {key for keys in matches for key in keys})
            raise TracefitError(
                f"The checkpoint {checkpoint} lacks {listing(missing)}. "
                + (f"It has {listing(unused, 4)}, which the model does not. " if unused else "")
                + "Build the model with the class and config that it was saved from."
            )
        if faults := [fault for slot in saved for each in self._stored[slot] if (fault := _misfit(slot, each))]:
            raise TracefitError(
                f"The checkpoint does not fit the model: {listing(faults, 4)}. "
                "Build the model with the config that it was saved from."
            )
        computed = [slot for slot in slots if slot not in self._stored and slot.tensor.is_meta]
        if unknown := [slot.name for slot in computed if not replay.is_recorded(slot.tensor)]:
            raise TracefitError(
                f"No checkpoint holds {listing(unknown)}, and how the model computes them was not recorded. "
                "Build the model, and make any cast or change to it, inside `with tracefit.meta_init():`."
            )

    def load(self, slot: Slot, rows: range | None, device: torch.device) -> torch.Tensor:
        """The slot's `rows`, or all of it."""
        if slot not in self._stored:
            return (replay.value_of(slot.tensor) if slot.tensor.is_meta else slot.tensor).to(device)
        shape = slot.tensor.shape if rows is None else (len(rows), *slot.tensor.shape[1:])

        def read(stored: Stored) -> torch.Tensor:
            part = torch.empty(shape, dtype=slot.tensor.dtype, device=device)
            stored.read_into(part, 0 if rows is None else rows.start)
            return part

        first, *others = self._stored[slot]
        part = read(first)
        for other in others:
            if not torch.equal(part.view(-1).view(torch.uint8), read(other).view(-1).view(torch.uint8)):
                raise TracefitError(
                    f"The model ties {first.key} to {other.key}, but {other.path} holds different values for them. "
                    "Build the model without the tie."
                )
        return part


def _open(checkpoint: str | os.PathLike[str]) -> dict[str, Stored]:
    stored: dict[str, Stored] = {}
    for path, keys in find_files(checkpoint).items():
        if keys is not None and not path.exists():
            raise TracefitError(f"{path} is missing, and the index puts {listing(keys, 4)} there. Fetch it again.")
        tensors = tensors_in(path)
        if absent := [key for key in keys or () if key not in tensors]:
            raise TracefitError(f"{path} lacks {listing(absent)}, which the index puts there. Fetch both again.")
        stored |= tensors if keys is None else {key: tensors[key] for key in keys}
    return stored


def _match(
    slots: Sequence[Slot], stored: Collection[str], prefixes: Sequence[str], checkpoint: object
) -> list[list[str]]:
    """Each slot's keys in the checkpoint. One prefix may be added to all names, and one dropped where it stands."""
    singles = list(dict.fromkeys(("", *prefixes)))
    additions = dict.fromkeys(outer + inner for outer, inner in itertools.product(singles, singles))
    additions = dict.fromkeys(
        prefix for prefix in additions if any(key.startswith(prefix) for key in stored) or not prefix
    )
    candidates = []
    for added, dropped in itertools.product(additions, singles):
        keys = [[added + name.removeprefix(dropped) for name in slot.keys or [slot.name]] for slot in slots]
        found = [[key for key in dict.fromkeys(names) if key in stored] for names in keys]
        if all(found) and not (added or dropped):
            return found
        candidates.append(found)
    best = max(candidates, key=lambda found: sum(map(bool, found)))
    for other in candidates:
        if all(other) and (clash := [(a[0], b[0]) for a, b in zip(best, other, strict=True) if set(a).isdisjoint(b)]):
            raise TracefitError(
                f"The checkpoint {checkpoint} is ambiguous: both {clash[0][0]} and {clash[0][1]} fit one tensor of "
                "the model. Save it with one of them."
            )
    return best


def _misfit(slot: Slot, stored: Stored) -> str | None:
    tensor, where = slot.tensor, f"{stored.key} in {stored.path}"
    if stored.shape != tensor.shape:
        return f"{where} has the shape {list(stored.shape)} instead of {list(tensor.shape)}"
    if stored.dtype is None:
        return f"{where} has a dtype that torch lacks"
    # Quantized weights mean nothing without their scales, so a cast would be silently wrong.
    is_plain_float = stored.dtype.is_floating_point and stored.dtype.itemsize > 1
    if stored.dtype != tensor.dtype and slot.is_parameter and not is_plain_float:
        return f"{where} is {stored.dtype}, which does not cast to {tensor.dtype}"
    return None
