"""What any trainer must do differently for a model that is, or holds, a jitted one."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping, Sequence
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
from tracefit.mesh.layout import Layout
from tracefit.runtime import routes
from tracefit.runtime.jitted import JittedModule, runners_in
from tracefit.runtime.runner import Runner
from tracefit.runtime.setup import set_up
from tracefit.transforms.requests import Fit, Materialize, Parallel, first_of


class Training:
    """So many `batch_ranks` take one batch. The first of each such team is among the `leaders`, and `data_rank` is
    this one's team.
    """

    def __init__(self, model: nn.Module, jitted: Sequence[JittedModule]) -> None:
        self._model, self._jitted = model, jitted
        layouts = (each.layout for each in self._runners if each.layout.mesh is not None)
        self._layout = layout = next(layouts, Layout.on(None))
        self.is_sharded = layout.mesh is not None
        self.has_budget = any(each.compiler.budget is not None for each in self._runners)
        teams, own = layout.ranks.batch_teams, layout.ranks.batch_team
        self.batch_ranks, self.leaders, self.data_rank = len(own), [each[0] for each in teams], teams.index(own)

    @staticmethod
    def of(model: object) -> "Training | None":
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

    @property
    def _runners(self) -> list[Runner]:
        return [each._forward_fn for each in self._jitted]

    @property
    def holds_weights(self) -> bool:
        return any(each.holds_weights for each in self._runners)

    @property
    def updates_in_backward(self) -> bool:
        return any(x.in_backward and x.optimizer for each in self._runners for x in each.residence.attached)

    def loads_state(self, optimizer: torch.optim.Optimizer) -> bool:
        """Whether tracefit decides where this optimizer's state lies, so that the trainer must not move it."""
        return self.holds_weights or any(each.residence.has(optimizer) for each in self._runners)

    def load_whole_state(self, optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
        """From the `state_dict` of an optimizer of whole tensors."""
        optimizer.load_state_dict(optimizers.cut_state(optimizer, saved) if self.is_sharded else saved)

    def check_loop(self, settings: Mapping[str, object]) -> None:
        """Those of the trainer's that need the gradients after the backward pass, each with whether it is on."""
        if self.updates_in_backward and (names := [name for name, is_on in settings.items() if is_on]):
            raise TracefitError(
                f"The optimizer is attached with in_backward=True, which leaves no gradients for {listing(names)}. "
                "Turn that off in the trainer, or attach the optimizer without in_backward."
            )

    def start(self, device: torch.device, ranks: int, advice: str) -> None:
        """The trainer has so many `ranks`, and computes on `device`. `advice` says how to give it more of them."""
        for jitted, runner in zip(self._jitted, self._runners, strict=True):
            requests, own = runner.compiler.requests, runner.compiler.policy.tiers.device
            if any(isinstance(each, Parallel) for each in requests) and runner.layout.ranks.count != ranks:
                way_out = f"Start the script with torchrun or `accelerate launch`. {advice}"
                way_out = (
                    "Give FSDP a mesh that has the others too." if 1 < runner.layout.ranks.count < ranks else way_out
                )
                raise TracefitError(
                    f"The jitted model is laid out for {runner.layout.ranks.count} of the ranks, and the trainer has "
                    f"{ranks}. {way_out}"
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
        """Whether its weights must stay where they are."""
        return any(each.holds_weights for each in runners_in(model))

    def together(self) -> contextlib.AbstractContextManager[Any]:
        return self._layout.ranks.together()

    @contextlib.contextmanager
    def keeping_logits(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for each in self._runners:
                stack.enter_context(each.keeping_logits())
            yield

    def take_optimizers(self, given: Sequence[torch.optim.Optimizer]) -> None:
        """Under `Fit`, those that train its model are attached, unless the user has done so."""
        for optimizer in given if self.is_sharded else ():
            optimizers.check_on_shards(optimizer, self._layout, next(self._model.parameters()).device)
        for jitted, runner in zip(self._jitted, self._runners, strict=True):
            own = set(map(id, jitted.parameters()))
            found = [x for x in given if any(id(each) in own for group in x.param_groups for each in group["params"])]
            if found and (fit := first_of(runner.compiler.requests, Fit)):
                runner.sharing.add_fixed("the embeddings' float32 state", quantized.overridden_bytes(found[0]))
                for optimizer in (each for each in found if not runner.residence.has(each)):
                    optimizers.attach_or_count(jitted, optimizer, fit)

    def expect_reference(self) -> None:
        """Its forward pass may come between the trained model's two passes."""
        for each in self._runners:
            each.sharing.expects_inference = True

    def count_buckets(self) -> None:
        """DDP keeps a second copy of the gradients."""
        size = sum(each.nbytes for each in self._model.parameters() if each.requires_grad)
        for each in self._runners:
            each.sharing.add_fixed("DDP's buckets", size)

    def with_reference(self, model: Any) -> nn.Module:
        model = model if Training.of(model) else reference.jitted_like(model, self._jitted[0])
        for each in runners_in(model):
            reference.share_budget(each, self._runners[0])
        return model

    @staticmethod
    def whole(shard: DTensor) -> torch.Tensor:
        return whole(shard, Layout.on(shard.device_mesh))

    on_first_rank = staticmethod(on_first_rank)

    def export(self, folder: str) -> None:
        save_pretrained(self._model, folder)

    def load_weights(self, folder: str) -> bool:
        """False where the trainer's own way is right: for adapters, and for whole tensors under their own names."""
        if peft.has_adapters(self._model) or not (self.is_sharded or pretrained.is_saved_converted(self._model)):
            return False
        load_weights(folder, self._model, self._layout)
        return True

    def save_optimizer(self, folder: str, optimizer: torch.optim.Optimizer) -> None:
        save_optimizer(folder, self._model, optimizer)

    def load_optimizer(self, folder: str, optimizer: torch.optim.Optimizer) -> None:
        load_optimizer(folder, self._model, optimizer)
