"""`Materialize()` without a checkpoint gives what ordinary construction gives."""

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from benchmarks.meter import Peak
from tests.materialize.loading import assert_equal, loaded, on_meta
from tests.models import build, construct, mlp
from tests.parity import jit
from tests.ranks import on_ranks
from tracefit import FSDP, Materialize, TracefitError, full_state_dict, meta_init


class Handmade(nn.Module):
    """It has no `reset_parameters`."""

    def __init__(self):
        super().__init__()
        self.root = nn.Parameter(torch.randn(5, 3) * 0.1)
        self.scalar = nn.Parameter(torch.tensor(0.3))
        self.attention = nn.MultiheadAttention(4, 2, add_bias_kv=True)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8), 2, enable_nested_tensor=False)
        self.embedding = nn.Embedding(7, 4, padding_idx=2)
        self.head = nn.Linear(4, 7)
        self.head.weight = self.embedding.weight
        self.lstm = nn.LSTM(4, 3)
        self.normed = nn.utils.parametrizations.spectral_norm(nn.Conv1d(2, 3, 2))
        self.norm = nn.BatchNorm1d(3)
        self.rates = [each.item() for each in torch.rand(2)]
        self.own_stream = nn.Parameter(torch.randn(6, generator=torch.Generator().manual_seed(9)))
        self.register_buffer("table", torch.randperm(9)[:4])
        nn.init.trunc_normal_(self.attention.in_proj_weight, std=0.02, a=-0.03, b=0.03)
        nn.init.orthogonal_(self.lstm.weight_hh_l0)
        self.head.bias.data = self.head.bias.data.flip(0) + self.root.sum()


def handmade(seed=0):
    torch.manual_seed(seed)
    return Handmade()


@pytest.mark.parametrize("count", [1, 2, 4])
def test_any_number_of_ranks_gives_the_constructors_values(count):
    on_ranks(count)(check_the_constructors_values)()


def check_the_constructors_values():
    expected = handmade()
    state_afterwards = torch.get_rng_state()
    jitted = loaded(handmade, None, FSDP())
    assert_equal(torch.get_rng_state(), state_afterwards)
    assert_equal(full_state_dict(jitted), expected.state_dict())
    assert jitted.rates == expected.rates
    assert jitted.head.weight is jitted.embedding.weight


@on_ranks(2)
def test_ranks_with_different_seeds_take_the_first_ones_values_and_keep_their_streams():
    jitted = loaded(lambda: handmade(dist.get_rank()), None, FSDP())
    draws = [None, None]
    dist.all_gather_object(draws, torch.rand(()).item())
    assert draws[0] != draws[1]
    assert_equal(full_state_dict(jitted), handmade(0).state_dict())


def test_seed_overrides_the_recorded_state():
    assert_equal(full_state_dict(loaded(lambda: handmade(0), seed=5)), handmade(5).state_dict())


def test_a_model_built_in_two_blocks_and_cast():
    def second_half(model):
        return model.append(nn.Linear(8, 3)).to(torch.bfloat16)

    expected = second_half(mlp())
    jitted = jit(on_meta(second_half, on_meta(mlp)), Materialize(device="cpu"))
    assert_equal(full_state_dict(jitted), expected.state_dict())


@on_ranks(2)
def test_one_whole_tensor_is_alive_at_a_time():
    model = on_meta(mlp, blocks=6, width=256)
    with Peak() as peak:
        jit(model, FSDP(), Materialize(device="cpu"))
    shards = sum(each.to_local().nbytes for each in model.parameters())
    assert peak.bytes - peak.start <= shards + 1.7 * max(each.nbytes for each in model.parameters())


WRITES = [
    lambda one, other: one.normal_(),
    lambda one, other: one[1:].uniform_(),
    lambda one, other: one.T.bernoulli_(0.5),
    lambda one, other: one.mul_(other + 1),
    lambda one, other: one.copy_(other.T.clone()),
    lambda one, other: one.diagonal().fill_(other[0, 1].item()),
    lambda one, other: setattr(one, "data", other * torch.rand(5)),
    lambda one, other: torch.manual_seed(4),
    lambda one, other: torch.randn(40),
]


