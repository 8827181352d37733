"""What a report says, apart from how it is shown."""

import dataclasses
import functools
import os
from collections import Counter, defaultdict
from typing import NamedTuple

from tracefit.capture.origins import Line
from tracefit.executors.collectives import is_collective
from tracefit.executors.experts import expert_mm, sent_bytes
from tracefit.executors.rules.base import rules_of
from tracefit.executors.rules.device import Device
from tracefit.ir import Payload, origin_of, tag_of, unfused
from tracefit.planner.host_capacity import away_bytes
from tracefit.planner.simulate import Storage, Timeline
from tracefit.report.choices import choices_in
from tracefit.report.diffs import Change, changes_in
from tracefit.report.modules import ModuleRow, module_rows
from tracefit.runtime.compiler import Run

_MOST_TENSORS = 10


class TensorRow(NamedTuple):
    """A tensor that is alive at the peak, with the op, module and source line that made it."""

    bytes: int
    kind: str
    type: str
    op: str
    module: str
    source: str | None


class CollectiveRow(NamedTuple):
    """The collectives of one kind in one pass. `bytes` counts the whole tensors, of which each rank sends a share."""

    op: str
    phase: str
    ranks: int
    count: int  # type: ignore[assignment]
    bytes: int


class Facts:
    """The figures and tables of a report on one call. `device` is the profile of a dry run."""

    def __init__(self, run: Run, device: Device | None = None) -> None:
        run = dataclasses.replace(run, call=dataclasses.replace(run.call, sync=run.sync or run.call.sync))
        self.run, self.device, self.budget = run, device, run.entry.compiler.budget
        self.name = run.program.name.partition(" number ")[0]
        self.timeline = Timeline(run.program.lowered, run.call, run.present)
        self.plan = run.program.lowered.plan
        self._ops = [*self.timeline.forward_ops, *self.timeline.backward_ops]

    @functools.cached_property
    def largest(self) -> list[TensorRow]:
        """The largest of the tensors that the step makes and that are alive at its peak."""
        time = self.timeline.live.index(self.timeline.peak)
        alive = (
            x for x in self.timeline.storages if x.first <= time <= x.last and x.bytes and x.first < len(self._ops)
        )
        return [*map(self._describe, sorted(alive, key=lambda each: -each.bytes)[:_MOST_TENSORS])]

    def _describe(self, storage: Storage) -> TensorRow:
        op, tensor = self._ops[storage.first], storage.tensor
        what = (
            "buffers"
            if tensor is None
            else f"{str(tensor.torch_dtype).removeprefix('torch.')}{self.timeline.sizes.shape(tensor)}"
        )
        return TensorRow(
            storage.bytes, storage.kind.value, what, op.sym.name, origin_of(op).module, self._source(storage)
        )

    def _source(self, storage: Storage) -> str | None:
        """The source line that made a storage.

        An op that a pass has added counts for the next line of its module. A library's path starts at its name.
        """
        module = origin_of(self._ops[storage.first]).module
        ops = (op for each in self._ops[storage.first :] for op in unfused([each]))
        if (op := next((x for x in ops if x.source_filename and origin_of(x).module == module), None)) is None:
            return None
        line = str(Line(op.source_filename, op.source_positions.lineno))
        return line.removeprefix("".join(op.source_filename.rpartition(f"-packages{os.sep}")[:2]))

    @functools.cached_property
    def choices(self) -> list[tuple[str, str]]:
        """The plan's choices, in terms of modules and ops."""
        return choices_in(self.timeline)

    @functools.cached_property
    def modules(self) -> list[ModuleRow]:
        """What the plan does with each group of alike modules."""
        return module_rows(self.run, self.timeline)

    @functools.cached_property
    def collectives(self) -> list[CollectiveRow]:
        """The step's collectives, by kind, pass and number of ranks."""
        found: dict[tuple[str, str, int], list[int]] = defaultdict(list)
        rows = {
            at: sent_bytes(op, self.timeline.sizes) for at, op in enumerate(self._ops) if op.sym is expert_mm.symbol
        }
        for time, size in (self.timeline.moved | rows).items():
            if is_collective(op := self._ops[time]):
                phase = "forward" if time < len(self.timeline.forward_ops) else "backward"
                found[op.sym.name, phase, op.args[-1].size].append(size)
        return [CollectiveRow(*key, len(sizes), sum(sizes)) for key, sizes in found.items()]

    @functools.cached_property
    def changes(self) -> list[Change]:
        """What each pass changed in the traces."""
        run = self.run
        backward = run.program.backward(run.call.sync, run.present).traces if self.timeline.backward_ops else []
        return changes_in(run.program.forward.traces, backward)

    def estimated_seconds(self) -> dict[str, float]:
        """The estimated seconds of computation, of communication in a ring, and of the whole step with its optimizer.

        Collectives of weights and gradients overlap with the computation. Those of activations are waited for. The
        exchanges with experts count as computation, since they are part of the matmul's op.
        """
        timeline, beside, awaited = self.timeline, 0.0, 0.0
        for time, size in timeline.moved.items():
            if is_collective(op := self._ops[time]):
                sent = size * (1 - 1 / op.args[-1].size) * rules_of(op).trips
                seconds = sent / timeline.sizes.profile.network_bandwidth
                beside, awaited = (beside + seconds, awaited) if tag_of(op, Payload) else (beside, awaited + seconds)
        computing, (*durations, stepping) = sum(timeline.durations(with_copies=False)[:-1]), timeline.durations()
        parts = sum(durations) + awaited, beside
        passes = max(parts) if self.plan.collective_window else sum(parts)
        return {"computing": computing, "sending": beside + awaited, "step": passes + stepping}

    @functools.cached_property
    def away(self) -> dict[str, Counter[str]]:
        """For each tier, the bytes of each kind of tensor that is offloaded to it."""
        return away_bytes(self.run.program.lowered, self.run.call)
