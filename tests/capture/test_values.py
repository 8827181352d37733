"""Values and sizes that follow from the arguments are followed through any op, and new ones cost few compiles."""

import gc
import random
import warnings

import pytest
import thunder
import torch
import transformers as hf

from tests.models import DECODER, Apply, batch, block
from tests.parity import assert_same, assert_same_step, assert_trains_alike, backward_on, op_names, pair, rows
from tests.vision import QWENS, qwen, qwen_batch
from tracefit import Fit, Rematerialize

pytestmark = pytest.mark.filterwarnings("ignore:.*eagerly, as one op")

USES = {
    "repeats": lambda self, x, n: self.linear(x[: len(n)]).repeat_interleave(n, 0),
    "a listed repeat": lambda self, x, n: self.linear(x) * sum(n.repeat_interleave(n).tolist()),
    "distinct values": lambda self, x, n: self.linear(x)[n.unique()],
    "a length": lambda self, x, n: self.linear(x)[: n.max().item()],
    "a factor": lambda self, x, n: self.linear(x) * n.sum().item(),
    "a loop over a mask's count": lambda self, x, n: sum(self.linear(x[: len(n)])[n > 2]),
    "a key": lambda self, x, n: self.linear(x) * {2: 1.5}.get(n[0].item(), 0.5),
    "pieces": lambda self, x, n: torch.cat([each.softmax(0) for each in self.linear(x[: n.sum()]).split(n.tolist())]),
    "the longest piece": lambda self, x, n: self.linear(x)[: max(n.tolist())],
    "a tensor of a list": lambda self, x, n: self.linear(x) * torch.tensor(n.tolist()).sum(),
}
COUNTS = [[2, 3, 4], [3, 5, 2], [6, 3, 3], [2, 4, 7, 3], [5, 4, 2, 2, 3]]
FEW_COMPILES = {"repeats": 3, "distinct values": 2, "a length": 3, "a factor": 3}


@pytest.mark.parametrize("is_root", [False, True], ids=["block", "root"])
@pytest.mark.parametrize("name", USES)
def test_new_values_match(name, is_root):
    eager, jitted = pair(Apply(USES[name]) if is_root else block(USES[name]), Fit("1MiB"))
    x = torch.randn(20, 4)
    assert_trains_alike(eager, jitted, [{"x": x, "n": torch.tensor(each)} for each in COUNTS])
    assert thunder.cache_misses(jitted) <= FEW_COMPILES.get(name, len(COUNTS) + 1)


@pytest.mark.sweep
@pytest.mark.parametrize("name", [x for x in QWENS if x != "qwen2_5_vl"])
def test_qwens_vision_models(name):
    batches = [qwen_batch([[(4, 6)], [(2, 4)]], 5), qwen_batch([[(6, 6)], [(4, 2), (4, 4)]], 7)]
    assert_trains_alike(*pair(qwen(name), Fit("64MiB")), batches)


@pytest.mark.sweep
def test_twenty_batches_of_other_grids_and_lengths():
    (eager, jitted), draw = pair(qwen("qwen2_5_vl"), Fit("64MiB")), random.Random(0)
    for seed in range(20):
        grids = [
            [(2 * draw.randint(1, 5), 2 * draw.randint(2, 5)) for _ in range(draw.randint(1, 2))] for _ in range(2)
        ]
        inputs = qwen_batch(grids, draw.randint(3, 12), seed)
        assert_same_step(eager, jitted, backward_on(inputs), seed, atol=1e-5)
    assert thunder.cache_misses(jitted) <= 4
    features = [each.eval().model(**inputs).image_outputs.pooler_output for each in (eager, jitted)]
    assert_same(features[1], features[0], atol=1e-5)


def linear_attention():
    heads = {f"linear_{side}_head_dim": 8 for side in ("key", "value")}
    heads |= {f"linear_num_{side}_heads": 2 for side in ("key", "value")}
    config = hf.Qwen3_5TextConfig(**DECODER, **heads, head_dim=8, layer_types=["linear_attention", "full_attention"])
    torch.manual_seed(0)
    return hf.AutoModelForCausalLM.from_config(config).train()


@pytest.mark.sweep
def test_a_long_scan_runs_eagerly_at_once_and_its_package_is_named():
    gc.unfreeze()  # transformers hides the function in a module, so only the collector finds it.
    eager, jitted = pair(linear_attention(), Fit("1GiB"))
    ids = torch.randint(0, 50, (1, 3072))
    with pytest.warns(UserWarning, match="(?s)gated_delta_rule.*runs eagerly.*flash-linear-attention"):
        assert_same_step(eager, jitted, backward_on({"input_ids": ids, "labels": ids}), atol=1e-5)
    assert len(op_names(thunder.last_traces(jitted)[0])) < 1000


def halved(x):
    return x.tanh() / 2


def scan(x):
    for _ in range(400):
        x = halved(x) + 1
    return x


def through_weights(self, x):
    for _ in range(260):
        x = halved(x) + self.linear.bias + 1
    return x


@pytest.mark.parametrize("code", [lambda self, x: scan(self.linear(x)), through_weights], ids=["scan", "weights"])
def test_only_a_long_loop_without_weights_runs_eagerly(code):
    eager, jitted = pair(block(code), Rematerialize())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_same_step(eager, jitted, backward_on(rows()))
    sites = [str(each.message).split()[0] for each in caught if "runs eagerly" in str(each.message)]
    assert sites == ([] if code is through_weights else ["scan()"])


@pytest.mark.sweep
def test_linear_attention_takes_any_count_of_chunks():
    eager, jitted = pair(linear_attention(), Fit("256MiB"))
    for length in (16, 70, 140, 64, 9, 300):
        assert_same_step(eager, jitted, backward_on(batch("llama", length=length)), atol=1e-5)
    assert thunder.cache_misses(jitted) == 3
