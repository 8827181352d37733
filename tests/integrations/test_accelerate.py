"""A script's own loop with accelerate, beside the same script without tracefit."""

import copy
import gc
import time
import weakref

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import find_executable_batch_size, set_seed
from safetensors.torch import load_file

import tracefit
from tests.integrations.runs import causal, wait_for_all
from tests.parity import assert_near, assert_same, jit, mostly_in_the_sweep
from tests.ranks import on_ranks
from tests.transforms.experts.models import adapted, rounded_pair
from tracefit import FSDP, ChunkedLoss, ContextParallel, Fit, Quantize, TensorParallel, TracefitError, explain

NEAR = {"atol": 2e-5, "rtol": 1e-4}


def fresh(**options):
    AcceleratorState._reset_state(True)
    GradientState._reset_state()
    return Accelerator(cpu=True, **options)


def script(model, folder, resume=False, shuffle=False, **options):
    """Two epochs, with a checkpoint between them. Returns what it has logged, and its state dict."""
    set_seed(0)
    accelerator, logs = fresh(gradient_accumulation_steps=2, **options), []
    rows = torch.randint(3, 60, (16, 8), generator=torch.Generator().manual_seed(0))
    optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], 0.01, eps=1e-3)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, 6 * accelerator.num_processes)
    loader = torch.utils.data.DataLoader(rows, 2, shuffle=shuffle)
    loader, optimizer, model, scheduler = accelerator.prepare(loader, optimizer, model, scheduler)
    if resume:
        accelerator.load_state(folder / "state")
    for epoch in range(resume, 2):
        for ids in loader:
            with accelerator.accumulate(model):
                accelerator.backward(loss := model(input_ids=ids, labels=ids).loss)
                if accelerator.sync_gradients:
                    logs.append(float(accelerator.clip_grad_norm_(model.parameters(), 0.5)))
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            logs += [*accelerator.gather(loss.detach()[None]).tolist(), float(accelerator.reduce(loss.detach()))]
            logs += map(len, accelerator.gather_for_metrics(["a row"]))
        if epoch == 0:
            accelerator.save_state(folder / "state")
    accelerator.save_model(model, folder / "model")
    return logs, copy.deepcopy(accelerator.get_state_dict(model))