@given(st.lists(st.tuples(st.sampled_from(WRITES), st.integers(0, 2), st.integers(0, 2)), max_size=12))
def test_any_sequence_of_writes(writes):
    def make():
        torch.manual_seed(0)
        model = nn.ParameterList(torch.randn(5, 5) for _ in range(3))
        with torch.no_grad():
            for write, one, other in writes:
                write(model[one], model[other])
        return model

    assert_equal(full_state_dict(loaded(make)), make().state_dict())


def test_plain_meta_gets_a_transformers_models_own_scheme():
    with torch.device("meta"):
        model = construct("qwen2", initializer_range=0.3)
    jit(model, Materialize(device="cpu"))
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.model.layers[1].mlp.up_proj.weight.std().item() == pytest.approx(0.3, rel=0.1)
    assert model.model.norm.weight.eq(1).all()
    assert_equal(dict(model.named_buffers()), dict(construct("qwen2").named_buffers()))


def test_plain_meta_with_a_checkpoint_gets_its_computed_buffers(tmp_path):
    build("llama").save_pretrained(tmp_path)
    with torch.device("meta"):
        model = construct("llama")
    jit(model, Materialize(tmp_path, device="cpu"))
    assert_equal(dict(model.named_buffers()), dict(build("llama").named_buffers()))
    assert_equal(model.state_dict(), build("llama").state_dict())


def test_plain_meta_gets_reset_parameters():
    def make():
        return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.MultiheadAttention(4, 2))

    with torch.device("meta"):
        model = make()
    jit(model, Materialize(device="cpu", seed=2))
    torch.manual_seed(2)
    assert_equal(model.state_dict(), make().state_dict())


def test_plain_meta_without_a_scheme_is_refused():
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(4, 4), nn.ParameterDict({"gain": nn.Parameter(torch.ones(3))}))
    before = list(model.parameters())
    with pytest.raises(TracefitError, match=r"sets 1\.gain is unknown.*meta_init"):
        jit(model, Materialize())
    assert all(one is other for one, other in zip(model.parameters(), before, strict=True))


def test_a_constructor_that_would_fail():
    with meta_init():
        model = nn.ParameterList([torch.empty(3).normal_(std=-1.0)])
    with pytest.raises(TracefitError, match="Initialising 0 fails"):
        jit(model, Materialize())


def in_a_list(tensor):
    tensor[[0, 2]] = 5.0
    return tensor[[3, 0]] + tensor.new([1.0, 2.0])


def with_two_generators():
    own = torch.Generator().manual_seed(0)
    return torch.stack([torch.randn(3, generator=own if index % 3 else None) for index in range(6)])


def after_a_forward():
    norm = nn.BatchNorm1d(3)
    norm(torch.randn(4, 3))
    return norm.running_var


UNUSUAL = {
    "a list as an index": lambda: in_a_list(torch.randn(4)),
    "a conjugate": lambda: (torch.tensor([1j]).conj() * 2).imag + torch.tensor([3j]).conj().imag,
    "two generators with one seed": with_two_generators,
    "batch statistics": after_a_forward,
    "a draw with no meta kernel": lambda: torch.randn(1) + torch.distributions.Beta(1.0, 2.0).sample((3,)),
}


@pytest.mark.parametrize("name", UNUSUAL)
def test_unusual_constructors(name):
    def make():
        torch.manual_seed(0)
        return nn.ParameterList([UNUSUAL[name]().detach(), torch.randn(3)])

    assert_equal(full_state_dict(loaded(make)), make().state_dict())


@pytest.mark.parametrize("change", [lambda model: nn.init.zeros_(model.weight), nn.Module.bfloat16])
def test_a_change_after_the_block_is_refused(change):
    change(model := on_meta(nn.Linear, 4, 4))
    with pytest.raises(TracefitError, match="inside `with tracefit"):
        jit(model, Materialize())


def test_from_pretrained_inside_the_block(tmp_path):
    eager = build("llama")
    eager.save_pretrained(tmp_path)
    jitted = loaded(lambda: type(eager).from_pretrained(tmp_path), tmp_path)
    assert_equal(dict(jitted.named_buffers()), dict(eager.named_buffers()))
