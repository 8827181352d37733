"""Adapts a trainer's `Accelerator` to a jitted model, which may shard itself. Only that one instance is changed."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from tracefit.errors import TracefitError
from tracefit.integrations.accelerate.optimizer import unwrapped
from tracefit.integrations.training.training import Training
from tracefit.trees import map_leaves

_PLUGINS = {"fsdp_plugin": "FSDP", "deepspeed_plugin": "DeepSpeed", "parallelism_config": "a parallelism_config"}


def check_plugins(accelerator: Any) -> None:
    """Raise if accelerate is set up for FSDP, DeepSpeed, a `parallelism_config`, Dynamo or fp8.

    `accelerate launch` sets these through the environment.
    """
    found = [label for name, label in _PLUGINS.items() if getattr(accelerator.state, name, None) is not None]
    found += ["dynamo"] * (accelerator.state.dynamo_plugin.backend != "NO")
    found += ["fp8"] * (accelerator.state.mixed_precision == "fp8")
    if found:
        raise TracefitError(
            f"accelerate is set up for {found[0]}, which does not go with a jitted model. Start the script with "
            "torchrun, or with an accelerate config for plain multi-GPU training."
        )


def adapt(accelerator: Any, training: Training, prepared: Callable[[nn.Module], nn.Module]) -> None:
    """Give `accelerator` a subclass that defers to `training`. `prepared` may replace each model that it prepares."""
    if not hasattr(accelerator, "training"):
        accelerator.__class__ = _for_jitted(accelerator.__class__)
    accelerator.training, accelerator.prepared = training, prepared


@functools.cache
def _for_jitted(cls: Any) -> type:
    class ForJitted(cls):
        """An `Accelerator` that counts ranks which share a batch as one process, and gathers their results once."""

        training: Training
        prepared: Callable[[nn.Module], nn.Module]

        @property
        def num_processes(self) -> int:
            return super().num_processes // self.training.batch_ranks

        @property
        def process_index(self) -> int:
            return self.training.data_rank if self.training.batch_ranks > 1 else super().process_index

        def gather(self, tensor: Any) -> Any:
            gathered, count = super().gather(tensor), self.state.num_processes
            if self.training.batch_ranks == 1:
                return gathered
            return map_leaves(
                torch.Tensor, lambda x: x.unflatten(0, (count, -1))[self.training.leaders].flatten(0, 1), gathered
            )

        def prepare_model(
            self, model: nn.Module, device_placement: Any = None, evaluation_mode: bool = False
        ) -> nn.Module:
            model = self.prepared(model)
            if self.training.places(model):
                device_placement, evaluation_mode = False, evaluation_mode or self.training.is_sharded
            result = super().prepare_model(model, device_placement, evaluation_mode)
            if isinstance(result, nn.parallel.DistributedDataParallel):
                self.training.count_buckets()
            return result

        def prepare_data_loader(self, data_loader: Any, *args: Any, **kwargs: Any) -> Any:
            """Seed the workers of ranks that share a batch alike. Trainer would seed them by their own ranks."""
            seed = getattr(data_loader, "worker_init_fn", None)
            if self.training.batch_ranks > 1 and isinstance(seed, functools.partial) and "rank" in seed.keywords:
                data_loader.worker_init_fn = functools.partial(seed, rank=self.process_index)
            return super().prepare_data_loader(data_loader, *args, **kwargs)

        def prepare_optimizer(self, optimizer: Any, device_placement: Any = None) -> Any:
            """Register the optimizer with tracefit, and skip its device placement if tracefit places its state.

            Placement would move all of the state to the device.
            """
            self.training.take_optimizers([own := unwrapped(optimizer)])
            return super().prepare_optimizer(optimizer, False if self.training.loads_state(own) else device_placement)

        def no_sync(self, model: nn.Module) -> contextlib.AbstractContextManager[None]:
            """Keep reducing the gradients of a sharded model, which accumulate in shards. Full ones would not fit."""
            return contextlib.nullcontext() if self.training.is_sharded else super().no_sync(model)

    ForJitted.__name__ = cls.__name__
    return ForJitted
