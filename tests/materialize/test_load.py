import json

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.meter import Peak
from tests.models import Apply, batch, build, construct, mlp
from tests.parity import assert_same, assert_trains_alike, jit, rows
from tests.ranks import on_ranks
from tracefit import FSDP, Materialize, Rematerialize, TracefitError, full_state_dict, meta_init
from tracefit.materialize.files import INDEX, SINGLE
from tracefit.materialize.stored import Stored


def on_meta(make, *args, **kwargs):
    with meta_init():
        return make(*args, **kwargs)


def loaded(make, checkpoint, *transforms):
    return jit(on_meta(make), Materialize(checkpoint, device="cpu"), *transforms)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.fixture
def file(tmp_path):
    save_file(mlp().state_dict(), tmp_path / SINGLE)
    return tmp_path / SINGLE


@pytest.fixture
def folder(tmp_path):
    """A layer's weight and bias lie in two files, and the second file also has a stale copy of the weight."""
    folder = tmp_path / "mes modèles 1"
    folder.mkdir()
    state = mlp().state_dict()
    weights = {key: value for key, value in state.items() if key.endswith("weight")}
    save_file(weights, folder / "a.safetensors")
    save_file(state | {key: value + 1 for key, value in weights.items()}, folder / "b.safetensors")
    weight_map = {key: "a.safetensors" if key in weights else "b.safetensors" for key in state}
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}, indent=1))
    return folder


def test_a_file_a_folder_and_an_index(file, folder):
    for checkpoint in (file, str(file), file.parent, folder, str(folder), folder / INDEX):
        assert_equal(full_state_dict(loaded(mlp, checkpoint)), mlp().state_dict())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_as_windows_saves_it(folder, encoding):
    (folder / INDEX).write_text((folder / INDEX).read_text(), encoding, newline="\r\n")
    assert_equal(full_state_dict(loaded(mlp, folder)), mlp().state_dict())


@pytest.mark.parametrize("name", ["llama", "qwen2", "gemma2", "gpt2", "t5", "bart", "resnet", "whisper"])
def test_a_saved_model_trains_like_its_original(name, tmp_path):
    eager = build(name)
    eager.save_pretrained(tmp_path, max_shard_size="20KB")
    jitted = loaded(lambda: construct(name), tmp_path)
    assert_equal(dict(jitted.named_buffers()), dict(eager.named_buffers()))
    assert_trains_alike(eager, jitted.train(), [batch(name)])


@on_ranks(3)
def test_each_rank_reads_only_its_rows(folder):
    read, read_into = [], Stored.read_into
    Stored.read_into = lambda stored, target, first: (read.append(target.nbytes), read_into(stored, target, first))
    with Peak() as peak:
        jitted = loaded(mlp, folder, FSDP())
    own = sum(each.to_local().nbytes for each in jitted.parameters())
    assert sum(read) == own < 0.4 * sum(each.nbytes for each in jitted.parameters())
    assert peak.bytes - peak.start < 1.2 * own
    assert_equal(full_state_dict(jitted), mlp().state_dict())


@pytest.mark.download
@on_ranks(2, timeout=280)
def test_a_hub_model_gives_from_pretrained_logits():
    name = "distilbert/distilgpt2"
    config = AutoConfig.from_pretrained(name)
    jitted = loaded(lambda: AutoModelForCausalLM.from_config(config), name, FSDP(), Rematerialize()).eval()
    ids = torch.arange(12)[None] * 100 + dist.get_rank()
    assert_same(jitted(ids).logits, AutoModelForCausalLM.from_pretrained(name)(ids).logits)


def test_the_model_keeps_its_dtypes_and_flags(tmp_path):
    def make():
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
        model[0].weight.requires_grad_(False)
        return model

    state = {key: (value + 3).bfloat16() for key, value in make().state_dict().items()}
    save_file(state, tmp_path / SINGLE)
    jitted = loaded(make, tmp_path)
    assert_equal(full_state_dict(jitted), {key: state[key].to(each.dtype) for key, each in make().state_dict().items()})
    assert [each.requires_grad for each in jitted.parameters()] == [False, True, True, True]


def tied():
    model = Apply(lambda self, x: self.twin(self.linear(x)), twin=nn.Linear(4, 4))
    model.twin.weight = model.linear.weight
    return model


@pytest.mark.parametrize("left_out", ["linear.weight", "twin.weight", None])
def test_a_tied_weight_under_either_name(left_out, tmp_path):
    eager = tied()
    save_file({key: value.clone() for key, value in eager.state_dict().items() if key != left_out}, tmp_path / SINGLE)
    jitted = loaded(tied, tmp_path)
    assert jitted.twin.weight is jitted.linear.weight
    assert_trains_alike(eager, jitted, [rows()])


def test_a_tied_weight_with_two_values(tmp_path):
    save_file({key: torch.randn_like(value) for key, value in tied().state_dict().items()}, tmp_path / SINGLE)
    with pytest.raises(TracefitError, match=r"ties linear\.weight to twin\.weight"):
        loaded(tied, tmp_path)


@pytest.mark.parametrize("prefix", ["model.", "module._orig_mod."])
def test_prefixes(prefix, file):
    save_file({prefix + key: value for key, value in mlp().state_dict().items()}, file)
    assert_equal(full_state_dict(loaded(mlp, file)), mlp().state_dict())


def changed(path, change):
    state = {key: value.clone() for key, value in load_file(path).items()}
    change(state)
    save_file(state, path)


def in_index(folder, old, new):
    (folder / INDEX).write_text((folder / INDEX).read_text().replace(old, new))


DAMAGE = {
    r"a\.safetensors is missing.*0\.0\.weight": lambda at: (at / "a.safetensors").unlink(),
    r"a\.safetensors lacks 1\.2\.weight": lambda at: changed(
        at / "a.safetensors", lambda state: state.pop("1.2.weight")
    ),
    r"lacks 0\.0\.bias": lambda at: in_index(at, '"0.0.bias": "b.safetensors",', ""),
    r"0\.0\.weight in .*a\.safetensors has the shape \[3\]": lambda at: changed(
        at / "a.safetensors", lambda state: state.update({"0.0.weight": torch.ones(3)})
    ),
    "int8, which does not cast": lambda at: changed(
        at / "a.safetensors", lambda state: state.update({"0.0.weight": state["0.0.weight"].to(torch.int8)})
    ),
    r"b\.safetensors is damaged": lambda at: (at / "b.safetensors").write_bytes(
        (at / "b.safetensors").read_bytes()[:-9]
    ),
    "Git LFS pointer": lambda at: (at / "b.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n"),
    "not a file in its folder": lambda at: in_index(at, "a.safetensors", "../a.safetensors"),
    "not an index": lambda at: (at / INDEX).write_text("[1]"),
    "Name the file to load": lambda at: (at / INDEX).unlink(),
    "does not exist": lambda at: at.rename(at.with_name("elsewhere")),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_bad_checkpoint_is_refused_and_nothing_is_loaded(message, folder):
    DAMAGE[message](folder)
    model = on_meta(mlp)
    with pytest.raises(TracefitError, match=message):
        jit(model, Materialize(folder))
    assert all(each.is_meta for each in model.parameters())


@on_ranks(2)
def test_a_file_that_one_rank_lacks_stops_both(file):
    model = on_meta(mlp)
    with pytest.raises(TracefitError, match="does not exist"):
        jit(model, FSDP(), Materialize([file, file.with_name("other.safetensors")][dist.get_rank()], device="cpu"))
    assert_equal(full_state_dict(jit(model, FSDP(), Materialize(file, device="cpu"))), mlp().state_dict())
