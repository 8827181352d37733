"""ChunkedLoss on functions of two models' logits."""

import math

import pytest
import thunder
import torch
import torch.nn.functional as F
from torch import nn

from tests.models import WITHOUT_DROPOUT, build
from tests.parity import assert_ranks_train_alike, assert_same_step, backward_on, mostly_in_the_sweep, pair
from tests.ranks import on_ranks
from tracefit import FSDP, ChunkedLoss, ContextParallel, Fit, TensorParallel, TracefitError

WORDS = 37


def logs(logits, temperature=1.0):
    return (logits / temperature).log_softmax(-1)


def divergence(one, other):
    return F.kl_div(other, one, reduction="none", log_target=True)


def stacked_mixture(s, t, labels):
    mixture = torch.stack([logs(s) + math.log(0.7), logs(t) + math.log(0.3)]).logsumexp(0)
    each = 0.3 * divergence(logs(t), mixture) + 0.7 * divergence(logs(s), mixture)
    return each[labels >= 0].sum() / (labels >= 0).sum()


def mean_mixture(s, t, _):
    mixture = (0.5 * (s.softmax(-1) + t.softmax(-1))).log()
    return sum(F.kl_div(mixture, each.softmax(-1), reduction="sum") for each in (s, t))


def top_five(s, t, _):
    values, words = t.topk(5)
    return F.kl_div(s.gather(-1, words).log_softmax(-1), values.softmax(-1), reduction="batchmean")


def beside_cross_entropy(s, t, labels):
    soft = (divergence(logs(t, 2), logs(s, 2)).sum(-1) * (labels >= 0)).mean()
    return soft + F.cross_entropy(s.flatten(0, 1), labels.flatten())


LOSSES = {
    "forward": lambda s, t, _: 4 * F.kl_div(logs(s, 2), (t / 2).softmax(-1), reduction="batchmean"),
    "reverse": lambda s, t, _: nn.KLDivLoss(reduction="sum", log_target=True)(logs(t), logs(s)),
    "masked": lambda s, t, y: (divergence(logs(t), logs(s)) * (y >= 0)[..., None]).sum((1, 2)).mean(),
    "filled": lambda s, t, y: divergence(logs(t), logs(s))[:, :-1].masked_fill(y[:, 1:, None] < 0, 0).mean(),
    "picked": lambda s, t, y: F.kl_div(logs(s[y >= 0]), t[y >= 0].softmax(-1), reduction="batchmean"),
    "stacked mixture": stacked_mixture,
    "mean mixture": mean_mixture,
    "soft labels": lambda s, t, _: F.cross_entropy(s.mT, t.mT.softmax(1), label_smoothing=0.1),
    "squares": lambda s, t, _: F.mse_loss(s, t) + F.smooth_l1_loss(s, t, reduction="sum") + F.l1_loss(s, t),
    "total variation": lambda s, t, _: (s.softmax(-1) - t.softmax(-1)).abs().sum(-1).mean(),
    "distance": lambda s, t, _: (s.softmax(-1).sqrt() - t.softmax(-1).sqrt()).norm(dim=-1).mean(),
    "top five": top_five,
    "standardised": lambda s, t, _: divergence(*(logs(x, x.std(-1, keepdim=True)) for x in (t, s))).sum(),
    "beside cross entropy": beside_cross_entropy,
}


def small(width):
    return nn.Sequential(nn.Embedding(WORDS, width), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, WORDS))


class Pair(nn.Module):
    def __init__(self, student, teacher, loss, trains_both=False):
        super().__init__()
        self.student, self.teacher, self.loss, self.trains_both = student, teacher, loss, trains_both

    def forward(self, ids, labels):
        with torch.set_grad_enabled(self.trains_both and torch.is_grad_enabled()):
            teacher = self.teacher(ids)
        return LOSSES[self.loss](*(getattr(x, "logits", x) for x in (self.student(ids), teacher)), labels)


def tokens(seed=0, length=9):
    ids = torch.randint(WORDS, (2, length), generator=torch.Generator().manual_seed(seed))
    return {"ids": ids, "labels": ids.roll(1).masked_fill(ids % 4 == 0, -100)}


def holds_logits(jitted):
    ops = (op for x in (thunder.last_traces, thunder.last_backward_traces) for op in x(jitted)[-1].bound_symbols)
    shapes = (tuple(getattr(each, "shape", ())) for op in ops for each in op.flat_proxy_outs)
    return any(WORDS in shape and len(shape) > 1 and not {8, 12} & {*shape} for shape in shapes)


@pytest.mark.parametrize("loss", LOSSES)
def test_a_loss_of_two_heads_matches_eager_without_logits(loss):
    eager, jitted = pair(Pair(small(8), small(12), loss), ChunkedLoss())
    for seed, length in enumerate((9, 7, 5)):
        assert_same_step(eager, jitted, backward_on(tokens(seed, length)), atol=1e-5, rtol=1e-4)
        assert not holds_logits(jitted)


def test_two_models_may_both_learn():
    eager, jitted = pair(Pair(small(8), small(12), "stacked mixture", trains_both=True), ChunkedLoss())
    assert_same_step(eager, jitted, backward_on(tokens()), atol=1e-5, rtol=1e-4)
    assert eager.teacher[3].weight.grad.any() and not holds_logits(jitted)


def test_logits_are_seen_without_the_transform():
    _, jitted = pair(Pair(small(8), small(12), "forward"), Fit("9MiB"))
    jitted(**tokens()).backward()
    assert holds_logits(jitted)


def test_a_loss_across_rows_is_refused(monkeypatch):
    monkeypatch.setitem(LOSSES, "across", lambda s, t, _: F.kl_div(s.log_softmax(1), t.softmax(1), reduction="sum"))
    with pytest.raises(TracefitError, match="not a function of each row"):
        pair(Pair(small(8), small(12), "across"), ChunkedLoss())[1](**tokens())


AXES = {"FSDP": FSDP, "tensor": lambda: TensorParallel(example_inputs=tokens()), "context": ContextParallel}


@pytest.mark.parametrize("axis", mostly_in_the_sweep(AXES, "tensor"))
@on_ranks(2)
def test_language_models_on_two_ranks(axis):
    student, teacher = (build(name, vocab_size=WORDS, **WITHOUT_DROPOUT) for name in ("llama", "gemma2"))
    model = Pair(student, teacher.requires_grad_(False), "beside cross entropy")
    batch_for = lambda step, rank: tokens(step + 9 * rank * (axis == "FSDP"), 8)  # noqa: E731
    assert_ranks_train_alike(model, batch_for, AXES[axis](), ChunkedLoss(), Fit("30MiB"))
