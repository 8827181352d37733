"""Training checkpoints: a `torch.distributed.checkpoint` folder that is replaced atomically.

Each save writes its data into a new subfolder. Only when all of it is on disk does a rename make the folder's
`.metadata` point there. docs/checkpoints.md describes the keys.
"""

import contextlib
import dataclasses
import io
import os
import pickle
import re
import shutil
import uuid
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import numpy
import torch
from torch import nn
from torch.distributed.tensor import DTensor

from tracefit.compat.private import tree_map_only
from tracefit.errors import TracefitError, listing
from tracefit.executors.rng import default_generator
from tracefit.integrations import quantized
from tracefit.materialize.formats.distributed import METADATA, Folder, sealed
from tracefit.materialize.state_dict import check_not_interrupted, original, packings_in, steps_taken
from tracefit.mesh.claims import Claim
from tracefit.mesh.groups import closing_on_error, lost_contact
from tracefit.mesh.layout import Layout
from tracefit.mesh.protection import on_mesh

FORMAT_VERSION = 1
_LOCK_SECONDS = 20
_DATA_FOLDER = re.compile(r"tracefit-[0-9a-f]{32}")


def save(folder: str | os.PathLike[str], model: nn.Module, optimizer: torch.optim.Optimizer | None = None) -> None:
    """Save a training checkpoint: the weights, buffers, generator state and, if given, the optimizer's state.

    Every rank must call it. Each rank writes its own shards, so all must see `folder`. If the save fails or is killed,
    the checkpoint that was there before is still intact. `load` resumes from the result.

    Args:
        folder: The folder to write to, in the format of `torch.distributed.checkpoint`. It is created if necessary.
        model: The jitted model, or the module that was jitted.
        optimizer: The model's optimizer, if its state and settings should be saved too.

    Example:
        if step % 1000 == 0:
            tracefit.save("run", model, optimizer)
    """
    _save(folder, model, optimizer, has_weights=True)


