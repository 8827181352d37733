"""Adapts one `Accelerator` to a jitted model, which may shard itself, by giving it a subclass."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from tracefit.compat import private
from tracefit.errors import TracefitError
from tracefit.integrations.accelerate.optimizer import unwrapped
from tracefit.integrations.training.training import Training
from tracefit.materialize.gathered import by_first_rank, gathered, has_own_format
from tracefit.materialize.state_dict import full_state_dict
from tracefit.mesh import protection
from tracefit.patching import around, replaced
from tracefit.trees import map_leaves

_PLUGINS = {"fsdp_plugin": "FSDP", "deepspeed_plugin": "DeepSpeed", "parallelism_config": "a parallelism_config"}


def check_plugins(accelerator: Any) -> None:
    """Raise if accelerate is set up for FSDP, DeepSpeed, a `parallelism_config`, Dynamo or fp8.

    `accelerate launch` sets these through the environment.
    """
    found = [label for name, label in _PLUGINS.items() if getattr(accelerator.state, name, None) is not None]
    found += ["dynamo"] * (accelerator.state.dynamo_plugin.backend != "NO")
    if accelerator.state.mixed_precision == "fp8":
        raise TracefitError('accelerate\'s fp8 does not go with a jitted model. Use "bf16", and Float8Matmul().')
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
    for each in accelerator._schedulers:
        _step_once_a_batch(accelerator, each)


def _is_sharded(model: nn.Module) -> bool:
    return any(map(protection.is_ours, model.parameters()))


def _step_once_a_batch(accelerator: Any, prepared: Any) -> None:
    """Have a prepared scheduler advance once for each batch. accelerate would advance it once for each rank."""

    def repeated(step: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        own = prepared.scheduler
        for _ in range(count if prepared.step_with_optimizer and prepared.gradient_state.sync_gradients else 1):
            if not hasattr(own, "total_steps") or own._step_count <= own.total_steps:
                step(*args, **kwargs)

    if accelerator.training.batch_ranks > 1 and not getattr(prepared, "split_batches", True):
        count, prepared.split_batches = accelerator.num_processes, True
        around(prepared, "step", repeated)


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

        @property
        def is_last_process(self) -> bool:
            return bool(self.state.is_last_process)

        def split_between_processes(self, inputs: Any, apply_padding: bool = False) -> Any:
            from accelerate import PartialState

            return PartialState.split_between_processes(self, inputs, apply_padding)  # By the two counts above.

        def check_trigger(self) -> bool:
            """Hear every rank, also one that shares its batch."""
            with replaced(self, "reduce", super().reduce):
                return bool(super().check_trigger())

        def gather(self, tensor: Any) -> Any:
            gathered, count = super().gather(tensor), self.state.num_processes
            if self.training.batch_ranks == 1:
                return gathered
            return map_leaves(
                torch.Tensor, lambda x: x.unflatten(0, (count, -1))[self.training.leaders].flatten(0, 1), gathered
            )

        def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
            is_objects = use_gather_object or not all(map(torch.is_tensor, private.tree_leaves(input_data)))
            is_copy = is_objects and isinstance(input_data, list | tuple) and not self._is_leader()
            return super().gather_for_metrics([] if is_copy else input_data, use_gather_object or is_copy)

        def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
            is_copy = reduction == "sum" and not self._is_leader()
            return super().reduce(
                map_leaves(torch.Tensor, torch.zeros_like, tensor) if is_copy else tensor, reduction, scale
            )

        def _is_leader(self) -> bool:
            return self.training.batch_ranks == 1 or self.state.process_index in self.training.leaders

        def prepare_model(
            self, model: nn.Module, device_placement: Any = None, evaluation_mode: bool = False
        ) -> nn.Module:
            model = self.prepared(model)
            if self.training.places(model):
                device_placement, evaluation_mode = False, evaluation_mode or _is_sharded(model)
            result = super().prepare_model(model, device_placement, evaluation_mode)
            if isinstance(result, nn.parallel.DistributedDataParallel):
                self.training.count_buckets()
            return result

        def prepare_data_loader(self, data_loader: Any, *args: Any, **kwargs: Any) -> Any:
            """Seed the workers of ranks that share a batch alike. Trainer would seed them by their own ranks."""
            seed = getattr(data_loader, "worker_init_fn", None)
            if self.training.batch_ranks > 1 and isinstance(seed, functools.partial) and "rank" in seed.keywords:
                data_loader.worker_init_fn = functools.partial(seed, rank=self.process_index)
            result = super().prepare_data_loader(data_loader, *args, **kwargs)
            if self.training.batch_ranks == self.state.num_processes > 1 and hasattr(result, "rng_types"):
                result.rng_types = ["torch"]  # For one process, accelerate does not make the ranks shuffle alike.
            return result

        def prepare_scheduler(self, scheduler: Any) -> Any:
            _step_once_a_batch(self, result := super().prepare_scheduler(scheduler))
            return result

        def prepare_optimizer(self, optimizer: Any, device_placement: Any = None) -> Any:
            """Register the optimizer with tracefit, and skip its device placement if tracefit places its state.

            Placement would move all of the state to the device.
            """
            self.training.take_optimizers([own := unwrapped(optimizer)])
            return super().prepare_optimizer(optimizer, False if self.training.loads_state(own) else device_placement)

        def no_sync(self, model: nn.Module) -> contextlib.AbstractContextManager[None]:
            """Keep reducing the gradients of a sharded model, which accumulate in shards. Full ones would not fit."""
            return contextlib.nullcontext() if _is_sharded(model) else super().no_sync(model)

        def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> dict[str, Any]:
            """Return whole tensors. Every rank must call it."""
            if not has_own_format(model):
                return super().get_state_dict(model, unwrap)
            return full_state_dict(self.unwrap_model(model) if unwrap else model)

        def save_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> None:
            save = functools.partial(super().save_model, model, *args, **kwargs)
            by_first_rank(model, "save_model", save) if has_own_format(model) else save()

        def save_state(self, *args: Any, **kwargs: Any) -> Any:
            """Save with whole weights in the models. Hooks find them on every rank, so the main one can act alone."""
            with contextlib.ExitStack() as stack:
                for each in filter(_is_sharded, self._models):
                    stack.enter_context(gathered(each, "save_state", bool(self._save_model_state_pre_hook), False))
                # Packed weights are saved as they are, so that they come back exactly.
                stack.enter_context(replaced(self, "get_state_dict", self._stored_state))
                stack.enter_context(self.training.saving())
                return super().save_state(*args, **kwargs)

        def _stored_state(self, model: nn.Module, unwrap: bool) -> dict[str, Any]:
            is_elsewhere = any(each.is_meta for each in model.parameters())
            return {} if is_elsewhere else super().get_state_dict(model, unwrap)

        def load_state(self, *args: Any, **kwargs: Any) -> Any:
            """Load through the host, since whole tensors may not fit on the device."""
            return super().load_state(*args, **{"map_location": "cpu"} | kwargs)

    ForJitted.__name__ = cls.__name__
    return ForJitted
