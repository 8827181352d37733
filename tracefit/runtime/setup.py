"""What happens once, inside `thunder.jit`: check the requests, lay out the weights, and take over the call."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import thunder
import torch
from thunder.core.module import ThunderModule
from torch import nn
from torch.distributed.tensor import DTensor

from tracefit.capture.function import as_module
from tracefit.capture.joint_passes import is_joint_pass
from tracefit.compat import dtensor
from tracefit.compat import module as thunder_module
from tracefit.compat.collector import rare_collections
from tracefit.errors import TracefitError, listing
from tracefit.executors.rules.device import profile_of
from tracefit.integrations import quantized
from tracefit.materialize.build import build
from tracefit.materialize.slots import slots_of
from tracefit.materialize.source import Source
from tracefit.mesh import gathers, groups, protection
from tracefit.mesh.claims import Claim
from tracefit.planner.capacity import check_budget, nccl_reserve, safe_budget
from tracefit.runtime import routes
from tracefit.runtime.axes import layout_for
from tracefit.runtime.compiler import Compiler
from tracefit.runtime.extensions import extensions_of, refuse_missing_executor
from tracefit.runtime.jitted import JittedModule, release_weights, take_over
from tracefit.runtime.resident import optimizer_for
from tracefit.runtime.runner import Runner
from tracefit.runtime.tiers import Tiers
from tracefit.runtime.weights import WeightPolicy
from tracefit.transforms.float8.choice import check_device
from tracefit.transforms.plan import OffDevice
from tracefit.transforms.requests import (
    Fit,
    Float8Matmul,
    Materialize,
    Offload,
    Parallel,
    Quantize,
    Request,
    budget_of,
    first_of,
)

_listeners: list[Callable[[Runner], None]] = []


def _has_only_passes(transforms: Sequence[object]) -> bool:
    """Whether there are users' joint passes but no request, so that Thunder tells no request of the model."""
    return first_of(transforms, Request) is None and any(map(is_joint_pass, transforms))


def install(jitted: ThunderModule) -> None:
    """Set up a jitted module, unless an earlier transform in its list has done so."""
    if not isinstance(jitted, JittedModule):  # Thunder calls each transform in turn.
        set_up(jitted)


def set_up(jitted: ThunderModule) -> None:
    """Check the transforms, shard or materialize the weights, and make `jitted` a `JittedModule`.

    The set-up is for the device that the model is on now.
    """
    runner = _runner(jitted._model, thunder.compile_data(jitted), thunder.compile_stats(jitted), jitted)
    take_over(jitted, runner)
    runner.before_compile = functools.partial(_check_overrides, weakref.proxy(jitted))


def install_function(data: Any, stats: Any) -> Callable[..., Any] | None:
    """What `thunder.jit` returns for a function, if one of its transforms is ours."""
    if first_of(data.transforms, Request) is None and not _has_only_passes(data.transforms):
        return None
    if not callable(data.fn):
        raise TracefitError(f"thunder.jit takes a module or a function, not a {type(data.fn).__name__}.")
    model = as_module(data.fn)
    runner = _runner(model, data, stats, None)

    def call(*args: Any, **kwargs: Any) -> Any:
        model.adopt(args, kwargs)
        return runner(*args, **kwargs)

    vars(call).update(_forward_fn=runner, no_sync=runner.no_sync)
    return call


@rare_collections()
def _runner(model: nn.Module, data: Any, stats: Any, jitted: ThunderModule | None) -> Runner:
    transforms = list(data.transforms)
    axes, materialize = [each for each in transforms if isinstance(each, Parallel)], first_of(transforms, Materialize)
    device = _device(model, axes, materialize)
    layout = layout_for(axes, device)
    with layout.ranks.together(
        "Every rank must build the same model, pass the same transforms and read the same files."
    ) as vote:
        extensions = extensions_of(data, jitted is None, device)
        if jitted is None:
            _check_function(model, transforms)
        else:
            _check_overrides(jitted)
        check_model(model, materialize)
        if (fit := first_of(transforms, Fit)) is not None:
            check_budget(budget_of(fit), device)
            if fit.optimizer is not None:
                optimizer_for(
                    fit.optimizer, [*{x.dim(): x for x in model.parameters() if x.requires_grad}.values()], device
                )
        if first_of(transforms, Float8Matmul):
            check_device(profile_of(device), device)
        tiers = Tiers(model, transforms, device)
        is_built = materialize or layout.mesh or tiers.of_parameter or first_of(transforms, Quantize)
        slots = slots_of(model) if is_built else []
        policy = WeightPolicy(model, transforms, layout, tiers, device)
        policy.mark_packed(slots)
        source = Source(model, slots, layout := policy.layout)
        if materialize is not None:
            name, options = materialize.checkpoint, (materialize.revision, materialize.subfolder, materialize.variant)
            opened = None if name is None else source.open(name, *options)
            source.plan(opened, tuple(materialize.allow_missing), materialize.seed)
        usable = (budget_of(fit) or safe_budget(None, device, 0, 0)) if fit and fit.offload_to else None
        tiers.check_capacity(
            slots, tiers.of_parameter | tiers.beyond(usable, slots, layout.ranks.count), layout.ranks.count
        )
        settings, pieces = policy.describe()
        names = f"the transforms {sorted(type(each).__name__ for each in transforms)}"  # A path need not be the same.
        splits = (f"{name} {each.note} in {each.features}" for name, each in policy.placed.items())
        vote.claim = Claim([names, *settings, *map(source.describe, slots), *source.claims, *splits], data=pieces)

    if layout.mesh is not None:
        protection.protect(layout.mesh)
        gathers.guard(model, layout)
    with layout.ranks.or_closing():
        for group in layout.groups if any(map(_may_move_weights, transforms)) else ():
            groups.take_cpu_tensors(group)  # Clipping sums the norms of gradients that lie on the host.
        connected = [each for each in layout.groups if fit is not None and device.type == "cuda" and each.size() > 1]
        for group in connected:
            groups.connect(group, device)
    release_weights(jitted)
    quantized.keep_packing(model)
    early = tiers.beyond(usable and layout.ranks.least(usable), slots, layout.ranks.count)
    build(slots, layout, source, device, tiers.of_parameter | early)
    own = sum(x.nbytes for x in map(dtensor.local, (*model.parameters(), *model.buffers())) if x.is_cuda)
    reserve = nccl_reserve(len(connected), unconnected=int(groups.has_unconnected_world(connected)))
    budget = None if fit is None else safe_budget(budget_of(fit), device, reserve, own)
    if budget is not None and device.type == "cuda":
        least = layout.ranks.least(budget)
        budget = least if fit and fit.budget is None else budget
    runner = Runner(model, Compiler(policy, transforms, extensions, budget), stats)
    if early:
        runner.move_to(OffDevice(weights=frozenset(early)))
    if fit is not None and fit.optimizer is not None:  # Now, so that probing it adds nothing to the first step.
        optimizer_for(fit.optimizer, list(model.parameters()), device)
    for listener in _listeners:
        listener(runner)
    return runner


