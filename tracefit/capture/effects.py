"""What an operator does besides computing its results."""

from typing import Any

import torch

from tracefit.compat.fake import is_fake, storage_id
from tracefit.compat.functional import IN_PLACE_RANDOM_OPS
from tracefit.compat.private import OpOverload
from tracefit.errors import TracefitError
from tracefit.executors.rules.table import has_own_rules
from tracefit.ir import Random, Tag


def tags_for(overload: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], results: list[Any]) -> set[object]:
    """The tags for one call of an operator: `EFFECT`, `VIEW`, `Random` or none.

    It raises if the call writes to a tensor that the capture does not track, or returns a sparse tensor.
    """
    if overload._schema.is_mutable and not (overload.overloadpacket in IN_PLACE_RANDOM_OPS and is_fake(args[0])):
        raise TracefitError(
            f"{overload} writes to a tensor that is neither an argument nor held by the model. Register it as a buffer."
        )
    tensors = [result for result in results if isinstance(result, torch.Tensor)]
    if any(tensor.layout is not torch.strided for tensor in tensors):
        raise TracefitError(f"{overload} gives a sparse tensor. Use dense ones, as `sparse=False` does for embeddings.")
    if not results:
        return {Tag.EFFECT}
    if not tensors:
        return set()
    if args and isinstance(args[0], torch.Tensor) and storage_id(args[0]) == storage_id(tensors[0]):
        return {Tag.VIEW}

    # Custom operators seldom declare that they are random, and replaying one that is not is harmless.
    is_unknown = overload.namespace not in ("aten", "prims") and not has_own_rules(overload)
    if torch.Tag.nondeterministic_seeded in overload.tags or is_unknown:
        schema = overload._schema.arguments
        named = {argument.name: argument.default_value for argument in schema}
        named |= dict(zip(named, args, strict=False)) | kwargs
        if named.get("dropout_p") != 0:
            return {Random(tensors[0].device, named.get("generator"))}
    return set()
