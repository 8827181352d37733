import json
import os

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from benchmarks.meter import Peak
from tests.materialize.loading import assert_equal, count_reads, loaded, on_meta
from tests.models import ARCHITECTURES, Apply, build, construct, construct_config, mlp
from tests.parity import assert_same, assert_trains_alike, jit, rows
from tests.ranks import on_ranks
from tracefit import FSDP, Materialize, Rematerialize, TracefitError, full_state_dict
from tracefit.materialize.formats.stored import MOST_HEADER_BYTES


@pytest.fixture
def file(tmp_path):
    save_file(mlp().state_dict(), tmp_path / SAFE_WEIGHTS_NAME)
    return tmp_path / SAFE_WEIGHTS_NAME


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
    (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps({"weight_map": weight_map}, indent=1))
    return folder


def test_a_file_a_folder_and_an_index(file, folder):
    for checkpoint in (file, str(file), file.parent, folder, str(folder), folder / SAFE_WEIGHTS_INDEX_NAME):
        assert_equal(full_state_dict(loaded(mlp, checkpoint)), mlp().state_dict())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_as_windows_saves_it(folder, encoding):
    (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(
        (folder / SAFE_WEIGHTS_INDEX_NAME).read_text(), encoding, newline="\r\n"
    )
    assert_equal(full_state_dict(loaded(mlp, folder)), mlp().state_dict())


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_what_save_pretrained_wrote(name, tmp_path):
    eager = build(name)
    eager.save_pretrained(tmp_path, max_shard_size="20KB")
    jitted = loaded(lambda: construct(name), tmp_path)
    assert_equal(dict(jitted.named_buffers()), dict(eager.named_buffers()))
    assert_equal(full_state_dict(jitted), eager.state_dict())


@on_ranks(3)
def test_each_rank_reads_only_its_rows(folder):
    read = count_reads()
    model = on_meta(mlp)
    with Peak() as peak:
        jitted = jit(model, FSDP(), Materialize(folder, device="cpu"))
    own = sum(each.to_local().nbytes for each in jitted.parameters())
    assert sum(read) == own < 0.4 * sum(each.nbytes for each in jitted.parameters())
    assert peak.bytes - peak.start < own + 512  # For the ranks' handshakes.
    assert_equal(full_state_dict(jitted), mlp().state_dict())


@pytest.mark.sweep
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
    save_file(state, tmp_path / SAFE_WEIGHTS_NAME)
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
    save_file(
        {key: value.clone() for key, value in eager.state_dict().items() if key != left_out},
        tmp_path / SAFE_WEIGHTS_NAME,
    )
    jitted = loaded(tied, tmp_path)
    assert jitted.twin.weight is jitted.linear.weight
    assert_trains_alike(eager, jitted, [rows()])


def test_a_tied_weight_with_two_values(tmp_path):
    save_file(
        {key: torch.randn_like(value) for key, value in tied().state_dict().items()}, tmp_path / SAFE_WEIGHTS_NAME
    )
    with pytest.raises(TracefitError, match=r"ties linear\.weight to twin\.weight"):
        loaded(tied, tmp_path)


@pytest.mark.parametrize("prefix", ["model.", "transformer.", "module._orig_mod.", "state_dict.module.model."])
def test_prefixes(prefix, file):
    save_file({prefix + key: value for key, value in mlp().state_dict().items()}, file)
    assert_equal(full_state_dict(loaded(mlp, file)), mlp().state_dict())


def test_prefixes_that_only_the_model_has(file):
    def make():
        return nn.ModuleDict({"module": nn.ModuleDict({"model": mlp()})})

    assert_equal(full_state_dict(loaded(make, file)), make().state_dict())


def test_a_base_models_checkpoint_for_a_model_with_a_head(tmp_path):
    build("gpt2").transformer.save_pretrained(tmp_path)
    assert_equal(full_state_dict(loaded(lambda: construct("gpt2"), tmp_path)), build("gpt2").state_dict())


def test_two_prefixes_that_both_fit(file):
    save_file(
        {prefix + key: value for prefix in ("model.", "module.") for key, value in mlp().state_dict().items()}, file
    )
    with pytest.raises(TracefitError, match=r"ambiguous: both model\.0\.0\.weight .* and module\.0\.0\.weight"):
        loaded(mlp, file)


def test_layer_norms_called_gamma_and_beta(tmp_path):
    state = build("bert").state_dict()
    old = {key.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): key for key in state}
    torch.save({key: state[new] for key, new in old.items()}, tmp_path / "pytorch_model.bin")
    assert_equal(full_state_dict(loaded(lambda: construct("bert"), tmp_path)), state)


