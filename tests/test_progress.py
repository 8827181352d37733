from tests.models import batch, build
from tests.parity import jit
from tracefit import progress


def test_only_a_long_compile_shows_where_it_is(capsys, monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 3600)
    jit(build("llama"))(**batch("llama"))
    assert "Compiling" not in capsys.readouterr().err

    monkeypatch.setattr(progress, "QUIET_SECONDS", 0.001)
    (jitted := jit(build("llama")))(**batch("llama"))
    assert "Compiling LlamaForCausalLM: capturing" in capsys.readouterr().err
    jitted(**batch("llama"))
    assert not capsys.readouterr().err
