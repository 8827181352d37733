"""`generate` on a model whose weights only its traces can use.

The model's own method runs as it is. For its length, each call of the model or of a submodule goes to a trace.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from tracefit.compat import dtensor, generation
from tracefit.ir import Random
from tracefit.mesh.ranks import Claim, Ranks
from tracefit.runtime.tensor_axis import TensorAxis

_ADVICE = "Every rank must call generate, with the same options."
Call = Callable[[str, tuple[Any, ...], dict[str, Any]], Any]  # Of the submodule with that name, through a trace.


def generate(model: Any, call: Call, axis: TensorAxis, device: torch.device | None, args: Any, kwargs: Any) -> Any:
    """`device` is where offloaded weights are used."""
    ranks, group = axis.layout.ranks, axis.layout.data_group
    with ranks.together(_ADVICE) as vote:
        vote.claim = Claim(["a call of generate"])
    devices = {each.device for each in model.parameters()} | {torch.device("cpu"), device or torch.device("cpu")}
    axis.share_generators(map(Random, sorted(devices, key=str)))

    # Under FSDP a rank that has finished goes on calling the model, since the others need its shards.
    is_sharded, is_split = group is not None and group.size() > 1, axis.layout.tensor_group is not None
    any_unfinished = (lambda x: not _on_all(ranks, "the end of a step of generate", x)) if is_sharded else None
    any_late = (lambda x: not _on_all(ranks, "a time limit in generate", not x)) if is_split else None
    with ranks.together(_ADVICE) as vote:
        with (
            _Routes(call, model).open(),
            dtensor.among_plain_tensors(),
            generation.synced(model, any_unfinished, any_late) as options,
        ):
            result = model.generate(*args, **kwargs | options)
        vote.claim = Claim(["the end of generate"])
    return result


def _on_all(ranks: Ranks, when: str, holds: bool) -> bool:
    with ranks.together(_ADVICE) as vote:
        vote.claim = Claim([when])
    return bool(ranks.least(int(holds)))


class _Routes:
    def __init__(self, call: Call, model: nn.Module) -> None:
        self._traced = call
        self._calls: list[tuple[nn.Module, Callable[..., Any]]] = [
            (module, functools.partial(self._call, name))
            for name, module in model.named_modules()
            if next(module.parameters(), None) is not None
        ]
        self._routing = contextlib.ExitStack()

    @contextlib.contextmanager
    def open(self) -> Iterator[None]:
        self._routing.enter_context(generation.calls_replaced(self._calls))
        with self._routing:
            yield

    def _call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """The trace and its guards see the model as it is."""
        self._routing.close()
        try:
            with generation.symbolic_counters([*args, *kwargs.values()]):
                return self._traced(name, args, kwargs)
        finally:
            self._routing.enter_context(generation.calls_replaced(self._calls))
