import copy
import weakref

import peft
import pytest
import thunder
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor

from benchmarks.meter import Peak, live_bytes
from benchmarks.workloads import WIDE
from tests.models import Apply, batch, build, mlp, odd_shapes
from tests.parity import (
    assert_ranks_train_alike,
    assert_same,
    assert_trains_alike,
    backward_on,
    gradients,
    jit,
    op_names,
    pair,
    rows,
    whole,
)
from tests.ranks import on_ranks
from tests.transforms.traffic import collectives_in, input_bytes, last_traces, most_gathered_bytes, moved_weights
from tracefit import FSDP, Rematerialize, TracefitError, full_state_dict
from tracefit.executors import collectives
from tracefit.ir import Payload, tag_of


def check_odd_shapes():
    jitted = assert_ranks_train_alike(odd_shapes(), rows)
    backward_on(rows())(jitted)
    assert jitted.unused.weight.grad is None
    for parameter in jitted.parameters():
        assert isinstance(parameter, DTensor)
        assert parameter.grad is None or parameter.grad.to_local().shape == parameter.to_local().shape


@on_ranks(2)
def test_odd_shapes_on_two_ranks():
    check_odd_shapes()


@on_ranks(3)
def test_odd_shapes_on_three_ranks():
    check_odd_shapes()


@on_ranks(3)
def test_the_collectives_for_nccl_pad_and_trim():
    collectives.has_native_collectives = lambda tensor, group: True
    check_odd_shapes()


@on_ranks(1)
def test_a_process_group_of_one():
    check_odd_shapes()


def test_without_a_launcher_the_model_is_one_rank():
    assert_trains_alike(*pair(odd_shapes(), FSDP()), [rows(0), rows(1)])
    assert not dist.is_initialized()


@on_ranks(2, start_group=False)
def test_a_launched_job_starts_its_own_process_group():
    jitted = jit(mlp(), FSDP())
    assert jitted.get_parameter("0.0.weight").to_local().shape == (8, 8)


@on_ranks(4)
def test_a_mesh_of_some_ranks():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("job", "shard"))
    job = mesh["job"].get_local_rank()
    eager, jitted = pair(mlp(), FSDP(DeviceMesh.from_group(mesh["shard"].get_group(), "cpu")))
    backward_on(rows(job, mesh["shard"].get_local_rank(), width=8))(jitted)
    (sum(eager(rows(job, rank, width=8)).square().mean() for rank in range(2)) / 2).backward()
    assert_same(gradients(jitted), gradients(eager))
    with pytest.raises(TracefitError, match="3 dimensions"):
        FSDP(init_device_mesh("cpu", (1, 2, 2)))


@on_ranks(2)
def test_a_tied_weight_is_one_shard_and_one_gather():
    model = odd_shapes()
    names = [name for name, _ in model.named_parameters()]
    jitted = jit(model, FSDP())
    jitted(rows())
    assert model.twin.weight is model.linear.weight
    assert [name for name, _ in jitted.named_parameters()] == names
    gathered = moved_weights(thunder.last_traces(jitted)[-1], "all_gather")
    assert len([name for name in gathered if "weight" in name and ("linear" in name or "twin" in name)]) == 1
    state = full_state_dict(jitted)
    assert list(state) == list(odd_shapes().state_dict())
    assert state["twin.weight"] is state["linear.weight"]


@on_ranks(2)
def test_originals_are_freed_one_at_a_time():
    model = mlp(blocks=8, width=64)
    originals = [weakref.ref(each.untyped_storage()) for each in model.parameters()]
    largest = max(each.nbytes for each in model.parameters())
    with Peak() as peak:
        jit(model, FSDP())
    assert all(original() is None for original in originals)
    assert peak.bytes - peak.start <= 2 * largest
    assert all(each.to_local().untyped_storage().nbytes() == each.nbytes // 2 for each in model.parameters())


@on_ranks(2)
def test_half_of_wide_is_left_on_a_rank():
    before = live_bytes()
    model = WIDE.model()
    weights = sum(each.nbytes for each in model.parameters())
    jitted = jit(model, FSDP())
    assert 0.5 * weights <= live_bytes() - before <= 0.52 * weights
    WIDE.step(jitted)
    jitted.zero_grad()
    assert live_bytes() - before <= 0.52 * weights


@on_ranks(2)
def test_all_take_the_first_ranks_weights_and_buffers():
    def made_by(rank):
        torch.manual_seed(rank)
        model = Apply(lambda self, x: self.linear(x) * self.scale + self.kept + self.computed)
        model.scale = nn.Parameter(torch.randn(()))
        model.register_buffer("kept", torch.randn(4))
        model.register_buffer("computed", torch.randn(4), persistent=False)
        return model

    assert_same(jit(made_by(dist.get_rank()), FSDP())(rows()), made_by(0)(rows()))


@on_ranks(2)
def test_lora_reduces_only_the_adapters():
    def adapted(layers):
        config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False, lora_dropout=0.1)
        return peft.get_peft_model(build("llama", num_hidden_layers=layers), config)

    most_gathered = []
    for layers in (2, 3):
        jitted = assert_ranks_train_alike(adapted(layers), lambda step, rank: batch("llama", 2 * step + rank))
        backward_on(batch("llama"))(jitted)
        assert all((each.grad is not None) == each.requires_grad for each in jitted.parameters())
        forward, backward = last_traces(jitted)
        trainable = sum(each.nbytes for each in jitted.parameters() if each.requires_grad)
        assert input_bytes(backward, "reduce_scatter") == trainable
        assert "all_reduce" not in op_names(backward)
        first_bucket = tag_of(collectives_in(forward, "all_gather")[1], Payload).weights
        assert {"lora" in name for name in first_bucket} == {True, False}
        most_gathered.append(max(most_gathered_bytes(forward), most_gathered_bytes(backward)))
    assert most_gathered[0] == most_gathered[1] > 0


