import contextlib
import copy
import pickle

import numpy
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from benchmarks.meter import Peak
from benchmarks.workloads import WIDE
from tests.materialize.loading import assert_equal, on_meta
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


def _normal(module):
    module.weight.data.normal_(0, 0.02)


LATER_CHANGES = {
    "data": _normal,
    "a function that skips meta tensors": lambda module: torch.nn.init.orthogonal_(module.weight),
    "the same on data": lambda module: torch.nn.init.trunc_normal_(module.weight.data, std=0.02),
    "the same on a part": lambda module: torch.nn.init.orthogonal_(module.weight.chunk(2)[1]),
    "the data of a row": lambda module: module.weight[0].data.zero_(),
    "the data of any view": lambda module: torch.narrow(module.weight.T.flatten(0, 0), 0, 1, 2).data.zero_(),
    "new data": lambda module: setattr(module.weight, "data", module.weight.data * 2),
}


@pytest.mark.parametrize("is_copied", [False, True])
@pytest.mark.parametrize("name", LATER_CHANGES)
def test_a_change_after_the_block_is_refused_and_one_in_a_second_block_is_made(name, is_copied):
    def made(first, second):
        torch.manual_seed(0)
        with first():
            model = torch.nn.Linear(4, 4)
        model = copy.deepcopy(model) if is_copied else model
        with second(), torch.no_grad():
            model.apply(LATER_CHANGES[name])
        return copy.deepcopy(model)

    with pytest.raises(TracefitError, match=r"weight is unknown.*inside `with tracefit.meta_init"):
        jit(made(meta_init, contextlib.nullcontext), Materialize(device="cpu"))
    jitted = jit(made(meta_init, meta_init), Materialize(device="cpu"))
    assert_equal(jitted.state_dict(), made(contextlib.nullcontext, contextlib.nullcontext).state_dict())
    assert type(jitted.weight) is torch.nn.Parameter and not jitted._load_state_dict_pre_hooks


def test_a_write_to_a_plain_meta_model_is_refused():
    with torch.device("meta"):
        model = torch.nn.Linear(4, 4)
    torch.nn.init.normal_(model.weight, std=0.02)
    with pytest.raises(TracefitError, match="has written to weight, and the meta device has dropped that"):
        jit(model, Materialize(device="cpu"))


class Wary(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.skipped = torch.nn.utils.skip_init(torch.nn.Linear, 4, 4, bias=False)
        self.other = torch.nn.Linear(4, 4)
        if not self.skipped.weight.is_meta:
            torch.nn.init.normal_(self.skipped.weight)
        if self.other.weight.device.type != "meta":
            torch.nn.init.ones_(self.other.bias)


def test_a_constructor_that_skips_work_on_the_meta_device():
    torch.manual_seed(0)
    expected = Wary().state_dict()
    torch.manual_seed(0)
    assert_equal(jit(on_meta(Wary), Materialize(device="cpu")).state_dict(), expected)


def test_an_array_that_changes_under_its_tensor_is_refused():
    array = numpy.zeros(3)
    with meta_init():
        copied = torch.from_numpy(array).clone()
        array += 1
    with pytest.raises(TracefitError, match="NumPy array has changed"), meta_init():
        shared = torch.from_numpy(array)
        array += 1
    assert copied.is_meta and shared.is_meta


def test_a_pickle_loses_the_record_and_a_shallow_copy_loads_into_itself():
    with pytest.raises(TracefitError, match="is unknown"):
        jit(pickle.loads(pickle.dumps(on_meta(nn.Linear, 4, 4))), Materialize(device="cpu"))
    (twin := copy.copy(on_meta(nn.Linear, 4, 4)))._parameters = dict((other := nn.Linear(4, 4))._parameters)
    twin.load_state_dict(state := nn.Linear(4, 4).state_dict())
    assert_equal(other.state_dict(), state)
