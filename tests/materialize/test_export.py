import json

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn

from benchmarks.meter import Peak
from tests.materialize.loading import assert_equal, loaded
from tests.models import ARCHITECTURES, build, construct, mlp
from tests.parity import jit
from tests.ranks import on_ranks
from tracefit import FSDP, TracefitError, export, full_state_dict


@on_ranks(2)
def test_from_pretrained_opens_each_architecture(tmp_path):
    for name, (kind, _) in ARCHITECTURES.items():
        export(tmp_path / name, jit(build(name), FSDP()))
        opened, report = kind.from_pretrained(tmp_path / name, output_loading_info=True)
        assert not any(report.values()), name
        assert_equal(opened.state_dict(), build(name).state_dict())

        build(name).save_pretrained(theirs := tmp_path / "theirs" / name)
        dist.barrier()
        assert_equal(*(load_file(folder / "model.safetensors") for folder in (tmp_path / name, theirs)))
        assert len({(folder / "config.json").read_text() for folder in (tmp_path / name, theirs)}) == 1, name


@on_ranks(2)
def test_the_model_is_never_whole(tmp_path):
    jitted = jit(mlp(blocks=8, width=256), FSDP())
    with Peak() as peak:
        export(tmp_path, jitted)
    assert peak.bytes - peak.start <= 2.1 * max(each.nbytes for each in jitted.parameters())
    assert_equal(load_file(tmp_path / "model.safetensors"), full_state_dict(jitted))


def test_the_sources_files_come_along_and_stale_weights_go(tmp_path):
    source, target = tmp_path / "source", tmp_path / "target"
    build("llama").save_pretrained(source)
    (source / "tokenizer.json").write_text("its tokenizer")
    (source / "generation_config.json").write_text('{"temperature": 0.25}')
    build("llama", seed=1).save_pretrained(target, max_shard_size="20KB")
    (target / "notes.txt").write_text("mine")

    export(str(target), loaded(lambda: construct("llama"), source))
    names = {"config.json", "generation_config.json", "model.safetensors", "notes.txt", "tokenizer.json"}
    assert {path.name for path in target.iterdir()} == names
    assert json.loads((target / "generation_config.json").read_text())["temperature"] == 0.25

    (target / "tokenizer.json").write_text("with my tokens")
    with pytest.warns(UserWarning, match="keeps its own tokenizer"):
        export(target, loaded(lambda: construct("llama"), source))
    assert (target / "tokenizer.json").read_text() == "with my tokens"


def test_a_weight_that_was_untied_by_hand_stays_untied(tmp_path):
    model = build("qwen2")
    model.lm_head.weight = nn.Parameter(torch.randn_like(model.lm_head.weight))
    export(tmp_path, jit(model))
    assert_equal(type(model).from_pretrained(tmp_path).state_dict(), model.state_dict())


@on_ranks(2)
def test_refusals_reach_every_rank(tmp_path):
    jitted = jit(mlp(), FSDP())
    (tmp_path / "file").touch()
    with pytest.raises(TracefitError, match="Cannot write to"):
        export(tmp_path / "file", jitted)
    with pytest.raises(TracefitError, match="needs a peft model"):
        export(tmp_path, jitted, merge=True)
    with pytest.raises(TracefitError, match="order of the arguments"):
        export(jitted, tmp_path)
