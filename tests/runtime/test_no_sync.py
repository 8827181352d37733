import contextlib
import copy
import itertools
import re

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

from benchmarks.meter import Peak, live_bytes
from tests.models import Apply, mlp, odd_shapes
from tests.parity import assert_same, backward_on, gradients, jit, on_every_rank, op_names, pair, rows, whole
from tests.ranks import on_ranks
from tests.transforms.traffic import last_traces
from tracefit import FSDP, Fit, TracefitError, explain


def micro_batch(eager, jitted, step, syncs):
    on_every_rank(eager, rows, step)
    with contextlib.nullcontext() if syncs else jitted.no_sync():
        backward_on(rows(step, dist.get_rank()))(jitted)


def assert_sharded(jitted):
    assert all(each.grad is None or each.grad.placements == each.placements for each in jitted.parameters())


def check_any_order(mesh):
    eager, jitted = pair(odd_shapes(), FSDP(mesh))
    for set_to_none in (False, True, False):
        for step, syncs in enumerate([False, False, True, True, False, True]):
            micro_batch(eager, jitted, step, syncs)
            assert ("reduce_scatter" in op_names(last_traces(jitted)[1])) == syncs
            if syncs:
                assert_same(gradients(jitted), gradients(eager))
        assert_sharded(jitted)
        micro_batch(eager, jitted, 0, syncs=False)
        for model in (eager, jitted):
            (model if set_to_none else torch.optim.SGD(model.parameters())).zero_grad(set_to_none)


@on_ranks(3)
def test_any_order_of_micro_batches_and_zero_grad():
    check_any_order(None)


@on_ranks(4)
def test_any_order_on_a_hybrid_mesh():
    check_any_order(init_device_mesh("cpu", (2, 2)))


@on_ranks(2)
def test_bfloat16_with_float32_sums_and_branches_in_some_micro_batches():
    def forward(self, x, branch):
        return self.linear(x) if branch is None else self.extra[branch](self.linear(x))

    model = Apply(forward, extra=nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)]))
    narrow = copy.deepcopy(model).bfloat16()
    jitted = jit(model, FSDP(param_dtype=torch.bfloat16, reduce_dtype=torch.float32))
    for branches in ([0, None, 1], [None, None]):
        expected = dict.fromkeys(dict(narrow.named_parameters()))
        for step, branch in enumerate(branches):
            for rank in range(2):
                narrow.zero_grad()
                narrow(rows(step, rank).bfloat16(), branch).sum().backward()
                for name, each in gradients(narrow).items():
                    if each is not None:
                        expected[name] = each.float() / 2 + (0 if expected[name] is None else expected[name])
            with jitted.no_sync() if step < len(branches) - 1 else contextlib.nullcontext():
                jitted(rows(step, dist.get_rank()), branch).sum().backward()
        assert_sharded(jitted)
        assert_same(gradients(jitted), expected)
        jitted.zero_grad()


@on_ranks(2)
def test_hooks_and_autograd_grad_see_each_gradient_once():
    eager, jitted = pair(odd_shapes(), FSDP())
    for model in (eager, jitted):
        model.five.weight.register_hook(lambda gradient: -2 * gradient)
    for step in range(3):
        micro_batch(eager, jitted, step, syncs=step == 2)
    assert_same(gradients(jitted), gradients(eager))
    micro_batch(eager, jitted, 3, syncs=False)
    with jitted.no_sync():
        asked = [torch.autograd.grad(model(rows()).sum(), model.one.bias)[0] for model in (jitted, eager)]
    assert_same(whole(asked[0]), asked[1])
    assert_same(gradients(jitted), gradients(eager))


@on_ranks(2)
def test_a_step_straight_after_no_sync_is_refused():
    eager, jitted = pair(odd_shapes(), FSDP())
    micro_batch(eager, jitted, 0, syncs=False)
    with pytest.raises(TracefitError, match="have not been reduced"):
        torch.optim.AdamW(jitted.parameters()).step()


@on_ranks(2)
def test_a_loss_on_the_weights_and_a_nonlinear_hook():
    eager, jitted = pair(mlp(), FSDP())
    for model in (eager, jitted):
        model.get_parameter("0.0.weight").register_hook(torch.nan_to_num)
        for step in range(3):
            with jitted.no_sync() if step < 2 else contextlib.nullcontext():
                (model(rows(step, width=8)).sum() + sum(whole(x.square().sum()) for x in model.parameters())).backward()
    assert_same(gradients(jitted), gradients(eager))


