"""The manual's code runs, with a tiny model in the place of a downloaded one, and its links lead somewhere."""

import re
import shlex
import signal
from pathlib import Path

import datasets
import peft
import pytest
import thunder
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh

import tracefit
from tests.integrations.runs import texts, tokenizer
from tests.models import batch, build, mlp
from tests.parity import backward_on, jit, op_names, rows
from tests.ranks import on_ranks
from tracefit.report.cli import main

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
HUB_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def blocks(language):
    found = ((page, re.findall(f"```{language}\n(.*?)```", page.read_text(), re.DOTALL)) for page in PAGES)
    return {f"{page.stem}-{at}": code for page, codes in found for at, code in enumerate(codes)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    build("llama", vocab_size=1000).save_pretrained(path := tmp_path_factory.mktemp("model"))
    tokenizer().save_pretrained(path)
    return str(path)


def run(code, folder):
    """A block that does not jit its model gets one that has trained."""
    model, inputs = build("llama", vocab_size=1000), batch("llama")
    scope = {name: getattr(tracefit, name) for name in tracefit.__all__}
    scope |= {each.__name__: each for each in (peft, thunder, torch, tracefit, init_device_mesh)}
    scope |= {"AutoModelForCausalLM": transformers.AutoModelForCausalLM, "MyModel": mlp, "config": model.config}
    scope |= {"name": folder, "base_name": folder, "ids": inputs["input_ids"], "batches": [inputs] * 2}
    scope["data"] = datasets.Dataset.from_dict({"text": texts(4)})
    if "thunder.jit(" not in code and "tracefit.plan(" not in code:
        backward_on(inputs)(model := jit(model, tracefit.FSDP()))
    scope |= {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}
    handler = signal.getsignal(signal.SIGTERM)
    exec(code.replace(HUB_NAME, folder), scope)
    signal.signal(signal.SIGTERM, handler)
    return scope


@pytest.mark.parametrize("name", [name for name, code in blocks("python").items() if "mesh" not in code])
def test_a_block_of_python_runs(name, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = run(blocks("python")[name], folder)
    for each in scope.values():
        if isinstance(each, type) and each.__base__ is tracefit.Gather and each is not tracefit.Float8Gather:
            x = rows(width=8)
            torch.testing.assert_close(jit(mlp(), tracefit.FSDP(gather=each()))(x), mlp()(x), atol=0.01, rtol=0)
    if "step" in scope:
        assert scope["step"](scope["ids"]).requires_grad
    assert not any(each.is_meta for each in scope["model"].parameters())


@pytest.mark.parametrize("name", [name for name, code in blocks("python").items() if "mesh" in code])
@on_ranks(4)
def test_a_block_with_a_mesh_runs(name, folder):
    model = run(blocks("python")[name].replace('"cuda", (4, 2)', '"cpu", (2, 2)'), folder)["model"]
    assert next(model.parameters()).device_mesh.size() == dist.get_world_size()


@on_ranks(2)
def test_the_architectures_traces_are_the_real_ones(folder):
    model = run(blocks("python")["architecture-0"], folder)["model"]
    forward, backward = thunder.last_traces(model), thunder.last_backward_traces(model)
    real = (name for trace in (forward[0], forward[-1], backward[-1]) for name in op_names(trace))
    shown = re.findall(r" = (\w+)\(", blocks("text")["architecture-0"] + blocks("text")["architecture-1"])
    assert shown == [name for name in real if name != "aten_t" and not name.startswith("python_")]


def test_the_paths_in_the_architecture_exist():
    paths = re.findall(r"`([\w/]+(?:/|\.py))`", (ROOT / "docs/architecture.md").read_text())
    assert len(paths) > 20
    assert [each for each in paths if not [*ROOT.glob(each), *ROOT.glob(f"tracefit/**/{each}")]] == []


COMMANDS = [line for code in blocks("sh").values() for line in code.splitlines() if line.startswith("tracefit ")]


def last_transforms(arguments, capsys):
    assert main(arguments) == 0
    return next(x for x in reversed(capsys.readouterr().out.splitlines()) if "tracefit.attach(" not in x)


@pytest.mark.parametrize("line", [pytest.param(x, marks=[pytest.mark.sweep] * (" max" in x)) for x in COMMANDS])
def test_a_command_runs(line, folder, capsys):
    last = last_transforms(shlex.split(line.replace(HUB_NAME, folder))[1:], capsys)
    assert last.startswith("transforms=[") and ("FSDP(" in last) == ("--ranks" in line)


def test_the_profile_is_read(folder, tmp_path, capsys):
    (profile := tmp_path / "gpu.toml").write_text(*blocks("toml").values())
    assert 'Fit("72' in last_transforms(["plan", folder, "--seq", "16", "--device", str(profile)], capsys)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        headings = re.findall("^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
