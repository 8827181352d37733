"""The code that is kept on disk. Each `compile_function` here is as a new process's."""

import pytest
import sympy
import torch
from torch._inductor import config

from tracefit.compat.inductor import TensorLayout, compile_function

ROWS = sympy.Symbol("rows", integer=True, positive=True)
pytestmark = pytest.mark.timeout(900)


def was_stored(factor, rows=5, dtype=torch.float32):
    layout = TensorLayout((ROWS, 4), (4, 1), dtype, torch.device("cpu"))
    compiled = compile_function(lambda _, x: [x.sin() * factor], [layout], {"rows": rows}, {})
    compiled.finish()
    x = torch.randn(rows, 4, dtype=dtype)
    torch.testing.assert_close(compiled.run([*[rows] * len(compiled.symbols), x])[0], x.sin() * factor)
    return compiled.was_stored


def test_code_is_found_again_only_for_the_same_graph_and_while_it_is_whole(tmp_path, monkeypatch):
    monkeypatch.setattr("torch._inductor.runtime.cache_dir_utils.cache_dir", lambda: tmp_path)
    assert [was_stored(2), was_stored(2), was_stored(2, rows=9)] == [False, True, True]
    assert not was_stored(3) and not was_stored(2, dtype=torch.float64)
    with config.patch(fx_graph_cache=False):
        assert not was_stored(2) and not was_stored(2)
    for path in tmp_path.glob("tracefit/*/*.json"):
        path.write_text(path.read_text()[:-20])
    assert [was_stored(2), was_stored(2)] == [False, True]
