"""Which indices of a dimension each rank owns."""

Box = tuple[range, ...]  # The indices in each dimension.


def rows_by_rank(rows: int, ranks: int) -> list[int]:
    """How many rows each rank has under DTensor's `Shard(0)`: `ceil(rows / ranks)`, and the last ones what is left."""
    most = -(-rows // ranks)
    full, rest = divmod(rows, most or 1)
    return ([most] * full + [rest] + [0] * ranks)[:ranks]


def even_range(length: int, rank: int, ranks: int) -> range:
    """The tokens of a rank's sequence shard. Where the length does not divide, the first ranks get one more."""
    start = rank * (length // ranks) + min(rank, length % ranks)
    return range(start, start + (length + ranks - 1 - rank) // ranks)
