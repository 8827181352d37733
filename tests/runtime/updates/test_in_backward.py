import copy
import functools

import pytest
import thunder
import torch
from torch import nn
from torch.distributed.tensor import DTensor

from benchmarks.meter import allocator_peak
from tests.models import ARCHITECTURES, WITHOUT_DROPOUT, Apply, batch, build, mlp, odd_shapes
from tests.parity import assert_same, loss_of, op_names, rows
from tests.ranks import on_ranks
from tests.runtime.updates.loops import ADAMW, Loop, attached, deep, llama, off_device, text, two_groups, vectors
from tests.runtime.updates.test_attach import OPTIMIZERS, TIGHT, WEIGHTS
from tracefit import FSDP, ChunkedLoss, Fit, Rematerialize, TensorParallel, TracefitError, attach, full_state_dict
from tracefit.executors.loss.chunks import Chunking

in_backward = functools.partial(attached, in_backward=True)
QUICK = ("qwen2", "t5", "resnet")


@pytest.mark.parametrize("name", [x if x in QUICK else pytest.param(x, marks=pytest.mark.sweep) for x in ARCHITECTURES])
def test_recomputed_and_tied_weights_are_read_before_their_update(name):
    pairs = in_backward(build(name, **WITHOUT_DROPOUT), Rematerialize(), ChunkedLoss(), make=two_groups)
    Loop(functools.partial(batch, name)).assert_alike(*pairs, atol=1e-4)


@pytest.mark.parametrize("make", OPTIMIZERS[:3])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_odd_shapes(make, set_to_none):
    Loop(rows, set_to_none=set_to_none).assert_alike(*in_backward(odd_shapes(), Fit("1GiB"), make=make))


def test_two_weights_with_one_gradient():
    members = {name: nn.Parameter(torch.randn(3, 4)) for name in "ab"}
    model = Apply(lambda self, x: self.linear(x + self.a + self.b), **members)
    make = functools.partial(OPTIMIZERS[0], foreach=True)  # It writes to the gradients.
    Loop(rows).assert_alike(*in_backward(model, Fit("1GiB"), make=make))


def test_no_gradient_outlives_its_update():
    _, ours = in_backward(deep(), Fit(int(3.4 * WEIGHTS)))
    Loop().step(*ours)
    assert allocator_peak(lambda: Loop().step(*ours)) < 0.3 * WEIGHTS


def test_with_state_and_weights_on_a_tier(to):
    eager, ours = in_backward(deep(), Fit(TIGHT, offload_to=to))
    Loop().assert_alike(eager, ours)
    assert off_device(ours[0])[0] > 0 == off_device(ours[0])[1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["llama", "qwen2"])
def test_the_heads_gradient_is_scaled_in_place_to_the_same_bits(name, dtype, monkeypatch):
    monkeypatch.setattr("tracefit.planner.options.chunkings_for", lambda *_: [Chunking(4, dtype is torch.bfloat16)])
    runs = [attached(llama(name).to(dtype), ChunkedLoss(), Fit("1GiB"), in_backward=x)[1] for x in (False, True)]
    for model, optimizer in runs:
        (loss := 0.3 * loss_of(model, text(0))).backward(retain_graph=True)
        optimizer.step()
        optimizer.zero_grad()
    assert_same(runs[1][0].state_dict(), runs[0][0].state_dict(), rtol=0, atol=0)
    assert "scale_gradient" in op_names(thunder.last_backward_traces(model)[-1])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_only_the_attached_optimizers_weights_are_updated_early():
    pairs = in_backward(mlp(), Fit("1GiB"), make=lambda parameters: ADAMW([*parameters][:4]))
    for model, optimizer in pairs:
        other = attach(model, ADAMW(model[1].parameters())) if model is pairs[1][0] else ADAMW(model[1].parameters())
        for step in range(2):
            loss_of(model, rows(step, width=8)).backward()
            nn.utils.clip_grad_norm_(model[1].parameters(), 0.01)
            optimizer.step()
            other.step()
            model.zero_grad()
    assert_same(pairs[1][0].state_dict(), pairs[0][0].state_dict())


