"""What CUDA-only ops compute, in plain CPU code; and stand-ins for cuDNN, which allocate as it does."""

import torch
from torch._decomp import decomposition_table

from tests.phantom.memory import mapped, tensors

aten = torch.ops.aten


# What a grouped product gives for a group without rows. An H100 writes zeros, and a B200 has been seen not to write.
EMPTY_GROUP = 0.0
_cudnn_plans = {}


def check(name, named):
    """Raises where a real kernel would silently misread its operands."""
    if "attention" not in name or not name.endswith("_backward") or not name.startswith("_scaled"):
        return
    out, statistics = named["out"], named["logsumexp"]
    if "efficient" in name:  # o_strideM, in torch's kernel_backward.h.
        if out.element_size() == 2 and out.shape[2] > 1 and out.stride(2) != out.shape[1] * out.shape[3]:
            raise RuntimeError("phantom: this kernel ignores the row stride of `out`, and would give wrong gradients")
    elif not statistics.is_contiguous():
        raise RuntimeError("phantom: this kernel ignores the strides of `logsumexp`, and would give wrong gradients")
    if "cudnn" in name:  # MHAParams, in torch's MHA.cpp, is the key of a plan.
        operands = tensors([named[each] for each in ("query", "key", "value", "attn_bias")])
        key = named["is_causal"], named["dropout_p"], *((x.dtype, x.shape, x.stride()) for x in operands)
        strides = [
            [x for size, x in zip(t.shape, t.stride(), strict=True) if size > 1] for t in (out, named["grad_out"])
        ]
        if _cudnn_plans.setdefault(key, strides) != strides:
            raise RuntimeError("phantom: cuDNN would reuse a plan for other strides of `out` or of its gradient")


def compute(op, name, named, seed):
    if "attention" in name and "query" in named:
        return _attention(name, named, seed)
    if "out_dtype" in named and name in ("mm", "bmm", "addmm", "baddbmm"):
        return getattr(aten, name)(**{key: value for key, value in named.items() if key != "out_dtype"})
    if "half_to_float" in named:
        named = named | {"half_to_float": False}
    if name in ("_grouped_mm", "_scaled_mm"):
        return _grouped(**named) if name == "_grouped_mm" else _scaled(**named)
    if name == "_scaled_grouped_mm":
        left, right = named["self"].float(), named["mat2"].float()
        return _grouped(left * named["scale_a"][:, None], right * named["scale_b"][:, None], named["offs"])
    if name == "log_sigmoid_forward":  # Only the CPU's kernel keeps a buffer.
        return torch.nn.functional.logsigmoid(named["self"]), None
    if name == "histc":
        named = named | {"self": named["self"].double()}
    if name.startswith(("cudnn_batch_norm", "log_sigmoid_backward")):
        return decomposition_table[op](*named.values())
    for each in () if torch._C._should_allow_numbers_as_tensors(name) else op._schema.arguments:
        if str(each.type) == "Tensor" and isinstance(number := named.get(each.name), (int, float)):
            named = named | {
                each.name: torch.tensor(number, dtype=torch.result_type(tensors([*named.values()])[0], number))
            }
    try:
        return op(**named)
    except NotImplementedError:
        if op not in decomposition_table:
            raise
        return decomposition_table[op](*named.values())


def _scaled(self, mat2, scale_a, scale_b, bias=None, **_):
    return (self.float() * scale_a) @ (mat2.float() * scale_b) + (0 if bias is None else bias)


def _grouped(self, mat2, offs=None, **_):
    """Rows past the last offset are NaN, since a GPU leaves them unwritten."""
    if offs is None:
        return self @ mat2
    spans = [slice(start, end) for start, end in zip([0, *offs.tolist()], offs.tolist(), strict=False)]
    if self.dim() == mat2.dim() == 2:
        return torch.stack([self[:, x] @ mat2[x] + (0 if x.stop > x.start else EMPTY_GROUP) for x in spans])
    result = torch.full((self.shape[-2], mat2.shape[-1]), torch.nan)
    for at, span in enumerate(spans):
        if self.dim() == 2:
            result[span] = self[span] @ mat2[at]
        else:
            result[:, span] = self[at] @ mat2[:, span]
    return result


def _attention(name, named, seed):
    """Forward gives the results in the op's own order. Backward uses the statistics and the seed that it is given."""
    is_backward, heads_first = "backward" in name, name.startswith("_scaled")
    given = [named["query"], named["key"], named["value"]]
    if is_backward:
        given += [next(iter(named.values())), named["out"]]
        seed = (
            int(named["philox_seed" if "philox_seed" in named else "rng_state"].view(torch.int64).flatten()[0])
            if named["dropout_p"]
            else 0
        )
    draws = torch.Generator().manual_seed(seed or 0)
    given = given if heads_first else [each.transpose(-2, -3) for each in given]
    stats = named.get("logsumexp")
    if given[0].dim() == 4:
        results = _dense(
            name, named, draws, *given, *([stats.flatten(2)[..., : given[0].shape[2]]] if is_backward else [])
        )
    else:
        ends = [named[each].tolist() for each in ("cum_seq_q", "cum_seq_k")]
        parts = []
        for at in range(len(ends[0]) - 1):
            rows, columns = (slice(*each[at : at + 2]) for each in ends)
            cut = [each[:, columns if index in (1, 2) else rows] for index, each in enumerate(given)]
            parts.append(_dense(name, named, draws, *cut, *([stats[:, rows]] if is_backward else []))[:3])
        results = [torch.cat(each, 1) for each in zip(*parts, strict=False)]
    if not heads_first:
        results = [each.transpose(-2, -3) if is_backward or at == 0 else each for at, each in enumerate(results[:3])]
    if is_backward:
        return results
    if "flash" in name:
        return [*results, *[None] * (4 if heads_first else 0), torch.tensor([seed, 0]).view(torch.uint64)]
    return [*results, *[None] * (4 if "cudnn" in name else 0), torch.tensor(seed)]


