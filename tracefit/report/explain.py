"""A report on a plan: text in a terminal, a page in a notebook, and a file of HTML or JSON."""

import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tracefit.errors import TracefitError
from tracefit.executors.opaque import calls_in
from tracefit.planner.host_capacity import on_host_and_disk
from tracefit.report import text
from tracefit.report.advice import advice_on
from tracefit.report.context import mixing_ops
from tracefit.report.facts import Facts
from tracefit.runtime.jitted import runner_of
from tracefit.runtime.runner import Runner

_FORMAT = 1


class Report:
    """A step's memory and plan, from `explain` or `plan`. Print it, save it, or show it in a notebook.

    `peak_bytes` is the peak for a caller who keeps only the loss. Keeping the other outputs adds `held_output_bytes`.
    """

    def __init__(self, facts: Facts, notes: Sequence[str] = ()) -> None:
        self.peak_bytes, self.held_output_bytes = facts.timeline.peak, facts.timeline.held_output_bytes
        self._facts, self._summary = facts, [*text.summary(facts), *notes]

    def __repr__(self) -> str:
        return "\n".join([*self._summary, *text.details(self._facts, advice_on(self._facts))])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Report) and (self.peak_bytes, self._summary) == (other.peak_bytes, other._summary)

    def __hash__(self) -> int:
        return self.peak_bytes

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report as one HTML file that needs no network, or as JSON, by the suffix of `path`."""
        path = checked_path(path)
        content = json.dumps(self._data(), indent=1) if path.suffix.lower() == ".json" else self._html(True)
        try:
            path.write_text(content + "\n", encoding="utf-8", errors="backslashreplace")
        except OSError as error:
            raise TracefitError(f"The report cannot be written to {path}: {error.strerror}.") from error

    def _add_notes(self, notes: Sequence[str]) -> None:
        self._summary += notes

    def _repr_html_(self) -> str:
        return self._html(False)

    def _repr_svg_(self) -> str:
        """The plot alone, for viewers that show no HTML."""
        from tracefit.report.plot import memory_svg

        return memory_svg(self._facts)

    def _html(self, is_whole_page: bool) -> str:
        from tracefit.report.page import render  # matplotlib takes long to import.

        return render(self._facts, self._summary, advice_on(self._facts), is_whole_page)

    def _data(self, with_steps: bool = True) -> dict[str, Any]:
        facts, timeline = self._facts, self._facts.timeline
        when, kinds = timeline.at_peak()
        data: dict[str, Any] = {
            "format": _FORMAT,
            "model": facts.name,
            "peak_bytes": self.peak_bytes,
            "held_output_bytes": self.held_output_bytes,
            "budget_bytes": facts.budget,
            **dict(zip(("host_bytes", "disk_bytes"), on_host_and_disk(facts.away), strict=True)),
            "peak_when": when,
            "peak_by_kind": {kind.value: size for kind, size in kinds.items()},
            "estimated_seconds": facts.estimated_seconds(),
            "summary": self._summary,
            "largest_tensors": facts.largest,
            "modules": facts.modules,
            "collectives": facts.collectives,
            "eager_calls": [{"name": x.title, "reason": x.reason} for x in calls_in(timeline.forward_ops) if x.reason],
            "mixing_ops": mixing_ops(facts),
            "choices": dict(facts.choices),
            "advice": advice_on(facts),
            "plan": facts.plan.as_json(),
        }
        if with_steps:
            memory = {kind.value: sizes for kind, sizes in timeline.by_kind().items()}
            data |= {"forward_ops": len(timeline.forward_ops), "memory": memory, "passes": facts.changes}
        return _plain(data)


def _plain(value: Any) -> Any:
    value = value._asdict() if hasattr(value, "_asdict") else value
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return [*map(_plain, value)] if isinstance(value, list) else value


def checked_path(path: str | os.PathLike[str]) -> Path:
    """`path` as a `Path`, if it has a report's suffix and its folder exists."""
    if not isinstance(path, str | os.PathLike) or Path(path).suffix.lower() not in (".html", ".htm", ".json"):
        raise TracefitError(f"A report is saved to a file that ends in .html or .json, not to {path!r}.")
    if not (path := Path(path).expanduser()).parent.is_dir():
        raise TracefitError(f"The report cannot be saved, because the folder {path.parent} does not exist.")
    return path


def explain(model: Callable[..., Any]) -> Report:
    """The memory of the jitted model's last call on this rank. Print it, save it, or read its attributes."""
    runner = runner_of(model)
    if not isinstance(runner, Runner):
        raise TracefitError(
            "explain takes a model or a function that thunder.jit returned, with tracefit's transforms."
        )
    if runner.last is None:
        raise TracefitError(
            "There is no plan yet, because plans depend on the batch. Call the model once first, or use tracefit.plan. "
            "generate makes one only under Fit, or if the weights are sharded, split or offloaded."
        )
    return Report(Facts(runner.last))
