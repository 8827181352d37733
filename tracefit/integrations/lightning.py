"""Adapts Lightning's own strategies to a jitted model, which may shard itself.

Users would have to select a strategy of ours by name, and Lightning's default would wrap the shards in DDP. So the
trainer's existing strategy gets a subclass that overrides a few methods.
"""

import contextlib
import functools
import sys
from typing import Any

import torch
from wrapt import when_imported

from tracefit.compat import versions
from tracefit.errors import TracefitError
from tracefit.integrations import quantized
from tracefit.integrations.training.training import Training
from tracefit.patching import around, replaced
from tracefit.runtime.jitted import uncompiled_forward

_PACKAGES = {"lightning.pytorch": "lightning", "pytorch_lightning": "pytorch-lightning"}


def hook_into_lightning() -> None:
    """Patch the methods that start a run, now or when the program imports Lightning."""

    def start(package: str, usual: Any, trainer: Any, model: Any = None, *args: Any, **kwargs: Any) -> Any:
        if model is not None:
            _adapt(trainer, Training.of(model), package)
        return usual(trainer, model, *args, **kwargs)

    def patch(package: str, module: Any) -> None:
        for name in ("fit", "validate", "test", "predict"):
            around(module.Trainer, name, functools.partial(start, package))

    for package in _PACKAGES:
        when_imported(f"{package}.trainer.trainer")(functools.partial(patch, package))


def _adapt(trainer: Any, training: Training | None, package: str) -> None:
    strategy, stock = trainer.strategy, sys.modules[f"{package}.strategies"]
    if "training" in vars(strategy):
        strategy.__class__ = type(strategy).__base__
        del strategy.training
    if training is None:
        return
    versions.require(_PACKAGES[package])
    if (
        not isinstance(strategy, stock.SingleDeviceStrategy | stock.DDPStrategy)
        or "DeepSpeed" in type(strategy).__name__
    ):
        raise TracefitError(
            f"Lightning's {type(strategy).__name__} does not go with a jitted model. Leave `strategy` out, and use "
            "tracefit's FSDP() or TensorParallel()."
        )
    if getattr(strategy, "_start_method", "popen") != "popen":
        raise TracefitError("A jitted model cannot be sent to a new process. Start the script with torchrun.")
    count = trainer.num_devices * trainer.num_nodes
    advice = "Give Lightning's Trainer as many `devices` as torchrun starts on each node."
    training.start(strategy.root_device, count, advice)
    strategy.__class__, strategy.training = _for_jitted(strategy.__class__), training


def _redirected(usual: Any, wrapper: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
    """Run Lightning's forward redirection without compiling the forward that it installs.

    To get a step through DDP, Lightning briefly makes that step the module's forward.
    """
    with uncompiled_forward(module):
        return usual(wrapper, module, *args, **kwargs)


@functools.cache
def _for_jitted(cls: Any) -> type:
    class ForJitted(cls):
        """A strategy for a jitted model. Its checkpoints hold full tensors, as Lightning's do, on rank 0 only."""

        training: Training

        @property
        def distributed_sampler_kwargs(self) -> dict[str, int]:
            if self.training.batch_ranks == 1:
                return super().distributed_sampler_kwargs
            return {"num_replicas": self.world_size // self.training.batch_ranks, "rank": self.training.data_rank}

        def model_to_device(self) -> None:
            if not self.training.holds_weights:
                super().model_to_device()

        def setup(self, trainer: Any) -> None:
            """Set up, without the broadcast of rank 0's weights that precedes validation, tests and prediction."""
            ddp = sys.modules[next(x.__module__ for x in cls.__mro__ if x.__module__.endswith((".ddp", ".strategy")))]
            is_skipped = self.training.is_sharded and hasattr(ddp, "_sync_module_states")
            with replaced(ddp, "_sync_module_states", bool) if is_skipped else contextlib.nullcontext():
                super().setup(trainer)

        def configure_ddp(self) -> None:
            if not self.training.is_sharded:
                super().configure_ddp()
                self._forward_redirection: Any = functools.partial(_redirected, self._forward_redirection)
                self.training.count_buckets()

        def block_backward_sync(self) -> contextlib.AbstractContextManager[None]:
            """Keep reducing the gradients of a sharded model, which accumulate in shards. Full ones would not fit."""
            return contextlib.nullcontext() if self.training.is_sharded else super().block_backward_sync()

        def setup_optimizers(self, trainer: Any) -> None:
            super().setup_optimizers(trainer)
            if (
                self.training.is_sharded
                and trainer.checkpoint_callbacks
                and any(map(quantized.is_low_bit, self.optimizers))
            ):
                raise TracefitError(
                    "A Lightning checkpoint cannot hold the shards of a quantized optimizer. "
                    "Pass enable_checkpointing=False, and call tracefit.save."
                )
            self.training.take_optimizers(self.optimizers)
            self.training.check_loop(
                {
                    "gradient_clip_val": trainer.gradient_clip_val,
                    "accumulate_grad_batches": trainer.accumulate_grad_batches > 1,
                    "a GradScaler": getattr(self.precision_plugin, "scaler", None),
                }
            )

        def lightning_module_state_dict(self) -> dict[str, Any]:
            state = super().lightning_module_state_dict()
            return self.training.on_first_rank(state) if self.training.is_sharded else state

        def optimizer_state(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
            state = super().optimizer_state(optimizer)
            return self.training.on_first_rank(state) if self.training.is_sharded else state

        def save_checkpoint(self, checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
            """Gather any shards that callbacks or the module's hook have added, such as averaged weights, and save."""
            super().save_checkpoint(self.training.on_first_rank(checkpoint), *args, **kwargs)

        def load_optimizer_state_dict(self, checkpoint: Any) -> None:
            """Load the optimizers' state where tracefit keeps it. Lightning would move all of it to the device."""
            if not all(map(self.training.loads_state, self.optimizers)):
                return super().load_optimizer_state_dict(checkpoint)
            for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=True):
                self.training.load_whole_state(optimizer, state)

        def teardown(self) -> None:
            """Tear down, but leave weights that tracefit manages in place.

            Lightning would move the model and the optimizers' state to the CPU.
            """
            if not self.training.holds_weights:
                return super().teardown()
            for each in (self.precision_plugin, self.accelerator, self.checkpoint_io):
                each.teardown()

    ForJitted.__name__ = cls.__name__
    return ForJitted
