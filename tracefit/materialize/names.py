"""Finding a model's tensors among a checkpoint's keys."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

from torch import nn

from tracefit.errors import TracefitError
from tracefit.integrations.peft import layers as peft
from tracefit.integrations.transformers import pretrained
from tracefit.materialize.conversions import converted
from tracefit.materialize.formats.files import Checkpoint
from tracefit.materialize.formats.stored import Stored
from tracefit.materialize.slots import Slot

# What wrappers and training scripts put in front of names, and what torch's own wrappers put anywhere in them.
_PREFIXES = ("module", "model", "transformer", "state_dict", "model_state_dict", "model_state", "net", "app")
_INFIXES = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")

Match = dict[Slot, list[Stored]]


def match(model: nn.Module, slots: Sequence[Slot], checkpoint: Checkpoint) -> Match:
    """The checkpoint's tensors for each slot, under the naming scheme that matches the most slots.

    A tied slot may have several tensors, and a slot that has none is left out. It is an error if two schemes match
    equally many slots but disagree about one.
    """
    best: Match = {}
    rivals: list[Match] = []
    for found, is_literal in _candidate_matches(model, slots, checkpoint):
        if is_literal and len(found) == len(slots):
            return found
        if len(found) > len(best):
            best, rivals = found, []
        elif len(found) == len(best):
            rivals.append(found)
    for rival in rivals:
        for slot, (ours, *_) in best.items():
            if slot in rival and {each.key for each in best[slot]}.isdisjoint(each.key for each in rival[slot]):
                raise ambiguous(ours, rival[slot][0], slot.name)
    return best


def ambiguous(one: Stored, other: Stored, name: str) -> TracefitError:
    """The error for two tensors of a checkpoint that both fit the model's tensor `name`."""
    return TracefitError(f"The checkpoint is ambiguous: both {one} and {other} fit {name}. Save it with one of them.")


def _candidate_matches(model: nn.Module, slots: Sequence[Slot], checkpoint: Checkpoint) -> Iterator[tuple[Match, bool]]:
    """Yield the match under each naming scheme, and whether that scheme drops no prefix.

    One chain of prefixes may be dropped from the checkpoint's keys, and one from the model's names.
    """
    stored: dict[str, Stored] = {}
    for key, each in checkpoint.tensors.items():
        if (first := stored.setdefault(_without_infixes(key), each)) is not each:
            raise ambiguous(first, each, _without_infixes(key))
    own = {slot: list(map(_without_infixes, slot.keys or [slot.name])) for slot in slots}
    in_base = peft.base_names(model)
    base = {slot: list(map(_without_infixes, in_base.get(id(slot.tensor), ()))) for slot in slots} if in_base else own

    path, library_model = pretrained.find(model)
    words = {*_PREFIXES, getattr(library_model or model, "base_model_prefix", "") or "model"}
    inner = {name.removeprefix(path) for names in base.values() for name in names if name.startswith(path)}
    namings = [
        (naming, dropped)
        for naming in ([own, base] if in_base else [own])
        for dropped in _prefixes([name for names in naming.values() for name in names], {*words, *path.split(".")})
    ]
    for added in _prefixes(stored, words):
        tensors = {key.removeprefix(added): each for key, each in stored.items() if key.startswith(added)}
        if library_model is not None and not checkpoint.is_native:
            tensors = converted(library_model, inner, tensors)
        for naming, dropped in namings:
            yield _found(naming, dropped, tensors), not (added or dropped)


def _found(naming: Mapping[Slot, list[str]], dropped: str, tensors: Mapping[str, Stored]) -> Match:
    found = defaultdict(list)
    for slot, names in naming.items():
        for name in dict.fromkeys(name.removeprefix(dropped) for name in names):
            if name in tensors:
                found[slot].append(tensors[name])
    return dict(found)


def _without_infixes(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _INFIXES)


def _prefixes(names: Collection[str], words: Collection[str]) -> list[str]:
    """The chains of `words` that some name starts with, the empty one first."""
    found = {"": None}
    for name in names:
        parts = name.split(".")[:-1]
        for count, part in enumerate(parts, 1):
            if part not in words:
                break
            found[".".join(parts[:count]) + "."] = None
    return list(found)
