import pytest
import thunder
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.meter import Peak, allocator_peak, live_bytes
from tests.models import Apply, batch, build
from tests.parity import (
    assert_near,
    assert_ranks_train_alike,
    assert_same,
    assert_same_step,
    assert_trains_alike,
    jit,
    pair,
)
from tests.ranks import on_ranks
from tracefit import FSDP, ChunkedLoss, Rematerialize, TracefitError, explain

CLASSES = 11


@pytest.mark.parametrize(
    "name", ["llama", "qwen2", "gemma2", "mixtral", "gpt2", "bloom", "bert", "t5", "bart", "resnet"]
)
def test_architectures(name):
    eager, jitted = pair(build(name), ChunkedLoss())
    assert_trains_alike(eager, jitted, [batch(name, 0), batch(name, 1)])
    assert jitted(**batch(name)).logits is None


def test_lengths_evaluation_and_calls_without_a_loss():
    eager, jitted = pair(build("qwen2", num_hidden_layers=1), ChunkedLoss(), Rematerialize())
    assert_trains_alike(eager, jitted, [batch("qwen2", length=length) for length in (5, 9, 30)])
    assert thunder.cache_misses(jitted) == 2
    inputs = batch("qwen2")
    with torch.inference_mode():
        assert_same(jitted.eval()(**inputs).loss, eager.eval()(**inputs).loss)
        assert_same(jitted(inputs["input_ids"]).logits, eager(inputs["input_ids"]).logits)


@on_ranks(2)
def test_a_tied_head_on_two_ranks():
    assert_ranks_train_alike(build("qwen2"), lambda step, rank: batch("qwen2", 2 * step + rank), FSDP(), ChunkedLoss())