@on_ranks(2)
def test_each_rank_reads_only_its_experts(tmp_path):
    folder = tmp_path
    build("mixtral").save_pretrained(folder)  # The first rank writes.
    dist.barrier()
    assert any(".experts.3.w1" in key for key in load_file(folder / SAFE_WEIGHTS_NAME))
    read = count_reads()
    jitted = loaded(lambda: construct("mixtral"), folder, FSDP())
    assert sum(read) == sum(each.to_local().nbytes for each in jitted.parameters())
    assert_equal(full_state_dict(jitted), build("mixtral").state_dict())


def test_a_missing_expert(tmp_path):
    build("mixtral").save_pretrained(tmp_path)
    changed(
        tmp_path / SAFE_WEIGHTS_NAME, lambda state: state.pop("model.layers.1.block_sparse_moe.experts.2.w3.weight")
    )
    with pytest.raises(TracefitError, match=r"layers\.1\.block_sparse_moe\.experts.*cannot be converted"):
        loaded(lambda: construct("mixtral"), tmp_path)


def classifier(labels):
    torch.manual_seed(3)
    return AutoModelForSequenceClassification.from_config(construct_config("llama", num_labels=labels))


@pytest.mark.parametrize("saved", [lambda: build("llama"), lambda: classifier(2)])
def test_a_new_head(saved, tmp_path):
    base = saved()
    base.save_pretrained(tmp_path)
    with pytest.raises(TracefitError, match=r"score\.weight.*allow_missing"):
        loaded(lambda: classifier(5), tmp_path)
    expected = classifier(5)
    expected.model.load_state_dict(base.model.state_dict())
    jitted = loaded(lambda: classifier(5), tmp_path, allow_missing=["score.*"])
    assert_equal(full_state_dict(jitted), expected.state_dict())


def test_the_generation_config_comes_along(tmp_path):
    build("llama").save_pretrained(tmp_path)
    settings = json.dumps({"do_sample": True, "temperature": 0.25, "top_k": 3}, indent=1)
    (tmp_path / "generation_config.json").write_text(settings, "utf-8-sig", newline="\r\n")
    model = on_meta(construct, "llama")
    model.generation_config.top_k = 7
    config = jit(model, Materialize(tmp_path)).generation_config
    assert (config.temperature, config.top_k) == (0.25, 7)


def test_progress_is_shown(file, capsys):
    loaded(mlp, file)
    assert "Loading: 100%" in capsys.readouterr().err


@pytest.mark.download
def test_a_hub_model_offline(monkeypatch):
    name = "distilbert/distilgpt2"
    config = AutoConfig.from_pretrained(name, n_layer=1)
    online = loaded(lambda: AutoModelForCausalLM.from_config(config), name)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert_equal(loaded(lambda: AutoModelForCausalLM.from_config(config), name).state_dict(), online.state_dict())
    with pytest.raises(TracefitError, match="nor its cache"):
        loaded(mlp, "distilbert/not-in-the-cache")


def changed(path, change):
    state = {key: value.clone() for key, value in load_file(path).items()}
    change(state)
    save_file(state, path)


def in_index(folder, old, new):
    (folder / SAFE_WEIGHTS_INDEX_NAME).write_text((folder / SAFE_WEIGHTS_INDEX_NAME).read_text().replace(old, new))


DAMAGE = {
    r"a\.safetensors: No such file.*0\.0\.weight": lambda at: (at / "a.safetensors").unlink(),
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
    "not an index": lambda at: (at / SAFE_WEIGHTS_INDEX_NAME).write_text("{}"),
    "not JSON": lambda at: (at / SAFE_WEIGHTS_INDEX_NAME).write_text("{"),
    "index or header takes 100,000,001 bytes": lambda at: os.truncate(
        at / SAFE_WEIGHTS_INDEX_NAME, MOST_HEADER_BYTES + 1
    ),
    "index or header takes 1,099": lambda at: (at / "a.safetensors").write_bytes((2**40).to_bytes(8, "little") + b"{"),
    "ambiguous.*Name the file to load": lambda at: (at / SAFE_WEIGHTS_INDEX_NAME).unlink(),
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
