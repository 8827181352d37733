import functools
import gc
import linecache
import re
import types

import pytest
import thunder
import torch
import torch.distributed as dist
from torch import nn

from benchmarks.meter import Peak, allocator_peak, live_bytes
from tests.models import Apply, batch, build, mlp
from tests.parity import (
    assert_ranks_train_alike,
    assert_same,
    assert_same_step,
    backward_on,
    jit,
    mostly_in_the_sweep,
    op_names,
    pair,
    rows,
    suggested_budget,
)
from tests.ranks import on_ranks
from tracefit import FSDP, ChunkedLoss, Fit, Rematerialize, TracefitError, explain
from tracefit.ir import Tag, origin_of
from tracefit.transforms.budget import parse_bytes

PLENTY = "1GiB"


def inputs_for(name, seed=0, length=48):
    return batch(name, seed, length=length, size=32 if name == "resnet" else 4)


def smallest_budget(model, inputs, *transforms, **options):
    with pytest.raises(TracefitError, match="No plan fits") as refusal:
        backward_on(inputs)(jit(model, *transforms, Fit(1, **options)))
    return suggested_budget(refusal)


def recomputed(jitted):
    return [op for op in thunder.last_backward_traces(jitted)[-1].bound_symbols if Tag.RECOMPUTED in op.tags]


def measured(make, inputs, *transforms, optimizer=torch.optim.AdamW, micro_batches=1):
    """The peak of a steady step, and the jitted model."""
    others = live_bytes() - sum({id(each): each.nbytes for each in inputs.values()}.values())
    jitted = jit(make(), *transforms)
    stepper = optimizer(jitted.parameters())

    def step():
        for _ in range(micro_batches):
            jitted(**inputs).loss.backward()
        stepper.step()
        stepper.zero_grad()

    step()
    if not dist.is_initialized():
        return live_bytes() + allocator_peak(step) - others, jitted
    with Peak() as peak:
        step()
    return peak.bytes - others, jitted


@pytest.mark.parametrize("name", mostly_in_the_sweep(["llama", "gpt2", "t5", "resnet"], "llama"))
def test_the_smallest_plan_matches_eager_and_its_prediction(name):
    def make():
        return build(name, **{"num_layers": 1, "num_decoder_layers": 1} if name == "t5" else {})

    inputs = inputs_for(name)
    budget = smallest_budget(make(), inputs, optimizer=torch.optim.AdamW)
    peak, jitted = measured(make, inputs, Fit(budget, optimizer=torch.optim.AdamW))
    report = explain(jitted)
    assert peak + report.held_output_bytes <= budget
    assert report.peak_bytes == pytest.approx(peak, rel=0.03)
    assert recomputed(jitted)
    eager = make()
    eager.load_state_dict(jitted.state_dict())
    assert_same_step(eager, jitted, backward_on(inputs))


def zeroed(self, x):
    x = self.linear(x)
    x.view(8, -1)[0, :2] = 0
    return x


KERNELS = {
    "a write to a slice": (zeroed, lambda: None),
    "logsumexp": (lambda self, x: self.linear(x).repeat(1, 8).logsumexp(-1), lambda: None),
    "lstm": (lambda self, x: self.layer(x.view(64, -1, 4))[0], lambda: nn.LSTM(4, 32)),
    "patches": (lambda self, x: self.layer(x.repeat(3, 1).view(-1, 3, 32, 32)), lambda: nn.Conv2d(3, 8, 16, 16)),
}


@pytest.mark.parametrize("name", mostly_in_the_sweep(KERNELS, "logsumexp"))
def test_the_buffers_of_other_kernels_are_within_the_budget(name):
    function, layer = KERNELS[name]

    def make():
        return Apply(lambda self, x: types.SimpleNamespace(loss=function(self, x).sum()), layer=layer())

    inputs, sgd = {"x": torch.randn(16384, 4)}, torch.optim.SGD
    budget = smallest_budget(make(), inputs)
    assert measured(make, inputs, Fit(budget), optimizer=sgd)[0] <= budget


def test_a_backward_pass_from_other_outputs_is_checked():
    def run(budget):
        result = jit(build("llama"), Fit(budget))(**inputs)
        (result.loss + result.logits.mean()).backward()

    inputs = inputs_for("llama")
    with pytest.raises(TracefitError, match="one from these outputs") as refusal:
        run(smallest_budget(build("llama"), inputs))
    run(re.search(r'Fit\("(.*?)"', str(refusal.value))[1])


