"""Float8 linear layers in eager PyTorch, which cast each operand of each matmul from its full precision."""

import copy

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from tests.parity import jit
from tracefit import Float8Matmul

SCALINGS = "rowwise", "tensorwise"


def rounded(matrix, scaling, is_gradient=False):
    is_rowwise = scaling == "rowwise"
    dtype = torch.float8_e5m2 if is_gradient and not is_rowwise else torch.float8_e4m3fn
    top, amax = torch.finfo(dtype).max, matrix.abs().amax(-1 if is_rowwise else (0, 1), keepdim=True)
    scale = (top / amax.double().clamp(min=1e-12)).float()
    scale = scale.log2().floor().exp2() if is_rowwise else scale
    return (matrix.float() * scale).clamp(-top, top).to(dtype).float() / scale


class Multiply(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, scaling):
        ctx.save_for_backward(x, weight)
        ctx.scaling = scaling
        return (rounded(x, scaling) @ rounded(weight, scaling).T).to(x.dtype)

    @staticmethod
    def backward(ctx, gradient):
        (x, weight), scaling = ctx.saved_tensors, ctx.scaling
        of_x = rounded(gradient, scaling, True) @ rounded(weight.T, scaling).T
        return of_x.to(x.dtype), (rounded(gradient.T, scaling, True) @ rounded(x.T, scaling).T).to(weight.dtype), None


class Linear(nn.Linear):
    def forward(self, x):
        result = Multiply.apply(x.flatten(0, -2), self.weight, self.scaling).unflatten(0, x.shape[:-1])
        return result if self.bias is None else result + self.bias


class Transposed(Conv1D):
    def forward(self, x):
        return Multiply.apply(x.flatten(0, -2), self.weight.T, self.scaling).unflatten(0, x.shape[:-1]) + self.bias


def swapped(model, scaling, left=("head", "lora_", "router")):
    """A copy of the model with float8 layers, apart from those whose names contain one of the `left`."""
    for name, each in (model := copy.deepcopy(model)).named_modules():
        if type(each) in (nn.Linear, Conv1D) and not any(word in name for word in left):
            each.__class__, each.scaling = Linear if type(each) is nn.Linear else Transposed, scaling
    return model


def float8_pair(model, scaling, *transforms):
    return swapped(model, scaling), jit(model, Float8Matmul(scaling), *transforms)
