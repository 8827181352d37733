"""A custom gather's `encode` and `decode` as ops of a trace. They are padded, checked, and probed on fake tensors."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from tracefit.compat import fake, functional
from tracefit.compat.fake import storage_id
from tracefit.errors import TracefitError
from tracefit.executors.collectives import padded
from tracefit.executors.meter import Meter
from tracefit.executors.symbols import Named, Operator
from tracefit.mesh.shards import rows_by_rank


class Weight(NamedTuple):
    """A kind of sharded weight: its whole shape, the dtypes in which it is stored and computed with, and its rank."""

    shape: tuple[int, ...]
    stored: torch.dtype
    computed: torch.dtype
    device: torch.device
    rank: int
    ranks: int


class Coding(Named):
    """A user's custom `gather`, bound to one kind of weight and probed on fake tensors.

    `pieces` has the shape and dtype of each tensor that a rank sends. `encode_scratch` and `decode_scratch` are the
    bytes that each step needs beside its results.
    """

    def __init__(self, name: str, gather: Any, weight: Weight) -> None:
        super().__init__(name)
        self._gather, self._weight = gather, weight
        self._rows = rows_by_rank(weight.shape[0], weight.ranks)
        self.pieces: list[tuple[torch.Size, torch.dtype]] = []
        with functional.without_callers_hooks(), torch.inference_mode(False), fake.plain_mode():
            shard = torch.empty(self._rows[weight.rank], *weight.shape[1:], dtype=weight.stored, device=weight.device)
            pieces, self.encode_scratch = self._probe("encode", functools.partial(self.encode, shard), [shard])
            self.pieces = [(each.shape, each.dtype) for each in pieces]
            joined = [each.new_empty(weight.ranks * len(each), *each.shape[1:]) for each in pieces]
            _, self.decode_scratch = self._probe("decode", lambda: [self.decode(joined)], joined)

    def encode(self, shard: torch.Tensor) -> list[torch.Tensor]:
        """Pad the shard to the common number of rows, encode it, and return the contiguous tensors to all-gather."""
        with torch.no_grad():
            given = self._gather.encode(padded(shard, self._rows[0]))
        given = [given] if isinstance(given, torch.Tensor) else given
        if not (isinstance(given, Sequence) and given and all(torch.is_tensor(x) and x.numel() for x in given)):
            raise self._fault("encode", "must return one or more tensors, none of them empty")
        pieces = [torch.atleast_1d(each).contiguous() for each in given]
        if any(each.device != shard.device for each in pieces):
            raise self._fault("encode", "must return tensors on the shard's device")
        self._check_real("encode", shard, pieces)
        if self.pieces and self.pieces != [(each.shape, each.dtype) for each in pieces]:
            raise self._fault("encode", "must return the same shapes and dtypes for all shards of one shape")
        return pieces

    def decode(self, pieces: Sequence[torch.Tensor]) -> torch.Tensor:
        """Decode the gathered tensors into the whole weight, without padding, in the dtype to compute with."""
        (rows, *rest), dtype = self._weight.shape, self._weight.computed
        with torch.no_grad():
            whole = self._gather.decode(tuple(pieces), dtype)
        expected = [self._rows[0] * len(self._rows), *rest]
        if not isinstance(whole, torch.Tensor) or list(whole.shape) != expected:
            got = list(whole.shape) if isinstance(whole, torch.Tensor) else type(whole).__name__
            raise self._fault("decode", f"must return a tensor of the shape {expected}, padding included, not {got}")
        self._check_real("decode", pieces[0], [whole])
        whole = whole[:rows].to(dtype).contiguous()
        return whole if whole.untyped_storage().nbytes() == whole.nbytes else whole.clone()

    def _check_real(self, step: str, given: torch.Tensor, results: Sequence[torch.Tensor]) -> None:
        if any(map(fake.is_fake, results)) and not fake.is_fake(given):
            raise self._fault(step, "must not keep a tensor from its probe on fake ones. Make tables in __init__")

    def _probe(self, step: str, run: Callable[[], list[torch.Tensor]], inputs: list[torch.Tensor]) -> tuple[Any, int]:
        """Run a step on fake tensors and check it. Return its results, and the bytes that it needs beside them."""
        try:
            with Meter(lambda tensor: tensor.untyped_storage().nbytes()) as meter:
                results = run()
        except TracefitError:
            raise
        except Exception as error:  # It is the user's code.
            reason = f"{type(error).__name__}: {error}"
            raise self._fault(step, f"must run on fake tensors, which have no values ({reason})") from error
        if any(torch.Tag.nondeterministic_seeded in each.tags for each in meter.overloads):
            raise self._fault(step, "must not draw random numbers, or the backward pass would see other weights")
        if any(each._version for each in inputs):
            raise self._fault(step, "must not write to its arguments")
        made = {storage_id(each): each.nbytes for each in results}
        return results, max(0, meter.peak - sum(made[key] for key in made.keys() - set(map(storage_id, inputs))))

    def _fault(self, step: str, rule: str) -> TracefitError:
        return TracefitError(
            f"{type(self._gather).__name__}.{step} {rule}. It was given a weight of shape {list(self._weight.shape)}."
        )


encode = Operator("encode", lambda shard, coding: coding.encode(shard))
decode = Operator("decode", lambda pieces, coding: coding.decode(pieces))
