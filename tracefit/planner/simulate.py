"""The exact memory of a step, from its final traces: every storage lives from the op that makes it to its last use."""

import functools
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

from thunder.core.symbol import BoundSymbol

from tracefit.errors import printable
from tracefit.executors import gradients, unsynced, updates
from tracefit.executors.codegen import take
from tracefit.executors.costs import computes, rate_of, scratch_bytes, time_of
from tracefit.executors.offload import ops as copies
from tracefit.executors.offload.tier import TierName
from tracefit.executors.rules.base import Time, rules_of
from tracefit.ir import Payload, Region, Tag, Tensor, ops_of, origin_of, proxies_in, results_of, tag_of, unfused
from tracefit.planner.call import CallSizes
from tracefit.transforms.budget import unit_for
from tracefit.transforms.lower import Lowered

_SLACK = 6144  # For scalars that torch wraps in tensors, the ranks' handshakes, and a generator's state in a replay.
_MARGIN, _MARGIN_BYTES = 1.002, 2**14  # For the small buffers of kernels that no rule describes.
_CALL_LAUNCHES = 100  # The guards, and the entry into autograd's engine.


class Kind(Enum):
    """The categories into which reports and refusals divide the device's memory."""

    WEIGHTS = "weights"
    GRADIENTS = "gradients"
    OPTIMIZER = "optimizer"
    ACTIVATIONS = "activations"
    COMMUNICATION = "communication"
    WORKSPACE = "workspace"


_ARRIVING = {copies.reload.symbol.name: Kind.ACTIVATIONS, updates.fetch_state.symbol.name: Kind.OPTIMIZER}


@dataclass
class Storage:
    """One allocation, which is live from the op at the time `first` to that at `last`.

    Times are indices into `Timeline.live`. A kernel's own buffer has no `tensor`.
    """

    bytes: int
    kind: Kind
    first: int
    last: int
    tensor: Tensor | None = None


