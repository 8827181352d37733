import copy
import functools
import gc
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.meter import allocated_bytes, allocator_peak
from tests.models import mlp, odd_shapes
from tests.parity import assert_same, jit, loss_of, rows
from tests.ranks import on_ranks
from tests.runtime.updates.loops import (
    ADAMW,
    Loop,
    attached,
    deep,
    least_budget,
    llama,
    off_device,
    text,
    two_groups,
    vectors,
    weight_bytes,
)
from tracefit import (
    FSDP,
    ChunkedLoss,
    Fit,
    Offload,
    Rematerialize,
    TensorParallel,
    TracefitError,
    attach,
    explain,
    load,
    save,
)

WEIGHTS = weight_bytes(deep())
TIGHT, MIDDLE, ROOMY = (int(share * WEIGHTS) for share in (0.9, 3, 6))
CLIPPED = Loop(micro_batches=2, clip=0.5)


@pytest.mark.parametrize("budget", [TIGHT, MIDDLE])
def test_clipping_accumulation_groups_and_a_scheduler_give_eagers_weights(budget, to):
    eager, ours = attached(deep(), Fit(budget, offload_to=to), make=two_groups)
    CLIPPED.assert_alike(eager, ours)
    assert bool(off_device(ours[0])[0]) == (budget == TIGHT) and any(off_device(ours[0]))
    assert_same(*(each.state_dict()["state"] for _, each in (ours, eager)))


@pytest.mark.sweep
def test_it_stays_within_the_budget_and_moves_no_more_than_that_needs(tmp_path):
    moved = []
    for budget in (TIGHT, MIDDLE, ROOMY):
        others = allocated_bytes()
        jitted = jit(deep(), Fit(budget, offload_to=tmp_path))
        step = functools.partial(CLIPPED.step, jitted, attach(jitted, ADAMW(jitted.parameters())))
        step()
        peak = allocated_bytes() - others + allocator_peak(step)
        assert peak <= budget and (budget == ROOMY or peak > 0.7 * budget)
        moved.append(explain(jitted)._data(False)["disk_bytes"])
        del jitted, step
    assert 4 * WEIGHTS > moved[0] > moved[1] > moved[2] == 0


def test_without_a_tier_the_temporaries_of_foreach_do_not_decide_the_peak():
    peaks = []
    for is_attached in (False, True):
        jitted = jit(deep(), Fit("1GiB"))
        optimizer = ADAMW(jitted.parameters(), foreach=True)
        Loop(set_to_none=False).step(jitted, attach(jitted, optimizer) if is_attached else optimizer)
        peaks.append(allocator_peak(optimizer.step))
    assert peaks[0] >= WEIGHTS > 6 * peaks[1]


OPTIMIZERS = [
    functools.partial(torch.optim.SGD, lr=0.05, momentum=0.9, nesterov=True),
    functools.partial(ADAMW, fused=True),
    functools.partial(ADAMW, foreach=True, amsgrad=True),
    functools.partial(torch.optim.NAdam, eps=1e-3),
    functools.partial(torch.optim.Adagrad, eps=1e-3),
    functools.partial(torch.optim.RMSprop, eps=1e-3, momentum=0.5, centered=True),
    torch.optim.Adafactor,
]


@settings(max_examples=12)
@given(st.sampled_from(OPTIMIZERS), st.floats(0, 1), st.integers(1, 2), st.sampled_from([None, 0.1]), st.booleans())
def test_any_budget_optimizer_and_loop(tmp_path_factory, make, share, micro_batches, clip, set_to_none):
    model, folder = deep(3), tmp_path_factory.mktemp("tier")
    budget = int((2.4 + 3 * share) * weight_bytes(model))
    Loop(vectors, micro_batches, clip, set_to_none).assert_alike(
        *attached(model, Fit(budget, offload_to=folder), make=make)
    )


def test_scalars_ties_and_weights_that_are_empty_or_unused(tmp_path):
    budget = least_budget(odd_shapes(), rows(), to=tmp_path)
    eager, ours = attached(odd_shapes(), Fit(budget + 1024, offload_to=tmp_path))
    Loop(rows).assert_alike(eager, ours)


