"""Random state that a forward touches outside torch's random ops: put into the trace, or refused."""

import contextlib
import pickle
import random
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from types import FrameType
from typing import Any

import numpy
import torch

from tracefit.capture.origins import Line
from tracefit.capture.recorder import Recorder
from tracefit.compat import functional, random_functions
from tracefit.errors import TracefitError
from tracefit.executors import rng
from tracefit.ir import Random, tag_of
from tracefit.state.code import is_model_file


def traced_generator_calls(recorder: Recorder) -> contextlib.AbstractContextManager[None]:
    """In this block, `torch.get_rng_state`, `torch.manual_seed` and similar calls are recorded as ops.

    Activation checkpointing by `torch.utils.checkpoint` uses them to repeat its random ops.
    """

    def get_state(device: torch.device) -> torch.Tensor:
        with functional.without_callers_hooks():
            size = rng.default_generator(device).get_state().numel()
        state = torch.empty(size, dtype=torch.uint8, device="cpu")
        recorder.emit(rng.get_state.bind((device,), recorder.declare(functional.unwrap(state))))
        return state

    def set_state(state: torch.Tensor, device: torch.device) -> None:
        recorder.emit(rng.set_state.bind((recorder.proxy(functional.unwrap(state)), device), None))

    def manual_seed(seed: int) -> torch.Generator:
        recorder.emit(rng.seed.bind((int(seed),), None))
        return torch.default_generator

    return random_functions.generator_calls(get_state, set_state, manual_seed)


def _host_generator(value: Any) -> tuple[Callable[[], Any], Callable[[Any], Any]] | None:
    if value is random or (isinstance(value, random.Random) and not isinstance(value, random.SystemRandom)):
        return value.getstate, value.setstate
    if value is numpy.random or isinstance(value, numpy.random.RandomState):
        return value.get_state, value.set_state
    if isinstance(value, numpy.random.Generator):
        return lambda: value.bit_generator.state, lambda state: setattr(value.bit_generator, "state", state)
    return None


@contextlib.contextmanager
def generators_restored(objects: list[Any], device: torch.device) -> Iterator[Callable[[], list[Any]]]:
    """Restore the random generators after the block: the default ones, and those among `objects`.

    It yields a function that lists the generators whose state has changed. A default torch generator is listed as its
    device, another torch generator as itself, and one of Python's or NumPy's as None.
    """
    hosts = [(*pair, pair[0]()) for pair in map(_host_generator, (random, numpy.random, *objects)) if pair]
    generators = {each: each for each in objects if isinstance(each, torch.Generator)}
    generators |= {rng.default_generator(each): each for each in (torch.device("cpu"), device)}  # type: ignore[misc]
    originals = [generator.get_state() for generator in generators]
    for generator in generators:  # Otherwise seeding it with the seed that it has would go unseen.
        torch.rand((), generator=generator, device=generator.device)
    states = [generator.get_state() for generator in generators]

    def moved() -> list[Any]:
        own = [None for get, _, before in hosts if pickle.dumps(get()) != pickle.dumps(before)]
        pairs = zip(generators.items(), states, strict=True)
        return [*own, *(name for (each, name), state in pairs if not torch.equal(each.get_state(), state))]

    try:
        yield moved
    finally:
        for _, put, before in hosts:
            put(before)
        for generator, state in zip(generators, originals, strict=True):
            generator.set_state(state)


class HostDraw(TracefitError):
    """The forward has used Python's or NumPy's generator. `line` is where, and `names` are in the code around it."""

    line: Line | None = None
    names: Collection[str] = ()


@contextlib.contextmanager
def _finding_the_draw(objects: list[Any], error: HostDraw) -> Iterator[None]:
    """Step through the model's lines in this block, and tell `error` after which one a host's generator has moved."""
    getters = [pair[0] for pair in map(_host_generator, (random, numpy.random, *objects)) if pair]
    before, last = pickle.dumps([get() for get in getters]), list[Any]()

    def step(frame: FrameType, event: str, _: Any) -> Any:
        if error.line is not None or not is_model_file(frame.f_code.co_filename):
            return None
        if last and pickle.dumps([get() for get in getters]) != before:
            error.line, codes = last
            error.names = {x for code in codes for x in (*code.co_names, *code.co_consts) if isinstance(x, str)}
        callers = [x.f_code for x in (frame.f_back,) if x is not None and frame.f_code.co_name != "forward"]
        last[:] = Line(frame.f_code.co_filename, frame.f_lineno), [frame.f_code, *callers]
        return step

    debugger = sys.gettrace()
    sys.settrace(step)
    try:
        yield
    finally:
        sys.settrace(debugger)


@contextlib.contextmanager
def generators_untouched(objects: list[Any], finds_draw: bool) -> Iterator[None]:
    """Refuse a forward that changes a real generator while it is traced: the trace would keep that sample for ever.

    If it `finds_draw`, which is slow, the error knows the line.
    """
    error = HostDraw(
        "It draws from Python's or NumPy's random generator, and a trace would repeat that one sample. "
        "Use torch's random functions, or sample outside the model and pass the result as an argument."
    )
    with generators_restored(objects, torch.device("cpu")) as ask:
        with _finding_the_draw(objects, error) if finds_draw else contextlib.nullcontext():
            yield
        moved = ask()
    if None in moved:
        raise error
    if moved:
        raise TracefitError("It seeds or sets a torch.Generator. Do that outside the model, or call torch.manual_seed.")


def check_generators_are_held(recorder: Recorder, objects: Iterable[Any]) -> None:
    """Raise if a recorded random op uses a generator that is neither the default one nor among `objects`.

    A generator that is made inside forward starts anew in each eager call, but would keep advancing in a trace.
    """
    held = {value._cdata for value in (torch.default_generator, *objects) if isinstance(value, torch.Generator)}  # type: ignore[attr-defined]
    for op in recorder.ops:
        random_op = tag_of(op, Random)
        if random_op and random_op.generator is not None and random_op.generator._cdata not in held:  # type: ignore[attr-defined]
            raise TracefitError(
                f"At {op.source_filename}:{op.source_positions.lineno} it uses a generator that it creates itself. "
                "Keep the generator as an attribute of the module, or pass it as an argument."
            )
