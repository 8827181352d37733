"""A GPU's attention operators, with their own arguments and results, on kernels written for the CPU."""

import pytest
import thunder
import torch
import torch.nn.functional as F
from torch import nn

from tests.models import Apply
from tests.parity import assert_same_step, backward_on, pair
from tests.ranks import on_ranks
from tracefit import ContextParallel

aten = torch.ops.aten


def scores_of(given):
    query, key = given["query"], given["key"]
    assert (given.get("max_q", query.size(2)), given.get("max_k", key.size(2))) == (query.size(2), key.size(2))
    assert given.get("attn_bias") is None or given["attn_bias"].stride(2) % 8 == 0
    scores = query @ key.mT / query.size(3) ** 0.5 + (0 if given.get("attn_bias") is None else given["attn_bias"])
    assert not given["is_causal"] or query.size(2) == key.size(2)
    return scores.masked_fill(given["is_causal"] & torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)


def forward(operator, given):
    blanks = operator(**{name: x.to("meta") if torch.is_tensor(x) else x for name, x in given.items()})
    results = [torch.zeros_like(x, device="cpu") if torch.is_tensor(x) else x for x in blanks]
    results[0].copy_((scores := scores_of(given)).softmax(-1) @ given["value"])
    results[1].flatten(2)[:, :, : scores.size(2)] = scores.logsumexp(-1)
    return tuple(results)


def backward(operator, given):
    gradient, query, key = next(iter(given.values())), given["query"], given["key"]
    assert given["logsumexp"].size(2) in (query.size(2), -(-query.size(2) // 32) * 32)
    shares = (scores_of(given) - given["logsumexp"].flatten(2)[:, :, : query.size(2), None]).exp()
    of_scores = shares * (gradient @ given["value"].mT - (gradient * given["out"]).sum(-1, keepdim=True))
    made = of_scores @ key / key.size(3) ** 0.5, of_scores.mT @ query / key.size(3) ** 0.5, shares.mT @ gradient
    return (*made, of_scores if given["grad_input_mask"][3] else None) if "grad_input_mask" in given else made


def install(library, operator, kernel):
    defaults = {each.name: each.default_value for each in operator._schema.arguments}
    library.impl(
        operator,
        lambda *args, **rest: kernel(operator, defaults | dict(zip(defaults, args, strict=False)) | rest),
        "CPU",
    )


def attend(self, x):
    query, key = (each.unflatten(-1, (self.heads, -1)).transpose(1, 2) for each in (self.linear(x), x))
    if self.kernel == "flash":
        return aten._scaled_dot_product_flash_attention(query, key.sin(), key.cos(), is_causal=True)[0]
    bias = (
        (x[:, None, :, :1] * self.slope * x[:, None, None, :, 0]).expand(-1, self.heads, -1, -1) if self.bias else None
    )
    operator = getattr(aten, f"_scaled_dot_product_{self.kernel}_attention")
    bias = F.pad(bias, (0, 8 - x.size(1) % 8))[..., : x.size(1)] if self.bias else None  # As sdpa does.
    return operator(query, key.sin(), key.cos(), bias, True, is_causal=not self.bias)[0]


@on_ranks(2)
@pytest.mark.parametrize("kernel", ["flash", "efficient", "cudnn"])
def test_a_kernel_by_heads_and_by_queries(kernel):
    library = torch.library.Library("aten", "IMPL")
    for suffix, function in ("", forward), ("_backward", backward):
        install(library, getattr(aten, f"_scaled_dot_product_{kernel}_attention{suffix}").default, function)
    for heads, bias in ((x, y) for x in (2, 1) for y in (False, True)[: 1 + (kernel == "efficient")]):
        torch.manual_seed(0)
        model = Apply(attend, heads=heads, kernel=kernel, bias=bias, slope=nn.Parameter(torch.ones(())))
        eager, jitted = pair(model, ContextParallel())
        for length in (32, 41):
            assert_same_step(eager, jitted, backward_on(torch.randn(2, length, 4)))
            (op,) = (op for op in thunder.last_traces(jitted)[-1].bound_symbols if op.sym.name == "attention")
            assert op.kwargs["kernel"] == kernel
            assert (op.args[0].shape[1], "query_shard" in op.kwargs) == (1, heads == 1)
