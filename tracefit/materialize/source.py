"""Where each tensor of a model comes from: a checkpoint, what `meta_init` recorded, or the model as it is."""

import dataclasses
import functools
import os
import warnings
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

import torch
from torch import nn

from tracefit.errors import TracefitError, listing
from tracefit.executors.collectives import as_bytes
from tracefit.integrations.peft import layers as peft
from tracefit.integrations.transformers import pretrained
from tracefit.materialize import checks, history, names, precedence, streams
from tracefit.materialize.companions import Companions
from tracefit.materialize.formats import hub
from tracefit.materialize.formats.files import Checkpoint, is_on_hub, open_checkpoint
from tracefit.materialize.formats.quantized import as_packed, with_scales_joined
from tracefit.materialize.formats.stored import Stored
from tracefit.materialize.log import view_of, was_never_recorded, was_written
from tracefit.materialize.replay import Replay
from tracefit.materialize.scheme import initialised_by_scheme
from tracefit.materialize.slots import Slot
from tracefit.materialize.vocabulary import Resized, resized
from tracefit.mesh.layout import Layout
from tracefit.mesh.shards import Box
from tracefit.trees import leaves_in

_COMPARED_BYTES = 2**22


class Source:
    """Decides where the value of each slot comes from, and then supplies the values to `build`.

    A slot is stored (read from the checkpoint), initialised (replayed, or set to what the user loaded), or neither, in
    which case it keeps its value. Call `plan` or `plan_to_replace` before asking about slots.
    """

    def __init__(self, model: nn.Module, slots: Sequence[Slot], layout: Layout) -> None:
        self._model, self._slots, self._layout = model, slots, layout
        self._stored: names.Match = {}
        self._packed: dict[Slot, Stored] = {}
        self._recorded: dict[Slot, torch.Tensor] = {}
        self._replay = Replay()
        self._companions: Companions | None = None
        self._starts_afresh = self._is_first_load = False
        self._loaded: dict[Slot, history.Loaded] = {}  # What the user has loaded.
        self._kept: set[Slot] = set()
        self._widened: list[Slot] = []
        self._resized: dict[Slot, Resized] = {}
        self._checkpoint: Checkpoint | None = None
        self._ignored: list[str] = []
        self.claims: list[str] = []  # What must be the same on all ranks, beside the slots.

    def open(
        self, name: str | os.PathLike[str], revision: str | None, subfolder: str | None, variant: str | None
    ) -> Checkpoint:
        """Open a checkpoint by its path or Hub name. The first rank resolves a Hub name to a commit for all ranks."""
        library_model, ranks = pretrained.find(self._model)[1], self._layout.ranks
        if not is_on_hub(name) and revision is not None and os.path.exists(os.path.expanduser(name)):
            raise TracefitError(f"{name} is a local path, which has no revision. Leave that out, or name a Hub model.")
        if revision is None and library_model is not None:
            revision = hub.revision_of(library_model.config, os.fspath(name))
        return open_checkpoint(
            name, revision, subfolder, variant, lambda x: ranks.from_first(None if ranks.rank else x())
        )

    def plan(self, checkpoint: Checkpoint | None, allow_missing: Sequence[str], seed: int | None) -> None:
        """Decide the source of each slot, and check the whole checkpoint against the model.

        This allocates nothing, and leaves the model as it is.
        """
        self._is_first_load = True
        self._loaded = precedence.loaded_slots(self._model, self._slots, self._has_real_source)
        if checkpoint is not None:
            precedence.check_adapter(self._model, self._loaded, checkpoint)
            self._stored = self._matched(checkpoint, allow_missing)
            self._companions = Companions(self._model, checkpoint)
        self._checkpoint, self._starts_afresh = checkpoint, checkpoint is None
        self._plan_initialisation(seed)

    def plan_to_replace(self, checkpoint: Checkpoint) -> None:
        """Plan to read the checkpoint into a model that has its values already, and initialise nothing."""
        self._stored = self._matched(checkpoint, ())

    def is_stored(self, slot: Slot) -> bool:
        """Whether the slot's value is read from the checkpoint, with `read`."""
        return slot in self._stored

    def is_initialised(self, slot: Slot) -> bool:
        """Whether the slot's value comes from `initial_value`."""
        return slot in self._recorded

    def describe(self, slot: Slot) -> str:
        """The slot and the source of its value, as text that must be the same on all ranks."""
        return slot.describe() + " from the checkpoint" * self.is_stored(slot) + " on meta" * self.is_initialised(slot)

    def read(self, slot: Slot, device: torch.device) -> torch.Tensor:
        """Read this rank's shard of a stored slot. It raises if the checkpoint has different values for tied names.

        The result is packed bytes if the slot keeps the checkpoint's quantized format, and otherwise values.
        """
        if packed := self._packed.get(slot):
            return packed.read(slot.box(self._layout, packed.shape), torch.uint8, device)
        first, *others = self._stored[slot]
        box = slot.box(self._layout)
        part = first.read(box, slot.like.dtype, device)
        for other in others:
            if not _holds(other, box, part):
                raise TracefitError(
                    f"The model ties {first.key} to {other.key}, but {other.path} holds different values for them. "
                    "Build the model without the tie."
                )
        return part

    def initial_value(self, slot: Slot) -> torch.Tensor:
        """The whole value of an initialised slot. A resized embedding includes the checkpoint's rows."""
        recorded, resized = self._recorded[slot], self._resized.get(slot)
        try:
            if resized and resized.before is not None and not (recorded.is_meta and self._replay.steps_for(recorded)):
                return resized.filled(torch.empty(recorded.shape, dtype=recorded.dtype, device="cpu"), with_mean=True)
            whole = (self._replay.value_of(recorded) if recorded.is_meta else recorded.detach()).to(slot.tensor.dtype)
            return resized.filled(whole.cpu(), with_mean=False) if resized and resized.before is None else whole
        except TracefitError:
            raise
        except Exception as error:  # The constructor's ops meet real values only now.
            raise TracefitError(f"Initialising {slot.name} fails, as it would without meta_init: {error}") from error

    def finish(self) -> None:
        """Complete the load once all values have been read.

        This attaches the generation config, warns of what was initialised, kept, ignored or replaced, advances the
        default generator if there was no checkpoint, and removes the hooks of `meta_init`.
        """
        if self._companions is not None:
            self._companions.attach()
        if self._checkpoint is not None and self._layout.is_first and (notes := [*self._notes()]):
            warnings.warn(f"Loading {self._checkpoint.name}: {'; '.join(notes)}.", stacklevel=2)
        if self._checkpoint is not None and self._layout.is_first and (lost := self._replaced()):
            warnings.warn(
                f"{self._checkpoint.name} has replaced the values that the model had for {lost}.", stacklevel=2
            )
        if self._starts_afresh and self._recorded:
            self._move_generator()
        if self._is_first_load:
            history.forget(self._model)

    def _move_generator(self) -> None:
        """Set the default generator as ordinary construction would have left it, on ranks seeded like the first."""
        name, last = streams.state_of(torch.default_generator), streams.last_random_op()
        state = self._replay.state_after(last) if last and self._layout.is_first else None
        first_name, state = self._layout.ranks.from_first((name, state))
        if state is not None and name == first_name:
            torch.set_rng_state(state)

    def _notes(self) -> Iterator[str]:
        made = [x for x in self._recorded if (x.keys or x.is_parameter) and x not in {*self._loaded, *self._resized}]
        kinds = {
            "initialised {}": made,
            "dequantized {}, whose blocks TensorParallel would divide": self._widened,
            "kept what was loaded into {} before": [
                x for x in self._slots if x in self._kept or (x in self._loaded and x not in self._stored)
            ],
            "kept the checkpoint's rows in the resized {}": [*self._resized],
        }
        yield from (text.format(listing(x.name for x in slots)) for text, slots in kinds.items() if slots)
        if self._ignored:
            yield f"ignored {listing(self._ignored)}, which the model lacks"

    def _replaced(self) -> str:
        is_partly_meta = any(each.tensor.is_meta for each in self._slots)
        assigned = [x for x in self._stored if is_partly_meta and self._was_assigned(x)]
        return listing(x.name for x in dict.fromkeys([*filter(self.is_stored, self._loaded), *assigned]))

    def _has_real_source(self, tensor: torch.Tensor) -> bool:
        """Whether the meta tensor's record includes real data.

        Inside `meta_init`, a file's tensors may come out on the meta device too.
        """
        steps = self._replay.steps_for(tensor) if tensor.is_meta else None
        return any(leaves_in(torch.Tensor, (step.args, step.kwargs)) for step in steps or ())

    def _was_assigned(self, slot: Slot) -> bool:
        writes = view_of(slot.tensor).memory.writes if slot.tensor.is_meta else None
        return slot.is_parameter and (writes is None or was_written(slot.tensor) or any(x.copies_real for x in writes))

    def _matched(self, checkpoint: Checkpoint, allow_missing: Sequence[str]) -> names.Match:
        saved = [slot for slot in self._slots if slot.keys or slot.is_parameter]
        own = {key.rpartition(".")[2] for slot in saved for key in slot.keys}
        tensors = with_scales_joined(checkpoint.tensors, own, functools.partial(checks.float8_block_size, checkpoint))
        checkpoint = dataclasses.replace(checkpoint, tensors=tensors)
        found, in_base = names.match(self._model, saved, checkpoint), peft.base_names(self._model)
        used = {key for tensors in found.values() for each in tensors for key in each.sources or [each.key]}
        unused = [key for key in checkpoint.tensors if key not in used]
        known_as = {slot: [slot.name, *slot.keys, *in_base.get(id(slot.tensor), ())] for slot in saved}
        allowed = {x for x in saved if any(_is_selected(name, glob) for name in known_as[x] for glob in allow_missing)}
        found = (
            precedence.without_loaded(self._model, found, self._loaded, checkpoint) if self._is_first_load else found
        )
        self._kept = precedence.already_there(self._model, [*found], checkpoint) if self._is_first_load else set()
        found = {slot: tensors for slot, tensors in found.items() if slot not in self._kept}
        self._resized = resized(self._model, found, allowed.__contains__) if self._is_first_load else {}
        has_adapters = any(".base_layer." in key for key in checkpoint.tensors)
        missing: list[str] = []
        faults: list[str] = []
        for slot in saved:
            if slot not in found:
                is_adapter = bool(in_base) and id(slot.tensor) not in in_base and not has_adapters
                is_spared = slot in allowed or slot in self._loaded or slot in self._kept or is_adapter
                if not (is_spared or pretrained.may_be_missing(self._model, known_as[slot])):
                    missing.append(slot.name)
            elif slot in self._resized:
                found.pop(slot)[0].check(None)
            elif slot in allowed and any(each.shape != slot.like.shape and not each.fault for each in found[slot]):
                del found[slot]
            else:
                faults += filter(None, (misfit(slot.like, slot.is_parameter, each) for each in found[slot]))

        checks.check_not_quantized(checkpoint, unused, bool(faults or missing or (unused and allowed - found.keys())))
        if faults:
            raise TracefitError(
                f"The checkpoint does not fit the model: {listing(faults, 4)}. Build the model with the config that it "
                "was saved from. For new tokens, build it inside meta_init() and then call resize_token_embeddings. "
                "Name a new head in `allow_missing`."
            )
        if missing or (saved and not used):
            raise TracefitError(
                f"The checkpoint {checkpoint.name} lacks {listing(missing) or 'every tensor of the model'}. "
                + (f"It has {listing(unused, 4)}, which the model does not. " if unused else "")
                + "Build the model as it was when it was saved, or name a new head in `allow_missing`."
            )
        for slot, sources in found.items():
            for each in sources:
                each.check(slot.box(self._layout))
            if len(sources) == 1 and slot.is_parameter and not slot.tensor.requires_grad:
                self._keep_packed(slot, sources[0])
        if self._layout.ranks.count > 1:
            read = {key for tensors in found.values() for each in tensors for key in each.sources or [each.key]}
            self.claims = [f"a checkpoint whose bytes give the digest {checks.sample_of(checkpoint, read)}"]
        others = (x for x in unused if not checkpoint.is_native or x.startswith("model."))
        self._ignored = [key for key in others if not pretrained.may_be_unexpected(self._model, key)]
        return found

    def _keep_packed(self, slot: Slot, stored: Stored) -> None:
        """Let a frozen weight keep the checkpoint's quantized format, unless its shards would divide the blocks."""
        if (found := as_packed(stored, slot.like.dtype)) is None:
            return
        dim, packing = self._layout.splits.get(slot.name, self._layout.split_of(slot.tensor)), found[0]
        if (
            dim is not None
            and self._layout.mesh
            and not packing.can_shard(len(stored.shape), dim, self._layout.mesh.size(0))
        ):
            self._widened.append(slot)
        elif self._is_first_load or packing == slot.packing:
            slot.packing, self._packed[slot] = found

    def _plan_initialisation(self, seed: int | None) -> None:
        made = (each for each in self._slots if each.tensor.is_meta or each in self._resized)
        self._recorded = {each: each.tensor for each in made if each not in self._stored}
        loaded = self._loaded.keys() & self._recorded.keys()
        for slot in loaded:
            value, is_recorded = self._loaded[slot].value, self._loaded[slot].is_recorded
            if not is_recorded or self._replay.steps_for(slot.tensor) is None:  # Without a value, it is unknown.
                self._recorded[slot] = torch.empty_like(slot.tensor) if value is None else value
        for slot, (stored, before) in self._resized.items():
            if before is not None:
                self._replay.override(before, functools.partial(stored.read, None, slot.tensor.dtype, "cpu"))
        if in_base := peft.base_names(self._model):
            peft.check_initialisation(self._model, {id(slot.tensor) for slot in self._recorded.keys() - loaded})
            for slot, (stored, *_) in self._stored.items():  # Some adapters start from the base's loaded weights.
                if slot.tensor.is_meta and id(slot.tensor) in in_base:
                    self._replay.override(slot.tensor, functools.partial(stored.read, None, slot.tensor.dtype, "cpu"))
        # A record with a gap is not replaced by the model's scheme, which would silently undo what fills the gap.
        special = peft.unknown_without_recording(self._model) | {id(slot.tensor) for slot in loaded}
        special |= history.with_lost_records(self._model)
        fresh = [each for each in self._unknown() if was_never_recorded(each.tensor) and id(each.tensor) not in special]
        blank = [
            slot for slot, x in self._recorded.items() if not slot.is_parameter and x.is_meta and self._is_blank(x)
        ]
        if fresh or blank:
            for slot, tensor in initialised_by_scheme(self._model, fresh, blank).items():
                if slot in fresh or not tensor.is_meta or self._replay.steps_for(tensor):
                    self._recorded[slot] = tensor
        if unknown := self._unknown():
            raise TracefitError(
                f"How the model sets {listing(slot.name for slot in unknown)} is unknown, and no checkpoint says. "
                "Build the model, and make any cast or change to it, inside `with tracefit.meta_init():`."
            )
        if seed is not None:
            self._replay.reseed((each for each in self._recorded.values() if each.is_meta), int(seed))

    def _is_blank(self, tensor: torch.Tensor) -> bool:
        """Whether the tensor's record only allocates it, as `from_pretrained` leaves a computed buffer on meta."""
        steps = self._replay.steps_for(tensor)
        return bool(steps and tensor.numel()) and all(step.is_blank for step in steps or ())

    def _unknown(self) -> list[Slot]:
        on_meta = {slot: tensor for slot, tensor in self._recorded.items() if tensor.is_meta and tensor.numel()}
        have_mean = {slot for slot, each in self._resized.items() if each.before is not None}
        return [slot for slot, x in on_meta.items() if slot not in have_mean and self._replay.steps_for(x) is None]


