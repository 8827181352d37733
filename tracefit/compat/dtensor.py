"""Works around torch's DTensor: slow conversions to and from the local tensor, and gaps in its optimizer support.

The public `to_local` and `from_local` each cost an autograd function.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._prims_common import make_contiguous_strides_for
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor.experimental import implicit_replication
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._pytree import tree_leaves, tree_map_only

from tracefit.compat.fake import is_wrapper
from tracefit.compat.functional import pose_as_parameter
from tracefit.compat.private import TENSOR_DESCRIPTORS
from tracefit.errors import TracefitError
from tracefit.patching import around


def local(tensor: torch.Tensor) -> torch.Tensor:
    """Return this rank's local tensor of a DTensor, bypassing autograd. Any other tensor is returned as it is."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def plain_parts(tensor: Any) -> list[torch.Tensor]:
    """Return the dense tensors that hold this rank's values of a DTensor, or of a quantized or sparse tensor."""
    if isinstance(tensor, DTensor):
        return plain_parts(tensor._local_tensor)
    if hasattr(tensor, "__tensor_flatten__"):
        return [x for name in tensor.__tensor_flatten__()[0] for x in plain_parts(getattr(tensor, name))]
    return [tensor._indices(), tensor._values()] if tensor.is_sparse else [] if is_wrapper(tensor) else [tensor]


def like(model: torch.Tensor | None, part: torch.Tensor | None) -> torch.Tensor | None:
    """If `model` is a DTensor, wrap `part` as this rank's shard of one with the same layout. Else return `part`."""
    if part is None or not isinstance(model, DTensor):
        return part
    return DTensor(part, model._spec, requires_grad=False)


def wrap(part: torch.Tensor, mesh: Any, placements: Sequence[Any], shape: Sequence[int]) -> DTensor:
    """Return what `DTensor.from_local` would, without the cost of an autograd function and a dispatch."""
    meta = TensorMeta(torch.Size(shape), make_contiguous_strides_for(tuple(shape)), part.dtype)
    return DTensor(part.detach().contiguous(), DTensorSpec(mesh, tuple(placements), meta), requires_grad=False)


def parent_of(mesh: DeviceMesh) -> DeviceMesh:
    """Return the root mesh from which `mesh` was sliced, or `mesh` itself."""
    return mesh._get_root_mesh()


def among_plain_tensors() -> contextlib.AbstractContextManager[None]:
    """In this block, plain tensors count as replicated DTensors. Beam search reorders a cache by a plain index."""
    return implicit_replication()


def as_parameter(tensor: DTensor, requires_grad: bool) -> Any:
    """Make a DTensor pass for an `nn.Parameter`, in place, and return it with `requires_grad` set."""
    pose_as_parameter(tensor)
    return tensor.requires_grad_(requires_grad)


@functools.cache
def support_optimizers() -> None:
    """Patch torch, once, so that fused SGD runs on DTensors and every optimizer step bumps their version counters."""
    # `foreach` and `fused` optimizers leave a DTensor's version as it was, so backward would miss the change.
    register_optimizer_step_post_hook(_increment_versions)
    # DTensor has no rule for this one, which works on each element by itself.
    for overload in (torch.ops.aten._fused_sgd_.default, torch.ops.aten._fused_sgd_.tensor_lr):
        DTensor._op_dispatcher._custom_op_handlers.setdefault(overload, _on_local_tensors)


def _on_local_tensors(op_call: Any, args: Any, kwargs: Any) -> None:
    for tensors in zip(*filter(None, args[:3]), strict=True):
        if len({getattr(each, "placements", None) for each in tensors}) > 1:
            raise TracefitError("Fused SGD needs gradients and momentum that are sharded like their parameters.")
    args, kwargs = tree_map_only(DTensor, local, (args, kwargs))
    op_call(*args, **kwargs)


def _increment_versions(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    stepped = (each for group in optimizer.param_groups for each in group["params"] if each.grad is not None)
    torch.autograd.graph.increment_version([each for each in stepped if isinstance(each, DTensor)])


def handle(op: Any, handler: Callable[..., Any]) -> None:
    """Send an op on DTensors to `handler(usual, op, args, kwargs)`, where `usual` takes the other three."""
    handlers = DTensor._op_dispatcher._custom_op_handlers

    def without_handler(op: Any, args: Any, kwargs: Any) -> Any:
        own = handlers.pop(op, None)
        try:
            return op(*args, **kwargs)
        finally:
            handlers.update({op: own} if own else {})

    handlers[op] = functools.partial(handler, handlers.get(op) or without_handler)


def before_resharding(hook: Callable[[Any, list[tuple[Any, Any, Any]]], None]) -> None:
    """Before an op redistributes, call `hook` with the mesh, and each operand's old and new placements and shape."""

    def reshard(usual: Any, info: Any, wanted: Any, *args: Any, **kwargs: Any) -> None:
        after = wanted.args_schema if info.args_tree_spec is None else tree_leaves(wanted.args_schema)
        pairs = [x for x in zip(info.flat_args_schema, after, strict=False) if isinstance(x[0], DTensorSpec)]
        if pairs:
            hook(pairs[0][0].mesh, [(old.placements, new.placements, old.shape) for old, new in pairs])
        usual(info, wanted, *args, **kwargs)

    around(DTensor._op_dispatcher, "redistribute_local_args", reshard)


def take_over(tensor: DTensor, value: DTensor) -> None:
    """Carry out `tensor.data = value`. torch's own setter changes only the wrapper, and leaves the old shard in it."""
    TENSOR_DESCRIPTORS["data"].__set__(tensor, value.detach())
    tensor._local_tensor, tensor._spec = value._local_tensor.detach(), value._spec


def shard_like(shard: torch.Tensor, value: Any) -> Any:
    """Return this rank's part of the full tensor `value`, sharded like `shard`.

    Nothing is sent, and only that part is copied. Unless `shard` is a DTensor and `value` a plain tensor, `value` is
    returned as it is.
    """
    if not isinstance(shard, DTensor) or not isinstance(value, torch.Tensor) or isinstance(value, DTensor):
        return value
    return distribute_tensor(value.detach(), shard.device_mesh, shard.placements, src_data_rank=None)
