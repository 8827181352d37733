"""Flagging the gradients that eager would have left as None, where only running an opaque call shows that.

An opaque call is code that runs eagerly as one op of the trace, which is what `torch.compile` calls a graph break.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from tracefit.capture.gradients import INCOMING
from tracefit.executors import opaque
from tracefit.executors.codegen import take
from tracefit.ir import Names, Value, needed_for, ops_of, placed_like, results_of, rewritten


def flag_absent_gradients(backward: TraceCtx) -> TraceCtx:
    """Make the trace also return, for each gradient, whether it is zeros where eager would give None.

    (dw, absent) = opaque_backward(...)    ->    (dw, absent) = opaque_backward(...)
                                                 dw_absent = is_absent(absent, 0, [])

    The gradient of an expert that got no tokens is one example.
    """
    flags: dict[str, Value | None] = {}
    ops, results = [*_with_flags(backward, flags)], results_of(backward)
    results = results | {
        "absent": tuple(None if each is None else flags.get(each.name) for each in results["gradients"])
    }
    return rewritten(backward, needed_for(results, ops), results=results)


def uncertain_gradients(joint: TraceCtx) -> set[int]:
    """The positions of the arguments whose gradients may turn out to be absent."""
    flags = results_of(flag_absent_gradients(joint))["absent"] if opaque.calls_in(ops_of(joint)) else ()
    return {at for at, each in enumerate(flags) if each is not None}


def _with_flags(trace: TraceCtx, flags: dict[str, Any]) -> Iterator[BoundSymbol]:
    """The trace's ops, with new ops that compute whether each gradient is absent.

    `flags` gets an entry for each gradient: its flag, or None if the gradient is certain to exist.
    """
    names = Names(trace)

    def flag(operator: Any, args: Sequence[Any], like: BoundSymbol) -> BoundSymbol:
        return operator.bind(args, Value(names.numbered("absent"), "flag"), placed_like(like))

    for op in ops_of(trace):
        yield op
        given = [flags[each.name] for each in op.flat_proxy_args if each.name in flags]
        is_sure, given = any(each is None for each in given), [*{x.name: x for x in given if x is not None}.values()]
        if op.sym is opaque.backward.symbol:
            for at, gradient in enumerate(op.output[:-1]):
                yield (new := flag(opaque.is_absent, (op.output[-1], at, [] if is_sure else given), op))
                flags[gradient.name] = new.output
        elif is_sure or (op.sym is take.symbol and op.args[0].name == INCOMING):
            flags.update((each.name, None) for each in op.flat_proxy_outs)
        elif given:
            if len(given) > 1:
                yield (new := flag(opaque.are_all_absent, (given,), op))
                given = [new.output]
            flags.update((each.name, given[0]) for each in op.flat_proxy_outs)
