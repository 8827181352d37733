import copy
import warnings

import peft
import pytest
import thunder
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from benchmarks.meter import allocator_peak
from tests.models import WITHOUT_DROPOUT, Apply, batch, build
from tests.parity import (
    assert_as_close_to_float32,
    assert_ranks_train_alike,
    assert_same,
    assert_same_step,
    assert_trains_alike,
    jit,
    op_names,
    pair,
    split_pair,
    suggested_budget,
)
from tests.ranks import on_ranks
from tests.transforms.test_chunked_loss import Reversed
from tracefit import FSDP, ChunkedLoss, Fit, TracefitError
from tracefit.transforms.chunks import is_cross_entropy, is_loss

CLASSES = 37


def picked(tensor, labels):
    return tensor.gather(-1, labels[..., None]).squeeze(-1)


def with_entropy(self, z, y):
    logs = (z / 0.7).log_softmax(-1)
    return picked(logs, y), -(logs.exp() * logs).sum(-1)


def entropy_without_gradient(self, z, y):
    with torch.no_grad():
        entropy = z.logsumexp(-1) - (z.softmax(-1) * z).sum(-1)
    return picked(z, y) - z.logsumexp(-1), entropy


def shifted_in_place(self, z, y):
    z = z[:, :-1]
    z /= 1.3
    return picked(z.float().log_softmax(-1), y[:, 1:])


def by_hand(self, z, y):
    z = z - z.amax(-1, keepdim=True).detach()
    return picked(z - z.exp().sum(-1).log().unsqueeze(-1), y)


def distribution(self, z, y):
    categorical = torch.distributions.Categorical(logits=z)
    return categorical.log_prob(y), categorical.entropy()


def in_slices(self, z, y):
    entropies = [-(x.softmax(-1) * x.log_softmax(-1)).sum(-1) for x in z.reshape(-1, CLASSES).split(8)]
    return torch.stack([picked(row.log_softmax(-1), own) for row, own in zip(z, y, strict=True)]), torch.cat(entropies)


def picked_by_its_own_choice(self, z, y):
    return picked(z.log_softmax(-1), (z.argmax(-1) + y) % CLASSES)


