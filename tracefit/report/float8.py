"""What a report says of the matmuls that run in float8, and of those that do not."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from tracefit.errors import listing, printable
from tracefit.executors.float8 import float8_matmul
from tracefit.ir import halves, origin_of, tag_of
from tracefit.report.facts import Facts
from tracefit.report.names import alike, folded
from tracefit.transforms.float8.choice import NotInFloat8


def describe_float8(facts: Facts) -> Iterator[str]:
    """The summary's sentences on `Float8Matmul`, with one for each reason to leave a matmul out."""
    joint = facts.run.program.lowered.joint
    if joint.context.float8 is None:
        return
    modules = defaultdict[str | None, list[str]](list)
    for op in halves(joint.trace)[0]:
        if (left := tag_of(op, NotInFloat8)) or op.sym is float8_matmul.symbol:
            modules[left.reason if left else None].append(origin_of(op).module)
    if chosen := modules.pop(None, []):
        how = (
            "rowwise" if joint.context.float8.is_rowwise else "tensorwise"
        ) + ", emulated" * facts.timeline.sizes.is_cpu
        yield f"In float8 ({how}): {len(chosen)} matmuls, in {_places(chosen)}."
    for reason, names in modules.items():
        yield f"Not in float8, because {reason}: {_places(names)}."


def _places(names: Iterable[str]) -> str:
    groups = alike((name, None) for name in dict.fromkeys(names))
    return listing([printable(folded(group)) or "the model" for group, _ in groups], 8)
