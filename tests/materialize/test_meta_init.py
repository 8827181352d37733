import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from benchmarks.meter import Peak
from benchmarks.workloads import WIDE
from tests.models import Apply
from tests.parity import jit
from tracefit import Materialize, TracefitError, meta_init


def written_through_views():
    table = torch.zeros(4, 6)
    table[:, 0::2] = torch.arange(4.0)[:, None].sin()
    table.T[1].data.add_(2)
    return table


def in_bfloat16():
    torch.set_default_dtype(torch.bfloat16)
    try:
        return torch.arange(5) / 3
    finally:
        torch.set_default_dtype(torch.float32)


VALUES = {
    "rotary": lambda: 1 / 10000 ** (torch.arange(0, 8, 2).float() / 8),
    "from data": lambda: torch.tensor([[1, 2], [3, 4]]).tril(),
    "from numpy": lambda: torch.from_numpy(torch.arange(3).numpy() * 2) + 1,
    "read by the constructor": lambda: torch.full((2,), sum(each.item() for each in torch.linspace(0, 0.3, 4))),
    "sized by data": lambda: torch.arange(9)[torch.arange(9) % 2 == 0],
    "views": written_through_views,
    "default dtype": in_bfloat16,
    "random": lambda: torch.randn(3) * torch.rand(3),
    "truncated normal": lambda: nn.init.trunc_normal_(torch.empty(40), a=-0.1, b=0.1),
    "orthogonal": lambda: nn.init.orthogonal_(torch.empty(3, 3)),
}


def holding(make):
    torch.manual_seed(0)
    model = Apply(None)
    model.register_buffer("computed", make(), persistent=False)
    model.plain = make()
    return model


@pytest.fixture
def checkpoint(tmp_path):
    save_file(Apply(None).state_dict(), tmp_path / "model.safetensors")
    return Materialize(tmp_path, device="cpu")


@pytest.mark.parametrize("name", VALUES)
def test_computed_tensors_get_their_true_values(name, checkpoint):
    with meta_init():
        model = holding(VALUES[name])
    jit(model, checkpoint)
    expected = holding(VALUES[name])
    torch.testing.assert_close((model.computed, model.plain), (expected.computed, expected.plain), rtol=0, atol=0)


def test_no_weights_are_allocated():
    with Peak() as peak, meta_init():
        model = WIDE.model()
    assert all(each.is_meta for each in model.parameters())
    assert peak.bytes - peak.start < 2**20


def test_a_buffer_that_was_not_recorded_is_refused(checkpoint):
    with torch.device("meta"):
        plain = holding(VALUES["rotary"])
    with meta_init():
        changed_afterwards = holding(VALUES["rotary"])
    changed_afterwards.computed.mul_(2)
    for model in (plain, changed_afterwards):
        with pytest.raises(TracefitError, match=r"computed.*meta_init"):
            jit(model, checkpoint)