@pytest.mark.parametrize("make", [ADAMW, functools.partial(ADAMW, fused=True)])
def test_a_scaler_skips_the_same_steps(make, to):
    found = []
    for model, optimizer in attached(deep(), Fit(TIGHT, offload_to=to), make=make):
        scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        for step in range(4):
            scaler.scale(loss_of(model, vectors(step)) * (torch.inf if step == 1 else 1)).backward()
            if step % 2:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        found.append((model.state_dict(), scaler.state_dict()))
    assert_same(found[1], found[0])


def test_closures_hooks_and_a_group_that_is_added_later(tmp_path):
    def first_half(parameters):
        return ADAMW([*parameters][:16])

    calls, pairs = [], attached(deep(), Fit(int(1.5 * WEIGHTS), offload_to=tmp_path), make=first_half)
    for model, optimizer in pairs:

        def closure(model=model):
            model.zero_grad()
            (loss := loss_of(model, vectors(0))).backward()
            return loss

        optimizer.register_step_post_hook(lambda *_: calls.append("hook"))
        calls.append(optimizer.step(closure).item())
        optimizer.add_param_group({"params": [*model.parameters()][16:]})
        calls.append(optimizer.step(closure).item())
    assert calls[4:] == pytest.approx(calls[:4])
    assert_same(pairs[1][0].state_dict(), pairs[0][0].state_dict())


def test_frozen_weights_move_first_and_a_copy_of_the_model_is_its_own(tmp_path):
    model = deep()
    model[:6].requires_grad_(False)
    eager, ours = attached(model, Fit(int(1.9 * WEIGHTS), offload_to=tmp_path))
    Loop().assert_alike(eager, ours)
    assert off_device(ours[0])[0] > 0 and off_device(ours[0])[1:] == [0, 0]
    twin, expected = copy.deepcopy(ours[0]), copy.deepcopy(eager[0].state_dict())
    Loop().assert_alike(eager, ours)
    assert_same(twin.state_dict(), expected, atol=1e-5)


@pytest.mark.parametrize("has_tier", [False, True])
def test_a_call_with_frozen_weights_between_the_steps(has_tier, tmp_path):
    others, budget = allocated_bytes(), int((2.6 if has_tier else 4.4) * WEIGHTS)
    jitted = jit(deep(), Fit(budget, offload_to=tmp_path if has_tier else None))
    optimizer = attach(jitted, ADAMW(jitted.parameters(), foreach=True))

    def step():
        Loop().step(jitted, optimizer)
        jitted.requires_grad_(False)(vectors(1).requires_grad_()).sum().backward()
        jitted.requires_grad_(True)

    step()
    assert allocated_bytes() - others + allocator_peak(step) <= budget


@pytest.mark.parametrize("in_backward", [False, True])
def test_halves_that_are_frozen_in_turns(in_backward, to):
    eager, ours = attached(deep(4), Fit(int(0.7 * WEIGHTS), offload_to=to), in_backward=in_backward)
    for step in range(4):
        for model, _ in (eager, ours):
            for at, each in enumerate(model):
                each.requires_grad_(at % 2 == step % 2)
        Loop().assert_alike(eager, ours, [step])


