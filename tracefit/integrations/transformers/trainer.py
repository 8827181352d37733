"""Patches of transformers' `Trainer`, which has no hook for how a model is wrapped, saved or loaded.

For a model without a jitted part, the patched methods behave as before.
"""

import functools
import logging
import os
from collections.abc import Callable, MutableMapping
from typing import Any

import torch
from wrapt import when_imported

from tracefit.compat import versions
from tracefit.errors import TracefitError, listing
from tracefit.integrations.accelerate import accelerator as accelerate
from tracefit.integrations.accelerate.loop import leave_to_trainer
from tracefit.integrations.accelerate.optimizer import unwrapped
from tracefit.integrations.training.training import Training
from tracefit.integrations.trl import trainers as trl
from tracefit.patching import all_replaced, around

# A trainer without tracefit then fails on the checkpoint. With another name it would silently start a new optimizer.
_OPTIMIZER_FOLDER = "optimizer"
_ATTRIBUTE = "_tracefit_training"
_CONTRADICTING = {
    "fsdp": "Use tracefit's FSDP() instead.",
    "deepspeed": "Use tracefit's FSDP() and Offload() instead.",
    "parallelism_config": "Use tracefit's FSDP(mesh), TensorParallel(mesh) and ContextParallel(mesh) instead.",
    "torch_compile": "Under Fit, tracefit compiles the model's kernels itself.",
    "use_liger_kernel": "ChunkedLoss() and Fit fuse the same layers.",
    "activation_offloading": "Use tracefit's Offload(), or Fit(offload_to=...), instead.",
}
_CHECKPOINTING = ("activation_checkpointing", "gradient_checkpointing")
_LONGEST = ("max_length_q", "max_length_k")
_log = logging.getLogger("tracefit")


def hook_into_trainer() -> None:
    """Patch `Trainer`, now or when the program imports it."""
    when_imported("transformers.trainer")(lambda module: _patch(module.Trainer))


def training_of(trainer: Any) -> Training | None:
    """The `Training` of a trainer whose model is jitted, or None for any other trainer."""
    return vars(trainer).get(_ATTRIBUTE)