@on_ranks(2)
def test_bfloat16_shards_accumulate_in_the_reduce_dtype():
    jitted = jit(Apply(lambda self, x: self.linear(x)).bfloat16(), FSDP(reduce_dtype=torch.float32))
    for step in range(300):
        with jitted.no_sync() if step < 299 else contextlib.nullcontext():
            jitted(rows().bfloat16()[0]).sum().backward()
    assert whole(jitted.linear.bias.grad).tolist() == [300] * 4  # In bfloat16, the count would stop at 256.


@on_ranks(2)
def test_fit_counts_the_whole_gradients():
    x, others = rows(width=128), live_bytes()
    weights = sum(each.nbytes for each in mlp(8, 128).parameters())
    tight = jit(mlp(8, 128), FSDP(), Fit(1.3 * weights))
    backward_on(x)(tight)
    tight.zero_grad()
    result = tight(x)
    with pytest.raises(TracefitError, match=r"no_sync\(\) has changed"), tight.no_sync():
        result.sum().backward()
    with pytest.raises(TracefitError, match="each rank keeps whole gradients") as refusal, tight.no_sync():
        tight(x)
    assert re.search(r"gradients 2\.0", str(refusal.value))
    del tight, result, refusal

    jitted = jit(mlp(8, 128), FSDP(), Fit(1.9 * weights))
    for syncs in (False, False, True):
        with contextlib.nullcontext() if syncs else jitted.no_sync(), Peak() as peak:
            backward_on(x)(jitted)
        assert peak.bytes - others <= explain(jitted).peak_bytes <= min(1.9 * weights, 1.03 * (peak.bytes - others))


@on_ranks(2)
def test_without_no_sync_accumulation_holds_one_set_of_shards():
    jitted, x, peaks = jit(mlp(16, 64), FSDP()), rows(width=64), []
    for _ in range(2):
        with Peak() as peak:
            backward_on(x)(jitted)
        peaks.append(peak.bytes)
    assert peaks[1] < 1.3 * peaks[0]


@on_ranks(2)
def test_explain_goes_by_where_backward_is_called():
    peaks = []
    for is_forward_inside in (True, False):
        jitted = jit(mlp(8, 64), FSDP())
        with jitted.no_sync() if is_forward_inside else contextlib.nullcontext():
            loss = jitted(rows(width=64)).sum()
        with jitted.no_sync():
            loss.backward()
        peaks.append(explain(jitted).peak_bytes)
    assert peaks[0] == peaks[1]


EDITS = [
    lambda parameter: setattr(parameter, "grad", None),
    lambda parameter: parameter.grad.zero_(),
    lambda parameter: parameter.grad.data.mul_(0.5),
    lambda parameter: setattr(parameter.grad, "data", torch.zeros_like(parameter)),
    lambda parameter: setattr(parameter, "grad", torch.ones_like(parameter)),
    lambda parameter: parameter.square().sum().backward(),
]


@on_ranks(2)
def test_an_edit_to_a_gradient_acts_on_what_has_not_been_reduced_too():
    eager, jitted = pair(Apply(lambda self, x: self.linear(x).tanh()), FSDP())
    for edit, has_earlier in itertools.product(EDITS, (False, True)):
        for step, syncs in enumerate([True] * has_earlier + [False]):
            micro_batch(eager, jitted, step, syncs)
        with pytest.raises(TracefitError, match="have not been reduced"):
            nn.utils.clip_grad_norm_(jitted.parameters(), 1)
        for model in (eager, jitted):
            edit(model.linear.weight)
        micro_batch(eager, jitted, 2, syncs=True)
        assert_same(gradients(jitted), gradients(eager))
        for model in (eager, jitted):
            model.zero_grad()
    held = []
    for step, syncs in enumerate([False, False, True]):
        micro_batch(eager, jitted, step, syncs)
        held = held or [model.linear.weight.grad for model in (eager, jitted)]
        for each in held if step else ():
            each.mul_(0.5)
    assert_same(gradients(jitted), gradients(eager))