def test_more_bytes_buy_less_recomputation():
    x = torch.randn(2048, 16)
    smallest = smallest_budget(mlp(12, 16), x)
    counts = []
    for budget in (smallest, 1.3 * smallest, 1.8 * smallest, PLENTY):
        eager, jitted = pair(mlp(12, 16), Fit(budget))
        assert_same_step(eager, jitted, backward_on(x))
        counts.append(sum("addmm" in op.sym.name for op in recomputed(jitted)))
    assert counts == sorted(counts, reverse=True)
    assert counts[0] > 0
    assert not recomputed(jitted)


def test_a_larger_batch_is_planned_again_and_a_too_large_one_is_refused():
    budget = smallest_budget(build("llama"), inputs_for("llama", length=60), ChunkedLoss())
    eager, jitted = pair(build("llama"), ChunkedLoss(), Fit(budget))
    for length, recomputes in [(8, False), (9, False), (58, True), (10, False)]:
        assert_same_step(eager, jitted, backward_on(inputs_for("llama", length=length)))
        assert bool(recomputed(jitted)) == recomputes
    with pytest.raises(
        TracefitError, match=r"(?s)the smallest needs .*At its peak, in the backward of model\..*Try Fit"
    ):
        jitted(**inputs_for("llama", length=200))
    assert thunder.cache_misses(jitted) == 2


def test_accumulated_gradients_are_held_once():
    def make():
        return Apply(lambda self, x: types.SimpleNamespace(loss=self.blocks(x).square().mean()), blocks=mlp(8, 128))

    sgd, x = torch.optim.SGD, {"x": rows(width=128)}
    weights = sum(each.nbytes for each in make().parameters())
    peak, jitted = measured(make, x, Fit(2.2 * weights, optimizer=sgd), optimizer=sgd, micro_batches=3)
    assert peak <= explain(jitted).peak_bytes <= 1.03 * peak


def test_accumulation_gives_eagers_gradients_however_they_are_asked_for():
    def run(model):
        for step in range(2):
            backward_on(rows(step, width=8))(model)
        asked = torch.autograd.grad(model(rows(width=8)).sum(), list(model.parameters()))
        model(rows(width=8)).sum().backward(inputs=[model.get_parameter("1.0.bias")])
        with model.get_parameter("0.0.weight").register_hook(torch.neg):
            (loss := model(rows(width=8)).sum()).backward(retain_graph=True)
            loss.backward()
        return asked

    assert_same_step(*pair(mlp(), Fit(PLENTY)), run)


OPTIMIZERS = [
    torch.optim.AdamW,
    torch.optim.Adagrad,
    functools.partial(torch.optim.AdamW, foreach=True, amsgrad=True),
    functools.partial(torch.optim.AdamW, fused=True),
    functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9),
]


@pytest.mark.parametrize("optimizer", mostly_in_the_sweep(OPTIMIZERS, torch.optim.AdamW))
def test_the_optimizers_step_is_counted(optimizer):
    def make():
        blocks = nn.Sequential(nn.Linear(64, 900), nn.Linear(900, 300), nn.Linear(300, 8))
        return Apply(
            lambda self, x: types.SimpleNamespace(loss=self.blocks(self.linear(x).repeat(1, 16)).sum()), blocks=blocks
        )

    peak, jitted = measured(make, {"x": rows()}, Fit(PLENTY, optimizer=optimizer), optimizer=optimizer)
    assert peak <= explain(jitted).peak_bytes <= 1.03 * peak


def test_rematerialize_fixes_choices():
    inputs, fixed = inputs_for("llama"), Rematerialize("*.0.mlp", keep=torch.ops.aten.mm)
    for budget in (PLENTY, smallest_budget(build("llama"), inputs, fixed)):
        eager, jitted = pair(build("llama"), fixed, Fit(budget))
        assert_same_step(eager, jitted, backward_on(inputs))
        names = {op.sym.name for op in recomputed(jitted) if ".0.mlp" in origin_of(op).module}
        assert "aten_silu" in names
        assert "aten_mm" not in names


def test_held_outputs_are_reported():
    jitted = jit(build("llama", use_cache=False))
    result = jitted(**inputs_for("llama"))
    assert explain(jitted).held_output_bytes == result.logits.nbytes
    assert re.search(r"Peak: .*\nAt its peak, in the .*weights", str(explain(jitted)))


