"""Seeded faults at any point of a step, a save or an export: python -m tests.mesh.faults [TRIALS [FIRST_SEED]]

No rank may wait for more than ten seconds, and the last checkpoint and export must open and be whole.
"""

import contextlib
import os
import random
import signal
import sys
import tempfile
import time
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

import tracefit
from tests.models import mlp
from tests.parity import jit, rows
from tests.ranks import die, on_ranks
from tracefit import FSDP, Fit, Materialize, TensorParallel, TracefitError
from tracefit.materialize.formats import safetensor

SECONDS = 10
KINDS, PHASES = ("exception", "out of memory", "signal", "interrupt", "kill"), ("step", "save", "export")


class Injected(RuntimeError):
    pass


class AtOp(TorchDispatchMode):
    def __init__(self, tick):
        super().__init__()
        self.tick = tick

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.tick()
        return func(*args, **kwargs or {})


@contextlib.contextmanager
def at_call(tick):
    """Each call of a C function from tracefit's own code, or from pathlib's."""
    own = os.path.dirname(tracefit.__file__), sys.modules["pathlib"].__file__
    sys.setprofile(lambda frame, event, _: event == "c_call" and frame.f_code.co_filename.startswith(own) and tick())
    try:
        yield
    finally:
        sys.setprofile(None)


def fault(kind, everyone):
    if kind == "kill":
        die()
    if kind in ("signal", "interrupt"):
        for process in everyone:
            os.kill(process, signal.SIGTERM if kind == "signal" else signal.SIGINT)
    else:
        raise (Injected if kind == "exception" else torch.OutOfMemoryError)("injected")


def rank_main(seed, folder):
    draw, rank = random.Random(seed), dist.get_rank()
    kind, phase, victim = KINDS[seed % 5], PHASES[seed // 5 % 3], draw.randrange(dist.get_world_size())
    is_split, reaches_all, share = draw.random() < 0.25, draw.random() < 0.7, draw.random()
    warnings.simplefilter("ignore")
    safetensor.MOST_FILE_BYTES = 1000
    axis = TensorParallel(example_inputs=(rows(width=8),)) if is_split else FSDP()
    model = jit(mlp(3), axis, *[Fit("1MiB")] * (draw.random() < 0.5))
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        optimizer.zero_grad()
        model(rows(0, 0 if is_split else rank, 8)).square().mean().backward()
        optimizer.step()

    actions = {
        "step": step,
        "save": lambda: tracefit.save(folder / "checkpoint", model, optimizer),
        "export": lambda: tracefit.export(folder / "export", model),
    }
    ticks, limit = 0, None

    def tick():
        nonlocal ticks
        if (ticks := ticks + 1) == limit:
            fault(kind, processes if reaches_all else [os.getpid()])

    def attempt(action):
        start = time.monotonic()
        try:
            try:
                action()
            except KeyboardInterrupt:
                actions["save"]()
        except (TracefitError, Injected, torch.OutOfMemoryError, KeyboardInterrupt):
            return False
        finally:
            assert (seconds := time.monotonic() - start) < SECONDS, f"It has waited for {seconds:.0f} s."
        return True

    watching = AtOp if kind in KINDS[:2] else at_call
    for action in (step, step, step, actions["save"], actions["export"]):
        action()
    with watching(tick):
        actions[phase]()
    for index in range(3):  # What a checkpoint can have after the fault.
        state = tracefit.full_state_dict(model)
        if rank == 0:
            torch.save(state, folder / f"{index}.pt")
        if index == 0:
            for action in (actions["save"], actions["export"], step):
                action()
            before = {**tracefit.full_state_dict(model)}
            tracefit.save(folder / "before", model, optimizer)
        elif index == 1:
            step()
    tracefit.load(folder / "before", model, optimizer)
    assert all(torch.equal(each, before[name]) for name, each in tracefit.full_state_dict(model).items())

    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: actions["save"]())
    dist.all_gather_object(processes := [None] * dist.get_world_size(), os.getpid())
    ticks, limit = 0, 1 + int(share * ticks) if rank == victim else None

    def faulty():
        (folder / f"{rank}.ready").touch()
        while rank == victim and len([*folder.glob("*.ready")]) < len(processes):  # Others may still gather those.
            time.sleep(0.01)
        with watching(tick):
            actions[phase]()

    if attempt(faulty):
        attempt(lambda: (time.sleep(0.05), model(rows(width=8))))
    for each in (signal.SIGINT, signal.SIGTERM):
        signal.signal(each, signal.SIG_IGN)
    die()


@on_ranks(2, timeout=60)
def on_two(seed, folder):
    rank_main(seed, folder)


@on_ranks(3, timeout=60)
def on_three(seed, folder):
    rank_main(seed, folder)


def probe(seed, folder):
    (on_two, on_three)[seed // 15 % 2](seed=seed, folder=folder)
    states = [torch.load(folder / f"{index}.pt") for index in range(3)]
    for name in ("checkpoint", "export"):
        with tracefit.meta_init():
            model = mlp(3)
        opened = tracefit.full_state_dict(jit(model, Materialize(folder / name)))
        assert any(all(torch.equal(opened[key], each[key]) for key in each) for each in states), f"The {name} is mixed."
    tracefit.load(folder / "checkpoint", whole := mlp(3), torch.optim.AdamW(whole.parameters()))


def main():
    from tests.mesh.faults import probe  # Ranks find their function by its module's name.

    count, first = map(int, [*sys.argv[1:], *["200", "0"][len(sys.argv) - 1 :]])
    failures = {}
    for seed in range(first, first + count):
        with tempfile.TemporaryDirectory() as folder:
            try:
                probe(seed, Path(folder))
            except KeyboardInterrupt:
                raise
            except BaseException as error:  # pytest's failures are no `Exception`.
                failures[seed] = error
                print(f"Seed {seed}, {KINDS[seed % 5]} in {PHASES[seed // 5 % 3]}: {error}", flush=True)
    print(f"{count - len(failures)} of {count} trials passed.")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
