"""Memory over the step, as an SVG for a light or a dark page. It has none of the user's text."""

import io
from typing import Any

import matplotlib
import numpy
from matplotlib.figure import Figure

from tracefit.planner.simulate import Kind
from tracefit.report.facts import Facts
from tracefit.transforms.budget import format_bytes, unit_for

_COLOURS = {
    Kind.WORKSPACE: "#999999",
    Kind.WEIGHTS: "#4477aa",
    Kind.OPTIMIZER: "#aa6bb0",
    Kind.GRADIENTS: "#3a9d6b",
    Kind.ACTIVATIONS: "#e5a93c",
    Kind.COMMUNICATION: "#66c2e0",
}
_INK, _BUDGET, _POINTS = "#777778", "#dd5566", 300
_NO_METADATA = dict.fromkeys(("Date", "Creator", "Format", "Type"))
_STYLE: Any = {
    **dict.fromkeys(("text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"), _INK),
    **{
        "svg.fonttype": "none",
        "text.usetex": False,
        "svg.hashsalt": "tracefit",
        "axes.spines.top": False,
        "axes.spines.right": False,
    },
}


def memory_svg(facts: Facts) -> str:
    """A stacked plot of the bytes of each kind over the step, with the peak and the budget."""
    timeline, (unit_name, unit) = facts.timeline, unit_for(facts.timeline.peak)
    live, kinds = numpy.array(timeline.live), timeline.by_kind()
    # The highest point of each interval, so that no peak is lost.
    intervals = numpy.array_split(numpy.arange(len(live)), min(_POINTS, len(live)))
    times = [each[live[each].argmax()] for each in intervals]
    shown = [kind for kind in _COLOURS if any(kinds[kind])]
    ends = len(timeline.forward_ops), len(live) - 1
    with matplotlib.rc_context(_STYLE):
        axes = (figure := Figure((9, 3.6), layout="constrained")).subplots()
        layers = (numpy.array(kinds[kind])[[*times, -1]] / unit for kind in shown)
        labels, colours = [kind.value for kind in shown], [_COLOURS[kind] for kind in shown]
        edges = [*(each[0] for each in intervals), len(live)]
        axes.stackplot(edges, *layers, labels=labels, colors=colours, step="post", linewidth=0)
        top = timeline.peak / unit
        axes.plot(live.argmax(), top, "v", color=_INK, clip_on=False, label=f"peak, {format_bytes(timeline.peak)}")
        if facts.budget is not None:
            label = f"budget, {format_bytes(facts.budget)}"
            is_near = facts.budget < 4 * timeline.peak  # Otherwise it would flatten all else.
            axes.axhline(facts.budget / unit, color=_BUDGET, linestyle="--", label=label + " (above)" * (not is_near))
            top = facts.budget / unit if is_near else top
        phases = {ends[0] / 2: "forward"} | ({sum(ends) / 2: "backward"} if timeline.backward_ops else {})
        if timeline.backward_ops:
            axes.axvline(ends[0], color=_INK, linestyle=":", linewidth=1)
        axes.set(ylabel=unit_name, xlim=(0, edges[-1]), ylim=(0, 1.08 * top))
        axes.set_xticks(list(phases), list(phases.values()))
        axes.tick_params("x", length=0)
        figure.legend(loc="outside right upper", frameon=False, reverse=True)
        figure.savefig(file := io.StringIO(), format="svg", transparent=True, metadata=_NO_METADATA)
    return file.getvalue()[file.getvalue().index("<svg") :]


def in_text_colour(svg: str) -> str:
    """The plot with its text and axes in the colour of the page's text."""
    return svg.replace(_INK, "currentColor")
