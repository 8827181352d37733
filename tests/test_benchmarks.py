"""The GPU benchmark's contenders, as far as a CPU can run them."""

import pytest

from benchmarks import gpu, gpu_steps
from benchmarks.workloads import TINY


def losses(way, budget=None):
    training = gpu_steps.Training(gpu_steps.Case(TINY, way, budget, device="cpu"))
    for _ in range(3):
        training.step()
    return training.losses


@pytest.mark.parametrize("way", ["checkpointing, in backward", "host checkpoints, tiles", "tracefit, in backward"])
def test_a_contender_trains_as_eager_does(way, monkeypatch):
    monkeypatch.setattr(gpu_steps, "TILE_TOKENS", 8)
    monkeypatch.setitem(gpu_steps.ADAMW.keywords, "lr", 0.01)
    expected = losses("eager")
    assert losses(way, "1GiB") == pytest.approx(expected, abs=0.02) and expected[0] - expected[-1] > 0.2


def test_the_plot_has_every_contender(tmp_path):
    rows = [{"workload": name, **vars(case), "peak_gib": 1, "step_ms": 1} for name, case in gpu.cases()]
    gpu.draw(rows, path := tmp_path / "gpu.svg", is_estimated=True)
    assert all(f">{gpu.label_of(each)}<" in path.read_text() for each in rows) and "estimated" in path.read_text()