class Timeline:
    """The simulated memory and time of one step under a plan.

    `live` has the bytes at each op of forward and then of backward, and last at the optimizer's step. `need` is the
    least budget that holds the step, and `own_need` is that without the bytes that are `shared`.
    """

    def __init__(self, lowered: Lowered, call: CallSizes, present: int | None = None) -> None:
        present, forward = lowered.joint.likely if present is None else present, lowered.forward[-1]
        backward = lowered.backward(present, call.sync)[-1] if present else None
        self.lowered, self.forward_ops = lowered, ops_of(forward)
        self.backward_ops = ops_of(backward) if backward else []
        self.sizes = sizes = call.sizes()
        self._resident = resident = call.resident
        self.storages: list[Storage] = []
        self._of: dict[str, Storage | None] = {}
        self._lent: dict[str, list[Storage | None]] = {}
        self._away: dict[str, int] = {}  # The bytes that each ticket stands for.
        self.moved: dict[int, int] = {}  # By the time of an asynchronous op: the larger of its input and its result.
        self.offloaded: dict[int, tuple[TierName, int]] = {}  # By the time.
        count = len(self.forward_ops)
        end = count + len(self.backward_ops)
        self._unsynced = {index: self._add(size, Kind.GRADIENTS, 0, end) for index, size in resident.unsynced}

        for time, op in enumerate(self.forward_ops):
            self._run(op, time)
        # What a call under no_grad would add at its peak, since it saves nothing.
        self.unsaved_bytes = 0 if backward else max(self._over_time(self.storages, 0))
        outputs, saved = results_of(forward)
        self._outputs = outputs
        self._use(proxies_in((outputs, saved)), count if backward else count - 1)
        self._use(proxies_in([outputs[index] for index in lowered.joint.scalars]), end)
        self._use([each for each in saved if not isinstance(each, Tensor)], end)  # A retained graph holds these.
        self.saved = self._distinct(saved)
        self.saved_bytes = sum(each.bytes for each in self.saved)
        self.held_output_bytes = sum(each.bytes for each in self._distinct(outputs) if each.last < end)
        for time, op in enumerate(self.backward_ops, count):
            self._run(op, time)
        finished = self._distinct(results_of(backward)) if backward else []
        self.gradient_bytes = sum(storage.bytes for storage in finished)
        for storage in finished:
            storage.kind, storage.last = Kind.GRADIENTS, end
        self._add(resident.optimizer_step.scratch if backward and resident.optimizer_step else 0, Kind.OPTIMIZER, end)

        ops = itertools.chain(self.forward_ops, self.backward_ops)
        self._workspace = sizes.profile.workspace * any(rules_of(op).has_workspace for op in ops)
        self.live = self._over_time(self.storages, sum(self._at_rest().values()))
        self.peak = max(self.live)
        self.need = self.need_for(self.peak, self.held_output_bytes)
        self.own_need = self.need - resident.shared

    def need_for(self, peak: int, held_output_bytes: int) -> int:
        """The budget that this peak needs, with a margin, the held outputs, and the bytes that are not the step's."""
        return (
            math.ceil(peak * _MARGIN)
            + _MARGIN_BYTES
            + held_output_bytes
            + self._resident.others
            + self._resident.shared
        )

    def _over_time(self, storages: Iterable[Storage], at_rest: int) -> list[int]:
        changes = [at_rest, *[0] * (len(self.forward_ops) + len(self.backward_ops) + 1)]
        for storage in storages:
            changes[storage.first] += storage.bytes
            changes[max(storage.first, storage.last) + 1] -= storage.bytes
        return list(itertools.accumulate(changes[:-1]))

    def by_kind(self) -> dict[Kind, list[int]]:
        """`live`, split into a series for each kind of memory."""
        at_rest = self._at_rest()
        return {x: self._over_time((each for each in self.storages if each.kind is x), at_rest.get(x, 0)) for x in Kind}

    def at_peak(self) -> tuple[str, dict[Kind, int]]:
        """When the peak occurs, as a phrase for a message, and the bytes of each kind that fill it."""
        time, kinds = self.live.index(self.peak), Counter(self._at_rest())
        for storage in self.storages:
            kinds[storage.kind] += storage.bytes * (storage.first <= time <= storage.last)
        ops = [*self.forward_ops, *self.backward_ops]
        if time == len(ops):
            when = "in the optimizer's step" if self._resident.optimizer_step is not None else "at the end"
        else:
            name = printable(origin_of(ops[time]).module or "the model")
            when = f"in the {'forward' if time < len(self.forward_ops) else 'backward'} of {name}"
        return when, {kind: kinds[kind] for kind in Kind if kinds[kind]}

    def describe_peak(self) -> str:
        """`at_peak` as a sentence for the user."""
        (when, kinds), (name, unit) = self.at_peak(), unit_for(self.peak)
        return f"At its peak, {when}: {', '.join(f'{x.value} {size / unit:.1f}' for x, size in kinds.items())} {name}."

    def peaks_at_end(self) -> bool:
        """Whether the peak comes after the backward pass, so that no activation is part of it."""
        return self.live[-1] == self.peak and bool(self.backward_ops)

    def extra_seconds(self) -> float:
        """The seconds that recomputing and waiting for copies add, by the device's profile."""
        again = (op for op in unfused(self.backward_ops) if Tag.RECOMPUTED in op.tags and computes(op))
        waiting = sum(self.durations()[:-1]) - sum(self.durations(with_copies=False)[:-1])
        return sum(time_of(op, self.sizes).seconds for op in again) + waiting

    def idle_share(self, tier: TierName | None) -> float:
        """The share of the forward pass's time in which the link to that tier has nothing to copy."""
        count, ops = len(self.forward_ops), self.forward_ops
        busy = sum(self._link_seconds(time, op) for time, op in enumerate(ops) if op.args and op.args[-1] is tier)
        return max(0, 1 - busy / max(1e-9, sum(self.durations(with_copies=False)[:count])))

    def device_share(self) -> float:
        """The share of both passes' time in which the device is busy. In the rest, it waits for the host."""
        return sum(each.device for each in self._times) / max(1e-9, sum(self.durations(with_copies=False)[:-1]))

    def host_share(self) -> float:
        """The share of both passes' time in which the host is busy starting kernels.

        In the rest, it has time to start copies.
        """
        return sum(each.host for each in self._times) / max(1e-9, sum(self.durations(with_copies=False)[:-1]))

    def durations(self, with_copies: bool = True) -> list[float]:
        """The seconds by which each entry of `live` puts off the step's end.

        A kernel waits for the host and for the device. A copy waits for both, and for those before it on its tier's
        link, in whichever direction. A CPU copies with the cores that would compute.
        """
        profile, host, device = self.sizes.profile, _CALL_LAUNCHES / self.sizes.profile.launches, 0.0
        links, arrivals, ends = defaultdict[TierName, float](float), dict[str, float](), [0.0]
        for time, (op, own) in enumerate(zip((*self.forward_ops, *self.backward_ops), self._times, strict=True)):
            host += own.host
            device = max(device, host) + own.device
            if with_copies and (copying := self._link_seconds(time, op)):
                arrivals[op.output.name] = links[op.args[-1]] = max(links[op.args[-1]], device) + copying
                device += copying * self.sizes.is_cpu
            elif Tag.WAIT in op.tags:
                device = max(device, arrivals.get(op.args[0].name, 0))
            ends.append(device)
        if self.backward_ops and (step := self._resident.optimizer_step):
            own, copying = step.time(profile), self._resident.optimizer_copies * with_copies
            stepped = max(device, host + own.host) + own.device
            device = stepped + copying if self.sizes.is_cpu else max(stepped, device + copying)
        return [end - start for start, end in itertools.pairwise([*ends, device])]

    @functools.cached_property
    def _times(self) -> list[Time]:
        return [time_of(op, self.sizes) for op in (*self.forward_ops, *self.backward_ops)]

    def _link_seconds(self, time: int, op: BoundSymbol) -> float:
        if time not in self.moved or not isinstance(tier := op.args[-1], TierName):
            return 0
        is_added = op.sym is gradients.store.symbol and op.args[2] in self._resident.accumulating
        size = payload.bytes if op.sym is updates.send.symbol and (payload := tag_of(op, Payload)) else self.moved[time]
        return size * (1 + is_added) / rate_of(tier, self.sizes.profile)

    def held_bytes(self, outputs: Collection[int]) -> int:
        """The number of bytes in the storages of the outputs with these indices."""
        return sum(each.bytes for each in self._distinct([self._outputs[index] for index in outputs]))

    def _at_rest(self) -> dict[Kind, int]:
        resident = self._resident
        return {
            Kind.WEIGHTS: resident.weights,
            Kind.GRADIENTS: resident.gradients - sum(size for _, size in resident.unsynced),
            Kind.OPTIMIZER: resident.optimizer_state,
            Kind.ACTIVATIONS: resident.inputs + _SLACK,
            Kind.WORKSPACE: self._workspace,
        }

    def _distinct(self, tree: object) -> list[Storage]:
        return list({id(each): each for proxy in proxies_in(tree) if (each := self._of.get(proxy.name))}.values())

    def _add(self, size: int, kind: Kind, time: int, last: int = 0) -> Storage:
        self.storages.append(Storage(size, kind, time, max(time, last)))
        return self.storages[-1]

    def _use(self, proxies: Iterable[Any], time: int) -> None:
        for proxy in proxies:
            if storage := self._of.get(proxy.name):
                storage.last = max(storage.last, time)

    def _run(self, op: BoundSymbol, time: int) -> None:
        sizes, results = self.sizes, op.flat_proxy_outs
        self._use(op.flat_proxy_args, time)
        if Tag.VIEW in op.tags:
            self._alias(results, op.args[0])
        elif Tag.ASYNC in op.tags:
            self._start(op, time)
        elif Tag.WAIT in op.tags:
            self._alias(results, op.args[0])
            self._away[op.output.name] = self._away.get(op.args[0].name, 0)
            if (arrived := self._of[op.output.name]) and isinstance(op.output, Tensor):
                arrived.tensor = op.output
            for lent in filter(None, self._lent[op.args[0].name]):
                lent.last = max(lent.last, time)
        elif op.sym is gradients.deliver.symbol and op.args[2] in self._resident.accumulating:
            pass
        elif op.sym is gradients.deliver.symbol and op.args[0].is_contiguous():
            self._alias(results, op.args[0])
        elif op.sym in (unsynced.keep.symbol, unsynced.merge.symbol) and op.args[2] in self._unsynced:
            self._add(scratch_bytes(op, sizes), Kind.ACTIVATIONS, time)
            if op.sym is unsynced.merge.symbol:  # From here on, it lives as long as the trace needs it.
                whole = self._of[op.output.name] = self._unsynced[op.args[2]]
                whole.last = time
        else:
            region = tag_of(op, Region)
            targets = {at: region.inputs[source] for at, source in region.overwrites} if region else {}
            for at, result in enumerate(results):
                if at in targets:
                    self._alias([result], targets[at])
                elif not (op.sym is take.symbol and op.args[0].name == "saved"):
                    size = rules_of(op).result_bytes(op, result, sizes)
                    storage = self._of[result.name] = self._add(size, Kind.ACTIVATIONS, time)
                    storage.tensor = result if isinstance(result, Tensor) else None
            if scratch := scratch_bytes(op, sizes):
                self._add(scratch, Kind.OPTIMIZER if op.sym is updates.update.symbol else Kind.ACTIVATIONS, time)

    def _start(self, op: BoundSymbol, time: int) -> None:
        source, footprint = self._of.get(op.args[0].name), rules_of(op).footprint
        assert footprint is not None
        if op.sym is copies.offload.symbol:
            self._away[op.output.name] = source.bytes if source else 0
            self.offloaded[time] = op.args[-1], self._away[op.output.name]
        given = self._away[op.args[0].name] if op.sym is copies.reload.symbol else self.sizes.bytes(op.args[0])
        result, beside, holds_input = footprint(op, self.sizes, given)
        kind = _ARRIVING.get(op.sym.name, Kind.COMMUNICATION)
        self._of[op.output.name] = source if result is None else self._add(result, kind, time)
        self.moved[time] = max(result or 0, self.sizes.bytes(op.args[0]))
        self._lent[op.output.name] = [self._add(beside, Kind.COMMUNICATION, time), source if holds_input else None]

    def _alias(self, results: Sequence[Tensor], source: object) -> None:
        self._of.update((result.name, self._of.get(getattr(source, "name", None) or "")) for result in results)
