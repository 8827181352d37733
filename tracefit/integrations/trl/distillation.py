"""TRL's `DistillationTrainer` and `GKDTrainer`, which compute their loss outside the model from two models' outputs.

Here the teacher, the student and the loss run as one call of the jitted student, so the loss is chunked and planned.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from wrapt import when_imported

from tracefit.errors import TracefitError
from tracefit.integrations.training.training import Training
from tracefit.integrations.transformers.trainer import training_of
from tracefit.integrations.trl.trainers import DISTILLATION, GKD
from tracefit.patching import around, replaced

_TEXT = ("prompt_ids", "prompt_mask", "completion_ids", "completion_mask", "tool_mask")
_IMAGES = (
    *("pixel_values", "image_grid_thw", "pixel_attention_mask", "spatial_shapes", "image_sizes", "token_type_ids"),
    *("mm_token_type_ids", "image_position_ids"),
)


def hook_into_distillation() -> None:
    """Patch both trainers' `compute_loss`, now or when the program imports them."""

    def on_jitted(ours: Callable[..., Any], usual: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        if (training := training_of(trainer)) is None:
            return usual(trainer, *args, **kwargs)
        return ours(trainer, training, functools.partial(usual, trainer), *args, **kwargs)

    def patch(name: str, ours: Callable[..., Any], module: Any) -> None:
        around(getattr(module, name), "compute_loss", functools.partial(on_jitted, ours))

    for (module, name), ours in (DISTILLATION, _distillation_loss), (GKD, _gkd_loss):
        when_imported(module)(functools.partial(patch, name, ours))


def _logits(student: Any, teacher: Any, inputs: dict[str, Any]) -> list[torch.Tensor]:
    with torch.no_grad():
        taught = teacher(**inputs, use_cache=False).logits
    return [student(**inputs, use_cache=False).logits, taught]


def _gkd(student: Any, teacher: Any, inputs: Any, labels: torch.Tensor, loss: Any, options: Any) -> torch.Tensor:
    is_autocast = torch.is_autocast_enabled(labels.device.type)  # Then accelerate widens a model's outputs.
    logits = ((x.float() if is_autocast else x)[:, :-1] for x in _logits(student, teacher, inputs))
    return loss(*logits, labels=labels[:, 1:], **options)


def _gkd_loss(
    trainer: Any,
    training: Training,
    usual: Any,
    model: Any,
    inputs: Any,
    return_outputs: bool = False,
    num_items_in_batch: Any = None,
) -> Any:
    if return_outputs and trainer.compute_metrics is not None:  # That needs the logits themselves.
        return usual(model, inputs, return_outputs, num_items_in_batch)
    own = {name: inputs[name] for name in ("input_ids", "attention_mask")}
    count = None if num_items_in_batch is None else torch.as_tensor(num_items_in_batch)
    rest = inputs["labels"], trainer.generalized_jsd_loss, {"beta": trainer.beta, "num_items_in_batch": count}
    with trainer.accelerator.autocast():
        loss = training.distil(model, trainer.teacher_model, _gkd, own, *rest)
    return (loss, {}) if return_outputs else loss


def _divergence(student: torch.Tensor, teacher: torch.Tensor, beta: float) -> torch.Tensor:
    """Each token's generalized Jensen-Shannon divergence, from log-probabilities. At 0 and 1 it is a KL divergence."""

    def kl(one: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
        return (one.exp() * (one - other)).sum(-1)

    if beta in (0, 1):
        return kl(student, teacher) if beta else kl(teacher, student)
    mixture = torch.logaddexp(student + math.log1p(-beta), teacher + math.log(beta))
    return beta * kl(teacher, mixture) + (1 - beta) * kl(student, mixture)


def _sums(student: Any, teacher: Any, inputs: Any, mask: torch.Tensor, beta: float, temperature: float) -> Any:
    """The sums of the divergence and of the student's entropy, over the completion's tokens that `mask` counts."""
    start, is_ignored = inputs["input_ids"].size(1) - mask.size(1) - 1, mask == 0
    own, taught = ((x[:, start:-1].float() / temperature).log_softmax(-1) for x in _logits(student, teacher, inputs))
    entropy = -(own.detach().exp() * own.detach()).sum(-1)
    return [each.masked_fill(is_ignored, 0).sum() for each in (_divergence(own, taught, beta), entropy)]


def _distillation_loss(trainer: Any, training: Training, usual: Any, *args: Any, **kwargs: Any) -> Any:
    """Let TRL count the tokens and log the metrics, and stand in for the method that it redirects through the model."""
    if len(trainer.teacher_models) != 1 or "_compute_loss" in _overridden(trainer):
        raise TracefitError(
            f"With a jitted model, {type(trainer).__name__} takes one teacher, and no _compute_loss of its own, which "
            "would read the head's weight outside the model. Use a model that is not jitted."
        )

    def compute(model: Any, _: Any, __: Any, ___: Any, inputs: Any, num_items_in_batch: Any) -> Any:
        prompt, prompt_mask, completion, mask, tool_mask = map(inputs.get, _TEXT)
        own = {"input_ids": torch.cat([prompt, completion], 1), "attention_mask": torch.cat([prompt_mask, mask], 1)}
        own |= {name: inputs[name] for name in _IMAGES if inputs.get(name) is not None}
        mask = mask if tool_mask is None else mask * tool_mask
        (teacher,) = trainer.teacher_models.values()
        with trainer.accelerator.autocast(), training.chunking(True):
            total, entropy = training.distil(model, teacher, _sums, own, mask, trainer.beta, trainer.temperature)
        count = (mask != 0).sum()
        loss = total / (mask.sum().clamp(min=1) if num_items_in_batch is None else num_items_in_batch)
        return loss, entropy, count, torch.stack([total.detach(), count])[:, None]

    with replaced(trainer, "_forward_redirection", compute):
        return usual(*args, **kwargs)


def _overridden(trainer: Any) -> set[str]:
    """The names that classes outside TRL define, before TRL's own."""
    classes = type(trainer).__mro__
    first = next(at for at, each in enumerate(classes) if each.__module__.startswith("trl."))
    return {name for each in classes[:first] for name in vars(each)}
