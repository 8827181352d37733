"""From a model's requests and one capture to its programs. Nothing here runs a trace or talks to another rank."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from tracefit.capture.joint import Capture
from tracefit.capture.tracing import Options
from tracefit.errors import TracefitError, listing
from tracefit.executors.rules.device import Device
from tracefit.executors.step import Step
from tracefit.executors.unsynced import Sync
from tracefit.transforms.extensions import Extensions
from tracefit.transforms.finish import Finishing
from tracefit.transforms.fit import Fitter
from tracefit.transforms.memory.offload import Movable
from tracefit.transforms.memory.optimizer import MakeOptimizer
from tracefit.transforms.memory.recompute import Rematerialized
from tracefit.transforms.parallel.axis import Axis
from tracefit.transforms.pipeline import Pipeline, Program
from tracefit.transforms.requests import FSDP, ChunkedLoss, Fit, Rematerialize, Request, first_of
from tracefit.transforms.selection import select
from tracefit.transforms.sharding.policy import Policy
from tracefit.transforms.situation import Census, Situation

_MOST_PROGRAMS = 16
_STEPS = 128  # Of a whole device, in which other tensors count.


def regions_of(model: nn.Module, requests: Sequence[Any]) -> list[Rematerialized]:
    regions = [
        Rematerialized(select(model, request.modules), frozenset(request.keep))  # type: ignore[arg-type]
        for request in requests
        if isinstance(request, Rematerialize)
    ]
    for index, region in enumerate(regions):
        for other in regions[:index]:
            if region.keep != other.keep and (both := sorted(set(region.modules) & set(other.modules))):
                raise TracefitError(
                    f"Two Rematerialize transforms with different `keep` select {listing(both, 3)}. Let one of them go."
                )
    return regions


@dataclass(frozen=True)
class Entry:
    step: Step
    census: Census
    plans: Callable[[Situation], Program] | Fitter
    constants: Sequence[str]  # What tensor-parallel ranks compare, beside the arguments.
    unregistered: Sequence[tuple[str, int]]  # The paths and positions of tensors that no rank has sent to the rest.


class Compiler:
    """Holds no tensor, and serves each copy of a model. `profile` is given for a dry run."""

    def __init__(
        self,
        policy: Policy,
        axis: Axis,
        requests: Sequence[Request],
        extensions: Extensions,
        budget: int | None,
        profile: Device | None = None,
    ) -> None:
        self.policy, self.axis, self.extensions, self._requests = policy, axis, extensions, requests
        fit, tiers = first_of(requests, Fit), policy.tiers
        self.budget, self._profile = budget, profile
        self._unit = -(-budget // _STEPS) if budget and fit and fit.budget is None and profile is None else None
        self.optimizer: MakeOptimizer | None = None if fit is None else fit.optimizer
        self.options = Options(
            first_of(requests, ChunkedLoss) is not None,
            (first_of(requests, FSDP) or FSDP()).param_dtype,
            tiers.device if tiers.of_parameter else None,
            interpreter=extensions.interpreter,
        )

    def compile(self, model: nn.Module, name: str, captured: Capture) -> Entry:
        earlier, tiers = captured.trace, self.policy.tiers
        constants, known = self.axis.constants(captured), {*map(id, model.parameters()), *map(id, model.buffers())}
        pairs = zip(captured.inputs, captured.positions(), strict=True)
        loose = [(each.path, at) for each, at in pairs if each.path.startswith("self.") and id(each.real) not in known]
        captured, wrappers = self.axis.parallelized(captured, model)
        census = Census(model, captured, self.optimizer, tiers, self._profile, self._unit)
        pipeline = Pipeline(
            name,
            captured,
            census.profile,
            Finishing(self.policy.layout.ranks, self.extensions),
            self.policy.sharding_of(captured, model),
            regions_of(model, self._requests),
            Movable(captured.trace, tiers.routes, tiers.spare),
            [*captured.earlier, *[earlier] * (earlier is not captured.trace)],
        )
        step = Step(captured, wrappers)
        if self.budget is not None:
            return Entry(step, census, Fitter(pipeline, self.budget, compiles=self._profile is None), constants, loose)
        program = functools.lru_cache(_MOST_PROGRAMS)(functools.partial(Program, pipeline))
        return Entry(step, census, lambda situation: program(pipeline.routed(situation)), constants, loose)


@dataclass
class Run:
    """The program for one call. `present` and `sync` are those of its backward pass, once that has started."""

    compiler: Compiler
    program: Program
    situation: Situation
    fitter: Fitter | None
    present: int | None = None
    sync: Sync | None = None
