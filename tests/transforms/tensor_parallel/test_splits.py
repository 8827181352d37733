"""What is split, how, and at what cost."""

import itertools

import peft
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Replicate, Shard

from tests.models import VOCABULARY, Apply, batch, build, mlp
from tests.parity import (
    assert_same,
    assert_same_step,
    assert_trains_alike,
    backward_on,
    held_share,
    mostly_in_the_sweep,
    op_names,
    pair,
    rows,
    split_pair,
)
from tests.planner.test_fit import measured, smallest_budget
from tests.ranks import on_ranks
from tests.transforms.traffic import exchanges, last_traces
from tracefit import ChunkedLoss, Fit, Offload, Rematerialize, TensorParallel, explain

WHOLE, ROWS, COLUMNS = (Replicate(),), (Shard(0),), (Shard(1),)


def trained(name, *transforms, lengths=(10,), plan=None, **changes):
    eager, jitted = pair(build(name, **changes), TensorParallel(plan=plan), *transforms)
    assert_trains_alike(eager, jitted, [batch(name, seed, length) for seed, length in enumerate(lengths)])
    return jitted


@on_ranks(2)
def test_a_llama_block_has_two_all_reduces_in_each_direction():
    for layers in (1, 2):
        jitted = trained("llama", Rematerialize(), num_hidden_layers=layers, lengths=(10, 13, 7)[: 5 - 2 * layers])
        # Beside the blocks: the lookup, the logits, and the gradient of the head's input.
        assert [*map(exchanges, last_traces(jitted))] == [(2 * layers + 1, 1), (2 * layers + 1, 0)]
    attention = jitted.model.layers[0].self_attn
    assert [each.placements for each in (*attention.q_proj.parameters(), *attention.o_proj.parameters())] == [
        *(ROWS, ROWS, COLUMNS, WHOLE)
    ]
    assert "model.layers.1.self_attn.o_proj.weight: split along dimension 1, as a row" in str(explain(jitted))


@pytest.mark.parametrize("attention", ["sdpa", "eager", "dropout"])
@pytest.mark.parametrize(("heads", "shared"), mostly_in_the_sweep([(4, 1), (3, 3), (6, 3)], (6, 3)))
@on_ranks(2)
def test_a_head_is_never_cut(heads, shared, attention):
    sizes = {"num_attention_heads": heads, "num_key_value_heads": shared, "hidden_size": 8 * heads}
    options = {
        "attention_dropout": 0.1 * (attention == "dropout"),
        "attn_implementation": attention.replace("dropout", "sdpa"),
    }
    jitted = trained("llama", num_hidden_layers=1, **sizes, **options)
    layer = jitted.model.layers[0].self_attn
    assert (layer.q_proj.weight.placements, layer.k_proj.weight.placements) == (ROWS, WHOLE if shared == 1 else ROWS)
    assert exchanges(last_traces(jitted)[0]) == (3, 1 if shared == 1 else 5)
    assert ("k_proj.weight: whole, because it has 1 head for 2 ranks" in str(explain(jitted))) == (shared == 1)


@pytest.mark.sweep
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@on_ranks(3)
def test_fewer_key_heads_than_ranks(attention):
    sizes = {"num_attention_heads": 6, "hidden_size": 48, "num_hidden_layers": 1, "attention_dropout": 0.0}
    jitted = trained("llama", lengths=(10, 7), attn_implementation=attention, **sizes)
    assert exchanges(last_traces(jitted)[0]) == (3, 1)


@pytest.mark.parametrize(
    ("name", "moves"),
    mostly_in_the_sweep([("gpt2", 1), ("gpt_neox", 0), ("bloom", 0), ("phi3", 2), ("mixtral", 1)], ("gpt2", 1)),
)
@on_ranks(2)
def test_fused_projections_at_symbolic_sizes(name, moves):
    jitted = trained(name, num_hidden_layers=1, lengths=(10, 13))
    assert [*map(exchanges, last_traces(jitted))] == [(3, moves + 1), (3, moves)]


@on_ranks(2)
def test_a_weight_that_is_stored_input_first():
    block = trained("gpt2", num_hidden_layers=1).transformer.h[0].mlp
    assert (block.c_fc.weight.placements, block.c_proj.weight.placements) == (COLUMNS, ROWS)


