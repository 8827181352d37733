"""`Training`, through which the trainer integrations handle a model that is, or contains, a jitted module."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from tracefit.errors import TracefitError, listing
from tracefit.integrations import quantized
from tracefit.integrations.peft import layers as peft
from tracefit.integrations.training import optimizers, reference
from tracefit.integrations.transformers import pretrained
from tracefit.materialize.export import save_pretrained, save_shards_of
from tracefit.materialize.load import load_optimizer, load_weights
from tracefit.materialize.save import save_optimizer
from tracefit.materialize.state_dict import on_first_rank, whole
from tracefit.mesh.claims import Claim
from tracefit.mesh.layout import Layout
from tracefit.patching import replaced
from tracefit.runtime import routes
from tracefit.runtime.jitted import JittedModule, runners_in
from tracefit.runtime.runner import Runner
from tracefit.runtime.setup import set_up
from tracefit.transforms.requests import Fit, Materialize, Parallel, first_of


class Training:
    """The operations that a trainer must do differently for a model that is, or contains, a jitted module.

    Under tensor or context parallelism, a group of `batch_ranks` ranks takes the same batch. `leaders` has the first
    rank of each such group, and `data_rank` is the index of this rank's group.
    """

    def __init__(self, model: nn.Module, jitted: Sequence[JittedModule]) -> None:
        self._model, self._jitted = model, jitted
        layouts = (each.layout for each in self._runners if each.layout.mesh is not None)
        self._layout = layout = next(layouts, Layout.on(None))
        self.is_sharded = layout.mesh is not None
        self.has_budget = any(each.compiler.budget is not None for each in self._runners)
        groups, own = layout.ranks.batch_groups, layout.ranks.batch_group
        self.batch_ranks, self.leaders, self.data_rank = len(own), [each[0] for each in groups], groups.index(own)

    @staticmethod
    def of(model: object) -> "Training | None":
        """Return the `Training` of `model`, or None if it has no jitted part.

        If `model` is the original of a jitted model, this warns, or raises if it is sharded.
        """
        if not isinstance(model, nn.Module):
            return None
        if jitted := [each for each in model.modules() if isinstance(each, JittedModule)]:
            return Training(model, jitted)
        if routes.are_open_on(model):
            text = "The trainer has the original of a jitted model. Give it the one that thunder.jit returned."
            if any(isinstance(each, DTensor) for each in model.parameters()):
                raise TracefitError(text)
            warnings.warn(f"{text} This one trains eagerly, without its transforms.", stacklevel=2)
        return None

    def release(self) -> None:
        """Let go of the model, so that it can be freed. What is known of its ranks stays."""
        self._model, self._jitted = nn.ModuleList(), ()

    @property
    def _runners(self) -> list[Runner]:
        return [each._forward_fn for each in self._jitted]

    @property
    def holds_weights(self) -> bool:
        """Whether the weights are sharded or offloaded, so that the trainer must not move the model."""
        return any(each.holds_weights for each in self._runners)

    @property
    def updates_in_backward(self) -> bool:
        """Whether an optimizer is attached with `in_backward=True`, which leaves no gradients after backward."""
        return any(x.in_backward and x.optimizer for each in self._runners for x in each.residence.attached)

    def loads_state(self, optimizer: torch.optim.Optimizer) -> bool:
        """Whether tracefit decides where this optimizer's state is stored, so that the trainer must not move it."""
        return self.holds_weights or any(each.residence.has(optimizer) for each in self._runners)

    def load_whole_state(self, optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
        """Load an unsharded optimizer's `state_dict`, keeping only this rank's shards if the model is sharded."""
        optimizer.load_state_dict(optimizers.shard_state_dict(optimizer, saved) if self.is_sharded else saved)

    def check_loop(self, settings: Mapping[str, object]) -> None:
        """Raise if the weights are updated in backward and the trainer needs their gradients afterwards.

        `settings` maps the name of each trainer setting that needs them to whether it is on.
        """
        if self.updates_in_backward and (names := [name for name, is_on in settings.items() if is_on]):
            raise TracefitError(
                f"The optimizer is attached with in_backward=True, which leaves no gradients for {listing(names)}. "
                "Turn that off in the trainer, or attach the optimizer without in_backward."
            )

    def start(self, device: torch.device, ranks: int, advice: str) -> None:
        """Check the model against a trainer that has `ranks` processes and computes on `device`.

        The model is moved to that device if it can be. `advice` tells the user, in an error, how to give the trainer
        more ranks.
        """
        for jitted, runner in zip(self._jitted, self._runners, strict=True):
            requests, own = runner.compiler.requests, runner.compiler.policy.tiers.device
            if any(isinstance(each, Parallel) for each in requests) and runner.layout.ranks.count != ranks:
                remedy = f"Start the script with torchrun or `accelerate launch`. {advice}"
                remedy = (
                    "Give FSDP a mesh that has the others too." if 1 < runner.layout.ranks.count < ranks else remedy
                )
                raise TracefitError(
                    f"The jitted model is laid out for {runner.layout.ranks.count} of the ranks, and the trainer has "
                    f"{ranks}. {remedy}"
                )
            if ranks > 1 and not self.is_sharded:
                runner.check_ddp()
            if own.type != device.type or (own.type == "cuda" and device.index not in (None, own.index)):
                if runner.holds_weights or first_of(requests, Materialize):
                    raise TracefitError(
                        f"The jitted model's weights are laid out for {own}, and the trainer computes on {device}. "
                        f'Give thunder.jit Materialize(device="{device}"), or tell the trainer to use {own}.'
                    )
                set_up(jitted.to(device))
            jitted._forward_fn.methods.adopt_new_modules()
        named = self._model.named_parameters() if self.is_sharded else ()
        if plain := [name for name, each in named if each.requires_grad and not isinstance(each, DTensor)]:
            raise TracefitError(
                f"{listing(plain, 3)} would be trained outside the sharded model, so the ranks would drift apart. "
                "Give thunder.jit the whole model, after get_peft_model if you use that."
            )
        if self.is_sharded and not isinstance(self._model, JittedModule):
            save_shards_of(self._model)

    def places(self, model: nn.Module) -> bool:
        """Whether any weights of `model` are sharded or offloaded, and so must stay where they are."""
        return any(each.holds_weights for each in runners_in(model))

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        """Wrap a save: wait for all ranks at its end, and raise on all if one has raised."""
        with self._layout.ranks.together("All ranks must take part in each gather of a whole tensor.") as vote:
            vote.claim = Claim(["the end of a save"])
            yield

    @contextlib.contextmanager
    def chunking(self, is_on: bool) -> Iterator[None]:
        """Turn the chunked loss on or off in this block. Without it, the model returns its logits for evaluation."""
        with contextlib.ExitStack() as stack:
            for each in self._runners:
                stack.enter_context(each.chunking(is_on))
            yield

    def take_optimizers(self, given: Sequence[torch.optim.Optimizer]) -> None:
        """Check that the optimizers work on shards, if the model is sharded.

        Under `Fit`, attach those that train its model, unless the user has done so.
        """
        for optimizer in given if self.is_sharded and self._jitted else ():
            optimizers.check_on_shards(optimizer, self._layout, next(self._model.parameters()).device)
        for jitted, runner in zip(self._jitted, self._runners, strict=True):
            own = set(map(id, jitted.parameters()))
            found = [x for x in given if any(id(each) in own for group in x.param_groups for each in group["params"])]
            if found and (fit := first_of(runner.compiler.requests, Fit)):
                runner.sharing.add_fixed("the embeddings' float32 state", quantized.overridden_bytes(found[0]))
                for optimizer in (each for each in found if not runner.residence.has(each)):
                    optimizers.attach_or_count(jitted, optimizer, fit)

    def expect_reference(self) -> None:
        """Tell the planner that a reference model's forward may run between this model's forward and backward."""
        for each in self._runners:
            each.sharing.expects_inference = True

    def count_buckets(self) -> None:
        """Add DDP's buckets, which are a second copy of the gradients, to the memory that the planner counts."""
        size = sum(each.nbytes for each in self._model.parameters() if each.requires_grad)
        for each in self._runners:
            each.sharing.add_fixed("DDP's buckets", size)

    def with_reference(self, model: Any) -> nn.Module:
        """Return the reference `model`, sharing the trained model's budget, and jitted like it if not yet jitted."""
        model = model if Training.of(model) else reference.jitted_like(model, self._jitted[0])
        for each in runners_in(model):
            reference.share_budget(each, self._runners[0])
        return model

    def with_teacher(self, model: Any) -> nn.Module:
        """Like `with_reference`, for a model that `distil` runs inside the trained model's calls."""
        model = model if Training.of(model) else reference.jitted_like(model, self._jitted[0], is_teacher=True)
        if not isinstance(model, JittedModule) or model._forward_fn.compiler.options.param_device is not None:
            raise TracefitError("The teacher must be jitted as a whole, without offloaded weights, or not at all.")
        return self.with_reference(model)

    def distil(self, wrapped: nn.Module, teacher: Any, loss: Callable[..., Any], *args: Any) -> Any:
        """Run `loss(student, teacher, *args)` as one call of the jitted student, which the trainer has `wrapped`."""
        if getattr(getattr(self._model, "active_peft_config", None), "is_prompt_learning", False):
            raise TracefitError("A jitted student cannot be distilled with prompt tuning. Use LoRA.")
        runner, taught = self._runners[0], teacher.eval()._forward_fn
        residents = {name: x for name, x in runner.sharing.residents.items() if name != reference.NAME}

        def call() -> Any:
            # The teacher's weights are among the call's inputs, so they must not be counted a second time.
            with taught.routes.plainly(), replaced(runner.sharing, "residents", residents):
                return runner.call(loss, (runner.routes.model, taught.routes.model, *args), {})

        if not isinstance(wrapped, nn.parallel.DistributedDataParallel):
            return call()
        with replaced(wrapped, "_run_ddp_forward", call):  # DDP must see the forward pass, to average its gradients.
            return wrapped()

    @staticmethod
    def whole(shard: DTensor) -> torch.Tensor:
        """Gather a sharded tensor into a full copy on the CPU. Every rank must call it."""
        return whole(shard, Layout.on(shard.device_mesh))

    on_first_rank = staticmethod(on_first_rank)

    def export(self, folder: str) -> None:
        """Write the sharded model to `folder` as `save_pretrained` would. Every rank must call it."""
        save_pretrained(self._model, folder)

    def load_weights(self, folder: str) -> bool:
        """Load the weights from a checkpoint `folder` and return True, or return False if the trainer should do it.

        The trainer's own loading is correct for a `PeftModel`, and for unsharded tensors saved under their own names.
        """
        if not peft.is_peft_model(self._model) and peft.load_added_adapter(self._model, folder):
            return True
        if peft.has_adapters(self._model) or not (self.is_sharded or pretrained.is_saved_converted(self._model)):
            return False
        load_weights(folder, self._model, self._layout)
        return True

    def save_optimizer(self, folder: str, optimizer: torch.optim.Optimizer) -> None:
        """Write the optimizer's state to `folder` as a tracefit checkpoint. Every rank must call it."""
        save_optimizer(folder, self._model, optimizer)

    def load_optimizer(self, folder: str, optimizer: torch.optim.Optimizer) -> None:
        """Load the optimizer's state from a `folder` that `save_optimizer` wrote. Every rank must call it."""
        load_optimizer(folder, self._model, optimizer)
