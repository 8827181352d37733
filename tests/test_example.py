import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

ROOT = Path(__file__).parent.parent
SCRIPT = ROOT / "examples" / "finetune.py"
MODEL = "distilbert/distilgpt2"


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(SCRIPT))


def losses_of(*command, says="peak memory by rank", **options):
    options["env"] = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"} | options.get("env", {})
    result = subprocess.run([sys.executable, *map(str, command)], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    assert says in result.stdout
    return [float(loss) for loss in re.findall(r"loss (\S+)", result.stdout)]


def assert_eagers_losses(example, name, losses, ranks):
    """Returns the model as trained, and its last batch."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    sequences = example["sequences_of"](example["TEXT"], AutoTokenizer.from_pretrained(name), model.config)
    optimizer = torch.optim.AdamW(model.parameters(), lr=example["LEARNING_RATE"])
    for step, printed in enumerate(losses):
        ids = torch.stack([sequences[(ranks * step + rank) % len(sequences)] for rank in range(ranks)])
        loss = model(ids, labels=ids).loss
        assert printed == pytest.approx(loss.item(), abs=1e-3)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model, ids


@pytest.fixture(scope="module")
def small_model(tmp_path_factory):
    """A one-layer model without dropout, and with a real tokenizer."""
    folder = tmp_path_factory.mktemp("model")
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.save_pretrained(folder)
    AutoModelForCausalLM.from_pretrained(MODEL, n_layer=1, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0).save_pretrained(
        folder
    )
    return folder


@pytest.mark.download
@pytest.mark.sweep
def test_two_ranks_give_eagers_losses_across_a_resume(example, small_model, tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    command = [*torchrun, SCRIPT, "--model", small_model, "--output", tmp_path, "--budget", "1GiB"]
    losses = losses_of(*command, "--steps", 2) + losses_of(*command, "--steps", 4, "--resume")

    model, ids = assert_eagers_losses(example, small_model, losses, ranks=2)
    assert len(losses) == 4 and losses[-1] < losses[0]
    assert (
        AutoTokenizer.from_pretrained(tmp_path)("ferry").input_ids
        == AutoTokenizer.from_pretrained(MODEL)("ferry").input_ids
    )
    tuned = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert tuned(ids, labels=ids).loss.item() == pytest.approx(model(ids, labels=ids).loss.item(), abs=1e-3)


@pytest.mark.sweep
@pytest.mark.download
@pytest.mark.timeout(900)
def test_smollm2_through_fused_kernels_gives_eagers_losses(example):
    losses = losses_of(SCRIPT, "--fuse", "--budget", "3GiB", "--steps", 4, says="Given to torchcompile")
    assert len(losses) == 4
    assert_eagers_losses(example, "HuggingFaceTB/SmolLM2-135M-Instruct", losses, ranks=1)


@pytest.mark.sweep
@pytest.mark.download
def test_plain_python_with_a_built_wheel_and_lora(small_model, tmp_path):
    build = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation"]
    subprocess.run([*build, "--target", tmp_path / "site", ROOT], check=True)
    assert (tmp_path / "site" / "tracefit.pth").exists()
    (tmp_path / "finetune.py").write_bytes(SCRIPT.read_bytes())
    (tmp_path / "text.txt").write_text("Crème brûlée is served cold.\n", "utf-8-sig", newline="\r\n")
    arguments = ["--model", small_model, "--data", "text.txt", "--steps", 2, "--lora", "--output", "adapter"]
    first, second = losses_of("finetune.py", *arguments, cwd=tmp_path, env={"PYTHONPATH": str(tmp_path / "site")})
    assert second < first
    assert (tmp_path / "adapter" / "adapter_model.safetensors").stat().st_size < 2**20


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_text_in_another_encoding_is_refused(example, tmp_path, encoding):
    (tmp_path / "text.txt").write_text("Crème", encoding)
    with pytest.raises(SystemExit, match="Save it as UTF-8"):
        example["read_text"](tmp_path / "text.txt")


@pytest.mark.download
@pytest.mark.sweep
@pytest.mark.timeout(900)
def test_sft_gives_eagers_losses_on_two_ranks(tmp_path):
    script, name = ROOT / "examples" / "sft.py", "HuggingFaceTB/SmolLM2-135M-Instruct"
    eager = re.sub(
        r"model = thunder.jit.*",
        f"model = AutoModelForCausalLM.from_pretrained({name!r}, dtype=torch.float32)",
        script.read_text(),
    )
    # torch can deadlock while it frees DDP's gloo group, so the reference exits before that.
    eager = eager.replace("end_training()", "wait_for_everyone(), sys.stdout.flush(), os._exit(0)")
    (tmp_path / "eager.py").write_text(eager.replace(" and thunder.cache_misses(model)", " and False"))
    torchrun, losses = (
        ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"],
        [],
    )
    for each, folder in (script, tmp_path / "ours"), (tmp_path / "eager.py", tmp_path / "eager"):
        losses_of(*torchrun, each, "--steps", 3, "--output", folder, says="train_loss")
        history = json.loads((folder / "checkpoint-3" / "trainer_state.json").read_text())["log_history"]
        losses.append([entry["loss"] for entry in history])
    assert losses[0] == pytest.approx(losses[1], abs=1e-3) and len(losses[0]) == 3
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "ours").config.num_hidden_layers == 30


@pytest.mark.parametrize(
    "content, message",
    [
        (b"", "nothing to train on"),
        (b'{"text": "a"}\n{"text": null}', "Line 2 .* no usable"),
        (b'{"messages": "[]"}', "Line 1 .* no usable"),
        (b"a,b", "not JSON"),
        ('{"text": "a"}'.encode("utf-16"), "UTF-8"),
        (b'\xef\xbb\xbf{"text": "a", "id": 1}\r\n\r\n{"text": "b"}\r\n', None),
    ],
)
def test_the_data_of_sft(content, message, tmp_path):
    read = runpy.run_path(str(ROOT / "examples" / "sft.py"))["read_data"]
    (path := tmp_path / "chat[1].jsonl").write_bytes(content)
    if message is None:
        assert read(path).to_dict() == {"text": ["a", "b"]}
    else:
        with pytest.raises(SystemExit, match=message):
            read(path)


@pytest.mark.parametrize("fault", ["already holds a model", "BOM"])
def test_it_refuses_before_it_writes_anything(example, monkeypatch, capsys, tmp_path, fault):
    (tmp_path / "config.json").write_text("\ufeff{}", encoding="utf-8")
    arguments = ["--model", str(tmp_path)] if fault == "BOM" else ["--lora", "--output", str(tmp_path)]
    monkeypatch.setattr(sys, "argv", ["finetune.py", *arguments])
    with pytest.raises(SystemExit) as stop:
        example["main"]()
    assert fault in f"{stop.value} {capsys.readouterr().err}"
    assert os.listdir(tmp_path) == ["config.json"]
