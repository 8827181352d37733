"""Resuming from a training checkpoint, on any number of ranks."""

import hashlib
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import Replicate, Shard

from tracefit.compat import dtensor
from tracefit.compat.private import tree_map
from tracefit.errors import TracefitError, listing
from tracefit.executors.quantized.formats import Packing
from tracefit.integrations import quantized
from tracefit.materialize.formats.distributed import METADATA, Folder, check_no_lost_metadata
from tracefit.materialize.formats.files import open_checkpoint
from tracefit.materialize.formats.stored import Stored, damaged
from tracefit.materialize.save import FORMAT_VERSION, as_folder, generators, parameter_names
from tracefit.materialize.slots import slots_of
from tracefit.materialize.source import Source, misfit
from tracefit.materialize.state_dict import layout_of, original, packings_in, repacked, trainings_in
from tracefit.mesh import protection
from tracefit.mesh.claims import Claim
from tracefit.mesh.layout import Layout
from tracefit.mesh.shards import Box

Tree = dict[str, Any]


def load(folder: str | os.PathLike[str], model: nn.Module, optimizer: torch.optim.Optimizer | None = None) -> None:
    """Restore in place the weights, buffers, generators and optimizer state that `save` wrote.

    Every rank must call it. The number of ranks may differ from that of the save, unless the optimizer is quantized.
    Nothing is changed until every rank has checked all that it will read, checksums included.

    Args:
        folder: The folder that was given to `save`.
        model: The jitted model, built as it was for the save.
        optimizer: The optimizer to restore, if any. It must have the class and the parameter groups of the saved one.

    Example:
        model = thunder.jit(model, transforms=[tracefit.FSDP()])
        optimizer = torch.optim.AdamW(model.parameters())
        tracefit.load("run", model, optimizer)
    """
    module, layout = original(model), layout_of(model)
    with layout.ranks.together("Every rank must call load, with the same checkpoint.") as vote:
        saved = _Saved(as_folder(folder), layout)
        actions = [saved.for_model(module), saved.for_generators(module)]
        if optimizer is not None:
            actions.append(saved.for_optimizer(model, optimizer))
        vote.claim = Claim(["a call of load", *sorted(saved.files)])
    with layout.ranks.signals_held(), layout.ranks.together(), torch.no_grad():
        for each in trainings_in(model):
            each.forget_updates()
        for action in actions:
            action()
        protection.reset_steps(layout.mesh)