@pytest.mark.parametrize(
    "transform", [FSDP(), pytest.param(TensorParallel(), marks=pytest.mark.sweep)], ids=["FSDP", "TensorParallel"]
)
@on_ranks(2)
def test_tied_weights_on_two_ranks(transform):
    inputs = text if isinstance(transform, FSDP) else lambda seed: text(seed // 10)
    Loop(inputs).assert_alike(*in_backward(llama("qwen2"), transform, ChunkedLoss(), Fit("1GiB")))


@on_ranks(2)
def test_shards_on_a_tier_and_what_ranks_cannot_do(tmp_path):
    eager, ours = in_backward(deep(), FSDP(), Fit(TIGHT, offload_to=tmp_path))
    with pytest.raises(TracefitError, match="no_sync"), ours[0].no_sync():
        loss_of(ours[0], vectors(0)).backward()
    Loop().assert_alike(eager, ours)
    assert any(off_device(ours[0]))
    with pytest.raises(TracefitError, match="DistributedDataParallel"):
        nn.parallel.DistributedDataParallel(in_backward(deep(), Fit("1GiB"))[1][0])(vectors(0))


X = rows(width=8)


def with_hook(model, optimizer):
    model[0][0].weight.register_hook(lambda gradient: gradient * 2)
    model(X).sum().backward()


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda model, _: torch.amp.GradScaler("cpu").scale(model(X).sum()).backward(), "GradScaler"),
        (lambda model, _: (model(X).sum() + model(2 * X).sum()).backward(), "two calls"),
        (lambda model, _: torch.autograd.grad(model(X).sum(), [*model.parameters()]), "torch.autograd.grad"),
        (with_hook, "hooks on the weights"),
    ],
)
def test_what_is_refused_before_any_update(attempt, message):
    (eager, _), ours = in_backward(mlp(), Fit("1GiB"))
    with pytest.raises(TracefitError, match=message):
        attempt(*ours)
    assert_same(ours[0].state_dict(), eager.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda model, _: nn.utils.clip_grad_norm_(model.parameters(), 1), "cannot be clipped"),
        (lambda model, _: nn.utils.clip_grad_value_(model.parameters(), 1), "cannot be clipped"),
        (lambda model, _: model(X).sum().backward(), "a second backward pass"),
        (lambda model, x: (x.step(), model(X).sum().backward()), r"call zero_grad\(\)"),
        (lambda _, x: (x.param_groups[0].update(lr=1), x.step()), "settings have changed"),
    ],
)
def test_what_is_refused_after_the_update(attempt, message):
    _, (jitted, optimizer) = in_backward(mlp(), Fit("1GiB"))
    jitted(X).sum().backward()
    updated = copy.deepcopy(jitted.state_dict())
    with pytest.raises(TracefitError, match=message):
        attempt(jitted, optimizer)
    assert_same(jitted.state_dict(), updated, rtol=0, atol=0)


def test_a_penalty_outside_the_model_is_not_dropped_in_silence():
    _, (jitted, _) = in_backward(mlp(), Fit("1GiB"))
    with pytest.raises(TracefitError, match="outside the model"):
        (jitted(X).sum() + jitted[0][0].weight.square().sum()).backward()


def test_a_scaler_serves_another_model_once_the_step_is_over():
    _, (jitted, optimizer) = in_backward(mlp(), Fit("1GiB"))
    (loss := jitted(X).sum()).backward()
    optimizer.step()
    assert torch.amp.GradScaler("cpu", init_scale=2).scale(loss.detach()) == 2 * loss


