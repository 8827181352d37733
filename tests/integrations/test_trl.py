import copy
import warnings

import datasets
import peft
import pytest
import thunder
import torch.distributed as dist
import trl

from benchmarks.meter import Peak, live_bytes
from tests.integrations.runs import ARGUMENTS, assert_runs_alike, causal, texts, tokenizer, wait_for_all
from tests.parity import jit, mostly_in_the_sweep
from tests.ranks import on_ranks
from tracefit import FSDP, ChunkedLoss, Fit, Rematerialize, TracefitError, explain

LORA = {"r": 2, "target_modules": "all-linear", "init_lora_weights": False}


def sft(folder, peft_config=None, rows=None, **arguments):
    def make(model, name):
        config = trl.SFTConfig(str(folder / name), **ARGUMENTS | arguments)
        data = datasets.Dataset.from_dict(rows or {"text": texts(31)})
        return trl.SFTTrainer(model, config, None, data, data.take(4), tokenizer(), peft_config=copy.copy(peft_config))

    return make


def dpo(folder, reference=lambda: None, rows=None, **arguments):
    def make(model, name):
        config = trl.DPOConfig(str(folder / name), **ARGUMENTS | arguments)
        columns = {name: texts(15, seed) for seed, name in enumerate(("prompt", "chosen", "rejected"))}
        if not dist.is_initialized() or dist.get_rank() == 0:  # Ranks share precomputed values through its folder.
            datasets.Dataset.from_dict(rows or columns).save_to_disk(folder / name / "data")
        wait_for_all()
        data = datasets.load_from_disk(folder / name / "data")
        return trl.DPOTrainer(model, reference(), config, None, data, None, tokenizer())

    return make


def grpo(folder, **arguments):
    def reward(completions, **_):
        return [float(each.count("1")) for each in completions]

    def make(model, name):
        sizes = {"num_generations": 2, "max_completion_length": 5, "max_steps": 2, "temperature": 0.8}
        config = trl.GRPOConfig(str(folder / name), **ARGUMENTS | sizes | arguments)
        return trl.GRPOTrainer(
            model, reward, config, datasets.Dataset.from_dict({"prompt": texts()}), None, tokenizer()
        )

    return make


def saved(folder, name="llama"):
    """TRL loads its reference model from where the trained one came."""
    causal(name).save_pretrained(folder / "start")
    wait_for_all()
    model = causal(name)
    model.config.name_or_path = str(folder / "start")
    return model


def adapted(model):
    return peft.get_peft_model(model, peft.LoraConfig(**LORA))


RUNS = {
    "sft": lambda x: (causal(), sft(x, eval_strategy="steps", eval_steps=2)),
    "sft, packed, capped": lambda x: (causal("gemma2"), sft(x, packing=True, max_length=24)),
    "sft, adapted": lambda x: (adapted(causal()), sft(x, loss_type="dft")),
    "sft, adapted by the trainer": lambda x: (causal(), sft(x, peft.LoraConfig(**LORA))),
    "sft, experts": lambda x: (causal("mixtral", router_jitter_noise=0.0), sft(x)),
    "dpo": lambda x: (saved(x), dpo(x, sync_ref_model=True, ref_model_sync_steps=2, use_weighting=True)),
    "dpo, adapted": lambda x: (adapted(causal()), dpo(x)),
    "dpo, precomputed": lambda x: (causal(), dpo(x, lambda: causal(seed=1), precompute_ref_log_probs=True)),
    "grpo": lambda x: (saved(x), grpo(x, beta=0.1)),
    "grpo, adapted": lambda x: (adapted(causal()), grpo(x, beta=0.1, num_iterations=2)),
}


def check(folder, name, *transforms):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "ChunkedLoss|This step exceeds|Each new size")
        return assert_runs_alike(*RUNS[name](folder), *transforms)[1]


@pytest.mark.parametrize("name", mostly_in_the_sweep(RUNS, "sft, adapted", "dpo", "grpo"))
def test_on_one_rank(name, tmp_path):
    trainer = check(tmp_path, name, ChunkedLoss(), Fit("30MiB"))
    if name in ("sft, adapted", "dpo", "grpo"):
        assert "Padding is dropped" in str(explain(trainer.model)), str(explain(trainer.model))


@pytest.mark.sweep
def test_packing_compiles_for_its_first_two_batches_at_most(tmp_path):
    trainer = sft(tmp_path, packing=True, max_length=24, max_steps=8)(jit(causal(), ChunkedLoss(), Fit("30MiB")), "run")
    trainer.train()
    assert thunder.cache_misses(trainer.model) <= 2 and " documents" in str(explain(trainer.model))


@pytest.mark.parametrize("name", mostly_in_the_sweep(RUNS, "sft, adapted by the trainer"))
@on_ranks(2, timeout=250)
def test_on_shards(name, tmp_path):
    check(tmp_path, name, FSDP(), ChunkedLoss(), Fit("30MiB"))


@pytest.mark.sweep
def test_its_own_chunks_need_no_chunked_loss(tmp_path):
    check(tmp_path, "sft", Rematerialize())


@pytest.mark.parametrize("make", [sft, dpo, grpo])
def test_no_trainer_gets_around_the_budget(make, tmp_path):
    with pytest.raises(TracefitError, match="No plan fits"):
        make(tmp_path)(jit(saved(tmp_path), Fit(1)), "run").train()


def test_an_older_version_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("tracefit.compat.versions.metadata", type("Old", (), {"version": lambda _: "0.29.1"}))
    with pytest.raises(TracefitError, match=r"this is 0\.29\.1"):
        sft(tmp_path)(jit(causal()), "run")


@pytest.mark.sweep
@pytest.mark.parametrize("kind", ["sft", "dpo"])
def test_a_run_stays_within_its_budget(kind, tmp_path):
    """The reference model counts, and so does the optimizer that no one has named."""
    sizes, long = {"vocab_size": 8000, "hidden_size": 64, "num_hidden_layers": 4}, [" w3 w7 w9" * 60] * 8
    rows = {"text": long} if kind == "sft" else {"prompt": texts(8), "chosen": long, "rejected": long}
    options = {"rows": rows, "max_steps": 2, "per_device_train_batch_size": 4 if kind == "sft" else 2}
    make = sft(tmp_path, **options) if kind == "sft" else dpo(tmp_path, lambda: causal(**sizes), **options)
    budget, before = 35 * 2**20, live_bytes()
    trainer = make(jit(causal(**sizes), ChunkedLoss(), Fit(budget)), "run")
    with warnings.catch_warnings(), Peak() as peak:
        warnings.filterwarnings("error", "This step exceeds")
        trainer.train()
    assert 0.7 * budget < peak.bytes - before <= budget
    made = (
        x
        for traces in (thunder.last_traces, thunder.last_backward_traces)
        for x in traces(trainer.model)[-1].bound_symbols
    )
    assert max(getattr(x, "numel", 0) for op in made for x in op.flat_proxy_outs) <= 64 * 8000
