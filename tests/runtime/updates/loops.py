"""Training loops with an attached optimizer, beside the same loop in eager PyTorch."""

import copy
import functools
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist

from tests.models import WITHOUT_DROPOUT, batch, build, mlp
from tests.parity import assert_same, jit, loss_of, rows, suggested_budget, whole
from tracefit import Fit, TracefitError, attach, explain, full_state_dict

ADAMW = functools.partial(torch.optim.AdamW, lr=0.01, eps=1e-3)  # So that rounding does not become a whole step.


def llama(name="llama", **changes):
    """Its weights outweigh its activations."""
    return build(name, **WITHOUT_DROPOUT | {"hidden_size": 64, "intermediate_size": 256, "use_cache": False} | changes)


def text(seed):
    return batch("llama", seed, length=8)


class Residual(torch.nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def deep(blocks=8):
    """Each block has two matrices of 32 KiB, and their biases."""
    return torch.nn.Sequential(*(Residual(*each) for each in mlp(blocks, 64)))


def vectors(seed):
    return rows(seed, width=64)


def two_groups(parameters, make=ADAMW):
    own = list(parameters)
    small = {"params": [x for x in own if x.ndim < 2], "lr": 0.03, "weight_decay": 0}
    return make([{"params": [x for x in own if x.ndim >= 2], "weight_decay": 0.1}, small])


@dataclass
class Loop:
    """An eager model takes the batches of all ranks."""

    inputs: object = vectors
    micro_batches: int = 1
    clip: float | None = None
    set_to_none: bool = True

    def step(self, model, optimizer, step=0, is_eager=False):
        count = dist.get_world_size() if dist.is_initialized() else 1
        ranks = range(count) if is_eager or count == 1 else [dist.get_rank()]
        for at in range(self.micro_batches):
            for rank in ranks:
                (loss_of(model, self.inputs(100 * step + 10 * at + rank)) / len(ranks)).backward()
        norm = self.clip and whole(torch.nn.utils.clip_grad_norm_(model.parameters(), self.clip))
        optimizer.step()
        optimizer.zero_grad(self.set_to_none)
        return norm

    def assert_alike(self, eager, jitted, steps=range(3), **tolerance):
        """Each is a model and its optimizer. Their learning rates fall."""
        start, norms = copy.deepcopy(eager[0].state_dict()), []
        for model, optimizer in (eager, jitted):
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
            norms.append([(self.step(model, optimizer, x, model is eager[0]), scheduler.step())[0] for x in steps])
        if self.clip:
            assert min(norms[0]) > self.clip
            assert_same(norms[1], norms[0], check_device=False)
        assert_same(full_state_dict(jitted[0]), eager[0].state_dict(), **{"atol": 1e-5} | tolerance, check_device=False)
        assert any(not torch.equal(start[name], each) for name, each in eager[0].state_dict().items())


def attached(model, *transforms, make=ADAMW, in_backward=False):
    """An eager copy and the jitted model, each with its optimizer."""
    eager, jitted = copy.deepcopy(model), jit(model, *transforms)
    optimizer = attach(jitted, make(jitted.parameters()), in_backward=in_backward)
    return (eager, make(eager.parameters())), (jitted, optimizer)


def least_budget(model, inputs, *transforms, to=None, **options):
    _, (jitted, _) = attached(copy.deepcopy(model), *transforms, Fit(1, offload_to=to), **options)
    with pytest.raises(TracefitError, match="No plan fits") as refusal:
        loss_of(jitted, inputs)
    return suggested_budget(refusal)


def weight_bytes(model):
    return sum(each.nbytes for each in model.parameters())


def off_device(jitted):
    """How many weights, gradients and states are on the tier."""
    plan = explain(jitted)._data(False)["plan"]
    return [len(plan[f"{kind}_away"]) for kind in ("weights", "gradients", "states")]
