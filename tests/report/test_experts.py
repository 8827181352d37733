"""The dry run of mixtures of experts."""

import json

import pytest
import thunder

import tracefit
from tests.models import batch
from tests.parity import jit
from tests.transforms.experts.models import adapted, config_of, mixture
from tracefit import ChunkedLoss, Fit, Quantize
from tracefit.report.cli import main

WIDE = {"hidden_size": 512, "num_hidden_layers": 1, "dtype": "bfloat16"}


@pytest.fixture
def run(tmp_path, capsys):
    def command(name, *arguments, **changes):
        sizes = {"qwen3_moe": {"moe_intermediate_size": 512, "num_experts": 64}, "gpt_oss": {"intermediate_size": 512}}
        config_of(name, **WIDE | sizes[name] | changes).save_pretrained(tmp_path)
        status, printed = (
            main(["plan", str(tmp_path), "--device", "h100", "--json", *map(str, arguments)]),
            capsys.readouterr(),
        )
        return json.loads(printed.out) if status == 0 else printed.err

    return command


def test_a_quantized_plan_is_the_real_one():
    transforms, inputs = [Quantize(), ChunkedLoss(), Fit("1GiB")], batch("llama")
    planned = tracefit.plan(model := adapted(mixture(num_hidden_layers=1)), inputs, transforms=transforms, device="cpu")
    (jitted := jit(model, *transforms))(**inputs).loss.backward()
    assert planned.peak_bytes == tracefit.explain(jitted).peak_bytes and thunder.cache_misses(jitted) == 1


def test_quantize_packs_the_experts_and_qlora_says_that_it_does_not(run):
    ours = run("qwen3_moe", "--seq", 64, "--lora", "--quantize", "nf4", "--lora-targets", "q_proj,experts.down_proj")
    theirs = run("qwen3_moe", "--seq", 64, "--qlora")
    assert ours["peak_by_kind"]["weights"] < 0.35 * theirs["peak_by_kind"]["weights"]
    assert 'Quantize("nf4")' in ours["transforms"] and any("--quantize nf4" in each for each in theirs["summary"])
    assert any("add experts.gate_up_proj to --lora-targets" in each for each in ours["summary"])


def test_a_checkpoint_in_mxfp4_is_planned_packed(run):
    result = run("gpt_oss", "--seq", 64, "--lora", quantization_config={"quant_method": "mxfp4"})
    assert any("2 weights in mxfp4" in each for each in result["summary"])


def test_auto_moves_few_tokens_and_gathers_the_experts_for_many(run):
    few, many = (
        run(
            "qwen3_moe",
            "--ranks",
            8,
            "--seq",
            1024,
            "--batch",
            rows,
            "--expert-parallel",
            "auto",
            hidden_size=4096,
            num_experts=256,
        )
        for rows in (1, 128)
    )
    assert [len(each["splits"]) for each in (few, many)] == [2, 2]
    assert (few["expert_ranks"], many["expert_ranks"]) == (8, 1) and "ExpertParallel()" in few["transforms"]


def test_fewer_expert_ranks_than_ranks_have_replicas(run):
    result = run("qwen3_moe", "--ranks", 8, "--seq", 64, "--expert-parallel", 2)
    assert 'FSDP(mesh["dp", "ep"]), ExpertParallel(mesh["ep"])' in result["code"]
    assert any("Expert parallel over 2 ranks" in each for each in result["summary"])


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["--quantize", "nf4"], "need --lora"),
        (["--lora", "--lora-targets", "w1"], "names w1"),
        (["--ranks", 4, "--expert-parallel", 3], "multiple of --expert-parallel"),
    ],
)
def test_bad_options_are_named(run, arguments, message):
    assert message in run("qwen3_moe", "--seq", 64, *arguments)


def test_an_adapters_folder_names_its_base_model(tmp_path, capsys):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": "org/base"}))
    assert main(["plan", str(tmp_path), "--seq", "8"]) == 2 and "'org/base'" in capsys.readouterr().err
