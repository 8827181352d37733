"""Keeping the ranks that compute one result together on the same inputs and the same random numbers."""

import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from tracefit.capture.joint import Capture
from tracefit.compat.private import tree_leaves
from tracefit.executors.rng import default_generator
from tracefit.executors.rules.base import arguments_of, kind_of, overload_of
from tracefit.ir import Random, ops_of, origin_of
from tracefit.mesh.layout import Layout
from tracefit.mesh.ranks import Ranks, Vote
from tracefit.runtime.checksums import Checksums, checksum

_SMALL_BYTES = 2**16
_PLACES = {torch.ops.aten.roll: "shifts", torch.ops.aten.slice: "start", torch.ops.aten.select: "index"}


class SameBatch:
    """Checks that tensor- and context-parallel ranks have the same inputs, and keeps their generators equal.

    The `describe` methods give lines for a `Claim`. Without either axis, this does nothing.
    """

    def __init__(self, layout: Layout) -> None:
        self.layout, self._checksums = layout, Checksums()
        self._buffers = WeakTensorKeyDictionary()  # The version and the checksum of each.
        self._axes = [Ranks(x) for x in (layout.tensor_group, layout.context_group) if x is not None and x.size() > 1]

    def describe_gradients(self, gradients: Iterable[tuple[str, torch.Tensor]]) -> list[str]:
        """Lines that differ between ranks whose outputs' gradients differ by more than rounding."""
        return self._checksums.lines(gradients, are_exact=False) if self._axes else []

    def describe(self, tensors: Iterable[tuple[str, torch.Tensor]], args: Any, kwargs: Any) -> Iterator[str]:
        """Lines that differ between ranks that were given different tensors, numbers or strings."""
        if self._axes:
            yield from self._checksums.lines(tensors, are_exact=True)
            for name, given in (*enumerate(args), *sorted(kwargs.items())):
                if plain := [each for each in tree_leaves(given) if isinstance(each, int | float | str)]:
                    yield f"the argument [{name!r}]={', '.join(map(repr, plain))}"

    def describe_buffers(self, buffers: Iterable[tuple[str, torch.Tensor]]) -> Iterator[str]:
        """A line with the checksum of each buffer that the model only reads.

        A buffer on a GPU, or a large one, is summed again only once it has changed.
        """
        for path, each in buffers if self._axes else ():
            version = None if each.is_inference() or (each.is_cpu and each.nbytes <= _SMALL_BYTES) else each._version
            if version is None or self._buffers.get(each, (None,))[0] != version:
                self._buffers[each] = version, checksum(each)
            yield f"{path} with the checksum {self._buffers[each][1]:08x}"

    def constants(self, captured: Capture) -> list[str]:
        """Lines for the numbers and tensors that the model's code has put into a trace, apart from sizes."""
        lines: dict[str, None] = {}
        for op in ops_of(captured.trace) if self._axes else ():
            is_arithmetic = torch.Tag.pointwise in getattr(overload_of(op), "tags", ())
            where = f"in {origin_of(op).module or 'the model'}"
            if self.layout.context_group is not None and (name := _PLACES.get(kind_of(op))):
                lines |= {
                    f"the {name} {x} {where}": None for x in tree_leaves(arguments_of(op)[name]) if type(x) is int and x
                }
            for value in tree_leaves((op.args, op.kwargs)):
                if isinstance(value, torch.Tensor):
                    lines[f"a constant with the checksum {checksum(value):08x} {where}"] = None
                elif type(value) is float or (
                    type(value) is int and is_arithmetic and op.flat_proxy_outs[0].torch_dtype.is_floating_point
                ):
                    lines[f"the number {value!r} {where}"] = None
        return [*lines]

    def generators(self, random_ops: Iterable[Random]) -> int:
        """A digest of the states of the generators that these random ops use."""
        own = (x.generator or default_generator(x.device) for x in random_ops) if self._axes else ()
        return zlib.crc32(b"".join(each.get_state().numpy().tobytes() for each in own))

    def share_if_different(self, random_ops: Iterable[Random], vote: Vote) -> None:
        """Call `share_generators` if the handshake has shown different states among the ranks that take this batch."""
        if len({vote.rows[rank].generators for rank in self.layout.ranks.batch_group if vote.rows}) > 1:
            self.share_generators(random_ops)

    def share_generators(self, random_ops: Iterable[Random]) -> None:
        """Give the ranks the first rank's generator states, so that replicated values stay the same on all of them."""
        generators = [each.generator or default_generator(each.device) for each in random_ops]
        for ranks in self._axes if generators else ():
            states = ranks.from_first([each.get_state().numpy() for each in generators])
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(torch.from_numpy(state))
