"""Running a trace that has asynchronous ops, so that an error leaves none in flight, and reaches all ranks."""

import contextlib
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from tracefit.executors import split_loss
from tracefit.executors.channels import wait
from tracefit.executors.codegen import take, to_function
from tracefit.executors.collectives import is_collective
from tracefit.ir import Tag, is_symbol, ops_of
from tracefit.mesh.ranks import Ranks, lost_contact
from tracefit.runtime.merged import Merged


def in_lockstep(trace: TraceCtx, ranks: Ranks, bindings: Mapping[str, Any]) -> Callable[..., Any]:
    """A rank that fails sends zeros to the remaining collectives, and the others discard what they made of them."""
    function = to_function(trace, bindings)
    collectives = list(filter(is_collective, ops_of(trace)))
    links = {bindings[op.args[-1].name] for op in collectives}
    channels = {bindings[op.args[-1].name] for op in ops_of(trace) if Tag.ASYNC in op.tags} | links
    # The sizes are among a forward trace's arguments, and among what a backward trace takes from its first one.
    unpacked = next((op.output for op in ops_of(trace) if op.sym is take.symbol and op.args[0].name == "saved"), None)
    symbols = {each.name: at for at, each in enumerate(unpacked or trace.args) if is_symbol(each)}

    def run(*args: Any, merged: Merged | None = None) -> Any:
        if not (channels or merged):
            return function(*args)
        first = sum(link.started for link in links)
        sizes = {name: (args[0] if unpacked else args)[at] for name, at in symbols.items()}
        catch_up = merged.catch_up if merged else lambda: None
        with (
            (ranks if links or merged else Ranks()).together(),
            merged.joining() if merged else contextlib.nullcontext(),
        ):
            try:
                results = function(*args)
                catch_up()
                return results
            except BaseException as error:
                if isinstance(error, Exception):
                    with contextlib.suppress(RuntimeError):  # The first error says more than a lost connection.
                        _send_zeros(collectives[sum(link.started for link in links) - first :], sizes, bindings)
                        catch_up()
                for channel in channels if isinstance(error, Exception) else channels - links:
                    channel.drain()
                traceback.clear_frames(error.__traceback__)  # Or whoever keeps the error would keep files and memory.
                raise

    return run


def _send_zeros(collectives: Sequence[BoundSymbol], symbols: Mapping[str, int], links: Mapping[str, Any]) -> None:
    for op in collectives:
        like, link = op.flat_proxy_args[0], links[op.args[-1].name]
        sizes = [
            size if isinstance(size, int) else size.subs({x: symbols.get(x.name, x) for x in size.free_symbols})
            for size in like.sizes
        ]
        if not all(isinstance(size, int) or size.is_Integer for size in sizes):
            with lost_contact():
                raise RuntimeError("The size of a collective depends on data that this rank has not computed.")
        shape = [*map(int, sizes)]
        if op.sym is split_loss.split_loss.symbol:
            split_loss.send_zeros(op.args[0], shape, like.torch_device, link)
        else:
            zeros = torch.zeros(shape, dtype=like.torch_dtype, device=like.torch_device)
            wait.function(op._call_ctx[op.sym.name](zeros, *op.args[1:-1], link))