@on_ranks(2)
def test_torchs_own_transformer():
    inputs = torch.randn(2, 5, 16, generator=torch.manual_seed(0))
    torch.manual_seed(0)
    eager, jitted = split_pair(Apply(lambda self, x: self.net(x, x.sin()), net=nn.Transformer(16, 4, 1, 1, 32)), inputs)
    assert_trains_alike(eager, jitted, [inputs])
    assert jitted.net.encoder.layers[0].self_attn.in_proj_weight.placements == ROWS


@on_ranks(2)
def test_a_projection_into_a_normalised_stream_misleads_nothing():
    jitted = trained("opt", do_layer_norm_before=False, num_hidden_layers=1)
    assert jitted.model.decoder.layers[0].self_attn.q_proj.weight.placements == ROWS
    assert "project_in.weight: whole, because native_layer_norm in" in str(explain(jitted))


@on_ranks(2)
def test_lora_adds_no_large_collective():
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    eager, jitted = pair(peft.get_peft_model(build("llama", num_hidden_layers=1), config), TensorParallel())
    assert_trains_alike(eager, jitted, [batch("llama")])
    assert held_share(jitted) < 0.6
    assert exchanges(last_traces(jitted)[0]) == (5, 1)


@on_ranks(2)
def test_a_plan_overrides():
    plan = {
        "*.mlp": "replicate",
        "*.0.mlp.down_proj": "column",
        "*.0.mlp.up_proj.weight": "row",
        "*.embed_tokens": "column",
    }
    jitted = trained("llama", plan=plan | {"*.1.*.v_proj": "replicate"})
    first, second = (layer.mlp for layer in jitted.model.layers)
    assert [each.placements for each in first.parameters()] == [WHOLE, COLUMNS, ROWS]
    assert {each.placements for each in second.parameters()} == {WHOLE}
    assert jitted.model.embed_tokens.weight.placements == COLUMNS


@on_ranks(2)
def test_an_op_without_a_rule_runs_whole():
    def make():
        torch.manual_seed(0)
        return Apply(lambda self, x: self.out(self.linear(x).sort().values), out=nn.Linear(4, 4))

    eager, jitted = split_pair(make(), rows(), plan={"linear": "column", "out": "row"})
    assert_trains_alike(eager, jitted, [rows(0), rows(1)])
    assert exchanges(last_traces(jitted)[0]) == (1, 1)


@on_ranks(2)
def test_dropout_draws_as_eager_does_on_the_first_rank():
    for dropout in (nn.functional.dropout, lambda x, chance: torch.native_dropout(x, chance, True)[0]):
        torch.manual_seed(0)
        net = mlp(1, 4)[0]
        model = Apply(lambda self, x, drop=dropout: drop(self.net[2](drop(self.net[0](x), 0.5)), 0.5), net=net)
        eager, jitted = split_pair(model, rows())
        torch.manual_seed(0)
        expected = eager(rows())
        torch.manual_seed(dist.get_rank())
        assert_same(jitted(rows()), expected)
        assert exchanges(last_traces(jitted)[0]) == (1, 0)
        assert_trains_alike(eager, jitted, [rows()])


@on_ranks(2)
def test_backward_from_the_logits_and_from_the_cache():
    def run(model):
        result = model(batch("llama")["input_ids"], use_cache=True)
        keys = result.past_key_values.layers[0].keys
        (result.logits.sin().mean() + (keys.full_tensor() if hasattr(keys, "placements") else keys).sum()).backward()

    assert_same_step(*pair(build("llama", num_hidden_layers=1), TensorParallel()), run)


@pytest.mark.sweep
@on_ranks(3)
def test_experts_whose_parts_the_grouped_kernel_would_refuse():
    eager = build("mixtral", num_hidden_layers=1, intermediate_size=40, initializer_range=0.2).bfloat16().eval()
    eager, jitted = pair(eager, TensorParallel(plan={"*.self_attn": "replicate", "*.gate": "replicate"}))
    assert all(x.placements[0].is_shard() for name, x in jitted.named_parameters() if "experts" in name)
    for length in (5, 7):
        assert_same_step(eager, jitted, backward_on(batch("mixtral", length=length)), share=0.05)


