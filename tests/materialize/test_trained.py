"""No trained value is replaced or dropped in silence, and all ranks read one checkpoint."""

import contextlib
import copy
import errno
import itertools
import json
import os
import shutil
import sys
import warnings

import filelock
import huggingface_hub
import peft
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from tests.materialize.loading import assert_equal, loaded, on_meta
from tests.models import batch, build, construct, mlp
from tests.parity import assert_same, jit
from tests.ranks import on_ranks
from tracefit import FSDP, Materialize, TracefitError, export, full_state_dict, meta_init, save
from tracefit.materialize.formats import safetensor

pytestmark = pytest.mark.filterwarnings("ignore:.*copying from a non-meta", "ignore:Loading")


@pytest.fixture
def base(tmp_path):
    build("llama", seed=7).save_pretrained(tmp_path / "base")
    return tmp_path / "base"


@pytest.fixture
def trained(tmp_path):
    config = peft.LoraConfig(r=4, init_lora_weights=False, modules_to_save=["lm_head"])
    model = peft.get_peft_model(build("llama", seed=7), config)
    model.base_model.model.lm_head.modules_to_save["default"].weight.data.normal_()
    model.save_pretrained(tmp_path / "adapter")
    return model.eval()


@pytest.mark.parametrize("way", ["inside", "after", "after, assigned"])
def test_a_trained_adapter_and_its_head_survive(way, base, trained, tmp_path):
    def adapted(model):
        options = {"is_trainable": True, "low_cpu_mem_usage": "assigned" in way}
        return peft.PeftModel.from_pretrained(model, tmp_path / "adapter", **options)

    model = on_meta(lambda: adapted(construct("llama"))) if way == "inside" else adapted(on_meta(construct, "llama"))
    with pytest.warns(UserWarning, match="kept what was loaded into .*lora_A"):
        jitted = jit(model, Materialize(base, device="cpu")).eval()
    assert_same(jitted(**batch("llama")).logits, trained(**batch("llama")).logits)


@pytest.mark.parametrize("way", ["adapter", "merged", "other base"])
def test_what_a_real_model_has_loaded_survives(way, base, trained, tmp_path):
    start = build("llama", seed=3) if way == "other base" else AutoModelForCausalLM.from_pretrained(base)
    model = peft.PeftModel.from_pretrained(start, tmp_path / "adapter")
    with pytest.warns(UserWarning, match="kept what was loaded"):
        jitted = jit(model.merge_and_unload() if way == "merged" else model, Materialize(base)).eval()
    assert_same(jitted(**batch("llama")).logits, trained(**batch("llama")).logits, atol=1e-5)


def test_a_head_from_a_state_dict_survives_and_an_assigned_one_is_named(base):
    head, model = torch.randn(97, 32), on_meta(construct, "llama")
    model.load_state_dict({"lm_head.weight": head}, strict=False)
    model.model.norm.weight = torch.nn.Parameter(torch.zeros(32))
    with pytest.warns(UserWarning, match="replaced the values that the model had for model.norm.weight"):
        assert_equal(jit(model, Materialize(base, device="cpu")).lm_head.weight, head)


@pytest.mark.parametrize("is_inside", [True, False])
def test_a_loaded_head_follows_copies_and_new_tokens(is_inside, base):
    head = torch.randn(97, 32)

    def made(change):
        with meta_init():
            model = construct("llama")
        with meta_init() if is_inside else contextlib.nullcontext():
            model.load_state_dict({"lm_head.weight": head}, strict=False)
            return jit(change(model) or model, Materialize(base, device="cpu"))

    def grow(model):
        model.resize_token_embeddings(100)

    assert_equal(made(copy.deepcopy).lm_head.weight, head)
    adapted = made(meta_init()(lambda model: peft.get_peft_model(model, peft.LoraConfig(modules_to_save=["lm_head"]))))
    assert_equal(adapted.base_model.model.lm_head.modules_to_save["default"].weight, head)
    with contextlib.nullcontext() if is_inside else pytest.raises(TracefitError, match=r"lm_head\.weight is unknown"):
        assert_equal(made(grow).lm_head.weight[:97], head)


