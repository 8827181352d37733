"""Under `Fit`, padded tokens are dropped wherever nothing that the caller can see depends on them."""

import math

import pytest
import thunder
import torch
import torch.distributed as dist
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from tests.integrations.test_trainer import adapted
from tests.models import Apply, batch
from tests.parity import assert_ranks_train_alike, assert_same_step, backward_on, mostly_in_the_sweep, pair, split_pair
from tests.planner.test_fit import measured
from tests.ranks import on_ranks
from tests.transforms.attention.programs import ATTENTIONS, MASKS, PADDINGS, attending, tokens
from tests.transforms.attention.test_models import batch_of, model_of
from tests.transforms.test_tiles import TEXT, force, loops
from tracefit import FSDP, ChunkedLoss, Fit, Offload, Rematerialize, TracefitError, explain

FITTED = ChunkedLoss(), Fit("1GiB")
DENSE = "llama", "qwen2", "qwen3", "mistral", "phi3", "gpt2", "gpt_neox", "opt", "bert"


def drops_padding(jitted):
    return "Padding is dropped" in str(explain(jitted))


@pytest.mark.parametrize("name", mostly_in_the_sweep([*TEXT, "gpt_oss"], "mistral"))
def test_architectures(name):
    eager, jitted = pair(model_of(name, hidden_dropout_prob=0.1, resid_pdrop=0.1), *FITTED)
    for seed, (kind, length) in enumerate([("right", 24), ("left", 24), ("holes", 37), ("both", 50), ("all", 9)]):
        assert_same_step(eager, jitted, backward_on(batch_of(kind, seed, length, 3 - (seed == 3))), atol=1e-5)
        assert drops_padding(jitted) or name not in DENSE, str(explain(jitted))
    # A window costs one more compile. So do routers' logits, since transformers installs their hooks in the first call.
    assert thunder.cache_misses(jitted) <= 3 + (name in ("mistral", "gemma2", "gpt_oss", "mixtral"))


def hooked(function):
    def step(self, x):
        x.register_hook(function)
        return x

    return step


# What a model may do between two layers, or before its head. The first ones treat each token alone.
STEPS = {
    "norm": lambda self, x: F.layer_norm(x, [16]),
    "dropout": lambda self, x: F.dropout(x, 0.2),
    "fused dropout": lambda self, x: torch.native_dropout(x, 0.2, True)[0],
    "learned positions": lambda self, x: x + self.places[: x.size(1)],
    "halves": lambda self, x: torch.cat(x.chunk(2, -1)[::-1], -1).relu(),
    "tokens first": lambda self, x: x.transpose(0, 1).contiguous().tanh().transpose(0, 1),
    "a scaling hook": hooked(lambda gradient: gradient * 3),
    "a clipping hook": hooked(lambda gradient: gradient / gradient.norm().clamp(min=1e-3)),
    "an adding hook": hooked(lambda gradient: gradient + 0.01),
    "a scale for each row": lambda self, x: x * torch.arange(1, x.size(0) + 1)[:, None, None],
    "shift": lambda self, x: x + F.pad(x, (0, 0, 1, -1)),
    "flip": lambda self, x: x.flip(1),
    "centred": lambda self, x: x - x.mean(1, keepdim=True),
    "centred over rows": lambda self, x: x - x.mean(0),
    "reinterpreted": lambda self, x: x.transpose(0, 1).reshape(x.shape),
}


def log_probabilities(logits, labels):
    """As TRL has them: for each token, and zero where the label is ignored."""
    logs, is_counted = logits.log_softmax(-1), labels != -100
    picked, entropy = logs.gather(-1, labels.clamp(min=0)[..., None])[..., 0], (logs.exp() * logs).sum(-1)
    return [each.masked_fill(~is_counted, 0) for each in (picked, entropy)]


HEADS = {
    "all": lambda head, x, y: F.cross_entropy(head(x).flatten(0, 1), y.flatten()),
    "shifted": lambda head, x, y: F.cross_entropy(head(x)[:, :-1].flatten(0, 1), y[:, 1:].flatten()),
    "for each token": lambda head, x, y: F.cross_entropy(head(x).mT, y, reduction="none").square().mean(),
    "log-probabilities": lambda head, x, y: math.prod(log_probabilities(head(x[:, :-1]), y[:, 1:])).sin().mean(),
}


def stacked(names, masks, returns=None, head="all"):
    def forward(self, x, is_token, positions, labels):
        states = [x]
        for name, layer in zip(names, self.layers, strict=True):
            states.append(STEPS[name](self, states[-1] + layer(states[-1], is_token, positions)))
        loss = HEADS[head](self.head, states[-1], labels)
        return loss if returns is None else (loss, states[returns])

    layers = nn.ModuleList(attending(ATTENTIONS["fused"], [MASKS[x] for x in masks]).blocks[0] for _ in names)
    return Apply(forward, layers=layers, head=nn.Linear(16, 11), places=nn.Parameter(torch.randn(64, 16)))