def _may_move_weights(each: object) -> bool:
    return each.parameters if isinstance(each, Offload) else isinstance(each, Fit) and each.offload_to is not None


def _check_overrides(jitted: ThunderModule) -> None:
    if names := thunder_module.overridden_weights(jitted):
        raise TracefitError(
            f"Another transform replaces {listing(names, 3)} in Thunder's wrapper, and tracefit works on the module "
            "itself. Change the module before thunder.jit instead."
        )


def _check_function(model: nn.Module, transforms: Sequence[object]) -> None:
    """Raise if a transform must lay out weights, and the jitted function refers to none.

    Weights are laid out once, and a call's arguments come too late for that.
    """
    kinds = Parallel | Materialize | Quantize
    moving = [x for x in transforms if isinstance(x, kinds) or (isinstance(x, Offload) and x.parameters)]
    if moving and next(model.parameters(), None) is None:
        raise TracefitError(
            f"{type(moving[0]).__name__} works on a module's weights, and {type(model).__name__} refers to none yet. "
            "Build the module first and use it inside the function, not as an argument, or jit the module itself."
        )


def check_model(model: nn.Module, materialize: Materialize | None) -> None:
    """Raise if the model is jitted or sharded already, has lazy tensors, or has meta tensors and no `Materialize`."""
    if any(isinstance(module, ThunderModule) for module in model.modules()):
        raise TracefitError("The model is, or contains, a jitted module. Call thunder.jit once, on the original.")
    tensors: dict[str, torch.Tensor] = dict(model.named_parameters()) | dict(model.named_buffers())
    if lazy := [name for name, tensor in tensors.items() if nn.parameter.is_lazy(tensor)]:
        raise TracefitError(f"{listing(lazy)} have no shape yet. Call the model once, eagerly, before thunder.jit.")
    if sharded := [name for name, tensor in tensors.items() if isinstance(tensor, DTensor)]:
        raise TracefitError(f"The model is already sharded ({listing(sharded, 3)}). Start from an unsharded module.")
    meta = [name for name, tensor in tensors.items() if tensor.is_meta]
    if meta and materialize is None:
        raise TracefitError(
            f"The model is on the meta device, without values for {listing(meta, 3)}. "
            "Add Materialize() or Materialize(checkpoint) to the transforms."
        )


def _device(model: nn.Module, axes: Sequence[Parallel], materialize: Materialize | None) -> torch.device:
    """Where this rank's weights will be."""
    asked: Any = materialize and materialize.device
    asker = "Materialize's device"
    for request in axes:
        if (mesh := request.mesh) is not None:
            own = f"{type(request).__name__}'s mesh"
            if asked is not None and asked.type != mesh.device_type:
                raise TracefitError(f"{own} is on {mesh.device_type} and {asker} is {asked}. Drop one.")
            asked, asker = (asked, asker) if asked else (torch.device(mesh.device_type), own)
    if asked is None and materialize is None:
        asked = next((each.device for each in model.parameters() if not each.is_meta), torch.device("cpu"))
    if asked is not None and (asked.type == "meta" or (asked.type == "cuda" and not torch.cuda.is_available())):
        raise TracefitError(f"Weights cannot be put on {asked} here. Use the CPU, or a GPU that this machine has.")
    return groups.local_device() if asked is None or asked == torch.device("cuda") else asked


def _on_jit(jitted: ThunderModule) -> None:
    transforms = thunder.compile_data(jitted).transforms
    if _has_only_passes(transforms):
        install(jitted)
    elif first_of(transforms, Request) is None:
        routes.close(jitted._model)


def hook_into_jit(on_set_up: Callable[[Runner], None]) -> None:
    """Hook tracefit into `thunder.jit`, also for what that does before it tells a transform.

    Calls without tracefit's transforms stay as they are. `on_set_up` is called after each model has been jitted with
    them, and is given its runner.
    """
    _listeners.append(on_set_up)
    Request.transform_module = staticmethod(install)
    thunder_module.on_jit_of_module(_on_jit)
    thunder_module.on_jit_of_function(install_function)
    thunder_module.on_missing_executor(refuse_missing_executor)