def test_new_tokens_and_a_load_that_failed(base):
    (model := on_meta(construct, "llama")).resize_token_embeddings(100)
    with pytest.raises(RuntimeError, match="size mismatch"):
        model.load_state_dict({"lm_head.weight": torch.ones(3, 32)}, strict=False)
    jitted = jit(model, Materialize(base, device="cpu"))
    assert_equal(jitted.lm_head.weight[:97], build("llama", seed=7).lm_head.weight)
    (real := build("llama")).resize_token_embeddings(100)
    with pytest.raises(TracefitError, match=r"build it inside meta_init\(\) and then call resize"):
        jit(real, Materialize(base))


@pytest.mark.parametrize("is_assigned", [False, True])
def test_a_trained_adapter_on_a_plain_meta_model_is_refused(is_assigned, base, tmp_path):
    peft.get_peft_model(build("llama"), peft.LoraConfig(init_lora_weights=False)).save_pretrained(tmp_path / "adapter")
    with torch.device("meta"):
        model = construct("llama")
    model = peft.PeftModel.from_pretrained(
        model, tmp_path / "adapter", is_trainable=True, low_cpu_mem_usage=is_assigned
    )
    with pytest.raises(TracefitError, match=r"lora_A.*meta_init"):
        jit(model, Materialize(base, device="cpu"))


@pytest.mark.parametrize("merge", ["merge_and_unload", "merge_adapter"])
@pytest.mark.parametrize("block", [meta_init, contextlib.nullcontext])
def test_a_merged_adapter_is_not_dropped(merge, block, base, trained, tmp_path):
    with meta_init():
        model = peft.PeftModel.from_pretrained(construct("llama"), tmp_path / "adapter")
    with block():
        model = getattr(model, merge)() or model
    with pytest.raises(TracefitError, match=r"has been merged into .*q_proj"):
        jit(model, Materialize(base, device="cpu"))


class WithBackbone(torch.nn.Sequential):
    backbone = mlp()[1].state_dict()

    def __init__(self):
        super().__init__(*mlp())
        self[0].load_state_dict(self.backbone)


def test_a_checkpoint_of_the_model_wins_over_its_constructor(tmp_path):
    torch.save((tuned := mlp()).state_dict(), tmp_path / "tuned.pt")
    save(tmp_path / "run", tuned)
    for name in ("tuned.pt", "run"):
        with pytest.warns(UserWarning, match="has replaced the values"):
            assert_equal(full_state_dict(loaded(WithBackbone, tmp_path / name)), tuned.state_dict())
    (model := on_meta(mlp))[0].load_state_dict(tuned[1].state_dict())
    with pytest.raises(TracefitError, match="Both an earlier load and the training checkpoint"):
        jit(model, Materialize(tmp_path / "run"))


def test_an_export_removes_only_what_it_replaces(tmp_path, monkeypatch):
    for name in ("default", "other"):
        export(tmp_path, peft.get_peft_model(build("llama"), peft.LoraConfig(), adapter_name=name))
    assert len([*tmp_path.rglob("adapter_model.safetensors")]) == 2

    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    export(tmp_path / "model", mlp())
    monkeypatch.setattr(os, "link", full)
    with pytest.raises(TracefitError, match="No space left"):
        export(tmp_path / "model", mlp(1))
    assert_equal(load_file(tmp_path / "model" / "model.safetensors"), mlp().state_dict())


def test_a_folder_with_a_model_and_an_adapter(base, trained):
    trained.save_pretrained(base)
    with pytest.raises(TracefitError, match=r"has an adapter .*adapter_config.json"):
        loaded(lambda: construct("llama"), base)
    with pytest.raises(TracefitError, match="has an adapter"):
        loaded(lambda: peft.get_peft_model(construct("llama"), peft.LoraConfig()), base)
    jitted = loaded(lambda: construct("llama"), base / "model.safetensors")
    assert_equal(full_state_dict(jitted), build("llama", seed=7).state_dict())


