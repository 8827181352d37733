"""Running a trace that has collectives, so that an error on one rank becomes an error on all."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from tracefit.executors.codegen import to_function
from tracefit.executors.collectives import finish
from tracefit.ir import Tag, ops_of
from tracefit.ranks import Ranks


def in_lockstep(trace: TraceCtx, ranks: Ranks) -> Callable[..., Any]:
    """A rank that fails sends zeros to the remaining collectives, and the others discard what they made of them."""
    function = to_function(trace)
    collectives = [op for op in ops_of(trace) if Tag.ASYNC in op.tags]
    if not collectives:
        return function
    links = {op.args[-1] for op in collectives}

    def run(*args: Any) -> Any:
        first = sum(link.started for link in links)
        with ranks.together():
            try:
                return function(*args)
            except Exception:
                with contextlib.suppress(RuntimeError):  # The first error says more than a lost connection.
                    _send_zeros(collectives[sum(link.started for link in links) - first :])
                for link in links:
                    link.drain()
                raise

    return run


def _send_zeros(collectives: Sequence[BoundSymbol]) -> None:
    for op in collectives:
        like, *others = op.args
        zeros = torch.zeros(like.shape, dtype=like.torch_dtype, device=like.torch_device)
        finish(op._call_ctx[op.sym.name](zeros, *others))
