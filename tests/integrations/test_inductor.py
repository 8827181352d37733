"""The code that is kept on disk."""

import subprocess
import sys

import pytest
import sympy
import torch
from torch._inductor import config

from tracefit.integrations.inductor import TensorLayout, compile_function, layout_check

ROWS = sympy.Symbol("rows", integer=True, positive=True)
pytestmark = pytest.mark.timeout(900)


def was_stored(factor, rows=5):
    layout = TensorLayout((ROWS, 4), (4, 1), torch.float32, torch.device("cpu"))
    compiled = compile_function(lambda _, x: [x.sin() * factor], [layout], {"rows": rows}, {})
    compiled.finish()
    x = torch.randn(rows, 4)
    torch.testing.assert_close(compiled.run([*[rows] * len(compiled.symbols), x])[0], x.sin() * factor)
    return compiled.was_stored


def test_code_is_found_again_only_for_the_same_graph_and_while_it_is_whole(tmp_path, monkeypatch):
    monkeypatch.setattr("torch._inductor.runtime.cache_dir_utils.cache_dir", lambda: tmp_path)
    assert [was_stored(2), was_stored(2), was_stored(2, rows=9)] == [False, True, True]
    assert not was_stored(3)
    with config.patch(fx_graph_cache=False):
        assert not was_stored(2)
    for path in tmp_path.glob("tracefit/*/*.json"):
        path.write_text(path.read_text()[:-20])
    assert [was_stored(2), was_stored(2)] == [False, True]


@pytest.mark.sweep
def test_a_new_process_runs_the_code_without_the_compilers_imports():
    was_stored(2)
    code = f"import sys, tests.conftest, {__name__} as own; assert own.was_stored(2)"
    subprocess.run([sys.executable, "-c", f"{code} and 'torch._inductor.compile_fx' not in sys.modules"], check=True)


def test_code_without_inputs_is_not_found_on_another_processor(tmp_path, monkeypatch):
    monkeypatch.setattr("torch._inductor.runtime.cache_dir_utils.cache_dir", lambda: tmp_path)
    found = []
    for name in ("one", "one", "other"):
        monkeypatch.setattr("tracefit.integrations.inductor.cache._instruction_sets", lambda name=name: name)
        (compiled := compile_function(lambda _: [torch.ones(64).sin()], [], {}, {})).finish()
        found.append(compiled.was_stored)
    assert found == [False, True, False]


def test_a_layout_check_takes_one_tensor_twice():
    x = torch.ones(2, 2)
    assert layout_check([x, x])(x, x) and not layout_check([x, x])(x, x.t())
