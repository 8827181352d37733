"""Which value a tensor gets if both the user and the checkpoint have given it one."""

from collections.abc import Callable, Sequence

import torch
from torch import nn

from tracefit.errors import TracefitError, listing
from tracefit.integrations.peft import layers as peft
from tracefit.integrations.transformers import pretrained
from tracefit.materialize import checks, history, names
from tracefit.materialize.formats.files import Checkpoint
from tracefit.materialize.slots import Slot


def loaded_slots(
    model: nn.Module, slots: Sequence[Slot], has_real_source: Callable[[torch.Tensor], bool]
) -> dict[Slot, history.Loaded]:
    """The slots into which `load_state_dict` has loaded real values, each with the record of that load.

    A load from a meta tensor counts only if `has_real_source` says that its values were recorded.
    """
    loads = {id(x): each for x, each in history.loaded_into(model) if not each.is_from_meta or has_real_source(x)}
    return {slot: loads[id(slot.tensor)] for slot in slots if id(slot.tensor) in loads}


def already_there(model: nn.Module, slots: Sequence[Slot], checkpoint: Checkpoint) -> set[Slot]:
    """The slots whose real tensors are kept instead of read from the checkpoint, although no load was seen.

    Only the user can have made them differ from the checkpoint. They are the tensors of a model that `from_pretrained`
    has loaded from the same place, and of the layers that peft trains.
    """
    trained, is_same = peft.trained_copies(model), pretrained.was_loaded_from(model, checkpoint.name)
    real = (slot for slot in slots if slot.keys and not slot.tensor.is_meta)
    return set() if checkpoint.is_native else {slot for slot in real if is_same or id(slot.tensor) in trained}


def check_adapter(model: nn.Module, loaded: dict[Slot, history.Loaded], checkpoint: Checkpoint) -> None:
    """Raise if the checkpoint has an adapter beside its weights, unless one has been loaded into the model."""
    in_base = peft.base_names(model)
    is_real = any(id(each) not in in_base and not each.is_meta for each in model.parameters())
    is_loaded = any(id(slot.tensor) not in in_base for slot in loaded) or (
        is_real and peft.has_adapter_from_file(model)
    )
    if not (peft.has_adapters(model) and is_loaded):
        checks.check_no_adapter(checkpoint)


def without_loaded(
    model: nn.Module, found: names.Match, loaded: dict[Slot, history.Loaded], checkpoint: Checkpoint
) -> names.Match:
    """`found` without the slots that the user has loaded, which keep their values while the checkpoint gives the rest.

    The checkpoint wins only where that must be the intent: if it has no other tensors, or was saved from a model whose
    constructor made the load. It is an error if it would replace a merged adapter, or if a training checkpoint
    conflicts with a load.
    """
    merged = history.merged_into(model)
    if lost := [slot.name for slot in found if id(slot.tensor) in merged]:
        raise TracefitError(
            f"An adapter has been merged into {listing(lost, 3)}, and {checkpoint.name} would replace that. Leave the "
            "adapter on the model, write the merged one with tracefit.export(..., merge=True), and load that folder."
        )
    if found.keys() <= loaded.keys():
        return found
    is_of_model = checkpoint.is_native or all(tensors[0].key in slot.keys for slot, tensors in found.items())
    own = set(model.modules() if is_of_model else ())
    kept = [slot for slot in found if slot in loaded and own.isdisjoint(loaded[slot].constructing)]
    if (stays := set(kept)) and checkpoint.is_native:
        raise TracefitError(
            f"Both an earlier load and the training checkpoint {checkpoint.name} have values for "
            f"{listing((slot.name for slot in kept), 3)}. To resume, leave that load out, or call tracefit.load. "
            "To keep its values, make it after thunder.jit."
        )
    return {slot: found[slot] for slot in found if slot not in stays}
