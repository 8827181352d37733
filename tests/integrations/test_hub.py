"""Uploading shards, with a mock of the Hub's client."""

import shutil
from types import SimpleNamespace
from unittest import mock

import peft
import pytest
import torch.distributed as dist
from huggingface_hub import ModelCard
from transformers import AutoModelForCausalLM

from tests.integrations.runs import assert_same_weights, causal
from tests.integrations.test_trl import LORA
from tests.parity import jit
from tests.ranks import on_ranks
from tracefit import FSDP


def client(folder):
    def create_commit(repo_id, operations, **_):
        (folder / repo_id).mkdir()  # It fails if a second rank uploads.
        for each in operations:
            shutil.copy(each.path_or_fileobj, folder / repo_id / each.path_in_repo)
        return f"a commit to {repo_id}"

    return SimpleNamespace(create_repo=lambda name, **_: SimpleNamespace(repo_id=name), create_commit=create_commit)


@pytest.mark.parametrize("has_adapter", [False, True])
@on_ranks(2)
def test_push_to_hub(has_adapter, tmp_path):
    def make():
        return peft.get_peft_model(causal(), peft.LoraConfig(**LORA)) if has_adapter else causal()

    jitted, hub = jit(make(), FSDP()), "transformers.utils.hub"
    with (
        mock.patch(f"{hub}.hf_api", lambda: client(tmp_path)),
        mock.patch(f"{hub}.create_and_tag_model_card", lambda *_, **__: ModelCard("")),
    ):
        assert jitted.push_to_hub("tuned") == "a commit to tuned"
        jitted.save_pretrained(tmp_path / f"own{dist.get_rank()}", max_shard_size="10KB")
    for folder in tmp_path / "tuned", tmp_path / "own0":
        opened = (
            peft.PeftModel.from_pretrained(causal(), folder)
            if has_adapter
            else AutoModelForCausalLM.from_pretrained(folder)
        )
        assert_same_weights(jitted, opened)