def test_a_tensor_that_would_go_stale_stops_the_move(tmp_path):
    eager, ours = attached(deep(), Fit(TIGHT, offload_to=tmp_path))
    kept = ours[0].state_dict()
    with pytest.raises(TracefitError, match=r"move the weight .*weight off the device.*state_dict"):
        ours[0](vectors(0))
    del kept
    Loop().assert_alike(eager, ours)
    weights = [*ours[0].parameters()]
    for each, part in zip(weights, torch.zeros(WEIGHTS // 4).split([x.numel() for x in weights]), strict=True):
        each.grad = part.view_as(each)
    for attempt in ours[1].step, lambda: Loop().step(*ours):
        with pytest.raises(TracefitError, match="flat buffer"):
            attempt()


def test_an_average_is_swapped_in_for_evaluation(to):
    losses, pairs = [], attached(deep(), Fit(TIGHT, offload_to=to))
    for model, optimizer in pairs:
        average = [each.detach().clone() for each in model.parameters()]
        Loop().step(model, optimizer)
        for _ in range(2):
            for at, each in enumerate(model.parameters()):
                each.data, average[at] = average[at], each.data
            with torch.no_grad():
                losses.append(loss_of(model, vectors(0)))
    assert_same(losses[2:], losses[:2])
    Loop().assert_alike(*pairs)


def test_beside_offloaded_weights_and_without_fit(to):
    CLIPPED.assert_alike(*attached(deep(), Offload(to=to, parameters=True), Rematerialize()))


def check_resuming(folder, *transforms, ranks=1):
    """Each run has another placement than the last."""
    eager, saved = attached(deep(), *transforms, Fit(ROOMY))[0], None
    for at, budget in enumerate([ROOMY, TIGHT, MIDDLE // ranks]):
        model = deep()
        torch.nn.init.zeros_(model[0][0].weight) if saved else None
        _, ours = attached(model, *transforms, Fit(budget, offload_to=folder / "tier"))
        if at == 2:
            CLIPPED.step(*ours)
        if saved:
            load(saved, *ours)
        CLIPPED.assert_alike(eager, ours, [at])
        save(saved := folder / f"step {at}", *ours)


def test_a_run_resumes_with_another_placement(tmp_path):
    check_resuming(tmp_path)


@pytest.mark.sweep
@on_ranks(2)
def test_shards_resume_with_another_placement(tmp_path):
    check_resuming(tmp_path, FSDP(), ranks=2)


def test_eagers_state_is_loaded_straight_into_the_tier(tmp_path):
    eager, ours = attached(deep(), Fit(TIGHT, offload_to=tmp_path))
    Loop().step(*eager)
    ours[0].load_state_dict(eager[0].state_dict())
    state = copy.deepcopy(eager[1].state_dict())
    assert allocator_peak(lambda: ours[1].load_state_dict(state)) < 0.5 * WEIGHTS
    CLIPPED.assert_alike(eager, ours)


@pytest.mark.parametrize(
    "transform", [FSDP(), pytest.param(TensorParallel(), marks=pytest.mark.sweep)], ids=["FSDP", "TensorParallel"]
)
@on_ranks(2)
def test_a_llama_on_two_ranks(transform, tmp_path):
    budget = int(0.9 * weight_bytes(model := llama("qwen2")))
    eager, ours = attached(model, transform, ChunkedLoss(), Fit(budget, offload_to=tmp_path))
    inputs = text if isinstance(transform, FSDP) else lambda seed: text(seed // 10)
    Loop(inputs, micro_batches=2, clip=0.1).assert_alike(eager, ours)
    assert all(off_device(ours[0])[1:])


def test_the_optimizers_state_goes_with_it():
    _, (jitted, optimizer) = attached(deep(), Fit(ROOMY))
    Loop().step(jitted, optimizer)
    state = weakref.ref(next(iter(optimizer.state.values()))["exp_avg"])
    del optimizer
    gc.collect()
    assert state() is None and jitted(vectors(0)).requires_grad


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: attach(mlp(), ADAMW(model.parameters())), "that thunder.jit returned"),
        (lambda model: attach(ADAMW(model.parameters()), model), "and then its optimizer"),
        (lambda model: attach(model, torch.optim.AdamW), "not the class AdamW"),
        (lambda model: attach(model, ADAMW(mlp().parameters())), "none of this model's parameters"),
        (lambda model: attach(model, ADAMW(model.parameters()), in_backward="no"), "True or False"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(TracefitError, match=message):
        call(jit(mlp(), Fit("1GiB")))


def test_an_optimizer_that_has_been_replaced_says_so():
    _, (jitted, first) = attached(mlp(), Fit("1GiB"))
    attach(jitted, ADAMW(jitted.parameters()))
    with pytest.raises(TracefitError, match="Another optimizer has been attached"):
        first.step()
