"""What else scripts give a `Trainer`: adapters of transformers' own, averaging callbacks, uploads, smaller batches."""

import shutil
from types import SimpleNamespace
from unittest import mock

import peft
import pytest
import trl
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests.integrations.runs import assert_runs_alike, assert_same_weights, causal, wait_for_all
from tests.integrations.test_trainer import trainer_for
from tests.integrations.test_trl import LORA
from tests.parity import assert_same, jit
from tests.ranks import on_ranks
from tracefit import FSDP, Fit, TracefitError, explain

NEAR = {"atol": 2e-5, "rtol": 1e-4}


def small(**changes):
    return causal(num_hidden_layers=1, **changes)


@pytest.mark.sweep
@on_ranks(2)
def test_add_adapter_on_shards_saves_and_resumes(tmp_path):
    def adapted():
        (model := small()).add_adapter(peft.LoraConfig(**LORA))
        return model

    def make(model, name):
        return trainer_for(tmp_path, model, name, save_strategy="steps", save_steps=2)

    eager, _ = assert_runs_alike(adapted(), make, FSDP())
    folders = [tmp_path / name / "checkpoint-2" for name in ("jitted", "eager")]
    assert_same(*(load_file(each / "adapter_model.safetensors") for each in folders), **NEAR)
    assert not (folders[0] / "model.safetensors").exists()
    (resumed := make(jit(adapted(), FSDP()), "resumed")).train(str(folders[0]))
    assert_same_weights(resumed.model, eager.model)


@pytest.mark.sweep
@on_ranks(2)
def test_a_callback_that_averages_the_weights(tmp_path):
    def make(model, name):
        return trainer_for(tmp_path, model, name, options={"callbacks": [trl.BEMACallback(1, update_after=1)]})

    assert_runs_alike(small(), make, FSDP(), Fit("9MiB"))
    wait_for_all()
    assert_same(*(load_file(tmp_path / name / "bema/model.safetensors") for name in ("jitted", "eager")), **NEAR)


@pytest.mark.sweep
@on_ranks(2)
def test_the_trainer_uploads_shards(tmp_path):
    def upload_folder(repo_id, folder_path, **_):
        shutil.copytree(folder_path, tmp_path / repo_id)  # It fails if a second rank uploads.

    client = SimpleNamespace(create_repo=lambda name, **_: SimpleNamespace(repo_id=name), upload_folder=upload_folder)
    trainer = trainer_for(tmp_path, jit(small(), FSDP()), hub_model_id="tuned")
    trainer.train()
    with mock.patch("transformers.trainer.hf_api", lambda: client), mock.patch.object(trainer, "create_model_card"):
        trainer.push_to_hub()
    wait_for_all()
    assert_same_weights(trainer.model, AutoModelForCausalLM.from_pretrained(tmp_path / "tuned"))


def check_smaller_batches(folder, *axes):
    def trained(budget, **arguments):
        model = jit(small(vocab_size=4096), *axes, Fit(budget))
        (trainer := trainer_for(folder, model, max_steps=1, gradient_accumulation_steps=1, **arguments)).train()
        return trainer

    with pytest.raises(TracefitError, match="No plan fits"):
        trained(budget := "5.5MiB" if axes else "7MiB", per_device_train_batch_size=7)
    found = trained(budget, per_device_train_batch_size=7, auto_find_batch_size=True)
    assert 1 <= found._train_batch_size < 7 and explain(found.model).peak_bytes <= 7 * 2**20
    expected = trainer_for(
        folder,
        small(vocab_size=4096),
        max_steps=1,
        gradient_accumulation_steps=1,
        per_device_train_batch_size=found._train_batch_size,
    )
    expected.train()
    assert_same_weights(found.model, expected.model)


@pytest.mark.sweep
def test_auto_find_batch_size(tmp_path):
    check_smaller_batches(tmp_path)


@pytest.mark.sweep
@on_ranks(2)
def test_auto_find_batch_size_on_shards(tmp_path):
    check_smaller_batches(tmp_path, FSDP())