def save_optimizer(folder: str, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    """Save as `save` does but without the model's state dict, for a trainer that has its own files for that."""
    _save(folder, model, optimizer, has_weights=False)


def _save(folder: object, model: nn.Module, optimizer: torch.optim.Optimizer | None, has_weights: bool) -> None:
    layout = Layout.of(module := original(model))
    with layout.ranks.signals_held(), contextlib.ExitStack() as stack:
        with layout.ranks.together("Every rank must call save, with the same arguments.") as vote:
            check_not_interrupted(model)
            path = as_folder(folder)
            if layout.mesh and any((layout.mesh.mesh.diff(dim=dim) < 0).any() for dim in range(layout.mesh.ndim)):
                raise TracefitError(
                    "torch would save the shards of this mesh in the wrong order. Let its ranks ascend."
                )
            state = _state(module, optimizer, layout, has_weights)
            vote.claim = Claim([f"a call of save with{'out' * (optimizer is None)} an optimizer", steps_taken(layout)])
            name = stack.enter_context(_data_folder(path)) if layout.is_first else None
        name = layout.ranks.from_first(name)
        with layout.ranks.together():
            if not (path / str(name)).is_dir():
                raise TracefitError(f"{path} is not the folder that the first rank sees. Save to one that all share.")
        _write(state, path / str(name), layout)
        with layout.ranks.together(), writing_to(path):
            if layout.is_first:
                _commit(path, str(name))


def as_folder(folder: object) -> Path:
    """The `folder` argument as a path with `~` expanded. It raises if the argument is not a path, or is empty."""
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise TracefitError(f"The first argument must name a folder, but is {folder!r:.40}.")
    return Path(os.path.expanduser(folder))


@contextlib.contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """Turn an `OSError` in the block into a `TracefitError` that names the folder."""
    try:
        yield
    except OSError as error:
        raise TracefitError(f"Cannot write to {folder}: {error}. Free some space, or name another folder.") from error


def parameter_names(module: nn.Module, optimizer: torch.optim.Optimizer) -> list[list[str]]:
    """The module's names for the parameters in each of the optimizer's groups."""
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TracefitError(f"`optimizer` must be a torch optimizer, not a {type(optimizer).__name__}.")
    names = {id(parameter): name for name, parameter in module.named_parameters()}
    if any(id(each) not in names for group in optimizer.param_groups for each in group["params"]):
        raise TracefitError(
            "The optimizer has parameters that the model lacks. Make it after thunder.jit, for this model."
        )
    return [[names[id(each)] for each in group["params"]] for group in optimizer.param_groups]


def generators(module: nn.Module) -> dict[str, torch.Generator]:
    """The default random generators of the CPU and of the model's device, by device type."""
    devices = [torch.device("cpu"), *(each.device for each in (*module.parameters(), *module.buffers()))]
    if torch.cuda.is_initialized():  # Weights that are offloaded do not show where the model computes.
        devices.insert(0, torch.device("cuda", torch.cuda.current_device()))
    return {device.type: default_generator(device) for device in dict.fromkeys(devices)}


def _state(
    module: nn.Module, optimizer: torch.optim.Optimizer | None, layout: Layout, has_weights: bool
) -> dict[str, Any]:
    """The nested dict that this rank gives to `torch.distributed.checkpoint`.

    A key that several ranks have is written by any one of them, so a value that may differ gets a key for each rank.
    """
    entries = module.state_dict() if has_weights else {}
    shards = {key: value for key, value in entries.items() if isinstance(value, DTensor)}
    others = {key: _entry(key, value) for key, value in entries.items() if key not in shards}
    own: dict[str, Any] = {"generators": {kind: each.get_state() for kind, each in generators(module).items()}}
    state: dict[str, Any] = {
        "tracefit": {"format_version": FORMAT_VERSION, "ranks": layout.ranks.count},
        "model": shards | others if layout.is_first else shards,
        "ranks": {str(layout.ranks.rank): own if layout.is_first else own | {"model": others}},
    }
    if has_weights and (packings := packings_in(module)):
        state["tracefit"]["packings"] = ({key: tuple(each) for key, each in packings.items()},)
    if optimizer is not None:
        names = [name for group in parameter_names(module, optimizer) for name in group]
        packed = optimizer.state_dict()
        groups = [group | {"params": [names[index] for index in group["params"]]} for group in packed["param_groups"]]
        if quantized.has_own_state(optimizer):
            packed["state"], named = {}, dict(module.named_parameters())
            stepped = (name for name in names if optimizer.state.get(named[name]))
            own_state = {name: _own_entries(optimizer, named[name]) for name in stepped}
            state["ranks"][str(layout.ranks.rank)]["optimizer"] = own_state
        state["optimizer"] = {
            "class": (type(optimizer).__name__,),
            "param_groups": _entry("the optimizer's param_groups", groups),
            "state": {
                names[index]: {key: _entry(f"the optimizer's {key}", x, layout.mesh) for key, x in values.items()}
                for index, values in packed["state"].items()
            },
        }
    return state


def _own_entries(optimizer: torch.optim.Optimizer, parameter: Any) -> dict[str, Any]:
    if quantized.has_local_state(optimizer) and isinstance(parameter, DTensor):
        quantized.check_owner(parameter, optimizer.state[parameter])
    parts = {key: quantized.flattened(x) for key, x in quantized.entries_to_save(optimizer.state[parameter]).items()}
    return {key: x if isinstance(x, dict) else _entry(f"the optimizer's {key}", x) for key, x in parts.items()}


def _entry(what: str, value: Any, mesh: Any = None) -> Any:
    """The value in the form in which it is saved, after a check that it can be loaded safely.

    A tensor stays a tensor. Any other value goes into a tuple of one, which torch saves whole instead of flattening it.
    """
    if isinstance(value, DTensor) and any(each.is_partial() for each in value.placements):
        raise TracefitError(f"{what} is a partial sum, which cannot be saved. Use an elementwise optimizer.")
    if isinstance(value, torch.Tensor):
        return on_mesh(value, mesh) if isinstance(value, DTensor) and mesh is not None else value
    value = tree_map_only(numpy.generic, lambda number: number.item(), value)  # As schedulers leave them.
    try:
        data = io.BytesIO()
        torch.save(value, data)
        data.seek(0)
        unsafe = torch.serialization.get_unsafe_globals_in_checkpoint(data)
    except (pickle.PicklingError, AttributeError, TypeError):
        unsafe = [type(value).__name__]
    if unsafe or b"torch.distributed.tensor" in data.getvalue():
        raise TracefitError(
            f"{what} holds {listing(unsafe) or 'shards inside a container'}, which could not be loaded without running "
            "code. Use tensors, and Python's own numbers and containers."
        )
    return (value,)


@contextlib.contextmanager
def _data_folder(folder: Path) -> Iterator[str]:
    """Lock the folder, and yield the name of a new subfolder for the data.

    Before and after the block, the data subfolders that `.metadata` does not point to are removed.
    """
    name = f"tracefit-{uuid.uuid4().hex}"
    with contextlib.ExitStack() as stack:
        with writing_to(folder):
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(_lock(folder))
            _remove_unused(folder)
            stack.callback(_remove_unused, folder)
            (folder / name).mkdir()
        yield name


def _lock(folder: Path) -> Any:
    """Acquire the folder's lock file. It waits for another save only while that save is seen to write."""
    lock, written = filelock.FileLock(folder / ".lock"), None
    with contextlib.suppress(filelock.Timeout):
        return lock.acquire(timeout=2)
    warnings.warn(f"Waiting for another process to finish its save to {folder}.", stacklevel=2)
    while written != (written := _bytes_in(folder)):
        with contextlib.suppress(filelock.Timeout):
            return lock.acquire(timeout=_LOCK_SECONDS)
    raise TracefitError(
        f"Another save holds {lock.lock_file}, and has written nothing for {_LOCK_SECONDS} s. If none is running, as "
        "after a crash on another host, remove that file."
    )


def _bytes_in(folder: Path) -> int:
    total = 0
    for path in folder.glob("tracefit-*/*"):
        with contextlib.suppress(FileNotFoundError):
            total += path.stat().st_size
    return total


def _remove_unused(folder: Path) -> None:
    try:
        files = Folder(folder).files if (folder / METADATA).exists() else ()
    except TracefitError:
        return  # Someone may want to salvage them.
    used = {name.partition("/")[0] for name in files}
    for path in folder.iterdir():
        if _DATA_FOLDER.fullmatch(path.name) and path.name not in used:
            shutil.rmtree(path, ignore_errors=True)


def _write(state: dict[str, Any], folder: Path, layout: Layout) -> None:
    import torch.distributed.checkpoint as dcp  # It takes a while, and most programs never save.

    group = None if layout.ranks.control is None else layout.ranks.control.group
    try:
        with warnings.catch_warnings(), closing_on_error(group is not None, Exception), lost_contact():
            warnings.filterwarnings("ignore", ".*single process")
            writer = dcp.FileSystemWriter(folder, sync_files=True)
            dcp.save(state, storage_writer=writer, process_group=group, no_dist=group is None)
    except dcp.CheckpointException as error:  # All ranks get it.
        rank, (cause, _) = min(error.failures.items())
        raise TracefitError(
            f"Rank {rank} cannot write to {folder.parent}: {_cause_of(cause, folder)}. "
            "Free some space, or name another folder. What was saved there before is unchanged."
        ) from None


def _cause_of(error: BaseException, folder: Path) -> str:
    """Describe why a write failed.

    torch's writer hides the system's error behind one of its own, or drops it if it comes from another rank.
    """
    first: BaseException | None = error
    while first is not None and not isinstance(first, OSError):
        first = first.__context__
    if first is None and "unexpected pos" in str(error):
        free = shutil.disk_usage(folder).free
        return f"a file was cut short, as by a full disk or a quota ({free:,} bytes are free)"
    return str(first or error)


def _commit(folder: Path, name: str) -> None:
    from torch.distributed.checkpoint import FileSystemReader

    metadata: Any = FileSystemReader(folder / name).read_metadata()  # What `save` returns can lack the locations.
    metadata.storage_meta.checkpoint_id = None  # It is this machine's path.
    metadata.storage_data = {
        index: dataclasses.replace(place, relative_path=f"{name}/{place.relative_path}")
        for index, place in metadata.storage_data.items()
    }
    draft = folder / name / METADATA
    draft.write_bytes(sealed(pickle.dumps(metadata)))
    for path in (draft, folder / name, folder):
        sync(path)
    draft.replace(folder / METADATA)
    sync(folder)


def sync(path: Path) -> None:
    """Make a file, or a folder's list of names, survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
