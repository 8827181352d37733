import contextlib
import io
import os
import resource
import signal
from pathlib import Path

import numpy
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn

from tests.materialize.loading import assert_equal, loaded
from tests.models import mlp
from tests.parity import backward_on, jit, rows, whole
from tests.ranks import die, on_ranks
from tracefit import FSDP, Materialize, Rematerialize, TracefitError, full_state_dict, load, save

FIXTURE = Path(__file__).parent / "format_1"


class Model(nn.Module):
    """Dropout, batch statistics, a tie, a scalar, a frozen weight and extra state. `FIXTURE` was saved from it."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Dropout(), nn.Linear(5, 5), nn.Linear(5, 5))
        self.layers[4].weight = self.layers[3].weight
        self.layers[0].bias.requires_grad_(False)
        self.scale = nn.Parameter(torch.tensor(1.5))
        self.notes = {"run": torch.randint(99, ()).item()}

    def forward(self, x):
        return self.layers(x) * self.scale

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, state):
        self.notes = state


def start(seed, kind=torch.optim.AdamW, **options):
    torch.manual_seed(seed)
    model = loaded(Model, None, FSDP(), Rematerialize())
    groups = [{"params": model.layers.parameters()}, {"params": [model.scale], "lr": 0.1 + seed}]
    torch.manual_seed(10 * seed + rank())
    return model, kind(groups, lr=0.01, **options)


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def train(model, optimizer, steps):
    for step in steps:
        backward_on(rows(step, rank()))(model)
        optimizer.step()
        optimizer.zero_grad()


def snapshot(model, optimizer):
    state = optimizer.state_dict()
    tensors = {
        (index, key): whole(value).clone() for index, each in state["state"].items() for key, value in each.items()
    }
    return full_state_dict(model), tensors, [group["lr"] for group in state["param_groups"]]


@pytest.mark.parametrize(
    ("kind", "options"),
    [(torch.optim.AdamW, {}), (torch.optim.AdamW, {"fused": True}), (torch.optim.SGD, {"momentum": 0.9})],
)
@on_ranks(2)
def test_a_resumed_run_continues_bit_for_bit(kind, options, tmp_path):
    first = start(0, kind, **options)
    for step in range(2):
        train(*first, [step])
        save(tmp_path, *first)
    train(*first, [2, 3])
    expected = snapshot(*first), dict(first[0].named_buffers()), torch.get_rng_state()

    second = start(1, kind, **options)
    load(str(tmp_path), *second)
    train(*second, [2, 3])
    assert_equal((snapshot(*second), dict(second[0].named_buffers()), torch.get_rng_state()), expected)
    assert len([path for path in tmp_path.iterdir() if path.is_dir()]) == 1


def write_checkpoint(folder):
    run = start(0)
    train(*run, [0, 1])
    save(folder / "checkpoint", *run)
    expected = snapshot(*run)
    if rank() == 0:
        torch.save(expected, folder / "expected.pt")


def check_checkpoint(folder):
    run = start(1)
    load(folder / "checkpoint", *run)
    assert_equal(snapshot(*run), torch.load(folder / "expected.pt"))
    assert_equal(full_state_dict(loaded(Model, folder / "checkpoint", FSDP()))["scale"], snapshot(*run)[0]["scale"])
    if dist.is_initialized():
        draws = [None] * dist.get_world_size()
        dist.all_gather_object(draws, torch.rand(()).item())
        assert len(set(draws)) == len(draws)
    train(*run, [2])


def test_other_numbers_of_ranks(tmp_path):
    on_ranks(2)(write_checkpoint)(folder=tmp_path / "two")
    on_ranks(3)(check_checkpoint)(folder=tmp_path / "two")
    check_checkpoint(tmp_path / "two")
    write_checkpoint(tmp_path / "one")
    on_ranks(2)(check_checkpoint)(folder=tmp_path / "one")


def test_format_1_still_opens():
    check_checkpoint(FIXTURE)


def test_torchs_own_loader_reads_the_weights(tmp_path):
    save(tmp_path, jit(mlp()))
    state = {key: torch.zeros_like(value) for key, value in mlp().state_dict().items()}
    with pytest.warns(UserWarning, match="single process"):
        dcp.load({"model": state}, checkpoint_id=tmp_path)
    assert_equal(state, mlp().state_dict())


def save_and_be_killed(folder, victim, function, after):
    """The `victim` is killed in its call number `after` of `function`."""
    owner, name = {"write": (torch, "save"), "sync": (os, "fsync"), "commit": (Path, "replace")}[function]
    original, calls = getattr(owner, name), iter(range(after))

    def fatal(*args, **kwargs):
        is_file = function != "write" or not isinstance(args[1], io.BytesIO)
        if is_file and next(calls, None) is None:
            die()
        return original(*args, **kwargs)

    run = start(2)
    train(*run, [0])
    if rank() == victim:
        setattr(owner, name, fatal)
    with pytest.raises(TracefitError, match="lost contact"):
        save(folder / "checkpoint", *run)


def test_a_killed_save_leaves_the_previous_checkpoint(tmp_path):
    on_ranks(2)(write_checkpoint)(folder=tmp_path)
    for victim, function, after in [(1, "write", 3), (0, "sync", 0), (0, "commit", 0)]:
        on_ranks(2)(save_and_be_killed)(folder=tmp_path, victim=victim, function=function, after=after)
        check_checkpoint(tmp_path)
    write_checkpoint(tmp_path)
    assert len([path for path in (tmp_path / "checkpoint").iterdir() if path.is_dir()]) == 1


@contextlib.contextmanager
def files_of_at_most(size):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@on_ranks(2)
def test_a_full_disk_leaves_the_previous_checkpoint(tmp_path):
    write_checkpoint(tmp_path)
    run = start(2)
    with files_of_at_most([2**30, 5000][rank()]), pytest.raises(TracefitError, match=r"Rank 1 cannot write.*too large"):
        save(tmp_path / "checkpoint", *run)
    check_checkpoint(tmp_path)
    assert len([path for path in (tmp_path / "checkpoint").iterdir() if path.is_dir()]) == 1


@on_ranks(2)
def test_one_wrong_bit_stops_every_rank_before_any_change(tmp_path):
    saved = start(0)
    save(tmp_path, *saved)
    if rank() == 1:
        (path,) = tmp_path.glob("*/__1_0.distcp")
        data = bytearray(path.read_bytes())
        data[data.index(saved[0].layers[0].weight.to_local().detach().numpy().tobytes())] ^= 1
        path.write_bytes(data)
    dist.barrier()
    run = start(1)
    before = snapshot(*run), torch.get_rng_state()
    with pytest.raises(TracefitError, match=r"layers\.0\.weight cannot be loaded.*__1_0\.distcp.*checksum"):
        load(tmp_path, *run)
    assert_equal((snapshot(*run), torch.get_rng_state()), before)


def test_a_checkpoint_that_does_not_fit_is_refused(tmp_path, monkeypatch):
    model, optimizer = start(0)
    with pytest.raises(TracefitError, match="has no checkpoint"):
        load(tmp_path, model)
    save(tmp_path, model)
    with pytest.raises(TracefitError, match="saved without an optimizer"):
        load(tmp_path, model, optimizer)
    with pytest.raises(TracefitError, match=r"another model: it lacks 0\.0\.weight"):
        load(tmp_path, jit(mlp()))
    save(tmp_path, model, optimizer)
    with pytest.raises(TracefitError, match="other groups"):
        load(tmp_path, model, torch.optim.AdamW(model.parameters()))
    with pytest.raises(TracefitError, match="class AdamW"):
        load(tmp_path, *start(0, torch.optim.SGD))
    with pytest.raises(TracefitError, match="parameters that the model lacks"):
        save(tmp_path, model, torch.optim.AdamW(mlp().parameters()))
    model.notes = {"path": tmp_path}
    with pytest.raises(TracefitError, match="without running code"):
        save(tmp_path, model)
    monkeypatch.setattr("tracefit.materialize.load.FORMAT_VERSION", 0)
    with pytest.raises(TracefitError, match="format version 1, which is newer"):
        load(tmp_path, model)


def test_a_wrong_bit_in_the_metadata(tmp_path):
    model, optimizer = start(0)
    optimizer.param_groups[0]["lr"] = numpy.float64(0.5)
    save(tmp_path, model, optimizer)
    data = (tmp_path / ".metadata").read_bytes()
    for position in (*range(0, len(data), 401), len(data) - 70, len(data) - 1):
        (tmp_path / ".metadata").write_bytes(data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :])
        with pytest.raises(TracefitError, match="checksum"):
            load(tmp_path, model, optimizer)


@pytest.mark.parametrize("size", [600, 700, 5000])
def test_a_full_disk_is_named_wherever_it_cuts_a_file(size, tmp_path):
    with files_of_at_most(size), pytest.raises(TracefitError, match=r"cannot write.*(too large|full disk)"):
        save(tmp_path, torch.nn.Linear(64, 64))


def test_a_copy_without_its_hidden_file(tmp_path):
    save(tmp_path, model := torch.nn.Linear(4, 4))
    (tmp_path / ".metadata").unlink()
    for attempt in lambda: load(tmp_path, model), lambda: jit(model, Materialize(tmp_path)):
        with pytest.raises(TracefitError, match=r"not its hidden file \.metadata"):
            attempt()