def test_loading_says_what_it_initialised_and_ignored(tmp_path):
    save_file({"0.0.weight": torch.ones(16, 8), "spare": torch.ones(1)}, tmp_path / "model.safetensors")
    with pytest.warns(UserWarning, match="initialised 0.0.bias, 0.2.weight, 0.2.bias; ignored spare"):
        loaded(lambda: mlp(1), tmp_path, allow_missing=["*bias", "0.2"])
    build("qwen2").save_pretrained(tmp_path / "whole")
    with warnings.catch_warnings(action="error"):
        loaded(lambda: construct("qwen2"), tmp_path / "whole")


@pytest.mark.parametrize("name", ["llama", "qwen2"])
@on_ranks(2)
def test_a_grown_vocabulary_keeps_its_rows(name, tmp_path):
    (eager := build(name, seed=7)).save_pretrained(tmp_path)
    dist.barrier()
    with meta_init():
        (inside := construct(name)).resize_token_embeddings(100)
        inside.get_input_embeddings().weight.data[99] = 5
    (after := on_meta(construct, name)).resize_token_embeddings(100)
    larger = on_meta(construct, name, vocab_size=100)
    eager.resize_token_embeddings(100)
    for model, allowed in (inside, []), (after, []), (larger, ["*embed_tokens", "lm_head"]):
        state = full_state_dict(
            jitted := jit(model, FSDP(), Materialize(tmp_path, device="cpu", allow_missing=allowed))
        )
        for key in ("model.embed_tokens.weight", "lm_head.weight"):
            assert_equal(state[key][:97], eager.state_dict()[key][:97])
            if allowed:  # The new rows are then initialised, and are not the mean of the others.
                assert state[key][97:99].std().item() == pytest.approx(eager.config.initializer_range, rel=0.4)
            else:
                assert_same(state[key][97], eager.state_dict()[key][97], atol=1e-5)
        assert (state["model.embed_tokens.weight"][99] == 5).all() == (model is inside)
    with pytest.raises(TracefitError, match="resize_token_embeddings first"):
        jitted.resize_token_embeddings(104)


@on_ranks(2)
def test_folders_of_one_name_with_different_weights(tmp_path):
    build("llama", seed=dist.get_rank()).save_pretrained(
        own := tmp_path / str(dist.get_rank()) / "model", is_main_process=True
    )
    save_file(build("llama", seed=dist.get_rank()).state_dict(), own / "model.safetensors")
    os.chdir(own.parent)
    with pytest.raises(TracefitError, match="whose bytes give the digest"):
        loaded(lambda: construct("llama"), "model", FSDP())


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """The Hub's cache, with two revisions of one model, and no Hub."""
    repository = tmp_path / "cache" / "models--tests--llama"
    (repository / "refs").mkdir(parents=True)
    for seed, revision in enumerate(["main", "step1"]):
        (repository / "refs" / revision).write_text(commit := str(seed) * 40)
        build("llama", seed).save_pretrained(repository / "snapshots" / commit)
    build("llama", 2).save_pretrained(
        repository / "snapshots" / ("0" * 40) / "ema", variant="fp16", max_shard_size="20KB"
    )
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    return repository


@pytest.mark.parametrize(
    ("of_config", "options", "seed"),
    [
        ("step1", {}, 1),
        (None, {}, 0),
        (None, {"revision": "step1"}, 1),
        (None, {"subfolder": "ema", "variant": "fp16"}, 2),
    ],
)
def test_revisions_subfolders_and_variants(cache, of_config, options, seed):
    config = on_meta(lambda: AutoConfig.from_pretrained("tests/llama", revision=of_config))
    jitted = loaded(lambda: AutoModelForCausalLM.from_config(config), "tests/llama", **options)
    assert_equal(full_state_dict(jitted), build("llama", seed).state_dict())
    assert "commit" not in jitted.config.to_json_string()