def check(folder, make, expected, **options):
    logs, state = script(jitted := make(), folder, **options)
    wait_for_all()
    assert_same((logs, state), expected, **NEAR)
    saved = load_file(folder / "model/model.safetensors")
    assert_same(saved, {name: state[name] for name in saved})
    again, resumed = script(make(), folder, resume=True, **options)
    assert_same((again, resumed), (logs[len(logs) // 2 :], state), **NEAR)
    return jitted


def tied():
    return causal(tie_word_embeddings=True, num_hidden_layers=1)


def test_on_one_rank(tmp_path):
    jitted = check(tmp_path, lambda: jit(tied(), ChunkedLoss(), Fit("9MiB")), script(tied(), tmp_path / "eager"))
    assert jitted._forward_fn.residence.attached and "optimizer" in str(explain(jitted))


def test_mixed_precision(tmp_path):
    exact, eager, ours = (
        script(model, tmp_path, mixed_precision=precision)[0]
        for model, precision in [(tied(), "no"), (tied(), "bf16"), (jit(tied(), ChunkedLoss(), Fit("9MiB")), "bf16")]
    )
    assert_near(torch.tensor(ours), torch.tensor(eager), 2e-3)
    assert ours != pytest.approx(exact, rel=1e-5)


LAYOUTS = {"sharded": lambda: [FSDP(), ChunkedLoss(), Fit("9MiB")], "replicated": lambda: [Fit("9MiB")]}


@pytest.mark.parametrize("layout", mostly_in_the_sweep(LAYOUTS, "sharded"))
@on_ranks(2)
def test_on_two_ranks(layout, tmp_path):
    expected = script(tied(), tmp_path / "eager")
    check(tmp_path, lambda: jit(tied(), *LAYOUTS[layout]()), expected)
    # Each opens the other's checkpoint.
    assert_same(script(tied(), tmp_path, resume=True)[1], expected[1], **NEAR)
    assert_same(script(jit(tied(), FSDP()), tmp_path / "eager", resume=True)[1], expected[1], **NEAR)


@on_ranks(2)
def sharing_batches(axis, folder, expected):
    check(folder, lambda: jit(tied(), axis()), torch.load(expected), shuffle=True)
    accelerator = fresh()
    accelerator.prepare(torch.utils.data.DataLoader(range(4)))
    with pytest.raises(TracefitError, match="Prepare the data loader together"):
        accelerator.prepare(jit(tied(), axis()))


@pytest.mark.parametrize("axis", [TensorParallel, pytest.param(ContextParallel, marks=pytest.mark.sweep)])
def test_ranks_that_share_a_batch_match_one_process(axis, tmp_path):
    torch.save(script(tied(), tmp_path / "eager", shuffle=True), tmp_path / "expected")
    sharing_batches(axis=axis, folder=tmp_path, expected=tmp_path / "expected")


@on_ranks(2)
def test_ranks_that_share_a_batch_are_one_process_to_the_other_calls(tmp_path):
    accelerator, model = fresh(), jit(tied(), TensorParallel())
    optimizer = torch.optim.SGD(model.parameters(), 1)
    linear = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 4 * accelerator.num_processes)
    optimizer, linear = accelerator.prepare(optimizer, linear)
    model, plateau = accelerator.prepare(model, torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0))
    optimizer.step()
    linear.step()
    for _ in range(2):
        plateau.step(1.0)
    assert optimizer.param_groups[0]["lr"] == pytest.approx(0.075)

    if accelerator.is_last_process:
        accelerator.set_trigger()
    assert (accelerator.check_trigger(), accelerator.check_trigger()) == (True, False)
    assert accelerator.is_last_process == (dist.get_rank() == 1)
    with accelerator.split_between_processes([1, 2, 3]) as own:
        assert own == [1, 2, 3]
    accelerator.save(model.state_dict(), tmp_path / "state")
    wait_for_all()
    assert_same(dict(torch.load(tmp_path / "state")), dict(tied().state_dict()))


def test_free_memory_frees_the_model():
    accelerator = fresh()
    for _ in range(2):
        model = accelerator.prepare(jit(tied(), Fit("9MiB")))
        weights = weakref.ref(next(model.parameters()).untyped_storage())
        (model,) = accelerator.free_memory(model)
        gc.collect()
        assert weights() is None


@pytest.mark.sweep
@pytest.mark.parametrize("axes", [(), (FSDP,)])
@on_ranks(2)
def test_quantized(axes, tmp_path):
    def make():
        return rounded_pair(adapted(tied()), Quantize(), *(each() for each in axes))

    check(tmp_path, lambda: make()[1], script(make()[0], tmp_path / "eager"))


@on_ranks(2)
def test_one_rank_alone_gets_an_error_and_a_late_one_does_not(tmp_path):
    accelerator = fresh()
    model = accelerator.prepare(jit(tied(), FSDP()))
    weight = next(model.parameters())
    for ask in (lambda: accelerator.save_state(tmp_path), weight.full_tensor):
        if accelerator.is_main_process:
            with pytest.raises(TracefitError, match=r"rank 1 waits in a barrier.*full_state_dict"):
                ask()
        accelerator.wait_for_everyone()
    time.sleep(5 * dist.get_rank())
    assert_same(tracefit.full_state_dict(model), tied().state_dict())


def test_a_batch_that_does_not_fit_is_tried_smaller():
    model, tried = jit(causal(), Fit("1MiB")), []

    @find_executable_batch_size(starting_batch_size=256, reduce_batch_size_fn=lambda: tried[-1] // 64)
    def step(size):
        tried.append(size)
        ids = torch.ones(size, 16, dtype=torch.long)
        model(input_ids=ids, labels=ids).loss.backward()

    step()
    assert tried == [256, 4]
