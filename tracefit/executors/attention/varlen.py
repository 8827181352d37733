"""Masked attention by torch's variable-length flash kernel, for masks of documents, windows and padding.

The rows of the batch are laid end to end, and divided into segments. Most queries see a band of keys around their own
place in their own segment, which takes one call. Those that see all of another segment, as padding after a causal
sequence does, take a second call.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy
import torch

from tracefit.executors.attention.conditions import Array, Ranges
from tracefit.executors.attention.kernels import Arguments
from tracefit.executors.host import to_device
from tracefit.executors.rules.attention import most_segments

aten = torch.ops.aten


class Segments(NamedTuple):
    """A mask as segments of the keys, which start at `bounds`. The other arrays have an entry for each query."""

    bounds: Array
    is_own: Array  # It sees at most `left` keys before its own and `right` after it. None means all of its segment.
    left: int | None
    right: int | None
    sees: Array  # The segment that it sees whole instead, or -1.
    batch: int


def segments_of(ranges: Ranges, keys: int) -> Segments | None:
    """The segments that give exactly these ranges, or None if there are none."""
    batch, queries = ranges.start.shape
    start, stop = ((each + numpy.arange(batch)[:, None] * keys).ravel() for each in ranges[:2])
    places, total = numpy.arange(batch * queries), batch * keys
    is_own = (start <= places) & (places < stop) & (queries == keys)
    is_other = ~is_own & (start < stop)
    if not (is_own | is_other).any():
        return None
    # A segment ends where no band reaches across. The tokens between the bands stay together.
    reaching = numpy.bincount(start[is_own] + 1, minlength=total + 1) - numpy.bincount(
        stop[is_own], minlength=total + 1
    )
    ends = numpy.concatenate([places[is_own], places[is_own] + 1])
    ends = ends[reaching.cumsum()[ends] == 0]
    bounds = numpy.unique(numpy.concatenate([[0, total], ends, start[is_other], stop[is_other]]))

    seen = numpy.searchsorted(bounds, start[is_other])
    if (bounds[seen + 1] != stop[is_other]).any() or (numpy.diff(seen) < 0).any():
        return None
    (sees := numpy.full_like(places, -1))[is_other] = seen
    places, start, stop = places[is_own], start[is_own], stop[is_own]
    segment = numpy.searchsorted(bounds, places, "right") - 1
    first, end = bounds[segment], bounds[segment + 1]
    left, right = int((places - start).max(initial=0)), int((stop - 1 - places).max(initial=0))
    if (start != numpy.maximum(first, places - left)).any() or (stop != numpy.minimum(end, places + right + 1)).any():
        return None
    return Segments(
        bounds,
        is_own,
        None if (start == first).all() else left,
        None if right and (stop == end).all() else right,
        sees,
        batch,
    )


def has_flash(device: torch.device) -> bool:
    """Whether the device has torch's flash kernel with windows, and the user has not turned it off."""
    return device.type == "cuda" and torch.backends.cuda.flash_sdp_enabled() and _is_built_for(device)


@functools.cache
def _is_built_for(device: torch.device) -> bool:
    is_built = torch.version.hip is None and torch.backends.cuda.is_flash_attention_available()
    return is_built and torch.cuda.get_device_capability(device) >= (8, 0)


class _Call(NamedTuple):
    """One call of the kernel, on a range or an index of the queries and on a range of the keys."""

    queries: Any
    keys: slice
    lengths: tuple[Any, ...]  # The kernel's arguments from `cum_seq_q` to `is_causal`.
    window: dict[str, int | None]


