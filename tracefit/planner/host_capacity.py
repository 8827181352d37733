"""What a plan keeps off the device, and whether the host and the disk can hold that."""

from collections import Counter
from collections.abc import Callable, Mapping

from tracefit.executors.offload import ops as copies
from tracefit.executors.offload.tier import HOST
from tracefit.ir import ops_of
from tracefit.planner.call import CallSizes
from tracefit.transforms.budget import format_bytes
from tracefit.transforms.lower import Lowered

HostCapacity = Callable[[str], int | None]  # The bytes that the tier of this name can hold, if that is known.
SAVED = "saved tensors"


def away_bytes(lowered: Lowered, call: CallSizes) -> dict[str, Counter[str]]:
    """The bytes that a plan keeps off the device, by the name of the tier and then by the kind of tensor.

    A size that depends on data and has no bound is not counted.
    """
    found: dict[str, Counter[str]] = {}
    for tier, kind, size in call.resident.away:
        found.setdefault(tier, Counter())[kind] += size
    sizes = call.sizes()
    for op in ops_of(lowered.forward[-1]) if lowered.plan.offloaded else ():
        if op.sym is copies.offload.symbol and sizes.knows(op.args[0]):
            found.setdefault(op.args[-1].name, Counter())[SAVED] += sizes.bytes(op.args[0])
    return found


def on_host_and_disk(away: Mapping[str, Counter[str]]) -> tuple[int, int]:
    """The totals of `away_bytes` in host memory and on disk."""
    host = away[HOST].total() if HOST in away else 0
    return host, sum(each.total() for each in away.values()) - host


def describe_away(kinds: Mapping[str, int]) -> str:
    """One tier's bytes as text for a message: each kind of tensor with its size."""
    return ", ".join(f"{kind} {format_bytes(size)}" for kind, size in kinds.items() if size)


def overflow(lowered: Lowered, call: CallSizes, capacity: HostCapacity) -> str | None:
    """The error message if a tier is too small for the plan, or else None."""
    for name, kinds in away_bytes(lowered, call).items():
        if (most := capacity(name)) is not None and kinds.total() > most:
            if name == HOST:
                where, advice = "host memory", "Offload to a folder, free some memory, or use more hosts"
            else:
                where = f"space in {lowered.joint.context.places[name].description}"
                advice = "Free some space, or name another folder"
            return (
                f"This step needs {format_bytes(kinds.total(), round_up=True)} of {where}, and a rank has "
                f"{format_bytes(most)}.\nThat is for {describe_away(kinds)}.\n"
                f"{advice}. A larger budget or a smaller batch would move less."
            )
    return None