def flat(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


WEIGHTS = torch.linspace(0.5, 2, CLASSES)
LOSSES = {
    "shifted": lambda self, z, y: flat(z[:, :-1], y[:, 1:]),
    "classes second": lambda self, z, y: F.cross_entropy(z.transpose(1, 2), y),
    "last position": lambda self, z, y: F.cross_entropy(z[:, -1], y[:, -1]),
    "masked rows": lambda self, z, y: F.cross_entropy(z[y > 2], y[y > 2]),
    "sum": lambda self, z, y: flat(z, y, reduction="sum") / 7,
    "none": lambda self, z, y: (F.cross_entropy(z.permute(0, 2, 1), y, reduction="none") * y).square().mean(),
    "ignore_index": lambda self, z, y: flat(z, y.clamp(min=0), ignore_index=3),
    "smoothing and weights": lambda self, z, y: flat(z, y, label_smoothing=0.2, weight=WEIGHTS),
    "nll_loss": lambda self, z, y: F.nll_loss(z.log_softmax(-1).flatten(0, 1), y.flatten()),
    "soft cap": lambda self, z, y: flat(torch.tanh(z / 3) * 3, y),
    "in place": lambda self, z, y: flat(z.div_(2), y),
    "a learned scale and bias": lambda self, z, y: flat(z * self.scale.exp() + self.shift, y),
    "a padded vocabulary": lambda self, z, y: flat(z[..., :9], y.clamp(max=8)),
    "two losses": lambda self, z, y: flat(z, y) + flat(z[:, 1:], y[:, :-1]),
}


def headed(loss):
    def forward(self, x, labels):
        logits = self.head(self.linear(x).tanh())
        return loss(self, logits, labels), logits

    scale, shift = nn.Parameter(torch.tensor(0.3)), nn.Parameter(torch.randn(CLASSES))
    return Apply(forward, head=nn.Linear(4, CLASSES), scale=scale, shift=shift)


def examples():
    labels = torch.randint(CLASSES, (3, 7))
    labels[0, :3] = -100
    return torch.randn(3, 7, 4), labels


def scaled_backward(*inputs):
    def run(model):
        (1024 * (loss := model(*inputs)[0])).backward()
        return loss

    return run


@pytest.mark.parametrize("name", LOSSES)
def test_kinds_of_loss(name):
    eager, jitted = pair(headed(LOSSES[name]), ChunkedLoss())
    inputs = examples()
    assert_same_step(eager, jitted, scaled_backward(*inputs), atol=1e-3)
    assert jitted(*inputs)[1] is None


def gated(combine):
    def forward(self, x, labels):
        return (flat(combine(F.softplus(self.gate(hidden := self.linear(x))), self.head(hidden)), labels),)

    return Apply(forward, gate=nn.Linear(4, 1), head=nn.Linear(4, CLASSES))


@pytest.mark.parametrize("combine", [lambda gate, z: gate * z, lambda gate, z: z / gate], ids=["before", "after"])
def test_a_temperature_for_each_token_is_not_taken_for_the_head(combine):
    assert_same_step(*pair(gated(combine), ChunkedLoss()), scaled_backward(*examples()), atol=1e-3)


def test_one_column_that_is_spread_over_the_classes_is_refused():
    with pytest.raises(TracefitError, match="not the projection's vocabulary"):
        jit(gated(lambda gate, z: gate * torch.arange(CLASSES)), ChunkedLoss())(*examples())


def test_a_frozen_head_and_only_ignored_labels():
    model = headed(LOSSES["shifted"])
    model.head.requires_grad_(False)
    eager, jitted = pair(model, ChunkedLoss())
    x, labels = examples()
    for each in (labels, torch.full_like(labels, -100)):
        assert_same_step(eager, jitted, scaled_backward(x, each), atol=1e-3, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(dtype):
    def run(model):
        with torch.autocast("cpu", dtype):
            loss = model(x, labels)[0]
        (64 * loss).backward()
        return loss

    x, labels = examples()
    assert_same_step(*pair(headed(LOSSES["soft cap"]), ChunkedLoss()), run, share=0.03)


def test_no_tensor_is_as_large_as_the_logits():
    jitted = jit(build("llama", vocab_size=4000, num_hidden_layers=1, attention_dropout=0), ChunkedLoss())
    with Peak() as peak:
        jitted(**batch("llama", size=16, length=64)).loss.backward()
    assert peak.bytes - peak.start < 0.5 * 16 * 64 * 4000 * 4


@pytest.mark.parametrize("classes", [64, 65, 4001])
def test_a_half_precision_head_gets_the_gradient_of_every_class(classes):
    model = Apply(lambda self, x, y: (flat(self.head(x).float(), y),), head=nn.Linear(64, classes)).bfloat16()
    inputs = torch.randn(4, 16, 64).bfloat16(), torch.randint(classes, (4, 16))
    eager, jitted = pair(model, ChunkedLoss())
    assert_same_step(eager, jitted, scaled_backward(*inputs), share=0.02)
    assert_near(*(each.head.weight.grad.unbind() for each in (jitted, eager)), 0.05)


def test_a_half_precision_head_makes_no_whole_product_for_a_chunk():
    others, elements = live_bytes(), 256 * 4001
    jitted = jit(
        Apply(lambda self, x, y: (flat(self.head(x), y),), head=nn.Linear(256, 4001)).bfloat16(), ChunkedLoss()
    )
    step = scaled_backward(torch.randn(2, 16, 256).bfloat16(), torch.randint(4001, (2, 16)))
    step(jitted)
    jitted.zero_grad()
    measured = live_bytes() - others + allocator_peak(lambda: step(jitted))
    assert (
        measured <= explain(jitted).peak_bytes < 10.5 * elements
    )  # The weight, and a float32 sum and its scaled copy.


def hooked(self, logits, labels):
    logits.register_hook(torch.neg)
    return flat(logits, labels)


def masked(self, logits, labels):
    logits[..., 0] = -9.0
    return flat(logits, labels)


def overwritten(self, logits, labels):
    prior = torch.ones(CLASSES)
    logits = logits + prior
    prior[0] = 5.0
    return flat(logits, labels)


def penalised(self, logits, labels):
    loss = flat(logits, labels)
    return loss + torch.autograd.grad(loss, self.head.weight, create_graph=True)[0].square().sum()


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: -gradient)


REFUSED = [
    ("not a function of each row", lambda self, z, y: z.square().mean()),
    ("also uses the logits", lambda self, z, y: flat(z, y) + z.mean(0).square().mean()),
    ("probabilities", lambda self, z, y: flat(z, y) + F.cross_entropy(z[0], torch.ones(7, CLASSES))),
    ("go through aten.cumsum", lambda self, z, y: flat(z.cumsum(1), y)),
    ("custom autograd", lambda self, z, y: flat(Reversed.apply(z), y)),
    ("is overwritten", overwritten),
    ("create_graph", penalised),
    ("a hook is set", hooked),
    ("a write to a part", masked),
]


@pytest.mark.parametrize(("reason", "loss"), REFUSED)
def test_a_loss_that_cannot_be_chunked(reason, loss):
    with pytest.raises(TracefitError, match=reason):
        jit(headed(loss), ChunkedLoss())(*examples())
