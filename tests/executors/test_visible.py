"""Ranges, blocks and segments of random masks, against the dense mask."""

import numpy
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.transforms.attention.programs import PADDINGS, tokens
from tracefit.executors.attention.conditions import AllOf, AnyOf, AtLeast, joined, negated
from tracefit.executors.attention.visible import Mask, Vector, VisibleKeys


def difference(name, constant, sign=1):
    roles = "b" * bool(name)
    return AtLeast(((sign, Vector(name, f"{roles}q")), (-sign, Vector(name, f"{roles}k"))), constant)


def is_token(role):
    return AtLeast(((1, Vector("is_token", f"b{role}")),), -1)


CAUSAL, SAME_DOCUMENT = difference(None, 0), AllOf((difference("document", 0), difference("document", 0, -1)))
PARTS = st.one_of(
    st.sampled_from([CAUSAL, SAME_DOCUMENT, is_token("k"), is_token("q")]),
    st.builds(difference, st.sampled_from([None, "positions", "noise"]), st.integers(-2, 9), st.sampled_from([1, -1])),
)
ALL = st.lists(PARTS, max_size=4).map(lambda parts: joined(AllOf, *parts))
ANY = st.recursive(
    ALL, lambda x: x.map(negated) | st.tuples(x, x).map(AnyOf) | st.tuples(x, x).map(AllOf), max_leaves=3
)


def dense(condition, vectors, shape):
    if not isinstance(condition, AtLeast):
        parts = numpy.array([dense(each, vectors, shape) for each in condition.parts], bool).reshape(-1, *shape)
        return parts.all(0) if isinstance(condition, AllOf) else parts.any(0)
    total = numpy.full(shape, condition.constant)
    for factor, (name, roles) in condition.terms:
        values = numpy.arange(shape[1])[None] if name is None else vectors[name].numpy()
        total += factor * (values[:, :, None] if "q" in roles else values[:, None])
    return total >= 0


def both(condition, seed, length, padding):
    vectors = tokens(seed, length, padding, size=3)
    vectors |= {"document": (vectors["positions"] == 0).cumsum(1), "noise": (9 * vectors["x"][..., 0]).long()}
    mask, shape = Mask(condition, -torch.inf, torch.float32, zeroes_empty_rows=True), (3, length, length)
    visible = VisibleKeys.of(mask, torch.device("cpu"), shape, [vectors[each.name] for each in mask.vectors()])
    return visible, dense(condition, vectors, shape)


def from_segments(segments, length):
    """What the calls of flash attention would let each query see."""
    places = numpy.arange(len(segments.is_own))
    segment, ahead = numpy.searchsorted(segments.bounds, places, "right") - 1, places - places[:, None]
    band = (segment == segment[:, None]) & segments.is_own[:, None]
    band &= (segments.left is None or ahead >= -segments.left) & (segments.right is None or ahead <= segments.right)
    seen = (band | (segment == segments.sees[:, None])).reshape(3, length, 3, length)
    rows = numpy.stack([seen[row, :, row] for row in range(3)])
    assert rows.sum() == seen.sum()
    return rows


@settings(max_examples=400)
@given(ALL | ANY, st.integers(0, 99), st.integers(4, 70), st.sampled_from(PADDINGS))
def test_ranges_blocks_and_segments_say_what_the_mask_says(condition, seed, length, padding):
    visible, expected = both(condition, seed, length, padding)
    (start, stop, is_exact), keys = visible.ranges, numpy.arange(length)
    inside = (keys >= start[..., None]) & (keys < stop[..., None])
    assert not (expected & ~inside).any() and (expected == inside)[is_exact].all()
    found = numpy.zeros_like(expected)
    for rows, columns in visible.blocks(range(length), 16 * length, 10**6):
        assert (rows.stop - rows.start) * (columns.stop - columns.start) <= 16 * length
        found[:, rows, columns] = visible.bias(rows, columns)[:, 0] == 0
    assert (found == expected).all()
    assert visible.segments is None or (from_segments(visible.segments, length) == expected).all()


@given(st.integers(0, 99), st.integers(8, 70))
def test_the_usual_masks_suit_flash_attention(seed, length):
    packed = SAME_DOCUMENT, difference("positions", 0), difference("positions", 3, -1)
    for parts, padding in [
        *(((CAUSAL, is_token("k")), each) for each in ("left", "right", "both", "all")),
        *(((is_token("k"),), each) for each in ("left", "right")),
        ((CAUSAL, difference(None, 4, -1), is_token("k")), "left"),
        (packed[::-1], "none"),
    ]:
        assert both(joined(AllOf, *parts), seed, length, padding)[0].segments is not None