WAYS = {
    "gather of log_softmax": (lambda self, z, y: picked(z.log_softmax(-1), y), 1),
    "logit less logsumexp": (lambda self, z, y: picked(z, y) - z.logsumexp(-1), 1),
    "the same before the gather": (lambda self, z, y: picked(z - z.logsumexp(-1)[..., None], y), 1),
    "log of softmax": (lambda self, z, y: picked(z.softmax(-1), y).log(), 1),
    "several for each row": (lambda self, z, y: z.log_softmax(2).gather(2, torch.stack([y, y // 2], 2)), 1),
    "fewer rows in the index": (lambda self, z, y: picked(z.log_softmax(-1), y[:, 1:]), 1),
    "classes first": (lambda self, z, y: z.transpose(1, 2).log_softmax(1).gather(1, y[:, None]), 1),
    "indices": (lambda self, z, y: z.log_softmax(-1).flatten(0, 1)[torch.arange(y.numel()), y.flatten() - CLASSES], 1),
    "trained temperature": (lambda self, z, y: picked((z / self.scale + self.shift).log_softmax(-1), y), 1),
    "temperature by row": (lambda self, z, y: picked((z / (y[..., None] + self.scale)).log_softmax(-1), y), 1),
    "some classes": (lambda self, z, y: picked(z[..., :20].log_softmax(-1), y % 20), 1),
    "accuracy": (lambda self, z, y: (picked(z.log_softmax(-1), y), z.max(-1).indices == y, z.mean(-1)), 1),
    "z-loss": (lambda self, z, y: F.cross_entropy(z.mT, y) + z.logsumexp(-1).square().mean(), 1),
    "a scalar": (lambda self, z, y: -F.logsigmoid(picked(z.log_softmax(-1), y).sum(1).diff()).mean(), 1),
    "masked rows": (lambda self, z, y: with_entropy(self, z[(kept := y > 9)], y[kept]), 1),
    "checkpointed": (lambda self, z, y: checkpoint(with_entropy, self, z, y, use_reentrant=False), 1),
    **{x.__name__: (x, 1) for x in (with_entropy, entropy_without_gradient, shifted_in_place)},
    **{x.__name__: (x, None) for x in (by_hand, distribution, in_slices, picked_by_its_own_choice)},
}


def headed(way, classes=CLASSES):
    def forward(self, x, labels):
        return way(self, self.head(self.linear(x).tanh()), labels)

    scale, shift = nn.Parameter(torch.tensor(0.8)), nn.Parameter(torch.randn(classes))
    return Apply(forward, head=nn.Linear(4, classes), scale=scale, shift=shift)


def step_on(length, size=3, used=slice(None)):
    x, labels = torch.randn(size, length, 4), torch.randint(CLASSES, (size, length))

    def run(model):
        results = model(x, labels)
        results = results if isinstance(results, tuple) else (results,)
        sum((each * torch.randn_like(each)).sum() for each in results[used] if each.requires_grad).backward()
        return [(each, each.requires_grad) for each in results]

    return run


def ops_in(jitted):
    return [
        op for traces in (thunder.last_traces, thunder.last_backward_traces) for op in traces(jitted)[-1].bound_symbols
    ]


def holds_logits(jitted, classes=CLASSES):
    made = (
        x
        for op in ops_in(jitted)
        if "expand" not in op.sym.name
        for x in op.flat_proxy_outs
        if hasattr(x, "shape") and len(x.shape) > 1
    )
    return any(classes in x.shape and x.numel > 5 * classes for x in made)


@pytest.mark.parametrize("name", WAYS)
def test_however_they_are_written(name):
    way, passes = WAYS[name]
    eager, jitted = pair(headed(way), ChunkedLoss())
    for length, used in (7, slice(None)), (9, slice(1)), (6, slice(None)):
        assert_same_step(eager, jitted, step_on(length, used=used), atol=2e-5)
        assert not holds_logits(jitted)
    assert passes is None or sum(is_loss(op) and not is_cross_entropy(op) for op in ops_in(jitted)) == 2 * passes
    assert name == "in_slices" or thunder.cache_misses(jitted) == 2


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_function_of_two_heads(is_frozen):
    def divergence(self, x, labels):
        own, other = self.head(self.linear(x).tanh()), self.teacher(x.sin())
        divergences = F.kl_div((own / 2).log_softmax(-1), (other / 2).softmax(-1), reduction="none").sum(-1)
        return divergences + picked(other.log_softmax(-1), labels), picked(own.log_softmax(-1), labels)

    model = Apply(divergence, head=nn.Linear(4, CLASSES), teacher=nn.Linear(4, CLASSES).requires_grad_(not is_frozen))
    eager, jitted = pair(model, ChunkedLoss())
    assert_same_step(eager, jitted, step_on(7), atol=2e-5)
    assert not holds_logits(jitted)


@given(st.integers(1, 3), st.integers(1, 400), st.sampled_from([37, 700]))
def test_any_count_of_rows(size, length, classes):
    if classes not in _models:
        _models[classes] = pair(headed(WAYS["temperature by row"][0], classes), ChunkedLoss())
    for model in _models[classes]:
        model.zero_grad()
    assert_same_step(*_models[classes], step_on(length, size), atol=2e-4)


_models = {}


@pytest.mark.parametrize(
    "way",
    [
        lambda self, z, y: (picked(z.log_softmax(-1), y), z),
        lambda self, z, y: picked(Reversed.apply(z).log_softmax(-1), y),
        lambda self, z, y: picked(z.log_softmax(-1).cumsum(-1), y),
        lambda self, z, y: self.linear(z.softmax(-1).gather(-1, y[..., None].expand(-1, -1, 4))),
        lambda self, z, y: z,
    ],
    ids=["returned logits", "a custom function", "another op", "a router", "no loss"],
)
def test_logits_that_are_needed_whole_get_one_warning(way):
    eager, jitted = pair(headed(way), ChunkedLoss())
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        jitted(torch.randn(3, 7, 4), torch.zeros(3, 7, dtype=torch.long))
        assert not said
        for length in (7, 9):
            assert_same_step(eager, jitted, step_on(length))
    assert ["Bring the loss inside" in str(each.message) for each in said] == [True]


def test_a_hook_on_the_logits_is_refused():
    def hooked(self, z, y):
        z.register_hook(torch.neg)
        return picked(z.log_softmax(-1), y)

    with pytest.raises(TracefitError, match="a hook is set"):
        step_on(7)(jit(headed(hooked), ChunkedLoss()))


def with_adapted_head(**options):
    model = build("llama", **WITHOUT_DROPOUT, vocab_size=211, tie_word_embeddings=False)
    config = peft.LoraConfig(r=2, target_modules=["lm_head", "q_proj"], init_lora_weights=False, **options)
    return peft.get_peft_model(model, config)


@pytest.mark.sweep
@pytest.mark.parametrize("options", [{}, {"lora_dropout": 0.2, "lora_bias": True}, {"use_dora": True}])
def test_an_adapter_on_the_head(options):
    eager, jitted = pair(with_adapted_head(**options), ChunkedLoss())
    assert_trains_alike(eager, jitted, [batch("llama", seed, length=30 + seed) for seed in range(2)])
    assert jitted(**batch("llama", length=30)).logits is None
    assert "aten__log_softmax" not in op_names(thunder.last_traces(jitted)[-1])


@pytest.mark.parametrize("options", [{"reduction": "none"}, {"label_smoothing": 0.2, "weight": torch.rand(CLASSES)}])
def test_a_cross_entropy_of_any_term(options):
    way = lambda self, z, y: F.cross_entropy((z * (y[..., None] / 9)).mT, y.where(y > 5, -100), **options)  # noqa: E731
    eager, jitted = pair(headed(way), ChunkedLoss())
    assert_same_step(eager, jitted, step_on(7))
    assert not holds_logits(jitted)


class Policy(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, **_):
        logs, entropy = with_entropy(None, self.model(input_ids).logits[:, :-1].float(), input_ids[:, 1:])
        return logs + 0.1 * entropy


def test_bfloat16_is_as_close_to_float32_as_eager():
    model = Policy(with_adapted_head())
    assert_as_close_to_float32(model, lambda each: jit(each, ChunkedLoss()), batch("llama", length=48, size=8))


def test_the_fused_steps():
    eager = headed(with_entropy, 700)
    jitted = thunder.jit(copy.deepcopy(eager), transforms=[ChunkedLoss()], executors=["torchcompile"])
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Inductor cannot")
        assert_same_step(eager, jitted, step_on(100), atol=2e-4)
    assert all(op.kwargs["is_fused"] for op in ops_in(jitted) if op.sym.name == "chunked_loss")


def test_fit_counts_the_chunks():
    model, inputs = (
        Policy(build("llama", vocab_size=4000, use_cache=False, **WITHOUT_DROPOUT)),
        batch("llama", length=256, size=4),
    )
    with pytest.raises(TracefitError, match="No plan fits") as refusal:
        jit(model, ChunkedLoss(), Fit(1))(**inputs)
    jitted = jit(model, ChunkedLoss(), Fit(budget := suggested_budget(refusal)))
    jitted(**inputs).sum().backward()
    jitted.zero_grad()
    weights = sum(each.nbytes for each in model.parameters())
    peak = weights + allocator_peak(lambda: jitted(**inputs).sum().backward())
    assert 0.7 * budget < peak <= budget < 4 * 256 * 4000 * 4 / 2


@on_ranks(2)
def test_on_shards_and_split():
    model = Policy(build("llama", **WITHOUT_DROPOUT))
    batch_for = lambda step, rank: batch("llama", 2 * step + rank, length=9 + rank)  # noqa: E731
    assert_ranks_train_alike(copy.deepcopy(model), batch_for, FSDP(), ChunkedLoss())
    eager, jitted = split_pair(model, batch("llama"), ChunkedLoss())
    assert_trains_alike(eager, jitted, [batch("llama")])
    assert_same(jitted(**batch("llama")), eager(**batch("llama")))
