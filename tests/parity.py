"""What it means to match eager PyTorch: results, gradients, buffers, generator state, and weights after two steps."""

import copy
import re

import pytest
import thunder
import torch
from torch.distributed.tensor import DTensor
from torch.utils._pytree import keystr, tree_flatten_with_path

from tracefit import FSDP, Rematerialize, TensorParallel, full_state_dict
from tracefit.transforms.budget import parse_bytes

TOLERANCE = {"rtol": 1e-4, "atol": 1e-6}


def jit(model, *transforms):
    return thunder.jit(model, transforms=list(transforms or [Rematerialize()]))


def pair(model, *transforms):
    """An eager copy and the jitted model."""
    return copy.deepcopy(model), jit(model, *transforms)


def loss_of(model, inputs):
    result = model(**inputs) if isinstance(inputs, dict) else model(inputs.clone())
    return result.float().square().mean() if isinstance(result, torch.Tensor) else result.loss


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def gradients(model):
    return {name: whole(parameter.grad) for name, parameter in model.named_parameters()}


def assert_same(actual, expected, **tolerance):
    torch.testing.assert_close(actual, expected, **TOLERANCE | tolerance)


def assert_near(actual, expected, share):
    """For low precision: each tensor's error is at most this share of its own norm, however small its values are."""
    ours, theirs = (tree_flatten_with_path(each)[0] for each in (actual, expected))
    assert [path for path, _ in ours] == [path for path, _ in theirs]
    for (path, own), (_, other) in zip(ours, theirs, strict=True):
        if isinstance(other, torch.Tensor) and other.is_floating_point():
            error, norm = (own.double() - other.double()).norm(), other.double().norm()
            assert own.shape == other.shape and error <= share * norm, f"{keystr(path)}: {error / norm:.3g} of its norm"
        else:
            assert_same(own, other)


def generator_states():
    return torch.get_rng_state(), torch.cuda.is_initialized() and torch.cuda.get_rng_state()


def assert_same_step(eager, jitted, run, seed=0, share=None, **tolerance):
    """`run(model)` calls backward, and may return something more to compare. A `share` is that of `assert_near`."""
    seen = []
    for model in (eager, jitted):
        model.zero_grad()
        torch.manual_seed(seed)
        seen.append((run(model), gradients(model), dict(model.named_buffers()), generator_states()))
    assert any(gradient is not None for gradient in seen[0][1].values())
    if share is None:
        assert_same(seen[1], seen[0], **tolerance)
    else:
        assert_near(seen[1], seen[0], share)


def backward_on(inputs):
    def run(model):
        loss = loss_of(model, inputs)
        loss.backward()
        return loss

    return run


def assert_trains_alike(eager, jitted, batches):
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9) for model in (eager, jitted)]
    for seed, inputs in enumerate(batches):
        assert_same_step(eager, jitted, backward_on(inputs), seed)
        for optimizer in optimizers:
            optimizer.step()
    assert_same(full_state_dict(jitted), eager.state_dict(), check_device=False)


def assert_ranks_train_alike(model, batch_for, *transforms, steps=2, jitted=None):
    """Call on every rank. The reference runs each rank's batch on its own, with that rank's seed and buffers."""
    rank, ranks = torch.distributed.get_rank(), torch.distributed.get_world_size()
    eagers = [copy.deepcopy(model) for _ in range(ranks)]
    jitted = jit(model, *(transforms or [FSDP()])) if jitted is None else jitted
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.05, momentum=0.9) for each in (jitted, *eagers)]
    for step in range(steps):
        expected = []
        for other, eager in enumerate(eagers):
            torch.manual_seed(step * ranks + other)
            expected.append((backward_on(batch_for(step, other))(eager), torch.get_rng_state()))
        for copies in zip(*(eager.parameters() for eager in eagers), strict=True):
            if made := [each.grad for each in copies if each.grad is not None]:
                mean = torch.stack(made).sum(0) / ranks
                for each in copies:
                    each.grad = mean.clone()

        torch.manual_seed(step * ranks + rank)
        assert_same((backward_on(batch_for(step, rank))(jitted), torch.get_rng_state()), expected[rank])
        assert_same(gradients(jitted), gradients(eagers[rank]))
        assert_same(dict(jitted.named_buffers()), dict(eagers[rank].named_buffers()))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same(full_state_dict(jitted), eagers[0].state_dict(), check_device=False)
    return jitted


def on_every_rank(eager, batch_for, step=0):
    """Add the mean of the ranks' gradients to those of `eager`."""
    ranks = torch.distributed.get_world_size()
    for rank in range(ranks):
        (loss_of(eager, batch_for(step, rank)) / ranks).backward()


def assert_as_close_to_float32(model, jit_of, inputs):
    """The gradients of a jitted `model` in bfloat16 miss those in float32 by about as much as eager's do."""
    narrow = model.bfloat16()
    wide, found = copy.deepcopy(narrow).float(), []
    for each in (wide, copy.deepcopy(narrow), jitted := jit_of(narrow)):
        dtype = next(each.parameters()).dtype
        torch.manual_seed(0)
        backward_on({name: x.to(dtype) if x.is_floating_point() else x for name, x in inputs.items()})(each)
        found.append(torch.cat([x.flatten().float() for x in gradients(each).values() if x is not None]))
    eager, ours = ((each - found[0]).norm() for each in found[1:])
    assert ours <= 1.25 * eager
    return jitted


def mostly_in_the_sweep(names, *quick):
    """Parameters of a test, of which `make test` runs only the `quick` ones. A tuple fills several arguments."""
    assert all(each in names for each in quick)
    return [
        pytest.param(*(name if type(name) is tuple else [name]), marks=[] if name in quick else pytest.mark.sweep)
        for name in names
    ]


def suggested_budget(refusal):
    return parse_bytes(re.search(r'[Tt]ry Fit\("(.*?)"', str(refusal.value))[1])


def op_names(trace):
    return [op.sym.name for op in trace.bound_symbols]


def rows(step=0, rank=0, width=4):
    return torch.randn(3, width, generator=torch.Generator().manual_seed(100 * step + rank))


def split_pair(model, inputs, *transforms, **options):
    """An eager copy and the tensor-parallel model."""
    example = inputs if isinstance(inputs, dict) else (inputs,)
    return pair(model, TensorParallel(example_inputs=example, **options), *transforms)


def held_share(jitted):
    parameters = list(jitted.parameters())
    return sum(each.to_local().numel() for each in parameters) / sum(each.numel() for each in parameters)
