import copy
import re

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import tracefit
from benchmarks.meter import allocator_peak, live_bytes
from tests.models import Apply, batch, build, construct, mlp
from tests.parity import assert_same, jit, rows
from tests.ranks import on_ranks
from tracefit import FSDP, ChunkedLoss, Fit, Offload, Rematerialize, TensorParallel, TracefitError, explain, plan

WIDER = {"hidden_size": 128, "intermediate_size": 256}


def meta(name="llama", **changes):
    with tracefit.meta_init():
        return construct(name, **changes).train()


def real_report(inputs, *transforms):
    jitted = jit(build("llama", **WIDER), *transforms)
    jitted(**inputs).loss.backward()
    return explain(jitted), jitted


def test_it_predicts_a_measured_peak_and_touches_nothing(tmp_path):
    inputs, model = batch("llama", length=256), build("llama", **WIDER)
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    transforms = [ChunkedLoss(), Offload("*.layers.0", to=tmp_path / "tier", parameters=True), Fit("30MiB")]
    report = plan(model, inputs, transforms=transforms, device="cpu")
    assert_same((model.state_dict(), torch.get_rng_state()), (before, state))
    assert not (tmp_path / "tier").exists()
    assert report.peak_bytes == real_report(inputs, *transforms)[0].peak_bytes

    others = live_bytes()
    _, jitted = real_report(inputs, Rematerialize())
    jitted.zero_grad()
    measured = live_bytes() - others + allocator_peak(lambda: jitted(**inputs).loss.backward())
    predicted = plan(meta(**WIDER), inputs, transforms=[Rematerialize()], device="cpu").peak_bytes
    assert predicted == pytest.approx(measured, rel=0.03)


@pytest.mark.sweep
@on_ranks(4)
def test_it_has_the_plan_of_the_first_of_real_ranks():
    inputs, mesh = batch("llama", length=64), init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    fit = Fit("4MiB", optimizer=torch.optim.AdamW)
    for real, simulated, across in [
        ([FSDP(param_dtype=torch.bfloat16)], None, None),
        ([TensorParallel(), ChunkedLoss()], None, None),
        ([FSDP(mesh["dp"]), TensorParallel(mesh["tp"]), fit], [FSDP(), TensorParallel(), fit], 2),
    ]:
        report, _ = real_report(inputs, *real)
        if dist.get_rank() == 0:
            dry = plan(meta(**WIDER), inputs, transforms=simulated or real, ranks=4, tensor_ranks=across, device="cpu")
            assert dry.peak_bytes == report.peak_bytes
            assert dry._facts.collectives == report._facts.collectives != []


def test_a_gpus_attention_saves_no_scores_even_with_dropout():
    def peak(length, device):
        model, inputs = meta().to(torch.bfloat16), batch("llama", length=length, size=1)
        return plan(model, inputs, device=device).peak_bytes

    assert peak(4096, "h100") < 2.1 * peak(2048, "h100") and peak(4096, "cpu") > 3.5 * peak(2048, "cpu")
    report = plan(meta(), batch("llama", length=1024), transforms=[Offload()], device="h100")
    assert re.search("Offloaded to host memory: [1-9]", str(report))
    assert not dist.is_initialized()


def test_it_says_what_it_cannot_count():
    text = str(plan(meta("t5"), batch("t5"), device="a100-80gb"))
    assert "cannot tell what a GPU's attention saves" in text and "Estimated from the profile of a100-80gb" in text


def test_a_profile_file_sets_the_estimate(tmp_path):
    (slow := tmp_path / "slow.toml").write_bytes(b'\xef\xbb\xbfmemory = "1GiB"\r\nflops = 1e6\r\n')
    reports = [plan(mlp(width=64), (rows(width=64),), device=each) for each in (slow, "cuda")]
    seconds = [each._facts.estimated_seconds()["computing"] for each in reports]
    assert seconds[0] > 10 * seconds[1] and reports[0].peak_bytes == reports[1].peak_bytes


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("cannot use 2 ranks", {"ranks": 2}),
        ("positive integer", {"ranks": 0}),
        ("must say how many", {"transforms": [FSDP(), TensorParallel()], "ranks": 4}),
        ("must divide", {"transforms": [FSDP(), TensorParallel()], "ranks": 4, "tensor_ranks": 3}),
        ("tracefit's own transforms", {"transforms": [FSDP]}),
        ("Did you mean h100", {"device": "h10"}),
        ("Did you mean h100[?]", {"device": "H100-80GB"}),
        ("Did you mean a100-40gb or a100-80gb", {"device": "a100"}),
        ("more than the 23.6 GiB", {"device": "rtx4090", "transforms": [Fit("30GiB")]}),
        ("No plan fits", {"transforms": [Fit(1)]}),
        ("Keep one", {"transforms": [Fit("1GB", optimizer=torch.optim.SGD)], "optimizer": torch.optim.Adam}),
    ],
)
def test_a_bad_request_is_refused(message, options):
    with pytest.raises(TracefitError, match=message):
        plan(mlp(), (rows(width=8),), **options)


@pytest.mark.parametrize(
    ("heads", "width", "is_masked", "is_fused"),
    [(2, 36, False, True), (4, 32, True, True), (2, 32, True, False), (4, 36, True, False), (2, 264, False, False)],
)
def test_attention_is_fused_only_where_every_gpu_has_a_kernel(heads, width, is_masked, is_fused):
    def attend(self, query, key, mask):
        return torch.nn.functional.scaled_dot_product_attention(query, key, key, mask, enable_gqa=True).sum()

    query, key = (torch.zeros(1, x, 1024, width, dtype=torch.bfloat16, requires_grad=True) for x in (4, heads))
    mask = torch.ones(1024, 1024, dtype=torch.bool) if is_masked else None
    report = plan(Apply(attend), (query, key, mask), device="a100-80gb")
    assert (report.peak_bytes < 4 * 4 * 1024**2) == ("cannot tell" not in str(report)) == is_fused


def test_it_says_when_the_peak_is_more_than_the_device_has():
    small, large = (str(plan(mlp(), (torch.empty(x, 8, device="meta"),), device="rtx4090")) for x in (8, 2**28))
    assert "not fit" not in small and "does not fit on rtx4090" in large


def test_a_gpus_autocast_is_not_ignored():
    torch.set_autocast_enabled("cuda", True)  # Without a GPU, torch.autocast turns itself off.
    try:
        with pytest.raises(TracefitError, match="autocast"):
            plan(mlp(), (rows(width=8),), device="h100")
    finally:
        torch.set_autocast_enabled("cuda", False)


@pytest.mark.parametrize(("line", "message"), [("memory = 80", "has no unit"), ("flops = 67", "single operations")])
def test_a_profiles_number_that_lacks_its_unit_is_refused(line, message, tmp_path):
    (path := tmp_path / "gpu.toml").write_text(line)
    with pytest.raises(TracefitError, match=message):
        plan(mlp(), (rows(width=8),), device=path)


def test_a_gpus_attention_with_dropout_is_not_split_and_few_key_heads_need_no_gpu():
    def summary(dropout, transform, ranks):
        model = build("llama", attention_dropout=dropout, num_hidden_layers=1).bfloat16()
        return repr(tracefit.plan(model, batch("llama", length=16), transforms=[transform], ranks=ranks, device="h100"))

    assert "exchanges tokens for heads" in summary(0.0, tracefit.ContextParallel(), 2)
    assert "whole inputs: attention" in summary(0.1, tracefit.ContextParallel(), 2)
    assert "over 4 ranks" in summary(0.0, tracefit.TensorParallel(), 4)