@on_ranks(2)
def test_autocast():
    def run(model):
        with torch.autocast("cpu"):
            loss = model(**batch("llama")).loss
        loss.backward()

    eager, jitted = pair(build("llama", num_hidden_layers=1, attention_bias=False), TensorParallel())
    assert_same_step(eager, jitted, run, share=0.03)
    assert [*map(exchanges, last_traces(jitted))] == [(3, 1), (3, 0)]


@pytest.mark.parametrize("name", mostly_in_the_sweep(["llama", "gemma2", "bert"], "llama"))
@on_ranks(3)
def test_the_chunked_loss_never_gathers_the_logits(name):
    jitted = trained(name, ChunkedLoss(), num_hidden_layers=1, lengths=(10, 13))
    for trace in last_traces(jitted):
        shapes = (x.shape for op in trace.bound_symbols for x in op.flat_proxy_outs if hasattr(x, "shape"))
        assert not any(VOCABULARY in each and len(each) > 1 for each in shapes)
    assert "vocabulary_parallel_loss" in op_names(last_traces(jitted)[0])


@on_ranks(2)
def test_each_option_of_the_loss():
    labels = torch.tensor([0, 6, 3, 2, 5, 3] * 7)
    cases = itertools.product(["mean", "none"], [(None, 0.0, -100), (torch.linspace(1, 2, 7), 0.2, 3)])
    for reduction, (weights, smoothing, ignored) in cases:
        loss = nn.CrossEntropyLoss(weights, ignore_index=ignored, reduction=reduction, label_smoothing=smoothing)
        torch.manual_seed(0)
        members = {"head": nn.Linear(4, 7), "loss": loss, "scale": nn.Parameter(torch.tensor(2.0))}
        model = Apply(lambda self, x: self.loss(self.head(x) * self.scale, labels), **members)
        eager, jitted = split_pair(model, x := torch.randn(42, 4), ChunkedLoss())
        assert_trains_alike(eager, jitted, [x])
        assert jitted.head.weight.placements == ROWS


@on_ranks(2)
def test_an_index_or_a_label_past_the_vocabulary_raises():
    jitted, good = trained("llama", ChunkedLoss(), num_hidden_layers=1), batch("llama")
    for key in good:
        with pytest.raises((IndexError, RuntimeError), match="out of"):
            jitted(**good | {key: torch.full_like(good[key], VOCABULARY)})
    assert jitted(**good).loss.isfinite()


@on_ranks(2)
def test_fit_keeps_its_budget_and_its_prediction():
    def make():
        return build("gpt2", use_cache=False)

    inputs, transforms = batch("gpt2", length=60, size=8), (TensorParallel(), ChunkedLoss())
    budget = smallest_budget(make(), inputs, *transforms, optimizer=torch.optim.AdamW)
    peak, jitted = measured(make, inputs, *transforms, Fit(budget, optimizer=torch.optim.AdamW))
    assert 0.9 * explain(jitted).peak_bytes < peak <= budget
    eager = make()
    eager.load_state_dict({name: each.full_tensor() for name, each in jitted.state_dict().items()})
    assert_same_step(eager, jitted, backward_on(inputs))


@on_ranks(2)
def test_the_result_of_a_collective_is_awaited_before_it_is_offloaded(tmp_path):
    x = torch.randn(4096, 8, generator=torch.manual_seed(0))
    eager, jitted = split_pair(mlp(3), x, Offload(to=tmp_path, parameters=True))
    assert_trains_alike(eager, jitted, [x])
    ops = last_traces(jitted)[0].bound_symbols
    sums = {op.output.name for op in ops if op.sym.name == "all_reduce_sum"}
    awaited = {op.output.name for op in ops if op.sym.name == "wait" and op.args[0].name in sums}
    assert any(op.sym.name == "offload" and op.args[0].name in awaited for op in ops)


def test_one_process_runs_unsplit():
    eager, jitted = pair(build("llama"), TensorParallel())
    assert_trains_alike(eager, jitted, [batch("llama")])
    assert "whole, because there is one rank" in str(explain(jitted))