@pytest.mark.parametrize("name", ["llama", pytest.param("gpt2", marks=pytest.mark.sweep)])
@on_ranks(2, timeout=250)
def test_two_ranks_with_different_lengths_and_padding(name):
    def batch_for(step, rank):
        inputs = inputs_for(name, 2 * step + rank, length=[12, 60][rank])
        mask = torch.ones_like(inputs["input_ids"])
        mask[0, -1] = rank
        return inputs | {"attention_mask": mask}

    inputs, adamw = batch_for(0, dist.get_rank()), torch.optim.AdamW
    budget = smallest_budget(build(name), inputs, FSDP(), optimizer=adamw)
    peak, jitted = measured(lambda: build(name), inputs, FSDP(), Fit(budget, optimizer=adamw))
    assert peak <= explain(jitted).peak_bytes <= min(budget, 1.03 * peak)
    assert_ranks_train_alike(build(name), batch_for, FSDP(), Fit(budget, optimizer=adamw))


@on_ranks(2)
def test_spare_bytes_keep_weights_gathered():
    x = rows(width=64)
    smallest, gathers = (
        smallest_budget(mlp(8, 64), x, FSDP(), optimizer=functools.partial(torch.optim.SGD, momentum=0.9)),
        [],
    )
    for budget in (smallest, 1.6 * smallest, PLENTY):
        jitted = assert_ranks_train_alike(mlp(8, 64), functools.partial(rows, width=64), FSDP(), Fit(budget))
        gathers.append(op_names(thunder.last_backward_traces(jitted)[-1]).count("all_gather"))
    assert gathers[0] > gathers[1] > gathers[2] == 0


@on_ranks(2)
def test_a_batch_that_is_too_large_on_one_rank_stops_both():
    jitted = jit(mlp(), FSDP(), Fit("100kB"))
    with pytest.raises(TracefitError, match="No plan fits"):
        jitted(torch.ones(1 + 5000 * dist.get_rank(), 8))
    assert_same(jitted(rows(width=8)), mlp()(rows(width=8)))


def test_budgets_as_people_type_them():
    texts = {"20GiB": 20 * 2**30, " 20 gb ": 20 * 10**9, "1.5G": 15 * 10**8, ".5Mi": 2**19, "1e3": 1000, "7 bytes": 7}
    assert {text: parse_bytes(text) for text in texts} == texts
    assert parse_bytes(2e9) == 2 * 10**9
    for bad in ("", "GB", "-1GB", "1,5GB", "20 GiB RAM", "80%", 0, 0.9, True, float("inf"), float("nan")):
        with pytest.raises(TracefitError, match="A budget is"):
            Fit(bad)


def test_the_source_of_a_program_goes_with_it():
    def sources():
        gc.collect()
        return {name for name in linecache.cache if name.startswith(("thunder.forward", "thunder.backward"))}

    before, jitted = sources(), jit(mlp(), Fit(PLENTY))
    jitted(rows(width=8)).sum().backward()
    assert len(sources() - before) == 2
    del jitted
    assert not sources() - before


@pytest.mark.sweep
@pytest.mark.filterwarnings("error")
def test_an_optimizer_that_is_not_named_counts_from_its_first_step_on():
    make, inputs = functools.partial(build, "llama", use_cache=False), inputs_for("llama")
    budget = measured(make, inputs, Fit(PLENTY), optimizer=torch.optim.SGD)[0]
    assert measured(make, inputs, Fit(PLENTY))[0] > 1.05 * budget
    peak, jitted = measured(make, inputs, Fit(budget))
    assert peak <= budget and thunder.cache_misses(jitted) == 1


def test_a_step_that_no_plan_can_shrink_is_named():
    jitted = jit(model := mlp(8, 64), Fit(3 * sum(each.nbytes for each in mlp(8, 64).parameters())))
    jitted(rows(width=64)).sum().backward()
    with pytest.warns(UserWarning, match=r"The step of AdamW exceeds Fit's budget.*tracefit\.attach"):
        (optimizer := torch.optim.AdamW(model.parameters())).step()
    with pytest.warns(UserWarning, match=r"exceeds Fit's budget.*the optimizer's state"):
        optimizer.zero_grad(), jitted(rows(width=64))


def test_a_hook_on_a_weights_node_gets_each_gradient_as_they_accumulate():
    def run(model):
        node = torch.autograd.graph.get_gradient_edge(model[0][0].weight).node
        with node.register_prehook(lambda gradients: (gradients[0] * 2,)):
            for step in range(2):
                model(rows(step, width=8)).sum().backward()

    assert_same_step(*pair(mlp(), Fit(PLENTY)), run)
