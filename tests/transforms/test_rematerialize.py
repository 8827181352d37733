import pytest
import thunder
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from transformers.models.llama.modeling_llama import LlamaMLP

from benchmarks.meter import Peak
from benchmarks.workloads import LONG, checkpointed
from tests.models import Apply, batch, block, build, mlp
from tests.parity import assert_same_step, assert_trains_alike, backward_on, jit, pair, rows
from tracefit import Rematerialize, TracefitError
from tracefit.ir import Tag, origin_of

aten = torch.ops.aten


def recomputed(jitted):
    return [op for op in thunder.last_backward_traces(jitted)[-1].bound_symbols if Tag.RECOMPUTED in op.tags]


DRAWS = {
    "dropout": F.dropout,
    "in-place dropout": lambda x: F.dropout(x, inplace=True),
    "transposed dropout": lambda x: F.dropout(x.T).T,
    "alpha dropout": lambda x: F.alpha_dropout(x, training=True),
    "channel dropout": F.dropout1d,
    "attention": lambda x: F.scaled_dot_product_attention(*[x[None, None]] * 3, dropout_p=0.5)[0, 0],
    "rrelu": lambda x: F.rrelu(x, training=True),
    "gumbel": lambda x: F.gumbel_softmax(x, hard=True),
    "rand": lambda x: x * torch.rand(x.shape) * torch.rand_like(x),
    "randn": lambda x: x * torch.randn(x.shape) * torch.randn_like(x),
    "randint": lambda x: x * torch.randint(5, x.shape),
    "randperm": lambda x: x[torch.randperm(len(x))],
    "bernoulli": lambda x: x * torch.bernoulli(x.sigmoid()),
    "multinomial": lambda x: x.gather(1, x.softmax(1).multinomial(2)),
    "poisson": lambda x: x * torch.poisson(x.detach().exp()),
    "in place on a view": lambda x: x * torch.zeros(3, 8)[:, ::2].uniform_(),
    "rsample": lambda x: torch.distributions.Gamma(x.exp(), 1.0).rsample(),
    "unused": lambda x: (torch.rand(5), F.dropout(x))[1],
    "reseeded": lambda x: (torch.manual_seed(3), F.dropout(x))[1],
}


@pytest.mark.parametrize("name", DRAWS)
def test_draws_repeat(name):
    eager, jitted = pair(block(lambda self, x: DRAWS[name](self.linear(x)).sin() + 1))
    assert_trains_alike(eager, jitted, [rows(0), rows(1)])
    assert any(op.sym.name.startswith("replay_") for op in recomputed(jitted))


def test_draws_from_the_models_own_generator_repeat():
    def run(model):
        return backward_on(rows())(model), model.blocks[0].generator.get_state()

    def forward(self, x):
        return self.linear(x) * torch.rand(x.shape, generator=self.generator)

    eager, jitted = pair(block(forward, generator=torch.Generator()))
    for _ in range(2):
        assert_same_step(eager, jitted, run)


def test_batch_norm_advances_once():
    eager, jitted = pair(block(lambda self, x: self.norm(self.linear(x)).sin(), norm=nn.BatchNorm1d(4)))
    assert_trains_alike(eager, jitted, [rows(0), rows(1)])
    assert jitted.blocks[0].norm.num_batches_tracked == 2
    assert any("batch_norm" in op.sym.name for op in recomputed(jitted))


@pytest.mark.parametrize("has_history", [False, True])
def test_in_place_ops_on_inputs_and_views(has_history):
    def forward(self, x):
        x.mul_(2)
        x[:, 1:3] += 1
        hidden = self.linear(x)
        hidden.T[0].neg_()
        hidden.view(-1)[::5] *= 3
        return hidden.sin()

    def run(model):
        source = rows().requires_grad_(has_history)
        base = torch.cat([source, source])
        (model(base[1:4]).sum() + base.square().sum()).backward()
        return base, source.grad

    eager, jitted = pair(block(forward))
    for _ in range(2):
        assert_same_step(eager, jitted, run)


def test_keywords_containers_and_autocast():
    def forward(self, parts, *, extra):
        return {"sum": [self.linear(parts[0] * parts[1]["inner"]).softmax(-1) * extra]}

    def run(model):
        a, b, c = (rows(step).requires_grad_() for step in range(3))
        with torch.autocast("cpu", torch.bfloat16):
            result = model([a, {"inner": b}], extra=c)["sum"][0]
        result.square().sum().backward()
        return result, a.grad, b.grad, c.grad

    assert_same_step(*pair(block(forward)), run)


def test_a_module_used_twice():
    inner = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 4))
    model = Apply(lambda self, x: self.inner(self.inner(self.linear(x))), inner=inner)
    assert_trains_alike(*pair(model, Rematerialize("inner")), [rows(0), rows(1)])


