import functools
import json
import os
import re
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoConfig, AutoModelForCausalLM

import tracefit
from tests.models import batch, build, construct_config
from tests.parity import jit
from tracefit.report.boundary import last_fitting
from tracefit.report.cli import main

ONE_THREAD = os.environ | {"OMP_NUM_THREADS": "1"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / 'a "llama"'
    build("llama", hidden_size=256, intermediate_size=512, attention_dropout=0.0).save_pretrained(path)
    return str(path)


@pytest.fixture
def run(folder, capsys):
    def command(*arguments):
        status = main(["plan", folder, "--seq", "64", "--device", "cpu", "--json", *map(str, arguments)])
        data = json.loads(capsys.readouterr().out)
        assert status == (0 if data["fits"] else 1)
        return data

    return command


def test_documents_make_a_row_cheaper_to_attend_to(run):
    whole, packed = (run("--seq", 2048, "--budget", "1GiB", *each) for each in ([], ["--documents", 64]))
    assert any("32 documents" in line for line in packed["summary"])
    assert packed["estimated_seconds"]["computing"] < 0.7 * whole["estimated_seconds"]["computing"]


def test_float8_is_planned(run):
    result = run("--float8", "tensorwise")
    assert 'Float8Matmul("tensorwise")' in result["transforms"]
    assert any("In float8 (tensorwise, emulated): 14 matmuls" in line for line in result["summary"])


@pytest.mark.sweep
def test_the_line_to_paste_gives_the_planned_peak(folder):
    command = [sys.executable, "-m", "tracefit", "plan", folder, "--batch", "2", "--seq", "256", "--device", "cpu"]
    command += ["--budget", "34MiB", "--optimizer", "adamw"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True, env=ONE_THREAD).stdout.splitlines()
    exec(lines[-1], scope := {**vars(tracefit), "torch": torch, "functools": functools})
    with tracefit.meta_init():
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).train()
    (jitted := jit(model, *scope["transforms"]))(**batch("llama", length=256), use_cache=False).loss.backward()
    assert any("Pass use_cache=False" in line for line in lines)
    assert lines[1:3] == str(tracefit.explain(jitted)).splitlines()[:2]


def test_each_option_changes_the_plan(run, tmp_path):
    usual = run("--ranks", 2, "--optimizer", "adamw")["peak_by_kind"]
    assert usual["optimizer"] >= 2 * usual["weights"] - 1024
    assert run("--ranks", 2, "--dtype", "bf16")["peak_by_kind"]["weights"] < 0.51 * usual["weights"]
    assert run("--ranks", 2, "--optimizer", "adamw", "--lora")["peak_by_kind"]["optimizer"] < 0.2 * usual["optimizer"]
    offloaded = run("--offload", tmp_path, "--offload-parameters", "--save", tmp_path / "plan.html")
    assert offloaded["peak_by_kind"].get("weights", 0) < 1024 and "<svg" in (tmp_path / "plan.html").read_text()
    both = run("--ranks", 8, "--tp", 2, "--param-dtype", "bfloat16")
    assert {each["ranks"] for each in both["collectives"]} == {2, 4}
    assert re.search(r'\(4, 2\).*\ntransforms=\[FSDP\(mesh\["dp"\], param_dtype=torch.bfloat16\), Tens', both["code"])


def test_a_gpus_plan_is_fused_unless_that_is_turned_off(run):
    common = "--device", "h100", "--dtype", "bf16", "--batch", 256, "--budget", "4GiB"
    fused, unfused = run(*common), run(*common, "--no-fuse")
    assert fused["estimated_seconds"]["step"] < unfused["estimated_seconds"]["step"]
    assert fused["peak_bytes"] < unfused["peak_bytes"]
    assert 'executors=["torch"]' in unfused["code"] and "executors" not in fused["code"]


@pytest.mark.parametrize(("option", "word", "harder"), [("batch", "max", 1), ("ranks", "min", -1)])
@pytest.mark.sweep
def test_it_finds_the_boundary(run, option, word, harder):
    common = "--optimizer", "adamw", "--budget", "24MiB" if option == "batch" else "8MiB"
    found = run(f"--{option}", word, *common)
    assert found["fits"] and found[option] > 2
    refusal = run(f"--{option}", found[option] + harder, *common)
    assert not refusal["fits"]
    budget = re.search(r"--budget (\S+) would fit", " ".join(refusal["summary"]))[1]
    assert run(f"--{option}", found[option] + harder, *common[:2], "--budget", budget)["fits"]


