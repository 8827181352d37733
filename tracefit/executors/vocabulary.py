"""The vocabulary-parallel embedding, whose table has only this tensor-parallel rank's range of the vocabulary."""

import torch

from tracefit.executors.rules import sharding
from tracefit.executors.rules.base import Rules, Trait
from tracefit.executors.symbols import Operator


def _embed(table: torch.Tensor, indices: torch.Tensor, first: int, total: int) -> torch.Tensor:
    """Look up the indices in this rank's range, which starts at `first`. The other ranks' indices give zeros.

    An index that is outside the whole vocabulary raises, as it does in eager.
    """
    torch.zeros(1, dtype=torch.bool, device=indices.device).expand(total).index_select(0, indices.reshape(-1))
    own = indices - first
    is_foreign = (own < 0) | (own >= len(table))
    return torch.embedding(table, own.masked_fill(is_foreign, 0)).masked_fill_(is_foreign[..., None], 0)


def _embed_backward(
    gradient: torch.Tensor, indices: torch.Tensor, first: int, rows: int, padding: int, by_frequency: bool
) -> torch.Tensor:
    """The gradient of this rank's rows of the table. The other ranks' indices go to an extra padding row."""
    own = indices - first
    own = own.masked_fill((own < 0) | (own >= rows) | (indices == padding), rows)
    return torch.ops.aten.embedding_dense_backward(gradient, own, rows + 1, rows, by_frequency)[:rows]


embed = Operator("embedding_of_own_rows", _embed, rules=Rules(sharding=sharding.lookup))
embed_backward = Operator(
    "embedding_backward_of_own_rows",
    _embed_backward,
    rules=Rules(sharding=sharding.lookup_backward, traits=Trait.UNTILED),
)