def _dense(name, named, draws, query, key, value, gradient=None, out=None, stats=None):
    repeats, scale = query.shape[-3] // key.shape[-3], named.get("scale") or query.shape[-1] ** -0.5
    key, value = (each.repeat_interleave(repeats, -3) for each in (key, value))
    bias = named.get("attn_bias")
    scores = query @ key.mT * scale + (0 if bias is None else bias)
    ahead = torch.arange(key.shape[-2]) - torch.arange(query.shape[-2])[:, None]
    if "flash" in name:  # It aligns its diagonal at the last row, and the others at the first.
        ahead = ahead - (key.shape[-2] - query.shape[-2])
    left, right = (-1 if named.get(each) is None else named[each] for each in ("window_size_left", "window_size_right"))
    right = 0 if named.get("is_causal") else right
    scores = scores.masked_fill((ahead > right) & (right >= 0) | (ahead < -left) & (left >= 0), -torch.inf)
    total = scores.logsumexp(-1) if stats is None else stats
    weights = (scores - total[..., None]).exp().nan_to_num(0)
    rate = named.get("dropout_p") or 0
    kept = (torch.rand(scores.shape, generator=draws) >= rate) / (1 - rate)
    if gradient is None:
        return [weights * kept @ value, total]
    of_scores = weights * (gradient @ value.mT * kept - (gradient * out).sum(-1, keepdim=True))
    grouped = [
        each.unflatten(-3, (-1, repeats)).sum(-3)
        for each in (of_scores.mT @ query * scale, (weights * kept).mT @ gradient)
    ]
    return [of_scores @ key * scale, *grouped, of_scores]


def _like(tensor, last):
    """Dense, with the dimensions in the tensor's order."""
    order = sorted(range(tensor.dim()), key=lambda dim: -tensor.stride(dim))
    return torch.empty_permuted((*tensor.shape[:-1], last), order, dtype=tensor.dtype, device=tensor.device)


def _cudnn_attention(op, query, key, value, compute_log_sumexp, dropout_p=0.0, **_):
    if dropout_p:
        generator = torch.cuda.default_generators[query.device.index]
        generator.set_offset(generator.get_offset() + 4 * query.numel())
    stats = query.new_empty((*query.shape[:3], 1), dtype=torch.float32) if compute_log_sumexp else None
    seeds = [query.new_empty((), dtype=torch.int64) for _ in range(2)]
    return _like(query, value.shape[-1]), stats, None, None, query.shape[2], key.shape[2], *seeds, None


def _cudnn_attention_backward(op, query, key, value, **_):
    """The workspace is as in tests/executors/h100_kernels.jsonl."""
    results = tuple(_like(each, each.shape[-1]) for each in (query, key, value))
    query.new_empty(
        query.numel() * (4 if query.shape[1] == key.shape[1] else 8) + 4 * query[..., 0].numel(), dtype=torch.uint8
    )
    return results


def _cudnn_documents(op, query, key, value, attn_bias, **_):
    """Only as torch's `varlen_attn` calls it."""
    if query.dim() != 3 or query.shape[1] != key.shape[1] or (attn_bias is not None and attn_bias.numel()):
        raise RuntimeError(
            "phantom: cuDNN takes packed documents only as (tokens, heads, width), with no grouped heads or bias"
        )
    stats, seeds = (
        query.new_empty(query.shape[1::-1], dtype=torch.float32),
        [query.new_empty((), dtype=torch.int64) for _ in range(2)],
    )
    return _like(query, value.shape[-1]), stats, None, None, query.shape[0], key.shape[0], *seeds, None


def _by_meta(op, **named):
    """Without cuDNN's workspace."""
    device = next(iter(named.values())).device
    meta = {
        key: mapped(lambda x: torch.empty_like(x, device="meta") if isinstance(x, torch.Tensor) else x, value)
        for key, value in named.items()
    }
    results = mapped(lambda x: x if x is None else torch.empty_like(x, device=device), op(**meta))
    return tuple(results) if isinstance(results, list) else results


STAND_INS = {
    "_scaled_dot_product_cudnn_attention": _cudnn_attention,
    "_scaled_dot_product_cudnn_attention_backward": _cudnn_attention_backward,
}
STAND_INS |= {"_cudnn_attention_forward": _cudnn_documents, "_cudnn_attention_backward": _cudnn_attention_backward}
STAND_INS |= dict.fromkeys(
    ["convolution", "convolution_backward", "cudnn_batch_norm", "cudnn_batch_norm_backward"], _by_meta
)
WATCHED = {
    *STAND_INS,
    *(f"_scaled_dot_product_{x}_attention_backward" for x in ("efficient", "flash")),
}  # Wrapped in every mode.
