"""Results, Python state and values: right, or refused with the model's source line."""

import dataclasses
import random
from typing import NamedTuple

import numpy
import pytest
import thunder
import torch
import torch.nn.functional as F
import transformers
from torch import nn

from tests.models import Apply, batch, block, build
from tests.parity import assert_same, assert_same_step, assert_trains_alike, backward_on, jit, pair, rows
from tracefit import Materialize, TracefitError


class Pair(NamedTuple):
    value: torch.Tensor
    count: int


@dataclasses.dataclass
class Report:
    pair: Pair
    notes: dict


def test_outputs_keep_their_types():
    jitted = jit(block(lambda self, x: Report(Pair(self.linear(x), len(x)), {"input": x, "none": None, "list": []})))
    for length in (3, 4, 5):
        x = torch.randn(length, 4)
        report = jitted(x)
        assert (type(report), type(report.pair), type(report.pair.count)) == (Report, Pair, int)
        assert report.pair.count == length
        assert report.notes["input"] is x
        assert report.notes["list"] == []
        report.notes["list"].append("the next call gets a list of its own")


def test_the_returned_cache_is_real_and_decoding_goes_on_from_it():
    def decode(model):
        ids = batch("llama")["input_ids"]
        result = model(ids[:, :5])
        assert type(result) is transformers.modeling_outputs.CausalLMOutputWithPast
        for position in range(5, 10):
            result = model(ids[:, position, None], past_key_values=result.past_key_values)
        assert all(type(layer.keys) is torch.Tensor for layer in result.past_key_values.layers)
        return result.logits, [(layer.keys, layer.values) for layer in result.past_key_values.layers]

    eager, jitted = pair(build("llama").eval())
    with torch.no_grad():
        assert_same(decode(jitted), decode(eager))
    assert thunder.cache_misses(jitted) <= 3


def test_a_counter_a_list_and_a_stored_tensor():
    def forward(self, x):
        self.calls += 1
        self.last = self.linear(x) * self.calls
        self.history.append(self.last.detach().sum())
        return self.last.tanh()

    def run(model):
        (model(rows()).sum() + model.blocks[0].last.square().sum()).backward()
        return model.blocks[0].calls, model.blocks[0].history

    eager, jitted = pair(block(forward, calls=0, history=[]))
    for _ in range(3):
        assert_same_step(eager, jitted, run)


def test_a_hook_that_collects_activations():
    def run(model):
        seen = {}
        with model.blocks[0].linear.register_forward_hook(lambda _, args, result: seen.update(hidden=result)):
            model(rows())
        seen["hidden"].sum().backward()
        return seen

    assert_same_step(*pair(block(lambda self, x: self.linear(x).exp())), run)


def test_a_branch_on_an_arguments_value():
    eager, jitted = pair(block(lambda self, x: self.linear(x).exp() if x.sum() > 0 else self.linear(x)))
    for x in (rows().abs(), -rows().abs(), rows(1).abs()):
        assert_same_step(eager, jitted, backward_on(x))
    assert thunder.cache_misses(jitted) == 2


def test_sizes_and_numbers_that_depend_on_weights():
    def forward(self, x):
        hidden = self.linear(x)
        return hidden[hidden > 0].exp() * hidden.argmax().item() + hidden.sum().item()

    eager, jitted = pair(block(forward))
    assert_trains_alike(eager, jitted, [rows(0), rows(1)])
    assert thunder.cache_misses(jitted) == 1


COUNTER = numpy.zeros(1)
REFUSED = {
    "torch.where": lambda self, x: x if self.linear(x).sum() > 0 else -x,
    "torch's random functions": lambda self, x: self.linear(x) * random.random(),
    "real tensors": lambda self, x: torch.from_numpy(self.linear(x).detach().numpy()),
    "creates a parameter": lambda self, x: setattr(self, "late", nn.Parameter(torch.ones(4))),
    "NumPy array": lambda self, x: COUNTER.__iadd__(1),
    "Read that outside": lambda self, x: x if self.linear.weight.grad is None else -x,
    "calls backward": lambda self, x: self.linear(x).sum().backward(),
    "cannot be multiplied|same reduction dim": lambda self, x: self.linear(x.T),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_cannot_be_captured_is_refused_and_the_model_is_left_alone(reason):
    model = Apply(REFUSED[reason])
    parameters, state = list(model.parameters()), torch.get_rng_state()
    with pytest.raises(TracefitError, match=reason):
        jit(model, Materialize())(rows())
    assert all(one is other for one, other in zip(model.parameters(), parameters, strict=True))
    assert torch.equal(torch.get_rng_state(), state)


def test_a_refusal_shows_the_source_line():
    with pytest.raises(TracefitError, match=r"test_python\.py:\d+: `.*self\.linear\(x\)\.sum\(\) > 0"):
        jit(Apply(REFUSED["torch.where"]), Materialize())(rows())


def test_a_module_name_stays_text():
    name = "a\nraise SystemExit # ü'"
    model = nn.Sequential()
    model.add_module(name, nn.Linear(4, 4))
    assert_trains_alike(*pair(model), [rows()])


LAYERS = {
    "lstm": lambda: nn.LSTM(4, 4, 2, dropout=0.3, bidirectional=True),
    "gru": lambda: nn.GRU(4, 4),
    "encoder": lambda: nn.TransformerEncoderLayer(4, 2, 8),
    "conv": lambda: nn.Sequential(nn.Conv1d(3, 4, 2), nn.GroupNorm(2, 4), nn.Upsample(scale_factor=2, mode="linear")),
    "instance norm": lambda: nn.InstanceNorm1d(3, affine=True, track_running_stats=True),
    "cumulative batch norm": lambda: nn.BatchNorm1d(3, momentum=None),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_torchs_own_layers(name):
    """The exponential matters: a norm's result has a constant mean square, so all gradients would be zero."""
    model = block(lambda self, x: self.layer(self.linear(x))[0].exp(), layer=LAYERS[name]())
    assert_trains_alike(*pair(model), [torch.randn(2, 3, 4), torch.randn(2, 3, 4), torch.randn(5, 3, 4)])


def test_a_batch_norm_of_a_transposed_sequence_lies_as_in_eager():
    def forward(self, x):
        heads = self.norm(self.linear(x).mT).mT.unflatten(-1, (2, 2)).transpose(1, 2)
        return F.dropout(F.scaled_dot_product_attention(heads, heads, heads) * heads)

    assert_same_step(*pair(block(forward, norm=nn.BatchNorm1d(4))), backward_on(torch.randn(3, 8, 4)), atol=1e-5)


def test_a_draw_from_numpy_is_refused_with_its_line_and_its_setting():
    jitted = jit(build("whisper", apply_spec_augment=True, mask_time_length=2))
    with pytest.raises(TracefitError, match=r"(?s)modeling_whisper.py:\d+: `.*np.random.*apply_spec_augment=False"):
        jitted(**batch("whisper"))
