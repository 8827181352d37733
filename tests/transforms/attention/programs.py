"""Masks as people write them, and attention as people write it, for a model to combine."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.models import block
from tracefit import explain

HEADS, WIDTH = 4, 8


def pairs(vector):
    """A vector with a value for each token, as those of the queries and those of the keys."""
    return vector[..., :, None], vector[..., None, :]


def _documents(places, is_token, positions):
    query, key = pairs((positions.diff(prepend=positions[:, :1] - 1) != 1).cumsum(1))
    return query == key


def _images(places, is_token, positions):
    query, key = pairs((places // 5).where(places % 10 < 5, -1))
    return (places[:, None] >= places) | ((query == key) & (query >= 0))


# Each gives [batch, queries, keys] or [queries, keys], from the places, the padding and the positions.
MASKS = {
    "causal": lambda places, *_: places[None] <= places[:, None],
    "tril": lambda places, *_: torch.ones(
        places.size(0), places.size(0), dtype=torch.bool, device=places.device
    ).tril(),
    "triu": lambda places, *_: torch.ones(places.size(0), places.size(0), device=places.device).triu(2) == 0,
    "window": lambda places, *_: places[:, None] - places < 6,
    "band": lambda places, *_: (places[:, None] - places).abs() <= 3,
    "chunks": lambda places, *_: torch.eq(*pairs(places // 8)),
    "documents": _documents,
    "by position": lambda places, is_token, positions: torch.ge(*pairs(positions)),
    "padded keys": lambda places, is_token, _: is_token[:, None, :].bool().expand(-1, places.size(0), -1),
    "padded both": lambda places, is_token, _: torch.logical_and(*pairs(is_token == 1)),
    "prefix": lambda places, *_: ~((places[:, None] < places) & (places > 4)),
    "images": _images,
    "not itself": lambda places, *_: places[:, None] != places,
}
REGULAR = ["causal", "window", "documents", "padded keys"]


def _scores(query, key):
    return query @ key.repeat_interleave(HEADS // key.size(1), 1).transpose(2, 3) / WIDTH**0.5


def _bias(mask, like, fill):
    return torch.zeros(mask.shape, dtype=like.dtype, device=like.device).masked_fill(~mask, fill)


def _fused(self, query, key, value, mask):
    key, value = (each.repeat_interleave(HEADS // each.size(1), 1) for each in (key, value))
    return F.scaled_dot_product_attention(query, key, value, mask)


def _weighted(weights, value):
    return weights.to(value.dtype) @ value.repeat_interleave(HEADS // value.size(1), 1)


def _with_sinks(self, query, key, value, mask):
    scores = _scores(query, key) + _bias(mask, query, torch.finfo(query.dtype).min)
    scores = torch.cat([scores, self.sinks.view(1, -1, 1, 1).expand(*scores.shape[:3], 1)], -1)
    return _weighted((scores - scores.max(-1, keepdim=True).values).softmax(-1)[..., :-1], value)


def _capped(self, query, key, value, mask):
    scores = (_scores(query, key) / 0.5).tanh() * 0.5 + (1 - mask.to(query.dtype)) * torch.finfo(query.dtype).min
    return _weighted(scores.softmax(-1, torch.float32), value)


ATTENTIONS = {
    "fused": _fused,
    "fused, finite": lambda self, q, k, v, mask: _fused(self, q, k, v, _bias(mask, q, torch.finfo(q.dtype).min)),
    "filled": lambda self, q, k, v, mask: _weighted(
        _scores(q, k).masked_fill(mask == 0, torch.finfo(q.dtype).min).softmax(-1), v
    ),
    "where": lambda self, q, k, v, mask: _weighted(torch.where(mask, _scores(q, k), -1e30).softmax(3), v),
    "sinks": _with_sinks,
    "capped": _capped,
}


def attending(attention, masks, key_heads=2):
    def forward(self, x, is_token, positions):
        query, key, value = (
            f(x).unflatten(-1, (-1, WIDTH)).transpose(1, 2) for f in (self.query, self.key, self.value)
        )
        places = torch.arange(x.size(1), device=x.device)
        mask = masks[0](places, is_token, positions)
        for each in masks[1:]:
            mask = mask & each(places, is_token, positions)
        out = attention(self, query, key, value, mask[:, None] if mask.dim() == 3 else mask)
        return self.out(out.transpose(1, 2).flatten(2))

    torch.manual_seed(0)
    widths = {"query": HEADS * WIDTH, "key": key_heads * WIDTH, "value": key_heads * WIDTH}
    layers = {name: nn.Linear(16, width, bias=False) for name, width in widths.items()}
    return block(forward, **layers, out=nn.Linear(HEADS * WIDTH, 16), sinks=nn.Parameter(torch.randn(HEADS)))


def tokens(seed, length, padding="none", size=2):
    """Rows with documents of random lengths. The first has no padding."""
    generator, places = torch.Generator().manual_seed(seed), torch.arange(length)
    starts = (torch.rand(size, length, generator=generator) < 0.12) | (places == 0)
    positions = places - places.where(starts, 0).cummax(1).values
    first, last = torch.randint(1, length // 2, (2, size, 1), generator=generator)
    is_token = {
        "none": places >= 0 * first,
        "left": places >= first,
        "right": places < length - last,
        "both": (places >= first) & (places < length - last),
        "holes": torch.rand(size, length, generator=generator) < 0.7,
        "all": places < 0 * first,
    }[padding]
    is_token[0] = True
    return {
        "x": 2 * torch.randn(size, length, 16, generator=generator),
        "is_token": is_token.long(),
        "positions": positions,
    }


PADDINGS = ["none", "left", "right", "both", "holes", "all"]


def remarks(jitted):
    return [line for line in str(explain(jitted)).splitlines() if " made in " in line]


def drops_all_masks(jitted):
    return {line.startswith("No mask") for line in remarks(jitted)} == {True}
