"""Plain functions are captured as modules are."""

import dataclasses

import pytest
import thunder
import thunder.torch as ltorch
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from benchmarks.meter import allocator_peak, live_bytes
from tests.models import batch, build, mlp
from tests.parity import assert_same, assert_same_step, gradients, jit, on_every_rank, rows
from tests.ranks import on_ranks
from tracefit import FSDP, ChunkedLoss, Fit, Rematerialize, TracefitError, explain


def chain(x, weights):
    for weight in weights:
        x = x + torch.tanh(F.gelu(x @ weight)) * 0.1
    return x.square().mean()


def test_a_function_keeps_to_its_budget():
    others = live_bytes()
    x, weights = torch.randn(2048, 64), [(torch.randn(64, 64) / 8).requires_grad_() for _ in range(12)]
    budget = (live_bytes() - others + allocator_peak(lambda: chain(x, weights).backward())) // 2
    expected = [each.grad.clone() * 3 for each in weights]
    jitted = thunder.jit(chain, transforms=[Fit(budget)])
    jitted(x, weights).backward()
    peak = live_bytes() - others + allocator_peak(lambda: jitted(x, weights).backward())
    assert peak - sum(each.nbytes for each in expected) <= explain(jitted).peak_bytes <= budget
    assert_same([each.grad for each in weights], expected)
    assert jitted.__name__ == "chain" and "direct capture" in str(explain(jitted))


@dataclasses.dataclass
class Result:
    loss: torch.Tensor
    notes: dict


def test_a_function_follows_what_it_refers_to():
    model, settings = mlp(), {"scale": 2.0}

    def step(x, *, extra=None):
        y = model(x) if extra is None else extra(model(x))
        return Result(y.sum() * settings["scale"], {"input": x, "dtype": y.dtype, "rows": len(y)})

    jitted, x = jit(step, Rematerialize("model.0")), rows(width=8)
    for change in ({}, {"extra": nn.Linear(8, 2)}, {"extra": nn.Linear(8, 2)}, {}):
        settings["scale"] += not change
        result, expected = jitted(x, **change), step(x, **change)
        assert result.notes.pop("input") is expected.notes.pop("input") and result.notes == expected.notes
        assert_same(*(torch.autograd.grad(each.loss, list(model.parameters())) for each in (result, expected)))
    assert thunder.cache_misses(jitted) == 3


@on_ranks(2)
def test_fsdp_shards_the_module_in_a_function():
    eager, model = mlp(), mlp()
    jitted = jit(lambda x: model(x).square().mean(), FSDP())
    jitted(rows(0, dist.get_rank(), 8)).backward()
    on_every_rank(eager, lambda step, rank: rows(step, rank, 8))
    assert_same(gradients(model), gradients(eager))
    assert model[0][0].weight.to_local().shape == (8, 8)


def test_a_function_takes_any_length_and_autocast():
    eager, model = build("llama"), build("llama")

    def loss_of(model, inputs):
        with torch.autocast("cpu"):
            return model(**inputs).loss * 2

    jitted = jit(lambda inputs: loss_of(model, inputs), Rematerialize("model.model.layers.*"))
    for length in (6, 9, 14, 7):
        inputs = batch("llama", length=length)
        assert_same_step(eager, model, lambda x: (jitted(inputs) if x is model else loss_of(x, inputs)).backward())  # noqa: B023
    assert thunder.cache_misses(jitted) == 2


def test_a_functions_loss_is_chunked():
    head, x, y = nn.Linear(8, 50), rows(width=8), torch.tensor([3, 1, 4])
    jitted = jit(lambda x, y: F.cross_entropy(head(x), y), ChunkedLoss())
    assert_same(*(torch.autograd.grad(loss, head.weight) for loss in (jitted(x, y), F.cross_entropy(head(x), y))))
    assert "Loss: 3 rows" in str(explain(jitted))


def test_a_function_that_calls_thunders_symbols_is_interpreted():
    jitted = jit(lambda x: ltorch.mul(x, x).sum(), Fit("1GiB"))
    for width in (4, 5):
        x = rows(width=width).requires_grad_()
        assert_same(torch.autograd.grad(jitted(x), x)[0], 2 * x)
    assert "interpreter, for code that uses its symbols" in str(explain(jitted))


def forgiving(x):
    try:
        return ltorch.sin(x)
    except Exception:
        return x


def test_thunders_dtypes_and_a_symbol_under_try_are_interpreted():
    assert_same(jit(forgiving, Fit("1GiB"))(rows()), rows().sin())
    assert_same(jit(lambda x: x.to(thunder.float64), Fit("1GiB"))(rows()), rows().double())


def test_a_keyword_may_be_called_self_and_an_iterator_is_refused():
    assert_same(jit(lambda self: self * 2, Fit("1GiB"))(self=rows()), rows() * 2)
    with pytest.raises(TracefitError, match="reads an iterator"):
        jit(lambda items: next(items) * 2, Fit("1GiB"))(iter([rows()]))
