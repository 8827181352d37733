import json
import re
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from playwright.sync_api import sync_playwright
from torch import nn

import tracefit
from tests.models import batch, block, build
from tests.parity import backward_on, jit, rows
from tracefit import FSDP, Fit, Offload, Rematerialize, TracefitError, explain
from tracefit.report.names import alike, folded

HOSTILE = "<script>window['x']=\"</script><b>"


def saved(report, path):
    report.save(path)
    return json.loads(path.read_text()) if path.suffix == ".json" else path.read_text()


@pytest.fixture(scope="module")
def report():
    model = build("llama", num_hidden_layers=6)
    transforms = [FSDP(), Rematerialize("*.layers.[0-3].mlp"), Fit("1GiB", optimizer=torch.optim.AdamW)]
    return tracefit.plan(model, batch("llama"), transforms=transforms, ranks=2, device="cpu")


def test_the_kinds_add_up_to_the_peak(report, tmp_path):
    data = saved(report, tmp_path / "report.json")
    assert max(map(sum, zip(*data["memory"].values(), strict=True))) == data["peak_bytes"] == report.peak_bytes
    assert sum(data["peak_by_kind"].values()) == report.peak_bytes
    assert all(re.match(r"transformers/.*py:\d+: `", x["source"]) for x in data["largest_tensors"] if x["source"])


def test_modules_say_what_is_done_to_them_and_why(report, tmp_path):
    data = saved(report, tmp_path / "report.json")
    modules = {each["name"]: each for each in data["modules"]}
    again, kept = modules["model.layers.[0-3].mlp.up_proj"], modules["model.layers.[4-5].mlp.up_proj"]
    assert again["recomputed_bytes"] == kept["saved_bytes"] == 2 * 10 * 48 * 4
    assert again["why"] == ["recomputed: Rematerialize selects it"] and "sharded by FSDP" in kept["weights"][0]
    weights = 4 * build("llama", num_hidden_layers=6).num_parameters()
    assert weights <= sum(x["bytes"] for x in data["collectives"] if x["op"] == "reduce_scatter") < 1.02 * weights


def test_json_has_the_plan_by_the_names_in_the_trace(report, tmp_path):
    data = saved(report, tmp_path / "report.json")
    plan, passes = data["plan"], json.dumps(data["passes"])
    assert plan["reuses_buffers"] and not plan["offloaded"] and "t_lm_head_weight" in plan["kept_gathered"]
    assert any(f"{name}_recomputed" in passes for name in plan["recomputed"])


def test_the_plan_is_shown_by_modules_and_ops(report, tmp_path):
    assert re.search(r"Recomputed in backward: mlp in model\.layers\.\[0-3\] \(16 of \d+ ops\)", str(report))
    assert "Weights gathered only once: all 81" in str(report)
    assert "mlp in model.layers.[0-3]" in saved(report, tmp_path / "a.html")
    assert not re.search(r"\bt(\d+|_\w+)\b", str(report))


def test_a_pass_shows_one_of_the_blocks_that_it_changed_alike(report, tmp_path):
    change = next(x for x in saved(report, tmp_path / "report.json")["passes"] if x["name"] == "rematerialize")
    (hunk,) = (
        x for x in change["hunks"] if any("aten_silu(" in row["text"] and row["sign"] == "+" for row in x["rows"])
    )
    assert (hunk["name"], hunk["phase"]) == ("model.layers.[0-3]", "backward")


def test_a_real_call_reports_its_offloads(tmp_path):
    jitted = jit(block(lambda self, x: self.linear(x).tanh().sin()), Offload(to=tmp_path))
    backward_on(torch.randn(8192, 4))(jitted)
    (row,) = (x for x in saved(explain(jitted), tmp_path / "r.json")["modules"] if x["offloaded_bytes"])
    assert (row["name"], row["offloaded_bytes"]) == ("blocks.0", 2**17) and "Offload selects it" in row["why"][0]
    assert "test_explain.py" in str(explain(jitted)) and "<svg" in explain(jitted)._repr_html_()


def test_a_call_without_gradients_is_drawn(tmp_path):
    with torch.no_grad():
        (jitted := jit(lambda x: x.sin() + 1, Fit("1MiB")))(rows())
    page = saved(explain(jitted), tmp_path / "r.html")
    assert ">forward<" in page and ">backward<" not in page


@pytest.mark.parametrize(("name", "message"), [("report.pdf", "ends in .html"), ("no/report.html", "does not exist")])
def test_a_bad_path_is_refused(report, tmp_path, name, message):
    with pytest.raises(TracefitError, match=message):
        report.save(tmp_path / name)


@given(st.sets(st.integers(0, 30), min_size=2))
def test_a_folded_name_lists_exactly_its_blocks(numbers):
    ((names, _),) = alike((f"layers.{each}.mlp.0", None) for each in numbers)
    ranges = (each.split("-") for each in re.fullmatch(r"layers\.\[(.*)\]\.mlp\.0", folded(names))[1].split(","))
    assert [x for each in ranges for x in range(int(each[0]), int(each[-1]) + 1)] == sorted(numbers)


@pytest.fixture(scope="module")
def browser():
    if (program := shutil.which("chromium") or shutil.which("google-chrome")) is None:
        pytest.skip("needs Chromium")
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program)


def opened(browser, report, path):
    report.save(path)
    page, events = browser.new_page(), []
    page.on("request", lambda request: events.append(request.url))
    page.on("pageerror", events.append)
    page.goto(path.as_uri())
    return page, events


def test_a_diff_is_filtered_by_module(browser, report, tmp_path):
    page, events = opened(browser, report, tmp_path / "report.html")
    page.click("summary:has-text('rematerialize')")
    page.fill("input", "layers.2.mlp.act_fn")  # It is folded into another block.
    shown = page.locator(".diff div:visible").all_inner_texts()
    assert shown and all("mlp.act_fn" in line for line in shown)
    assert page.locator(".added:visible .c1").count()
    page.fill("input", "layers.5.mlp.act_fn")
    assert not page.locator(".diff div:visible").count()
    page.fill("input", "")
    assert page.locator("details.pass:visible").count() == page.locator("details.pass").count()
    assert events == [(tmp_path / "report.html").as_uri()]


def test_a_modules_name_stays_text(browser, tmp_path):
    model = nn.Sequential()
    model.add_module(HOSTILE, nn.Sequential(nn.Linear(4, 4), nn.Tanh()))
    model.add_module("\x1b[2J\n", nn.Sequential(nn.Tanh()))
    backward_on(rows())(jitted := jit(model))
    assert "\x1b" not in str(explain(jitted))
    page, events = opened(browser, explain(jitted), tmp_path / "report.html")
    assert not page.locator("script, b").count() and HOSTILE in page.inner_text("body")
    page.click("summary:has-text('capture')")
    page.fill("input", HOSTILE)
    assert HOSTILE in page.locator(".diff div:visible").first.inner_text() and len(events) == 1
