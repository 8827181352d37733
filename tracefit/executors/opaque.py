"""The forward and backward ops of an opaque call: code that runs eagerly, as it would after a graph break.

Their bytes and times were measured when the call was captured.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from thunder.core.symbol import BoundSymbol

from tracefit.errors import listing
from tracefit.executors.rules.base import Rules, Sizes, Time, Trait, kernel_time, rate_for
from tracefit.executors.rules.elementwise import VIEW
from tracefit.executors.symbols import Named, Operator
from tracefit.ir import Size, unfused


class Work(NamedTuple):
    """The measured cost of an opaque call's forward or backward pass.

    `scratch` is the bytes that it needs beside its results, and `moved` the bytes that it reads and writes.
    """

    scratch: Size = 0
    moved: Size = 0
    flops: Size = 0
    launches: Size = 1


class Opaque(Named):
    """A call that runs eagerly, which both ops take as their first argument.

    `reason` says why it could not be traced, and is None for a function that is an op by design. `work` has the costs
    of the forward pass and of the backward pass.
    """

    title: str
    kind: str
    reason: str | None = None
    dtype = torch.float32
    work = Work(), Work()
    python_snapshot: Callable[[], Any]
    forward: Callable[..., Any]
    backward: Callable[..., Any]


def _rules(which: int) -> Rules:
    def work_of(op: BoundSymbol, sizes: Sizes) -> Work:
        return Work(*map(sizes.value, op.args[0].work[which]))

    def time(op: BoundSymbol, sizes: Sizes) -> Time:
        _, moved, flops, launches = work_of(op, sizes)
        return kernel_time(sizes.profile, moved, flops / rate_for(op.args[0].dtype, sizes.profile), launches)

    return Rules(time, lambda op, sizes: work_of(op, sizes).scratch, has_workspace=True)


python_snapshot = Operator("python_snapshot", lambda call: call.python_snapshot(), rules=VIEW)
forward = Operator("opaque", lambda call, *args: call.forward(*args), rules=_rules(0).but(Trait.DISCONTINUOUS))
backward = Operator("opaque_backward", lambda call, *args: call.backward(*args), rules=_rules(1).but(Trait.TAKES_NONE))
is_absent = Operator("is_absent", lambda absent, at, given: at in absent or (bool(given) and all(given)), rules=VIEW)
are_all_absent = Operator("are_all_absent", all, rules=VIEW)


def calls_in(ops: Iterable[BoundSymbol]) -> list[Opaque]:
    """The opaque calls that these ops make, also inside regions."""
    return [op.args[0] for op in unfused(ops) if op.sym is forward.symbol]


def describe_calls(ops: Iterable[BoundSymbol]) -> dict[str, str]:
    """A message for each reason for which code runs eagerly, by that reason. It names the calls."""
    found: dict[str, dict[str, str]] = {}
    for each in calls_in(ops):
        if each.reason is not None:
            found.setdefault(each.reason, {})[each.title] = each.kind
    return {
        reason: f"{listing(own, 3)} ({listing({*own.values()})}) {'each run' if len(own) > 1 else 'runs'} eagerly, as "
        f"one op of the trace that is neither fused nor split. {reason}"
        for reason, own in found.items()
    }