def _is_selected(name: str, glob: str) -> bool:
    """Whether the glob matches the tensor's name, or the name of a module that contains the tensor."""
    return fnmatchcase(name, glob) or fnmatchcase(name, f"{glob}.*")


def misfit(tensor: torch.Tensor, is_parameter: bool, stored: Stored) -> str | None:
    """Why `stored` cannot be loaded into `tensor`, as text for an error, or None if it can."""
    if stored.fault:
        return f"{stored} {stored.fault}"
    if stored.shape != tensor.shape:
        return f"{stored} has the shape {list(stored.shape)} instead of {list(tensor.shape)}"
    # Quantized weights mean nothing without their scales, so a cast would be silently wrong.
    is_plain_float = stored.dtype.is_floating_point and stored.dtype.itemsize > 1
    if stored.dtype != tensor.dtype and is_parameter and not (is_plain_float and tensor.is_floating_point()):
        return f"{stored} is {stored.dtype}, which does not cast to {tensor.dtype}"
    return None


def _holds(stored: Stored, box: Box | None, part: torch.Tensor) -> bool:
    """Whether `stored` has the very bits of `part` in this box. It is read a few rows at a time."""
    part = torch.atleast_1d(part)
    rows, *rest = box or map(range, part.shape)
    step = max(1, _COMPARED_BYTES * len(part) // max(1, part.nbytes))
    for start in range(0, len(part), step):
        theirs = stored.read((rows[start : start + step], *rest) if stored.shape else None, part.dtype, part.device)
        if not torch.equal(as_bytes(theirs), as_bytes(part[start : start + step])):
            return False
    return True
