"""Running a trace that has asynchronous ops, so that an error leaves none in flight, and reaches all ranks."""

import contextlib
import gc
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from tracefit.errors import TracefitError, clear_frames
from tracefit.executors import experts
from tracefit.executors.channels import wait
from tracefit.executors.codegen import take, to_function
from tracefit.executors.collectives import is_collective
from tracefit.executors.loss import vocabulary
from tracefit.ir import Tag, is_symbol, map_proxies, ops_of
from tracefit.mesh.groups import close_all, closing_on_error
from tracefit.mesh.ranks import Ranks, Vote
from tracefit.runtime.merged import Merged


@dataclass
class Promise:
    """A pass that the ranks have agreed on. Whatever happens on this rank, the others now wait for its collectives."""

    vote: Vote
    merged: Merged | None
    sizes: Mapping[str, int]
    has_begun: bool = False


class Lockstep:
    """A trace as a function that completes its collectives even if it fails.

    A rank that fails sends zeros to the remaining collectives, and the other ranks discard their results.
    """

    def __init__(self, trace: TraceCtx, ranks: Ranks, bindings: Mapping[str, Any]) -> None:
        self.function, self._ranks, self._bindings = to_function(trace, bindings), ranks, bindings
        self._collectives = list(filter(is_collective, ops_of(trace)))
        self._links = {bindings[op.args[-1].name] for op in self._collectives}
        self._tiers = {bindings[op.args[-1].name] for op in ops_of(trace) if Tag.ASYNC in op.tags} - self._links
        saved = next((op.output for op in ops_of(trace) if op.sym is take.symbol and op.args[0].name == "saved"), ())
        self._symbols = {each.name: at for at, each in enumerate(saved) if is_symbol(each)}

    def sizes_in(self, saved: Sequence[Any]) -> dict[str, int]:
        """The values of a backward trace's symbolic sizes, by name, read from its `saved` values."""
        return {name: saved[at] for name, at in self._symbols.items()}

    def __call__(self, promise: Promise, *args: Any) -> Any:
        with self._running(promise, args):
            return self.function(*args)

    @contextlib.contextmanager
    def keeping(self, promise: Promise) -> Iterator[None]:
        """A context manager that completes the promised collectives if its block fails before the trace starts.

        It must wrap all that comes between the handshake and the call.
        """
        try:
            yield
        except BaseException:
            if promise.has_begun:
                raise
            with self._running(promise, ()):
                raise

    @contextlib.contextmanager
    def _running(self, promise: Promise, args: Sequence[Any]) -> Iterator[None]:
        promise.has_begun, merged, first = True, promise.merged, self._started()
        with contextlib.ExitStack() as stack:
            if self._links or merged:
                stack.enter_context(self._ranks.ending(promise.vote))
            if merged:
                stack.enter_context(merged.joining())
            try:
                yield
                if merged:
                    merged.catch_up()
            except BaseException as error:
                for tier in self._tiers:
                    tier.drain()
                _free(error, args)
                if not isinstance(error, Exception):  # A second Ctrl-C must not wait for anything.
                    close_all() if self._links or merged else None
                elif self._links or merged:
                    self._finish(first, promise, error)
                raise

    def _started(self) -> int:
        return sum(link.started for link in self._links)

    def _finish(self, first: int, promise: Promise, error: Exception) -> None:
        try:
            with closing_on_error():
                for link in self._links:
                    link.drain()
                _send_zeros(self._collectives[self._started() - first :], promise.sizes, self._bindings)
                if promise.merged:
                    promise.merged.catch_up()
        except Exception as second:  # The first error says more.
            for note in getattr(second, "__notes__", ()):
                error.add_note(f"{note} ({type(second).__name__}: {second})")


def _free(error: BaseException | None, args: Sequence[Any]) -> None:
    """Free the tensors that the failed step holds.

    After an out-of-memory error the zeros need that memory, and so does the next call.
    """
    for each in args[:2]:
        if isinstance(each, list):
            each.clear()
    clear_frames(error)
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        gc.collect()


def _send_zeros(collectives: Sequence[BoundSymbol], symbols: Mapping[str, int], links: Mapping[str, Any]) -> None:
    def value(size: Any) -> int:
        known = size if isinstance(size, int) else size.subs({x: symbols.get(x.name, x) for x in size.free_symbols})
        if not (isinstance(known, int) or known.is_Integer):
            raise TracefitError("The size of a collective depends on data that this rank has not computed.")
        return int(known)

    for op in collectives:
        like, link = op.flat_proxy_args[0], links[op.args[-1].name]
        if op.sym is experts.expert_mm.symbol:
            experts.send_zeros(op, link)
        elif op.sym is vocabulary.vocabulary_parallel_loss.symbol:
            vocabulary.send_zeros(op, [*map(value, like.sizes)], link)
        else:
            zeros = torch.zeros([*map(value, like.sizes)], dtype=like.torch_dtype, device=like.torch_device)
            others = map_proxies(lambda each: value(each.expression), op.args[1:-1])
            wait.function(op._call_ctx[op.sym.name](zeros, *others, link))
