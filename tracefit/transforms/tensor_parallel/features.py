"""Which features must stay on one rank: a union-find over the output features of all projections.

A tensor's labels name the feature that each of its elements comes from. They have the size 1 in each dimension along
which they do not change, so they stay small at any batch size.
"""

import math
from collections.abc import Iterable, Sequence

import numpy

Labels = numpy.ndarray


class Features:
    """A union-find over feature labels, which works on whole arrays of them. `count` labels exist so far."""

    def __init__(self) -> None:
        self._parent = numpy.empty(1024, numpy.int32)
        self.count = 0

    def new(self, count: int) -> Labels:
        """Make `count` new labels, each in a group of its own."""
        labels = numpy.arange(self.count, self.count + count, dtype=numpy.int32)
        if self.count + count > len(self._parent):
            self._parent = numpy.resize(self._parent, 2 * (self.count + count))
        self._parent[labels] = labels
        self.count += count
        return labels

    def groups(self, labels: Labels) -> Labels:
        """The labels with each replaced by the smallest label of its group."""
        roots = self._parent[labels]
        while not numpy.array_equal(above := self._parent[roots], roots):
            self._parent[roots] = roots = self._parent[above]
        return numpy.asarray(roots)

    def unite(self, one: Labels, other: Labels) -> Labels:
        """Join the groups of two arrays of labels element by element, with broadcasting. Return the joint labels."""
        one, other = numpy.broadcast_arrays(one, other)
        while not numpy.array_equal(one := self.groups(one), other := self.groups(other)):
            numpy.minimum.at(self._parent, numpy.maximum(one, other).ravel(), numpy.minimum(one, other).ravel())
        return compact(one)

    def unite_along(self, labels: Labels, dims: Iterable[int]) -> Labels:
        """Join the groups of all labels along these dimensions, which have the size 1 in the result."""
        for dim in dims:
            if labels.shape[dim] > 1:
                labels = self.unite(labels, labels.take([0], dim))
        return labels


def compact(labels: Labels) -> Labels:
    """The labels with the size 1 in each dimension along which they do not change."""
    for dim in varying(labels):
        if (labels == (first := labels.take([0], dim))).all():
            labels = first
    return labels


def varying(labels: Labels) -> list[int]:
    """The dimensions in which the labels have more than one entry."""
    return [dim for dim, size in enumerate(labels.shape) if size > 1]


def widened(labels: Labels, dim: int, size: int) -> Labels:
    """The labels with each entry repeated along `dim`, so that the dimension has this size."""
    return labels if labels.shape[dim] == size else labels.repeat(size // labels.shape[dim], dim)


def reshaped_labels(labels: Labels, old: Sequence[int], new: Sequence[int]) -> Labels:
    """The labels of a tensor after its reshape from `old` to `new`.

    Only the dimensions that merge with a varying one are expanded.
    """
    shape: list[int] = []
    start = end = 0
    while start < len(old) or end < len(new):
        stop, first, end = min(start + 1, len(old)), end, min(end + 1, len(new))
        while (size := math.prod(old[start:stop])) != (other := math.prod(new[first:end])):
            stop, end = (stop + 1, end) if size < other else (stop, end + 1)
        varies = math.prod(labels.shape[start:stop]) > 1
        for dim in range(start, stop) if varies else ():
            labels = widened(labels, dim, old[dim])
        shape += new[first:end] if varies else [1] * (end - first)
        start = stop
    return compact(labels.reshape(shape))
