"""The real trainers, with an optimizer that is part of the plan."""

import functools

import pytest

from tests.integrations.runs import assert_runs_alike, assert_same_weights, causal
from tests.integrations.test_lightning import Classifier, check, fitted
from tests.integrations.test_trainer import trainer_for
from tests.parity import jit
from tests.ranks import on_ranks
from tests.runtime.updates.loops import ADAMW, off_device, weight_bytes
from tracefit import FSDP, ChunkedLoss, Fit, TracefitError, attach


def heavy():
    return causal(hidden_size=128, intermediate_size=256, use_cache=False)


def check_offloaded_run(folder, *transforms, ranks=1):
    transforms = *transforms, ChunkedLoss(), Fit(2 * weight_bytes(heavy()) // ranks, offload_to=folder / "tier")
    make = functools.partial(trainer_for, folder, save_strategy="steps", save_steps=2)
    eager, ours = assert_runs_alike(heavy(), make, *transforms)
    assert any(off_device(ours.model))
    (resumed := make(jit(heavy(), *transforms), "again")).train(str(folder / "jitted/checkpoint-2"))
    assert_same_weights(resumed.model, eager.model)


@pytest.mark.sweep
def test_the_trainers_optimizer_is_attached_and_resumes(tmp_path):
    check_offloaded_run(tmp_path)


@pytest.mark.sweep
@on_ranks(2)
def test_the_same_on_shards(tmp_path):
    check_offloaded_run(tmp_path, FSDP(), ranks=2)


def test_the_trainer_with_updates_in_backward(tmp_path):
    eager, ours = causal(), jit(causal(), Fit("1GiB"))
    optimizers = ADAMW(eager.parameters()), attach(ours, ADAMW(ours.parameters()), in_backward=True)
    make = [
        functools.partial(trainer_for, tmp_path, model, options={"optimizers": (optimizer, None)})
        for model, optimizer in zip((eager, ours), optimizers, strict=True)
    ]
    with pytest.raises(TracefitError, match=r"max_grad_norm.*gradient_accumulation_steps"):
        make[1]().train()
    for each in make:
        each(max_grad_norm=0, gradient_accumulation_steps=1).train()
    assert_same_weights(ours, eager, causal().state_dict())


def test_lightnings_optimizer_is_attached_and_resumes(tmp_path, monkeypatch):
    monkeypatch.setattr(Classifier.__init__, "__defaults__", (2**13,))
    fit = Fit(int(3.5 * weight_bytes(Classifier())), offload_to=tmp_path / "tier")
    assert any(off_device(check(tmp_path, lambda: jit(Classifier(), fit))))


def test_lightning_with_updates_in_backward(tmp_path):
    eager, ours = Classifier(), jit(Classifier(), Fit("1MiB"))
    optimizer = attach(ours, ADAMW(ours.parameters()), in_backward=True)
    eager.configure_optimizers, ours.configure_optimizers = lambda: ADAMW(eager.parameters()), lambda: optimizer
    with pytest.raises(TracefitError, match=r"gradient_clip_val.*accumulate_grad_batches"):
        fitted(ours, tmp_path)
    for name, model in ("eager", eager), ("ours", ours):
        fitted(model, tmp_path / name, accumulate_grad_batches=1, gradient_clip_val=None)
    assert_same_weights(ours, eager, Classifier().state_dict())
