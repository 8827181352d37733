"""Saving a random generator's state, so that a recomputed random op gives the same values again."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from thunder.core.proxies import Proxy
from thunder.core.symbol import BoundSymbol

from tracefit.executors.rules.base import Rules, rules_of
from tracefit.executors.symbols import Operator
from tracefit.ir import Random, Tag, Value, placed_like

_CPU_STATE_BYTES = torch.Generator().get_state().nbytes
_replayers: dict[str, Operator] = {}


def default_generator(device: torch.device) -> torch.Generator:
    """The generator that torch's random ops use on this device when they are given none."""
    if device.type == "cpu":
        return torch.default_generator
    module = torch.get_device_module(device)
    module.init()
    return module.default_generators[module.current_device() if device.index is None else device.index]


def _snapshot(device: torch.device, generator: torch.Generator | None) -> tuple[torch.Generator, torch.Tensor]:
    generator = generator or default_generator(device)
    return generator, generator.get_state()


@contextlib.contextmanager
def restored_on(kind: type[Exception], random_ops: Iterable[Random]) -> Iterator[None]:
    """Put the generators of these random ops back to their present states if the block raises a `kind` of error."""
    snapshots = [_snapshot(each.device, each.generator) for each in random_ops]
    try:
        yield
    except kind:
        for generator, state in snapshots:
            generator.set_state(state)
        raise


def _replaying(random_op: Callable[..., Any]) -> Callable[..., Any]:
    def replay(snapshot: tuple[torch.Generator, torch.Tensor], /, *args: Any, **kwargs: Any) -> Any:
        generator, then = snapshot
        now = generator.get_state()
        generator.set_state(then)
        try:
            return random_op(*args, **kwargs)
        finally:
            generator.set_state(now)

    return replay


# A state is always a CPU tensor.
_STATE = Rules(result_bytes=lambda op, result, sizes: _CPU_STATE_BYTES * sizes.is_cpu)
_save = Operator("save_generator", _snapshot, [Tag.EFFECT], rules=_STATE)

# What a model's own calls of torch.get_rng_state, set_rng_state and manual_seed become.
get_state = Operator("get_rng_state", lambda device: default_generator(device).get_state(), [Tag.EFFECT])
set_state = Operator("set_rng_state", lambda state, device: default_generator(device).set_state(state), [Tag.EFFECT])
seed = Operator("manual_seed", torch.manual_seed, [Tag.EFFECT])


def save_before(op: BoundSymbol, random: Random, name: str) -> BoundSymbol:
    """An op to put before the random `op`, which saves its generator's state as the value `name`."""
    return _save.bind((random.device, random.generator), Value(name, "generator state"), placed_like(op))


def replayed(op: BoundSymbol, snapshot: Proxy) -> BoundSymbol:
    """The random `op` as a pure function of a saved state. It gives the same values, and advances no generator.

    y = bernoulli(x)    ->    y = replay_bernoulli(snapshot, x)
    """
    name, symbol = op.sym.name, op.sym
    if name not in _replayers:
        rules = rules_of(op).through(lambda replay: replay.from_bsym(sym=symbol, args=replay.args[1:]))
        _replayers[name] = Operator(f"replay_{name}", _replaying(op._call_ctx[name]), rules=rules)
    tags = {tag for tag in op.tags if not isinstance(tag, Random)}
    return _replayers[name].bind((snapshot, *op.args), op.output, tags, op.kwargs)