EDITS = {
    "no gradient": lambda model, optimizer: setattr(model[0][0].weight, "grad", None),
    "zeroed": lambda model, optimizer: model[0][0].weight.grad.zero_(),
    "another gradient": lambda model, optimizer: setattr(weight := model[0][0].weight, "grad", weight.detach()),
    "its data": lambda model, optimizer: model[0][0].weight.grad.data.zero_(),
    "decay": lambda model, optimizer: model[0][0].weight.mul_(0.9),
    "new data": lambda model, optimizer: setattr(weight := model[0][0].weight, "data", weight.detach() * 2),
    "foreach": lambda model, optimizer: torch._foreach_mul_([*model.parameters()], 0.9),
    "zero_grad": lambda model, optimizer: optimizer.zero_grad(),
    "zero_grad in place": lambda model, optimizer: optimizer.zero_grad(False),
    "the model's zero_grad": lambda model, optimizer: model.zero_grad(),
}


def check_edits(*transforms):
    eager, (jitted, optimizer) = in_backward(deep(2), Fit("1GiB"), *transforms)
    for step, edit in enumerate(EDITS.values()):
        Loop().step(*eager, step, is_eager=True)
        loss_of(jitted, vectors(100 * step + (torch.distributed.get_rank() if transforms else 0))).backward()
        with pytest.raises(TracefitError, match="That update was made"), torch.no_grad():
            edit(jitted, optimizer)
        optimizer.step()
        optimizer.zero_grad()
    assert_same(full_state_dict(jitted), eager[0].state_dict(), atol=1e-5)
    loss_of(jitted, vectors(0)).backward()
    jitted[0][0].weight.data.mul_(0.9)
    with pytest.raises(TracefitError, match="That update was made"):
        optimizer.step()
    assert {type(each) for each in jitted.parameters()} <= {nn.Parameter, DTensor}


def test_an_edit_between_backward_and_step_raises_there_and_changes_nothing():
    check_edits()


@on_ranks(2)
def test_the_same_edits_on_shards():
    check_edits(FSDP())


def skipping(model, optimizer, losses):
    for loss_with in losses:
        (loss := loss_with(model)).backward()
        if loss.isfinite():
            optimizer.step()
        optimizer.zero_grad()


def test_no_weight_is_touched_by_a_loss_that_is_not_finite():
    def good(model):
        return model(rows(), 0.0)[0]

    losses = [
        good,
        lambda model: model(rows() * torch.nan, 0.0)[0],
        lambda model: model(rows(), torch.inf)[0],
        lambda model: model(rows(), 0.0)[0] + torch.nan,
        lambda model: model(rows(), 0.0)[1].square().mean() * torch.inf,
        lambda model: model(rows() * torch.nan, 0.0)[1].mean(),
        good,
    ]
    model = Apply(lambda self, x, extra: (self.linear(x).square().mean() + extra, self.linear(x)))
    eager, ours = in_backward(model, Fit("1GiB"))
    for each in (eager, ours):
        skipping(*each, losses)
    assert_same(ours[0].state_dict(), eager[0].state_dict())
    losses[1](ours[0]).backward()
    with pytest.raises(TracefitError, match="not finite on some rank"):
        ours[1].step()
    assert_same(ours[0].state_dict(), eager[0].state_dict())


@on_ranks(2)
def test_no_rank_updates_if_the_loss_of_one_is_not_finite():
    eager, (jitted, optimizer) = in_backward(deep(2), FSDP(), Fit("1GiB"))
    loss_of(jitted, vectors(0) * (torch.nan if torch.distributed.get_rank() else 1)).backward()
    optimizer.zero_grad()
    Loop().assert_alike(eager, (jitted, optimizer))


def test_a_step_after_a_batch_without_labels_is_eagers():
    def inputs(seed):
        return text(seed) | {"labels": torch.full_like(text(seed)["labels"], -100)} if seed == 100 else text(seed)

    Loop(inputs).assert_alike(*in_backward(llama(), Fit("1GiB")))
