import os
import subprocess
import sys

import pytest


@pytest.mark.cuda
@pytest.mark.hollow
@pytest.mark.parametrize("values", [("True", "False"), pytest.param(("False", "True"), marks=pytest.mark.sweep)])
def test_of_two_settings_for_the_allocator_the_one_that_torch_reads_stands(values):
    code = """
import torch
from tracefit.compat.allocator import expand_segments
x = torch.empty(2**24, device="cuda")
answer, y = expand_segments(), torch.empty(2**24, device="cuda")
assert {each["is_expandable"] for each in torch.cuda.memory_snapshot()} == {answer}
"""
    names = "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"
    settings = {name: f"expandable_segments:{value}" for name, value in zip(names, values, strict=True)}
    subprocess.run([sys.executable, "-c", code], env=os.environ | settings, check=True)
