"""The passes, in their order: from a capture to the functions that run."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from thunder.core.trace import TraceCtx
from thunder.executors.passes import del_last_used

from tracefit.executors.lockstep import in_lockstep
from tracefit.ir import Tag, ops_of, results_of
from tracefit.ranks import Claim, Ranks
from tracefit.transforms.memory.recompute import Region, rematerialize
from tracefit.transforms.prune import prune_gradients
from tracefit.transforms.sharding.gather import Sharding, gather_weights, reduce_gradients
from tracefit.transforms.sharding.overlap import overlap_collectives
from tracefit.transforms.split import split
from tracefit.transforms.verify import verify, verify_effects

Pass = Callable[[TraceCtx], TraceCtx]


@dataclass(frozen=True)
class Compiled:
    """`traces` has each pass's result, and `function` runs the last of them."""

    traces: list[TraceCtx]
    function: Callable[..., Any]
    claim: Claim


class Program:
    """The forward pass, and a backward pass for each set of outputs that turns out to have gradients."""

    def __init__(
        self, name: str, joint: TraceCtx, ranks: Ranks, sharding: Sharding | None, regions: Sequence[Region]
    ) -> None:
        self._name, self._ranks = name, ranks
        joint_passes: list[Pass] = []
        self._last_passes: list[Pass] = [del_last_used]
        if sharding is not None:
            joint_passes += (functools.partial(each, sharding=sharding) for each in (reduce_gradients, gather_weights))
            self._last_passes.insert(0, overlap_collectives)
        if sharding is not None or regions:
            joint_passes.append(functools.partial(rematerialize, regions=regions))

        traces = _run([verify(joint)], joint_passes)
        forward, self._backward = map(verify, split(traces[-1]))
        verify_effects(traces[-1], forward, self._backward)
        self.forward = _finish(f"a forward pass of {name}", ranks, _run([*traces, forward], self._last_passes))
        self._backwards: dict[int, Compiled] = {}

    def backward(self, present: int) -> Compiled:
        """Bit i of `present` says that output i has a gradient."""
        if present not in self._backwards:
            pruned = verify(prune_gradients(self._backward, present))
            traces = _run([self._backward, pruned], self._last_passes)
            self._backwards[present] = _finish(f"a backward pass of {self._name}", self._ranks, traces)
        return self._backwards[present]


def likely_gradients(joint: TraceCtx, differentiable: Iterable[int]) -> int:
    """The outputs that backward is compiled for in advance: the first scalar, usually the loss, or else all."""
    outputs = results_of(joint)["outputs"]
    scalars = [index for index in differentiable if outputs[index].ndim == 0]
    return sum(1 << index for index in scalars[:1] or differentiable)


def _run(traces: list[TraceCtx], passes: Iterable[Pass]) -> list[TraceCtx]:
    for each in passes:
        traces.append(verify(each(traces[-1])))
        verify_effects(traces[-2], traces[-1])
    return traces


def _finish(what: str, ranks: Ranks, traces: list[TraceCtx]) -> Compiled:
    collectives = (
        f"{op.sym.name} for {op.output.name.partition('_pending')[0].removeprefix('t_')}"
        for op in ops_of(traces[-1])
        if Tag.ASYNC in op.tags
    )
    return Compiled(traces, in_lockstep(traces[-1], ranks), Claim([what, *collectives]))
