"""The GPU's paths for experts: the unpacking kernel, the adapters' kernel, and exchanges over NCCL."""

import copy

import pytest
import thunder
import torch
import torch.distributed as dist

from tests.models import batch
from tests.parity import assert_near, assert_ranks_train_alike, assert_same_step, backward_on, op_names
from tests.ranks import on_ranks
from tests.test_cuda import ADAMW, on_gpu
from tests.transforms.experts.models import adapted, mixture, rounded_pair
from tracefit import FSDP, ChunkedLoss, ExpertParallel, Fit, Quantize, explain
from tracefit.executors import grouped
from tracefit.executors.low_rank import grouped_addmm
from tracefit.executors.quantized import ops
from tracefit.executors.quantized.formats import Packing

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("format, block", [("nf4", 64), ("int8", 64), ("mxfp4", 32), ("float8", 16)])
def test_the_kernel_unpacks_what_the_cpu_does(format, block, dtype):
    packing = Packing(format, block, dtype, 2 * block + 5)
    codes = torch.randint(256, (3, 7, 3, packing.code_bytes), dtype=torch.uint8)
    scales = {1: torch.randint(0, 200, (3, 7, 3, 1), dtype=torch.uint8), 2: torch.rand(3, 7, 3, 1).bfloat16()}
    packed = packing.rows_of(codes, scales.get(packing.scale_bytes, torch.rand(3, 7, 3, 1)))
    for piece in (lambda x: x, lambda x: x[0], lambda x: x[:, 2:5], lambda x: x[:, :, : packing.block_bytes]):
        ours, expected = packing.unpack_rows(piece(packed.cuda())).cpu(), packing.unpack_rows(piece(packed))
        torch.testing.assert_close(ours, expected, rtol=0, atol=1e-37, equal_nan=True)


@pytest.mark.parametrize("rank, width", [(1, 20), (16, 136)])
def test_grouped_matmuls_of_any_rank_with_empty_groups(rank, width):
    ends = torch.tensor([0, 70, 70, 73, 200], dtype=torch.int32)
    base, rows, stack = torch.randn(200, width), torch.randn(200, rank), torch.randn(5, rank, width)

    def results(base, rows, stack, ends):
        added = grouped_addmm.function(base, rows, stack, ends, alpha=0.5)
        products = grouped.multiply(base, stack.mT, ends), grouped.multiply(rows.T, base, ends)
        return [each.float().cpu() for each in (added, *products)]

    narrow = (each.bfloat16().cuda() for each in (base, rows, stack))
    assert_near(results(*narrow, ends.cuda()), results(base, rows, stack, ends), 0.01)


def test_quantized_experts_with_adapters_match_eager(monkeypatch):
    monkeypatch.setitem(ops._PIECE_BYTES, "cuda", 2**14)
    sizes = {"num_hidden_layers": 1, "num_experts_per_tok": 4, "hidden_size": 128, "moe_intermediate_size": 72}
    model = adapted(mixture(dtype=torch.bfloat16, **sizes)).cuda()
    eager, jitted = rounded_pair(model, Quantize(), ChunkedLoss(), Fit("1GiB"))
    assert_same_step(eager.float(), jitted, backward_on(on_gpu(batch("llama"))), share=0.06)
    assert {"packed_grouped_mm", "grouped_addmm", "dequantize"} <= {*op_names(thunder.last_traces(jitted)[-1])}


@on_ranks(2, on_gpu=True)
def test_expert_parallelism_over_nccl():
    dist.init_process_group("nccl")
    model = mixture(num_hidden_layers=1).cuda()
    assert_ranks_train_alike(
        model, lambda step, rank: on_gpu(batch("llama", 2 * step + rank, 9 + rank)), ExpertParallel(), FSDP()
    )


@pytest.mark.hollow
@pytest.mark.parametrize("is_quantized", [False, pytest.param(True, marks=pytest.mark.sweep)])
@on_ranks(2, on_gpu=True)
def test_all_rows_for_one_rank_stay_within_the_prediction(is_quantized):
    dist.init_process_group("nccl")
    sizes = {"hidden_size": 1024, "moe_intermediate_size": 512, "num_experts": 16, "num_hidden_layers": 1}
    model = mixture(dtype=torch.bfloat16, output_router_logits=False, **sizes).cuda()
    model.model.layers[0].mlp.gate.weight.data.zero_()
    transforms = [ExpertParallel(), FSDP(), ChunkedLoss(), Fit("2GiB", optimizer=ADAMW), *[Quantize()] * is_quantized]
    jitted = thunder.jit(
        adapted(model, 8) if is_quantized else copy.deepcopy(model), transforms=transforms, executors=["torch"]
    )
    del model
    for _ in range(2):
        jitted.zero_grad()
        torch.cuda.reset_peak_memory_stats()
        jitted(**on_gpu(batch("llama", length=2048))).loss.backward()
    assert torch.cuda.max_memory_allocated() <= explain(jitted).peak_bytes
