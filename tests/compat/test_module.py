import copy
import pickle

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from tests.models import mlp
from tests.parity import assert_same, backward_on, jit, rows
from tests.ranks import on_ranks
from tracefit import FSDP, TracefitError, full_state_dict


def doubled(state):
    return {key: 2 * value for key, value in state.items()}


def test_a_parent_sees_the_original_names():
    eager, parent = nn.ModuleDict({"net": mlp()}), nn.ModuleDict({"net": jit(mlp())})
    assert_same(dict(parent.named_parameters()), dict(eager.named_parameters()))
    parent.load_state_dict(doubled(eager.state_dict()))
    assert_same(parent.state_dict(), doubled(eager.state_dict()))
    assert not parent.eval().net.training


@on_ranks(2)
def test_a_copy_is_independent_and_takes_whole_tensors():
    jitted, x = jit(mlp(), FSDP()), rows(width=8)
    twin, eager = copy.deepcopy(jitted), mlp()
    for model in (twin, eager):
        model.load_state_dict(doubled(full_state_dict(jitted)))
    assert_same((jitted(x), twin(x)), (mlp()(x), eager(x)))
    with pytest.raises(TracefitError, match="cannot be pickled"):
        pickle.dumps(jitted)


@on_ranks(2)
def test_torchs_own_state_dict_calls():
    jitted = jit(mlp(), FSDP())
    optimizer = torch.optim.AdamW(jitted.parameters())
    weights, state = copy.deepcopy(get_state_dict(jitted, optimizer))
    backward_on(rows(width=8))(jitted)
    optimizer.step()
    set_state_dict(jitted, optimizer, model_state_dict=weights, optim_state_dict=state)
    assert_same(full_state_dict(jitted), mlp().state_dict())