@pytest.mark.sweep
def test_the_longest_sequence_and_the_hosts_share(run):
    common = "--device", "h100", "--budget", "200MiB", "--optimizer", "adamw-fused", "--offload", "--no-fuse"
    found = run("--seq", "max", *common)
    assert found["fits"] and found["attach"] and found["host_bytes"] > 0 and found["seq"] > 1024
    assert not run("--seq", found["seq"] * 9 // 8, *common)["fits"]


@pytest.mark.sweep
def test_a_peak_in_the_optimizers_step_gets_advice_that_fits(run, tmp_path):
    common = "--seq", 8, "--optimizer", "adamw", "--budget", "17MiB"
    changes = {each["change"]: each for each in run(*common)["changes"]}
    assert {"--in-backward", "--offload FOLDER"} <= changes.keys() and not any("--seq" in each for each in changes)
    for flags, change in (["--in-backward"], "--in-backward"), (["--offload", tmp_path], "--offload FOLDER"):
        found, told = run(*common, *flags), changes[change]
        assert (found["peak_bytes"], found["disk_bytes"]) == (told["peak_bytes"], told["disk_bytes"])
        assert found["estimated_seconds"]["step"] == told["estimated_seconds"]


@pytest.mark.sweep
def test_a_host_that_is_too_small_is_told_what_it_needs(run):
    common = "--device", "h100", "--optimizer", "adamw-fused", "--offload", "--budget", "80MiB", "--no-fuse"
    refusal = run(*common, "--host-memory", "1MiB")
    assert "host memory" in refusal["summary"][0] and refusal["host_bytes"] > 2**20
    assert 0 < run(*common, *refusal["changes"][0]["change"].split())["host_bytes"] <= refusal["host_bytes"]


def test_no_number_of_ranks_holds_the_activations(run):
    assert not run("--ranks", "min", "--budget", "100KiB")["fits"]


@given(st.lists(st.integers(0, 1000), min_size=1, max_size=200).map(sorted), st.integers(0, 1000))
def test_the_search_is_exact_for_any_rising_need(needs, budget):
    tried = []
    found = last_fitting(range(len(needs)), lambda x: tried.append(x) or needs[x], budget, float)
    assert found == max((x for x, need in enumerate(needs) if need <= budget), default=None) and len(tried) < 25


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("./nowhere --seq 8", "no folder"),
        ("EMPTY --seq 8", "no config.json"),
        ("BROKEN --seq 8", "cannot be read"),
        ("MODEL", "--seq"),
        ("MODEL --seq 8k", "'8k' is not a whole number"),
        ("MODEL --seq 8 --budget 70GBs", "--budget is a positive number"),
        ("MODEL --seq 8 --budget 70", "has no unit"),
        ("MODEL --seq 8 --offload BROKEN/config.json", "takes a folder"),
        ("MODEL --seq 8 --offload=", "takes a folder"),
        ("MODEL --seq 8 --rank 2", "--rank"),
        ("MODEL --seq 8 --ranks 3 --tp 2", "multiple of --tensor-parallel"),
        ("MODEL --seq 8 --batch max --device cpu", "give --budget"),
        ("MODEL --seq 8 --dtype int4", "int4"),
        ("MODEL --seq 8 --device BROKEN/config.json", "cannot be used"),
        ("MODEL --seq 8 --device cpu --offload", "needs a folder"),
        ("MODEL --seq 8 --save plan.txt", "ends in .html"),
    ],
)
def test_a_mistake_gets_one_line(arguments, message, folder, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "EMPTY").mkdir()
    (tmp_path / "BROKEN").mkdir()
    (tmp_path / "BROKEN" / "config.json").write_text("{")
    assert main(["plan", *(folder if each == "MODEL" else each for each in arguments.split())]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize(
    ("name", "changes", "options", "status", "message"),
    [
        ("gpt2", {}, "--seq 65", 2, "only 64 positions"),
        ("bert", {}, "--seq 65", 2, "only 64 positions"),
        ("llama", {"max_position_embeddings": 4}, "", 0, "beyond the 4 positions"),
        ("llama", {"quantization_config": {"quant_method": "gptq"}}, "", 2, "is quantized"),
        ("llama", {"quantization_config": {"quant_method": "gptq"}}, "--dtype bf16", 0, "for plain weights"),
        ("whisper", {}, "", 2, "only text"),
        ("bert", {"architectures": ["BertModel"]}, "", 0, "for a BertForMaskedLM, and the config names BertModel"),
    ],
)
def test_it_never_plans_for_another_model_in_silence(name, changes, options, status, message, tmp_path, capsys):
    construct_config(name, **changes).save_pretrained(tmp_path)
    assert main(["plan", str(tmp_path), "--seq", "8", *options.split()]) == status
    assert message in "".join(capsys.readouterr())


def test_what_a_plan_leaves_out_is_in_every_form_of_it(tmp_path, capsys):
    construct_config("llama", dtype="bfloat16").save_pretrained(tmp_path)
    command = ["plan", str(tmp_path), "--seq", "8", "--save", str(path := tmp_path / "plan.json")]
    texts = []
    for options in (["--budget", "1KiB"], ["--json"], ["--lora", "4"]):
        main([*command, *options])
        texts.append(capsys.readouterr().out)
    for text in (*texts, path.read_text()):
        assert "No optimizer is counted" in text and "--dtype float32 --param-dtype bfloat16" in text
    assert "No report is saved" in texts[0]
    assert re.search(r"dtype=torch.bfloat16, .*LoraConfig\(r=4.*\ntransforms=", texts[2])
    assert "The adapters are float32" in texts[2]


@pytest.mark.parametrize(
    ("start", "changes", "message"),
    [
        ("\ufeff", {}, "BOM"),
        ("", {"num_hidden_layers": 10_000}, "the limit is 512"),
        (" " * 10**7, {}, "the limit is"),
        ("", {"num_hidden_layers": -1}, "cannot be negative"),
        ("", {"model_type": "gpt_neo", "attention_types": [[["global", "local"], 10**9]]}, "repeat something"),
    ],
    ids=["BOM", "deep", "large", "negative", "repeated"],
)
def test_a_config_beyond_the_limits(start, changes, message, tmp_path, capsys):
    config = construct_config("llama").to_dict() | changes
    (tmp_path / "config.json").write_text(start + json.dumps(config), encoding="utf-8")
    assert main(["plan", str(tmp_path), "--seq", "8", "--device", "cpu"]) == 2
    assert message in capsys.readouterr().err


def test_a_huge_device_file(folder, tmp_path, capsys):
    with open(path := tmp_path / "device.toml", "wb") as file:
        file.truncate(5 * 10**9)
    assert main(["plan", folder, "--seq", "8", "--device", str(path)]) == 2
    assert "the limit is 100,000" in capsys.readouterr().err


def test_context_parallel_ranks_and_the_fastest_split(run):
    options = "--seq", 4096, "--ranks", 4, "--optimizer", "adamw"
    alone, split = run(*options), run(*options, "--context-parallel", 2)
    assert split["peak_bytes"] < 0.6 * alone["peak_bytes"] and split["context_ranks"] == 2
    assert 'ContextParallel(parts["cp"])' in split["transforms"] and "(2, 2)" in split["code"]
    found = run(*options, "--context-parallel", "auto", "--tensor-parallel", 1, "--budget", "100MiB")
    rates = {each["context_ranks"]: each["tokens_per_second"] for each in found["splits"] if each["fits"]}
    assert len(rates) > 1 and found["context_ranks"] == max(rates, key=rates.get)


@pytest.mark.parametrize(
    ("options", "message"),
    [(["--ranks", "6", "--cp", "4"], "multiple of --context-parallel"), (["--cp", "auto"], "a --budget")],
)
def test_context_parallel_options_that_do_not_go_together(options, message, folder, capsys):
    assert main(["plan", folder, "--seq", "8", "--device", "cpu", *options]) == 2
    assert message in capsys.readouterr().err


def test_the_command_ends_in_silence():
    result = subprocess.run([sys.executable, "-m", "tracefit", "plan", "--help"], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
