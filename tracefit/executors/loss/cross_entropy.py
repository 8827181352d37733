"""The cross entropy, as the formula whose gradient needs no autograd.

With z for a row's logits, its loss is `scale * logsumexp(z) - linear(z)`. The linear part is the target's logit and,
with label smoothing, a little of every other. Both parts add up over the vocabulary, so ranks can share that.
"""

from collections.abc import Sequence
from typing import Any

import torch

from tracefit.executors.loss.formula import Formula, Ref, Request, Step, Tensors, summed_dtype
from tracefit.integrations import inductor

_CAST = torch.ops.aten._to_copy.default


class CrossEntropy(Formula):
    """The cross entropy of a chunk of logits, with a gradient that is written out.

    Its `results` name its operands: the logits, and for each row the target, that logit's factor, and the scale. With
    label smoothing, two more follow: each row's factor and each column's.

    It returns the log-sum-exp and the linear part. It is given one gradient, that of the rows' losses. A request for no
    values takes the log-sum-exp after that gradient.
    """

    description = "the cross entropy"

    def __init__(self, name: str, has_bias: bool, steps: Sequence[Step], results: Sequence[Ref]) -> None:
        super().__init__(name, has_bias, steps, results)
        self.adjusts = any(each.op is not _CAST for each in steps)  # As a scale or a soft cap does.
        ops = (each.op for each in steps if each.op not in (_CAST, torch.detach))
        self.is_by_columns = all(torch.Tag.pointwise in getattr(each, "tags", ()) for each in ops)
        self.fused_slices = 1 if self.is_by_columns else Formula.fused_slices

    def request(self, extras: Sequence[Any], gradients: Sequence[Any], wanted: Sequence[bool]) -> Request:
        """A request like any formula's, but always with both values, since the gradient needs them."""
        return super().request(extras, gradients, wanted)._replace(values=2)

    def from_column(self, by_row: Tensors, first: int) -> Tensors:
        """The per-row tensors, with the targets shifted for logits that start at column `first` of the vocabulary."""
        return [each - first if first and at == self.results[1].at else each for at, each in enumerate(by_row)]

    def compute(self, request: Request, is_traced: bool, chunk: torch.Tensor, *tensors: torch.Tensor) -> Tensors:
        """Compute one slice's values and, if a gradient is given, overwrite the logits with their gradient.

        A row whose target is not among the chunk's columns has no target logit. Only adjustments to the logits, such as
        a scale or a soft cap, need autograd.
        """
        with torch.set_grad_enabled(self.adjusts and bool(request.given)):
            (adjusted, targets, hits, scales, *smoothing), sources = self.evaluate(request, chunk, tensors)
            adjusted = adjusted.to(summed_dtype(adjusted.dtype))
        logits, made = adjusted.detach(), list[torch.Tensor]()
        if is_traced:
            is_target = torch.arange(logits.size(1), device=chunk.device, dtype=torch.int32) == targets.int()
        else:
            is_own = (places := targets.clamp(0, logits.size(1) - 1)) == targets

        if request.values:
            own = torch.where(is_target, logits, 0) if is_traced else torch.where(is_own, logits.gather(1, places), 0)
            linear = own.sum(1, keepdim=True) * hits
            linear = linear + (logits * smoothing[1]).sum(1, keepdim=True) * smoothing[0] if smoothing else linear
            made += (inductor.logsumexp_in_one_pass(logits) if is_traced else logits.logsumexp(1))[:, None], linear
        if not request.given:
            return made

        incoming, logsumexp, *_ = *tensors[len(request.wanted) :], *made
        gradient, hits = (logits - logsumexp).exp_().mul_(scales * incoming), hits * incoming
        if is_traced:
            gradient = torch.where(is_target, gradient - hits, gradient)
        else:
            gradient.scatter_(1, places, gradient.gather(1, places) - hits * is_own)
        if smoothing:
            gradient.addcmul_(smoothing[0] * incoming, smoothing[1], value=-1)
        if self.adjusts:
            gradient, *others = torch.autograd.grad(adjusted, sources, gradient, materialize_grads=True)
            made += others
        chunk.copy_(gradient)
        return made