def _patch(cls: Any) -> None:
    if missing := [name for name in (*_ON_JITTED, "create_accelerator_and_postprocess") if not hasattr(cls, name)]:
        return _refuse_jitted(cls, missing)

    def adopt(trainer: Any, model: Any) -> Training | None:
        vars(trainer)[_ATTRIBUTE] = training = Training.of(model)
        if training is not None:
            _check_settings(trainer, training)
            if training.batch_ranks > 1:  # The default for an iterable dataset would give each rank its own rows.
                trainer.args.accelerator_config.dispatch_batches = False
        return training

    def create_accelerator(usual: Any, trainer: Any) -> None:
        training = adopt(trainer, trainer.model)
        usual(trainer)
        leave_to_trainer(trainer.accelerator)
        if training is not None:
            _join(trainer, training)

    def call_model_init(usual: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        join(trainer, model := usual(trainer, *args, **kwargs))
        return model

    def join(trainer: Any, model: Any) -> None:
        if (training := adopt(trainer, model)) is not None:
            _join(trainer, training)

    def on_jitted(wrapper: Any, usual: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        if _ATTRIBUTE not in vars(trainer):  # It is older than these patches: its `model_init` may have led to them.
            join(trainer, args[0] if wrapper is _move_model else trainer.model)
        if (training := training_of(trainer)) is None:
            return usual(trainer, *args, **kwargs)
        return wrapper(trainer, training, functools.partial(usual, trainer), *args, **kwargs)

    around(cls, "create_accelerator_and_postprocess", create_accelerator)
    around(cls, "call_model_init", call_model_init)
    for name, wrapper in _ON_JITTED.items():
        around(cls, name, functools.partial(on_jitted, wrapper))


def _refuse_jitted(cls: Any, missing: list[str]) -> None:
    def init(usual: Any, trainer: Any, model: Any = None, args: Any = None, *rest: Any, **kwargs: Any) -> None:
        if Training.of(model) is not None:
            raise TracefitError(
                f"This version's Trainer lacks {listing(missing)}. Run {versions.install_command('transformers')}."
            )
        usual(trainer, model, args, *rest, **kwargs)

    around(cls, "__init__", init)


def _check_settings(trainer: Any, training: Training) -> None:
    args = trainer.args
    refused = {name: advice for name, advice in _CONTRADICTING.items() if getattr(args, name, None)}
    if training.is_sharded and args.save_on_each_node:
        refused["save_on_each_node"] = "Each rank writes its own shards, so save to a folder that all nodes share."
    if training.batch_ranks > 1:
        config, advice = args.accelerator_config, "Tensor-parallel and context-parallel ranks must take the same batch."
        refused |= {name: advice for name in ("eval_use_gather_object", "num_generations") if getattr(args, name, None)}
        refused |= {"dispatch_batches": advice} if config.dispatch_batches else {}
        if getattr(args, "train_sampling_strategy", None) == "batch_rebalance":
            refused["train_sampling_strategy"] = f'{advice} "batch_rebalance" gives each its own.'
    if "lomo" in args.optim:
        refused["optim"] = "LOMO steps inside eager's backward pass. Choose another optimizer."
    if refused:
        name, advice = next(iter(refused.items()))
        raise TracefitError(f"The trainer's setting `{name}` does not go with this jitted model. {advice}")
    if args.n_gpu > 1:
        raise TracefitError(
            "With several GPUs in one process, Trainer would wrap the jitted model in DataParallel. "
            "Start the script with torchrun, or show it one GPU with CUDA_VISIBLE_DEVICES=0."
        )
    trl.check_version(trainer)


def _join(trainer: Any, training: Training) -> None:
    leave_to_trainer(trainer.accelerator)
    accelerate.check_plugins(trainer.accelerator)
    advice = "On a CPU, pass use_cpu=True in the trainer's arguments."
    training.start(trainer.args.device, trainer.accelerator.state.num_processes, advice)

    def prepared(model: Any) -> Any:
        if trl.has_teacher(trainer) and model is not trainer.model and model is not trainer.model_wrapped:
            return training.with_teacher(model)
        return training.with_reference(model) if model is getattr(trainer, "ref_model", None) else model

    accelerate.adapt(trainer.accelerator, training, prepared)
    trl.hash_shards(training.whole)


def _train(trainer: Any, training: Training, usual: Any, *args: Any, **kwargs: Any) -> Any:
    if hasattr(trainer, "ref_model"):  # It is None where the model without its adapters serves.
        training.expect_reference()
    if hasattr(trainer, "_forward_redirection") and not trl.has_teacher(trainer):
        raise TracefitError(
            f"{type(trainer).__name__} computes its loss from the head's weight, outside the model, where tracefit "
            "cannot shard or plan it. Use a model that is not jitted."
        )
    own = trainer.args
    training.check_loop(
        {
            "clipping (max_grad_norm)": own.max_grad_norm is not None and own.max_grad_norm > 0,
            "gradient_accumulation_steps": own.gradient_accumulation_steps > 1,
            "a GradScaler (fp16)": trainer.accelerator.scaler is not None,
        }
    )
    # TRL turns it on by default, and the planner could not take it back.
    names = [name for name in _CHECKPOINTING if training.has_budget and vars(trainer.args).get(name)]
    if names:
        _log.info("Fit chooses what to recompute, in the place of the trainer's %s.", names[0])
    with all_replaced(*((trainer.args, name, False) for name in names)):
        return usual(*args, **kwargs)


def _grad_norm(trainer: Any, training: Training, usual: Any, *args: Any, **kwargs: Any) -> Any:
    """Skip the gradient norm if the weights are updated in backward. `Trainer` logs it even without clipping."""
    return None if training.updates_in_backward else usual(*args, **kwargs)


def _move_model(trainer: Any, training: Training, usual: Any, model: Any, device: Any) -> None:
    if not training.holds_weights:
        usual(model, device)


def _prepare_inputs(trainer: Any, training: Training, usual: Any, inputs: Any) -> Any:
    """Pass a packed batch's longest length as a tensor, since each new Python number would cost a compile.

    Only flash-attn's kernels read it.
    """
    inputs, config = usual(inputs), getattr(trainer.model, "config", None)
    if isinstance(inputs, MutableMapping) and "flash" not in str(getattr(config, "_attn_implementation", "flash")):
        inputs.update(
            {name: torch.tensor(inputs[name], device="cpu") for name in _LONGEST if type(inputs.get(name)) is int}
        )
    return inputs


def _total_batch(trainer: Any, training: Training, usual: Any, args: Any) -> int:
    return usual(args) // training.batch_ranks


def _evaluate(trainer: Any, training: Training, usual: Any, *args: Any, **kwargs: Any) -> Any:
    is_for_loss = args[2] if args[2:] else kwargs.get("prediction_loss_only")
    if trainer.args.prediction_loss_only if is_for_loss is None else is_for_loss:
        return usual(*args, **kwargs)
    with training.chunking(False):
        return usual(*args, **kwargs)


def _save_model(
    trainer: Any, training: Training, usual: Any, output_dir: Any = None, *args: Any, **kwargs: Any
) -> None:
    """Export a sharded model here, on all ranks, since some versions call `_save` only on the first rank."""
    if training.is_sharded:
        training.export(trainer.args.output_dir if output_dir is None else output_dir)
    usual(output_dir, *args, **kwargs)


def _save(trainer: Any, training: Training, usual: Any, output_dir: Any = None, *args: Any, **kwargs: Any) -> None:
    if not training.is_sharded:
        usual(output_dir, *args, **kwargs)
    elif trainer.args.should_save:
        folder = trainer.args.output_dir if output_dir is None else output_dir
        processor = trainer.processing_class or getattr(trainer.data_collator, "tokenizer", None)
        if processor is not None:
            processor.save_pretrained(folder)
        torch.save(trainer.args, os.path.join(folder, "training_args.bin"))


def _save_optimizer(trainer: Any, training: Training, usual: Any, folder: str) -> None:
    if not training.is_sharded:
        return usual(folder)
    training.save_optimizer(os.path.join(folder, _OPTIMIZER_FOLDER), unwrapped(trainer.optimizer))
    if trainer.args.should_save:
        torch.save(trainer.lr_scheduler.state_dict(), os.path.join(folder, "scheduler.pt"))


def _load_optimizer(trainer: Any, training: Training, usual: Any, folder: str | None) -> None:
    ours, whole = (os.path.join(folder or "", name) for name in (_OPTIMIZER_FOLDER, "optimizer.pt"))
    own = unwrapped(trainer.optimizer)
    if folder is not None and os.path.isdir(ours):
        training.load_optimizer(ours, own)
    elif folder is not None and training.loads_state(own) and os.path.isfile(whole):
        state = torch.load(whole, map_location="cpu", mmap=training.is_sharded, weights_only=True)
        training.load_whole_state(own, state)
    else:
        return usual(folder)
    trainer.lr_scheduler.load_state_dict(torch.load(os.path.join(folder, "scheduler.pt"), weights_only=True))


def _load_checkpoint(trainer: Any, training: Training, usual: Any, folder: str, *args: Any, **kwargs: Any) -> None:
    if not training.load_weights(folder):
        usual(folder, *args, **kwargs)


def _load_best(trainer: Any, training: Training, usual: Any) -> None:
    if not training.load_weights(trainer.state.best_model_checkpoint):
        usual()


def _save_checkpoint(trainer: Any, training: Training, usual: Any, *args: Any, **kwargs: Any) -> None:
    """Save a checkpoint, and let no rank continue or read the folder before all ranks have written to it."""
    with training.saving():
        usual(*args, **kwargs)


_ON_JITTED: dict[str, Callable[..., Any]] = {
    "train": _train,
    "_get_grad_norm": _grad_norm,
    "_move_model_to_device": _move_model,
    "_prepare_inputs": _prepare_inputs,
    "get_total_train_batch_size": _total_batch,
    "evaluation_loop": _evaluate,
    "save_model": _save_model,
    "_save": _save,
    "_save_checkpoint": _save_checkpoint,
    "_save_optimizer_and_scheduler": _save_optimizer,
    "_load_optimizer_and_scheduler": _load_optimizer,
    "_load_from_checkpoint": _load_checkpoint,
    "_load_best_model": _load_best,
}
