"""The block formats, against bitsandbytes and against their own definitions."""

import bitsandbytes.functional as bnb
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tracefit.executors.quantized.formats import Packing


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_nf4_has_the_codes_and_values_of_bitsandbytes(dtype):
    weight, packing = torch.randn(6, 128).to(dtype), Packing("nf4", 64, dtype, 128)
    codes, state = bnb.quantize_4bit(weight, blocksize=64, quant_type="nf4")
    packed = packing.pack(weight)
    assert torch.equal(packed.view(12, -1)[:, :32].flatten(), codes.flatten())
    assert torch.equal(packing.unpack(packed), bnb.dequantize_4bit(codes, state))


@given(
    st.sampled_from(["nf4", "int8"]),
    st.sampled_from([torch.float32, torch.bfloat16]),
    st.lists(st.integers(1, 5), min_size=1, max_size=2),
    st.integers(1, 200),
    st.sampled_from([0, 1e-30, 1, 1e30]),
)
def test_rounding_is_near_stable_and_the_same_for_any_rows(format, dtype, outer, width, scale):
    weight, packing = (torch.randn(*outer, width) * scale).to(dtype), Packing(format, 64, dtype, width)
    values = packing.unpack(packed := packing.pack(weight))
    step = 0.16 if format == "nf4" else 0.009
    assert (values.double() - weight.double()).abs().max() <= step * weight.double().abs().max()
    assert torch.equal(packing.unpack(packing.pack(values)), values)
    assert torch.equal(packing.pack(weight[1:]), packed[1:])