def test_the_revision_of_a_config_from_outside_meta_init(cache):
    def weights():
        config = AutoConfig.from_pretrained("tests/llama", revision="step1")
        return full_state_dict(loaded(lambda: AutoModelForCausalLM.from_config(config), "tests/llama"))

    with pytest.warns(UserWarning, match="from main, though the cache also has step1"):
        weights()
    (cache / "snapshots" / ("0" * 40)).rename(cache / "snapshots" / ("2" * 40))
    with pytest.raises(TracefitError, match="one of 2 revisions"):
        weights()
    shutil.rmtree(cache / "snapshots" / ("2" * 40))
    assert_equal(weights(), build("llama", 1).state_dict())


def test_an_outage_is_no_missing_file(cache, monkeypatch):
    download = huggingface_hub.hf_hub_download

    def failing(name, file, **options):
        if file in broken:
            raise huggingface_hub.errors.LocalEntryNotFoundError("") from ConnectionError("503")
        return download(name, file, **options)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", failing)
    for name in (broken := ["generation_config.json"]):
        (cache / "snapshots" / ("0" * 40) / name).unlink()
    with pytest.warns(UserWarning, match=r"without generation_config\.json, if it has one.*503"):
        loaded(lambda: construct("llama"), "tests/llama")
    broken.append("model.safetensors")
    (cache / "snapshots" / ("0" * 40) / "model.safetensors").unlink()
    with pytest.raises(TracefitError, match=r"has not said that it is missing.*503"):
        loaded(lambda: construct("llama"), "tests/llama")


@pytest.mark.parametrize("kind", ["scales", "packed"])
def test_a_quantized_checkpoint_is_refused_as_such(kind, base):
    state, key = load_file(base / "model.safetensors"), "model.layers.0.mlp.up_proj.weight"
    config = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "any"}}))
    loaded(lambda: construct("llama"), base)
    changes = {f"{key}_scale": torch.ones(1)} if kind == "scales" else {key: torch.ones(768, 1, dtype=torch.uint8)}
    save_file({name: each.clone() for name, each in state.items()} | changes, base / "model.safetensors")
    with pytest.raises(TracefitError, match="is quantized"):
        loaded(lambda: construct("llama"), base)


@pytest.mark.parametrize("sizes", [(30_000, 40_000), (10**9, 40_000), (40_000, 10**9)], ids=["shards", "more", "one"])
def test_an_export_that_stops_anywhere_leaves_the_old_model_or_the_new(sizes, tmp_path, monkeypatch):
    models = build("llama", 0), build("llama", 1, intermediate_size=40)
    monkeypatch.setattr(safetensor, "MOST_FILE_BYTES", sizes[0])
    export(folder := tmp_path / "model", models[0])
    monkeypatch.setattr(safetensor, "MOST_FILE_BYTES", sizes[1])
    copies = (tmp_path / str(count) for count in itertools.count())

    def stop_here(frame, event, function):
        if event == "c_return" and function in (os.replace, os.rename, os.unlink):
            shutil.copytree(folder, next(copies), symlinks=True)

    sys.setprofile(stop_here)
    try:
        export(folder, models[1])
    finally:
        sys.setprofile(None)
    assert not any(each.is_symlink() or each.name.startswith(".") for each in folder.iterdir())
    found = []
    for each in sorted(tmp_path.glob("[0-9]*"), key=lambda path: int(path.name)):
        opened = AutoModelForCausalLM.from_pretrained(each)
        found.append(opened.config.intermediate_size == 40)
        assert_equal(opened.state_dict(), models[found[-1]].state_dict())
    assert found == sorted(found) and len(set(found)) == 2

    stopped = tmp_path / str(found.index(True))
    monkeypatch.setattr("psutil.pid_exists", lambda process: False)
    export(stopped, models[1])
    assert sorted(os.listdir(stopped)) == sorted(os.listdir(folder))


def test_a_lock_that_another_host_has_left(tmp_path, monkeypatch):
    monkeypatch.setattr(filelock, "FileLock", filelock.SoftFileLock)
    monkeypatch.setattr(sys.modules["tracefit.materialize.save"], "_LOCK_SECONDS", 0.1)
    (tmp_path / ".lock").write_text("1234\nanother-host\n")
    with pytest.warns(UserWarning, match="Waiting"), pytest.raises(TracefitError, match=r"\.lock.*remove that file"):
        save(tmp_path, mlp())