def load_optimizer(folder: str, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    """Restore the optimizer state that `save_optimizer` wrote. Every rank must call it."""
    layout = Layout.of(original(model))
    with layout.ranks.together("Every rank must resume from the same checkpoint.") as vote:
        saved = _Saved(as_folder(folder), layout)
        action, vote.claim = saved.for_optimizer(model, optimizer), Claim(sorted(saved.files))
    with layout.ranks.signals_held(), layout.ranks.together(), torch.no_grad():
        action()


def load_weights(folder: str, model: nn.Module, layout: Layout) -> None:
    """Copy weights into the model's existing shards, from any checkpoint that `Materialize` reads."""
    with layout.ranks.together("Every rank must resume from the same checkpoint.") as vote:
        slots = slots_of(module := original(model))
        source = Source(module, slots, layout)
        source.plan_to_replace(open_checkpoint(folder))
        vote.claim = Claim([*map(source.describe, slots), *source.claims])
    with layout.ranks.signals_held(), layout.ranks.together(), torch.no_grad():
        for slot in filter(source.is_stored, slots):
            part = repacked(slot.name, slot.tensor, source.read(slot, torch.device("cpu")))
            dtensor.local(slot.tensor).detach().copy_(part)
            torch.autograd.graph.increment_version(slot.tensor)


def _format(packing: Packing | None) -> str:
    return f"in {packing.format} of {packing.dtype}" if packing else "unquantized"


class _Saved:
    """A checkpoint from `save` that is open for loading.

    Each `for_` method only checks, and returns the function that then makes the change.
    """

    def __init__(self, path: Any, layout: Layout) -> None:
        if not (path / METADATA).exists():
            check_no_lost_metadata(path)
            raise TracefitError(f"{path} has no checkpoint from tracefit.save. Materialize loads weights alone.")
        folder = Folder(path, checksums=True)
        if "tracefit.format_version" not in folder.objects:
            raise TracefitError(f"{path} was not written by tracefit.save. Load its weights with Materialize.")
        if (version := folder.read_object("tracefit.format_version")) != FORMAT_VERSION:
            raise TracefitError(f"{path} has format version {version}, which is newer than this tracefit. Upgrade it.")
        if not folder.is_sealed:
            raise damaged(path / METADATA, "it has lost its checksum")

        self.files = folder.files
        self._path, self._layout, self._folder = path, layout, folder
        self._tree: Tree = {}
        for key, (*outer, last) in folder.nesting.items():
            branch = self._tree
            for step in outer:
                branch = branch.setdefault(str(step), {})
            branch[str(last)] = folder.tensors.get(key, key)
        self._rank = layout.ranks.batch_group[0]  # Ranks that share a batch must have the same buffers.
        self._same_ranks = layout.ranks.count == folder.read_object("tracefit.ranks")

    def for_model(self, module: nn.Module) -> Callable[[], None]:
        """Check that the checkpoint fits the module, and return the function that loads its state dict."""
        entries = self._tree.get("model", {})
        if self._same_ranks:
            entries = entries | self._tree["ranks"][str(self._rank)].get("model", {})
        state = module.state_dict(keep_vars=True)
        faults = [f"it lacks {key}" for key in state if key not in entries]
        faults += [f"the model lacks {key}" for key in entries if key not in state]
        saved, own = self._folder.packings(), packings_in(module)
        faults += [
            f"it has {key} {_format(saved.get(key))}, and the model {_format(own.get(key))}"
            for key in state
            if key in entries and saved.get(key) != own.get(key)
        ]
        held = {id(each) for each in (*module.parameters(), *module.buffers())}
        targets: dict[int, tuple[torch.Tensor, Stored]] = {}
        for key, value in state.items():
            if id(value) in held and isinstance(stored := entries.get(key), Stored):
                faults += filter(None, [misfit(value, isinstance(value, nn.Parameter), stored)])
                targets.setdefault(id(value), (value, stored))
        if faults:
            raise TracefitError(f"{self._path} is from another model: {listing(faults, 4)}. Build the same model.")
        for tensor, stored in targets.values():
            stored.check(self._box(tensor))
        # Extra state, and what state-dict hooks have made, goes through the modules' own loading code.
        others = {key: self._value(entries[key]) for key, value in state.items() if id(value) not in targets}
        packed = tuple(f"{name}." for name, each in module.named_parameters() if quantized.is_packed(each))
        for key in [each for each in others if each.startswith(packed)]:  # No module loads its scales.
            if not torch.equal(others.pop(key), state.pop(key).cpu()):
                raise TracefitError(f"{self._path} has another {key}. Quantize the same weights in the same way.")

        def apply() -> None:
            for tensor, stored in targets.values():
                stored.read_into(dtensor.local(tensor).detach(), self._box(tensor))
                torch.autograd.graph.increment_version(tensor)
            if others:
                module.load_state_dict(state | others)

        return apply

    def for_generators(self, module: nn.Module) -> Callable[[], None]:
        """Return the function that restores the states of this rank's default random generators.

        A rank that the saved run did not have gets a seed of its own, which is derived from the first rank's state.
        """
        is_new = str(self._rank) not in self._tree["ranks"]
        saved = self._tree["ranks"]["0" if is_new else str(self._rank)]["generators"]
        states = {kind: self._value(stored) for kind, stored in saved.items()}

        def apply() -> None:
            for kind, generator in generators(module).items():
                if is_new or kind not in states:
                    seed = hashlib.blake2b(states["cpu"].numpy().tobytes() + bytes(self._rank), digest_size=4)
                    generator.manual_seed(int.from_bytes(seed.digest()))
                else:
                    generator.set_state(states[kind])

        return apply

    def for_optimizer(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> Callable[[], None]:
        """Check the optimizer's class and groups, and return the function that loads its state and settings."""
        names = parameter_names(module := original(model), optimizer)
        if "optimizer" not in self._tree:
            raise TracefitError(f"{self._path} was saved without an optimizer. Load it without one.")
        groups = self._value(self._tree["optimizer"]["param_groups"])
        if [set(group["params"]) for group in groups] != list(map(set, names)):
            raise TracefitError(
                f"The optimizer in {self._path} has other groups of parameters, of the sizes "
                f"{[len(group['params']) for group in groups]}. Make the optimizer as before, or load without it."
            )
        if (kind := self._value(self._tree["optimizer"]["class"])) != type(optimizer).__name__:
            raise TracefitError(
                f"The optimizer in {self._path} is of the class {kind}. Make the same, or load without it."
            )
        parameters = dict(module.named_parameters())
        readers = {
            name: {key: self._state_reader(parameters[name], key, entry) for key, entry in entries.items()}
            for name, entries in self._tree["optimizer"].get("state", {}).items()
        }
        own = self._own_state()

        def apply() -> None:
            optimizer.state.clear()  # First, or there would be two copies at once.
            placers = (each.placer_for(optimizer) for each in trainings_in(model))
            keep = next(filter(None, placers), lambda _, key, value: value)
            state = {
                name: {key: keep(parameters[name], key, read()) for key, read in entries.items()}
                for name, entries in readers.items()
            }
            ordered = [group | {"params": params} for group, params in zip(groups, names, strict=True)]
            optimizer.load_state_dict({"state": state, "param_groups": ordered})
            for name, entries in own.items():
                optimizer.state[parameters[name]] = quantized.restored(optimizer, parameters[name], entries)

        return apply

    def _own_state(self) -> dict[str, dict[str, Any]]:
        """The state of a quantized optimizer, which each rank has saved for itself. It is empty for any other."""
        if "optimizer" not in self._tree["ranks"]["0"]:
            return {}
        if not self._same_ranks:
            raise TracefitError(
                f"The optimizer in {self._path} is quantized in blocks of each rank's shards. Resume on "
                f"{len(self._tree['ranks'])} ranks, or load without the optimizer."
            )
        entries = self._tree["ranks"][str(self._layout.ranks.rank)]["optimizer"]
        return tree_map(self._value, entries, is_leaf=lambda each: not isinstance(each, dict))

    def _state_reader(self, parameter: torch.Tensor, key: str, entry: Stored | str) -> Callable[[], Any]:
        """Return the function that reads one entry of a parameter's optimizer state.

        State with the parameter's dimensions is sharded like it. A step count is a plain tensor on every rank.
        """
        if not isinstance(entry, Stored) or len(entry.shape) != parameter.dim() or key == "step":
            value = self._value(entry)
            return lambda: value
        placements = [
            Replicate() if isinstance(each, Shard) and entry.shape[each.dim] != parameter.size(each.dim) else each
            for each in getattr(parameter, "placements", ())
        ]
        entry.check(box := self._layout.box(entry.shape, placements))

        def read() -> torch.Tensor:
            part = entry.read(box, entry.dtype, parameter.device)
            return dtensor.wrap(part, self._layout.mesh, placements, entry.shape) if placements else part

        return read

    def _box(self, tensor: torch.Tensor) -> Box | None:
        return self._layout.box(tensor.shape, getattr(tensor, "placements", ()))

    def _value(self, entry: Stored | str) -> Any:
        return entry.read(None, entry.dtype, "cpu") if isinstance(entry, Stored) else self._folder.read_object(entry)[0]