def step_on(seed, padding, labels_padding=False, size=3):
    inputs = tokens(seed, 21, padding, size)
    has_label = (inputs["is_token"] > 0) | (torch.rand(size, 21) < 0.2 * labels_padding)
    labels, x = torch.randint(11, (size, 21)).where(has_label, -100), inputs.pop("x")

    def run(model):
        results = model(own := x.clone().requires_grad_(), labels=labels, **inputs)
        (results if isinstance(results, torch.Tensor) else results[0] + results[1].sin().mean()).backward()
        return results, own.grad

    return run


@pytest.mark.parametrize("name", STEPS)
def test_only_steps_that_treat_each_token_alone_lose_their_padding(name):
    eager, jitted = pair(stacked([name], ["causal", "padded keys"]), *FITTED)
    assert_same_step(eager, jitted, step_on(0, "both"), atol=1e-5)
    assert drops_padding(jitted) == ([*STEPS].index(name) < 8)
    assert drops_padding(jitted) != ("Padded tokens are computed, because" in str(explain(jitted)))


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("size", [1, 3])
def test_kinds_of_loss(head, size):
    eager, jitted = pair(stacked(["norm"], ["causal", "padded keys"], head=head), *FITTED)
    for seed, padding in enumerate(["both", "none"]):
        assert_same_step(eager, jitted, step_on(seed, padding, True, size), atol=1e-5)
    assert drops_padding(jitted), str(explain(jitted))


@settings(max_examples=15)
@given(
    st.lists(st.sampled_from([*STEPS]), min_size=3, max_size=3),
    st.lists(st.sampled_from([*MASKS]), max_size=2),
    st.sampled_from([None, 1, 2]),
    st.tuples(st.integers(0, 99), st.sampled_from(PADDINGS), st.booleans(), st.sampled_from([1, 3])),
)
def test_any_model_and_any_batch(names, masks, returns, inputs):
    names[1:] = ([*STEPS][[*STEPS].index(each) % 9] for each in names[1:])  # So that many drop some padding.
    assert_same_step(*pair(stacked(names, [*masks, "padded keys"], returns), *FITTED), step_on(*inputs), atol=1e-5)


def test_the_tokens_that_fill_the_row_make_no_nan():
    """A norm without an epsilon is fine for every real token, and for the padding after it."""
    model = stacked(["norm"], ["causal", "padded keys"])
    model.layers[0].out.register_forward_pre_hook(lambda _, args: args[0] / args[0].norm(dim=-1, keepdim=True))
    eager, jitted = pair(model, *FITTED)
    assert_same_step(eager, jitted, step_on(0, "right"), atol=1e-5)


def test_a_sum_over_tokens_gives_the_padding_a_gradient():
    def mixing(self, args):
        rows = args[0].flatten(0, 1)
        return (rows + (rows @ rows.T / 16).softmax(-1) @ rows).view(args[0].shape), *args[1:]

    (model := stacked(["norm"], ["causal", "padded keys"])).layers[0].register_forward_pre_hook(mixing)
    eager, jitted = pair(model, *FITTED)
    assert_same_step(eager, jitted, step_on(0, "both"), atol=1e-5)
    assert drops_padding(jitted)


def test_a_returned_cache_keeps_the_padding():
    eager, jitted = pair(model_of("llama", use_cache=True), *FITTED)
    assert_same_step(eager, jitted, backward_on(batch_of("right")))
    assert "Padded tokens are computed, because the model returns" in str(explain(jitted))


@pytest.mark.sweep
def test_memory_follows_the_real_tokens():
    inputs, peaks = batch("llama", length=256, size=4), []
    for real in (255, 64):
        mask = (torch.arange(256) < real).expand(4, -1)
        own = inputs | {"attention_mask": mask.long(), "labels": inputs["labels"].where(mask, -100)}
        peak, jitted = measured(
            lambda: model_of("llama", intermediate_size=512),
            own,
            ChunkedLoss(),
            Fit("1GiB", optimizer=torch.optim.AdamW),
        )
        assert peak <= explain(jitted).peak_bytes
        peaks.append(peak)
    assert peaks[1] < 0.4 * peaks[0]


def test_with_adapters_recomputation_tiles_and_offload(monkeypatch, tmp_path):
    force(monkeypatch, 4, 2)
    eager, jitted = pair(
        adapted(model_of("llama", intermediate_size=256)), Rematerialize(), Offload(to=tmp_path), *FITTED
    )
    for seed in range(2):
        assert_same_step(eager, jitted, backward_on(batch_of("both", seed, length=300, size=4)))
    assert drops_padding(jitted) and all(loops(jitted))


@on_ranks(2)
def test_sharded_ranks_have_their_own_counts():
    jitted = assert_ranks_train_alike(
        model_of("llama"), lambda step, rank: batch_of("both", 2 * step + rank), FSDP(), *FITTED
    )
    assert drops_padding(jitted)


@on_ranks(2)
def test_tensor_parallel_ranks_drop_the_same_tokens_or_are_refused():
    eager, jitted = split_pair(model_of("llama"), batch("llama"), *FITTED)
    assert_same_step(eager, jitted, backward_on(batch_of("both")))
    assert drops_padding(jitted)
    with pytest.raises(TracefitError, match="rank"):
        jitted(**batch_of(("right", "all")[dist.get_rank()]))