class Flash:
    """The kernel's calls for one mask, with their small tensors on the device."""

    def __init__(self, segments: Segments, device: torch.device) -> None:
        self._segments, self._device = segments, device
        self._calls = [*self._own_calls(), *self._other_calls()]
        is_empty = ~segments.is_own & (segments.sees < 0)
        self._is_not_own, self._is_empty = (
            to_device(x, device) if x.any() else None for x in (~segments.is_own, is_empty)
        )

    def _groups(self) -> Iterator[tuple[int, Array]]:
        """The first segment and the bounds of each call. The backward kernel's buffer grows with its segments."""
        bounds = self._segments.bounds
        most = most_segments(self._segments.batch, len(self._segments.is_own))
        return ((first, bounds[first : first + most + 1]) for first in range(0, len(bounds) - 1, most))

    def _call(self, queries: Any, of_queries: Array, of_keys: Array, left: int | None, right: int | None) -> _Call:
        offsets = [to_device((each - each[0]).astype(numpy.int32), self._device) for each in (of_queries, of_keys)]
        # Told that no sequence has more than one query, the kernel would assume that each has exactly one.
        longest = [max(2, int(numpy.diff(each).max())) for each in (of_queries, of_keys)]
        window = {"window_size_left": left, "window_size_right": right or None}
        return _Call(queries, slice(int(of_keys[0]), int(of_keys[-1])), (*offsets, *longest, 0.0, right == 0), window)

    def _own_calls(self) -> Iterator[_Call]:
        for _, bounds in self._groups() if self._segments.is_own.any() else ():
            yield self._call(
                slice(int(bounds[0]), int(bounds[-1])), bounds, bounds, self._segments.left, self._segments.right
            )

    def _other_calls(self) -> Iterator[_Call]:
        places = numpy.flatnonzero(self._segments.sees >= 0)
        for first, bounds in self._groups() if len(places) else ():
            ends = numpy.searchsorted(self._segments.sees[places], numpy.arange(first, first + len(bounds)))
            if ends[-1] > ends[0]:
                yield self._call(to_device(places[ends[0] : ends[-1]], self._device), ends, bounds, None, None)

    def forward(self, arguments: Arguments) -> Sequence[torch.Tensor]:
        """The result and the log-sum-exp. Sinks take their share of each row afterwards."""
        query, key, value = (_by_token(arguments[name]) for name in ("query", "key", "value"))
        out: Any = None
        logsumexp: Any = None
        for call in self._calls:
            operands = query[call.queries], key[call.keys], value[call.keys], *call.lengths
            part, own, *_ = aten._flash_attention_forward(*operands, False, scale=arguments.get("scale"), **call.window)
            out, logsumexp = _put(out, query, call.queries, part), _put(logsumexp, query[..., 0], call.queries, own.T)
            del operands, part
        if self._is_empty is not None:
            out.masked_fill_(self._is_empty[:, None, None], 0)
            logsumexp.masked_fill_(self._is_empty[:, None], -torch.inf)
        out, logsumexp = (self._by_head(each) for each in (out, logsumexp))
        if (sinks := arguments.get("sinks")) is not None:
            total = torch.logaddexp(logsumexp, sinks[..., 0].float())
            out.mul_((logsumexp - total).exp_()[..., None])
            logsumexp = total
        return out, logsumexp.contiguous()

    def backward(self, arguments: Arguments) -> Sequence[torch.Tensor]:
        """The gradients. Given the log-sum-exp with the sinks, the kernel's own formula is right for the keys."""
        names = "grad_out", "query", "key", "value", "out"
        gradient, query, key, value, out = (_by_token(arguments[name]) for name in names)
        logsumexp = arguments["logsumexp"].transpose(0, 1).flatten(1)
        unused = query.new_empty(2, dtype=torch.uint64), query.new_empty(0, dtype=torch.uint64)
        totals: list[Any] = [None] * 3
        for call in self._calls:
            rows, own = call.queries, logsumexp[:, call.queries]
            if isinstance(rows, slice) and self._is_not_own is not None:  # This gives those queries weights of zero.
                own = own.masked_fill(self._is_not_own[rows], torch.inf)
            operands = gradient[rows], query[rows], key[call.keys], value[call.keys], out[rows], own.contiguous()
            made = aten._flash_attention_backward(
                *operands, *call.lengths, *unused, scale=arguments.get("scale"), **call.window
            )
            totals[0] = _put(totals[0], query, rows, made[0])
            totals[1:] = (_put(totals[at], x, call.keys, made[at], adds=True) for at, x in ((1, key), (2, value)))
            del operands, made
        totals = [*map(self._by_head, totals)]
        if (sinks := arguments.get("sinks")) is not None:
            overlap = self._by_head((gradient * out).sum(-1, keepdim=True, dtype=torch.float32))
            share = (sinks - arguments["logsumexp"][..., None]).exp_()
            totals.append((-share * overlap).to(sinks.dtype).contiguous())
        return totals

    def _by_head(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.unflatten(0, (self._segments.batch, -1)).transpose(1, 2)


def _by_token(tensor: torch.Tensor) -> torch.Tensor:
    """[batch, heads, tokens, features] as a contiguous [batch * tokens, heads, features]."""
    return tensor.transpose(1, 2).contiguous().flatten(0, 1)


def _put(total: Any, like: torch.Tensor, rows: Any, part: torch.Tensor, adds: bool = False) -> torch.Tensor:
    """Write or add `part` to these rows of `total`. That starts as zeros, or as the part itself if it has all rows."""
    if total is None and len(part) == len(like):
        return part
    total = part.new_zeros(like.shape) if total is None else total
    total[rows].add_(part) if adds else total.__setitem__(rows, part)
    return total
