import os
import subprocess
import sys

import torch


def python(code, **environment):
    return subprocess.run([sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True)


def test_thunder_imports_first_and_the_core_needs_no_transformers():
    result = python(
        "import sys\n"
        "assert not {'torch', 'tracefit', 'thunder'} & set(sys.modules)\n"
        "sys.modules['transformers'] = sys.modules['huggingface_hub'] = None\n"
        "import thunder, torch, tracefit\n"
        "model = thunder.jit(torch.nn.Sequential(torch.nn.Linear(2, 2)), transforms=[tracefit.Rematerialize()])\n"
        "model(torch.ones(2)).sum().backward()\n"
        "print(hasattr(torch.Tensor, 'align_as'))"
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.strip() == str(hasattr(torch.Tensor, "align_as"))


def test_with_the_hook_turned_off_tracefit_comes_first():
    result = python(
        "import sys\nassert 'ThunderFinder' not in str(sys.meta_path)\nimport tracefit, thunder",
        TRACEFIT_NO_IMPORT_HOOK="1",
    )
    assert result.returncode == 0, result.stderr