STEPS = [
    lambda self, a, b: self.linear(a),
    lambda self, a, b: self.norm(a),
    lambda self, a, b: a * b,
    lambda self, a, b: F.dropout(a, 0.3),
    lambda self, a, b: a.T.contiguous().T.tanh(),
    lambda self, a, b: a.clone().add_(b).relu_(),
    lambda self, a, b: torch.cat([a.chunk(2, 1)[1], b[:, :2]], 1),
    lambda self, a, b: a.detach() + b.sort(0).values,
    lambda self, a, b: a.reshape(-1).view(a.shape),
]
PROGRAMS = st.lists(st.tuples(st.sampled_from(STEPS), st.integers(1, 4), st.integers(1, 4)), min_size=1, max_size=6)


def run_program(self, x):
    values = [x]
    for step, *operands in self.program:
        values.append(step(self, *(values[-min(back, len(values))] for back in operands)))
    return values[-1] + values[len(values) // 2]


@given(
    st.lists(PROGRAMS, min_size=1, max_size=3),
    st.sampled_from([None, "1", "*.linear", [nn.BatchNorm1d, "0"]]),
    st.sets(st.sampled_from([aten.addmm, aten.bernoulli_, aten.mul, aten._native_batch_norm_legit_functional])),
)
def test_random_programs_match_eager(programs, modules, keep):
    torch.manual_seed(0)
    blocks = (Apply(run_program, program=program, norm=nn.BatchNorm1d(4)) for program in programs)
    model = nn.Sequential(nn.Linear(4, 4), *blocks)
    assert_same_step(*pair(model, Rematerialize(modules, keep=keep)), backward_on(rows()))


def activations_at_peak(model, x):
    backward_on(x)(model)  # From here on the gradients are part of the start.
    with Peak() as peak:
        backward_on(x)(model)
    return peak.bytes - peak.start


def test_each_block_adds_its_input_to_the_peak():
    x = torch.randn(4096, 8)
    four, eight = (activations_at_peak(jit(mlp(blocks)), x) for blocks in (4, 8))
    assert eight - four == pytest.approx(4 * x.nbytes, rel=0.02)


@pytest.mark.sweep
def test_long_peaks_as_low_as_checkpointing():
    def peak_of(model):
        with Peak() as peak:
            LONG.step(model)
        return peak.bytes - peak.start

    assert peak_of(jit(LONG.model())) <= peak_of(checkpointed(LONG.model()))


@pytest.mark.parametrize(
    "modules", [LlamaMLP, "*.mlp", ["*.0.mlp", "*.1.mlp"], lambda module: hasattr(module, "gate_proj")]
)
def test_only_the_selected_modules_are_recomputed(modules):
    jitted = jit(build("llama"), Rematerialize(modules))
    jitted(**batch("llama"))
    blocks = {origin_of(op).module.split(".mlp")[0] for op in recomputed(jitted)}
    assert blocks == {"model.layers.0", "model.layers.1"}
    assert all(".mlp" in origin_of(op).module for op in recomputed(jitted))


def test_recomputed_ops_stand_just_before_their_use():
    jitted = jit(mlp(3))
    jitted(rows(width=8))
    blocks = [origin_of(op).module[:1] for op in thunder.last_backward_traces(jitted)[-1].bound_symbols]
    assert list(filter(None, blocks)) == sorted(filter(None, blocks), reverse=True)


@pytest.mark.parametrize("keep", [aten.addmm, aten.addmm.default, [aten.addmm, aten.mm]])
def test_kept_ops_are_not_recomputed(keep):
    eager, jitted = pair(mlp(), Rematerialize(keep=keep))
    assert_trains_alike(eager, jitted, [rows(width=8)])
    names = {op.sym.name for op in recomputed(jitted)}
    assert "aten_gelu" in names
    assert "aten_addmm" not in names


def test_a_selection_that_matches_nothing():
    for modules, advice in [("mlp", r"model\.layers\.0\.mlp"), (nn.Conv2d, "LlamaMLP"), ([nn.Linear, "x"], "'x'")]:
        with pytest.raises(TracefitError, match=advice):
            jit(build("llama"), Rematerialize(modules))
    with pytest.raises(TracefitError, match="no ModuleList or Sequential"):
        jit(nn.Linear(4, 4))


def test_a_module_that_is_called_through_another_method():
    class Cell(nn.Linear):
        def advance(self, x):
            return (x @ self.weight).tanh().sin()

    jitted = jit(Apply(lambda self, x: self.cell.advance(x), cell=Cell(4, 4)), Rematerialize(Cell))
    jitted(rows())
    assert "aten_tanh" in {op.sym.name for op in recomputed(jitted)}
