"""Running a trace that has asynchronous ops, so that an error leaves none in flight, and reaches all ranks."""

import contextlib
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from tracefit.executors.channels import wait
from tracefit.executors.codegen import to_function
from tracefit.executors.collectives import is_collective
from tracefit.ir import Tag, ops_of
from tracefit.ranks import Ranks


def in_lockstep(trace: TraceCtx, ranks: Ranks) -> Callable[..., Any]:
    """A rank that fails sends zeros to the remaining collectives, and the others discard what they made of them."""
    function = to_function(trace)
    channels = {op.args[-1] for op in ops_of(trace) if Tag.ASYNC in op.tags}
    if not channels:
        return function
    collectives = list(filter(is_collective, ops_of(trace)))
    links = {op.args[-1] for op in collectives}

    def run(*args: Any) -> Any:
        first = sum(link.started for link in links)
        with (ranks if links else Ranks()).together():
            try:
                return function(*args)
            except BaseException as error:
                if isinstance(error, Exception):
                    with contextlib.suppress(RuntimeError):  # The first error says more than a lost connection.
                        _send_zeros(collectives[sum(link.started for link in links) - first :])
                for channel in channels if isinstance(error, Exception) else channels - links:
                    channel.drain()
                traceback.clear_frames(error.__traceback__)  # Or whoever keeps the error would keep files and memory.
                raise

    return run


def _send_zeros(collectives: Sequence[BoundSymbol]) -> None:
    for op in collectives:
        like, *others = op.args
        zeros = torch.zeros(like.shape, dtype=like.torch_dtype, device=like.torch_device)
        wait.function(op._call_ctx[op.sym.name](zeros, *others))