@pytest.mark.parametrize("reshard", [True, False])
@on_ranks(2)
def test_weights_are_gathered_again_only_if_resharded(reshard):
    transforms = FSDP(reshard_after_forward=reshard), Rematerialize()
    jitted = assert_ranks_train_alike(mlp(), lambda step, rank: rows(step, rank, width=8), *transforms)
    forward, backward = last_traces(jitted)
    assert len(moved_weights(forward, "all_gather")) == len(moved_weights(backward, "reduce_scatter")) == 8
    assert ("all_gather" in op_names(backward)) == reshard


@on_ranks(2)
def test_no_whole_weight_is_saved_for_backward():
    jitted = jit(mlp(blocks=4, width=128), FSDP())
    x = rows(width=128)
    backward_on(x)(jitted)
    with Peak() as peak:
        result = jitted(x)
        assert peak.now - peak.start < 128 * 256 * 4
    del result


@on_ranks(2)
def test_ranks_with_different_lengths():
    lengths = [(9, 12), (9, 7), (1, 20), (14, 14)]

    def batch_for(step, rank):
        inputs = batch("llama", 2 * step + rank, length=lengths[step][rank] + 1)
        mask = torch.ones_like(inputs["input_ids"])
        mask[0, 0] = step != rank  # Only one of the ranks has padding.
        return inputs | {"attention_mask": mask}

    assert_ranks_train_alike(build("llama"), batch_for, FSDP(), Rematerialize(), steps=4)


@pytest.mark.parametrize("norm", [2.0, float("inf")])
@on_ranks(3)
def test_clipping_sees_the_whole_model(norm):
    eager, jitted = pair(odd_shapes(), FSDP())
    backward_on(rows(0, dist.get_rank()))(jitted)
    (sum(eager(rows(0, rank)).square().mean() for rank in range(3)) / 3).backward()
    expected, actual = (
        nn.utils.clip_grad_norm_([each for each in model.parameters() if each.numel()], 0.01, norm)
        for model in (eager, jitted)
    )
    assert expected > 0.01
    assert_same(whole(actual), expected)
    assert_same(gradients(jitted), gradients(eager))


@on_ranks(2)
def test_accumulation_with_a_branch_in_the_last_micro_batch():
    model = Apply(lambda self, x, last: self.extra(self.linear(x)) if last else self.linear(x), extra=nn.Linear(4, 4))
    eager, jitted = pair(model, FSDP())
    for _ in range(2):
        eager.zero_grad()
        jitted.zero_grad()
        for index in range(3):
            jitted(rows(index, dist.get_rank()), index == 2).square().mean().backward()
            (sum(eager(rows(index, rank), index == 2).square().mean() for rank in range(2)) / 2).backward()
            assert_same(gradients(jitted), gradients(eager))


@on_ranks(2)
def test_autocast_and_inference():
    eager, jitted = pair(build("llama").eval(), FSDP(), Rematerialize())
    inputs = batch("llama")
    for model in (eager, jitted):
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(**inputs).loss
        loss.backward()
    assert_same(gradients(jitted), gradients(eager))
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_same(jitted(**inputs).logits, eager(**inputs).logits)


@on_ranks(2)
def test_recurrent_layers_that_list_their_weights():
    torch.manual_seed(0)
    model = Apply(lambda self, x: self.gru(self.lstm(self.linear(x))[0])[0], lstm=nn.LSTM(4, 6, 2), gru=nn.GRU(6, 3))
    assert_ranks_train_alike(model, rows)


@on_ranks(2)
def test_state_dict_round_trip():
    jitted = jit(mlp(), FSDP())
    saved, expected = copy.deepcopy(jitted.state_dict()), jitted(rows(width=8))
    with torch.no_grad():
        for parameter in jitted.parameters():
            parameter.mul_(2)
    assert not torch.equal(jitted(rows(width=8)), expected)
    jitted.load_state_dict(saved)
    assert torch.equal(jitted(rows(width=8)), expected)


@on_ranks(2)
def test_an_optimizer_from_before_sharding_is_refused():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    backward_on(rows(width=8))(jit(model, FSDP()))
    with pytest.raises(TracefitError, match="Make the optimizer after"):
        optimizer.step()


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
@on_ranks(2)
def test_a_step_between_forward_and_backward_is_refused(options):
    jitted = jit(mlp(), FSDP())
    optimizer = torch.optim.AdamW(jitted.parameters(), **options)
    backward_on(rows(width=8))(jitted)
    result = jitted(rows(width=8))
    optimizer.step()
    with pytest.raises(TracefitError, match="modified between the forward pass and its backward"):
        result.sum().backward()


@on_ranks(2)
def test_a_gradient_for_a_replaced_parameter_is_refused():
    model = Apply(lambda self, x: self.linear(x) @ self.transposed)
    model.transposed = model.linear.weight.T
    with pytest.raises(TracefitError, match=r"linear\.weight that thunder\.jit has replaced"):
        backward_on(rows())(jit(model, FSDP()))


@on_ranks(2)
def test_hooks_from_before_sharding_run_until_they_are_removed():
    model, seen = mlp(), []
    handle = model[0][0].weight.register_hook(seen.append)
    jitted = jit(model, FSDP())
    for _ in range(2):
        backward_on(rows(width=8))(jitted)
        handle.remove()
    assert len(seen) == 1
