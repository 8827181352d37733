"""The list of passes in the order in which they run, and the context that they read."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Flag, auto
from typing import NamedTuple

from thunder.core.trace import TraceCtx

from tracefit.errors import InternalError
from tracefit.executors.offload.tier import TierName
from tracefit.executors.quantized.formats import Packing
from tracefit.executors.unsynced import Sync
from tracefit.transforms.absent import flag_absent_gradients
from tracefit.transforms.attention.rewrite import drop_masks
from tracefit.transforms.chunks import scale_in_place, size_chunks
from tracefit.transforms.context_parallel.partition import ContextAxis, shard_sequence
from tracefit.transforms.deliver import deliver_gradients
from tracefit.transforms.dequantize import dequantize_weights
from tracefit.transforms.experts.adapters import unmerge_adapters
from tracefit.transforms.experts.parallel import distribute_experts
from tracefit.transforms.experts.stacks import open_grouped_matmuls
from tracefit.transforms.float8.choice import Float8Choice
from tracefit.transforms.float8.lower import lower_float8
from tracefit.transforms.float8.matmuls import multiply_in_float8
from tracefit.transforms.fusion.fuser import Fuser
from tracefit.transforms.fusion.lora import narrow_adapters
from tracefit.transforms.fusion.marks import mark_cheap, mark_exact
from tracefit.transforms.fusion.order import input_gradients_first
from tracefit.transforms.fusion.regions import fuse
from tracefit.transforms.fusion.sums import fold_sums
from tracefit.transforms.labels import skip_ignored_labels
from tracefit.transforms.memory.offload import offload_saved
from tracefit.transforms.memory.recompute import rematerialize
from tracefit.transforms.memory.reuse import reuse_buffers
from tracefit.transforms.memory.weights import Moved, Updated, fetch_weights, update_weights
from tracefit.transforms.overlap import overlap_collectives, overlap_copies, overlap_updates
from tracefit.transforms.padding import drop_padding
from tracefit.transforms.parameters import Parameter
from tracefit.transforms.plan import Plan
from tracefit.transforms.prune import prune_gradients
from tracefit.transforms.sharding.bucket import bucket_gathers
from tracefit.transforms.sharding.gather import gather_weights
from tracefit.transforms.sharding.reduce import reduce_gradients
from tracefit.transforms.sharding.sharding import Sharding
from tracefit.transforms.tensor_parallel.partition import WeightShards, shard_features
from tracefit.transforms.tensor_parallel.replicas import average_replicas
from tracefit.transforms.tiles.loops import Tileable, run_in_tiles


class Stage(Flag):
    """The traces that a pass works on. `split` comes between the joint trace and the last three."""

    CAPTURED = auto()  # The joint trace, before there is a plan.
    JOINT = auto()
    GRADIENTS = auto()  # The backward trace, once it is known which outputs have a gradient.
    FORWARD = auto()
    BACKWARD = auto()
    TILE = auto()  # The trace of one tile of a loop.
    BOTH = FORWARD | BACKWARD


@dataclass(frozen=True)
class Context:
    """What the passes read beside their trace."""

    splits: WeightShards | None = None
    sharding: Sharding | None = None
    places: Mapping[str, TierName] = field(default_factory=dict)
    fuser: Fuser | None = None
    arguments: Sequence[str] = ()  # The names of the captured trace's arguments.
    parameters: Mapping[str, Parameter] = field(default_factory=dict)  # Empty unless some are attached or offloaded.
    has_opaque_calls: bool = False
    context_axis: ContextAxis | None = None
    own: Collection[str] = ()  # The arguments that are the model's own tensors.
    # Under `Fit`, before there is a plan: the captured values of the arguments that the host may read.
    examples: Mapping[str, object] | None = None
    packings: Mapping[str, Packing] = field(default_factory=dict)  # Of the arguments that are quantized.
    moves_tokens: bool = False  # Under expert parallelism.
    is_of_root: bool = False  # The call is one of the model itself.
    float8: Float8Choice | None = None
    tileable: Tileable | None = None  # If the plan has loops.
    # These four are by the position of an argument, and follow from the plan.
    fetched: Mapping[int, Moved] = field(default_factory=dict)
    stored: Mapping[int, TierName] = field(default_factory=dict)
    updates: Mapping[int, Updated] = field(default_factory=dict)
    aliases: Mapping[str, int] = field(default_factory=dict)
    spent: Sequence[str] = ()  # The gradients that losses have saved, if the backward pass may write over them.
    plan: Plan = field(default_factory=Plan)
    present: int = 0  # Bit i says that output i has a gradient.
    sync: Sync = Sync.REDUCE

    @property
    def recomputes(self) -> bool:
        """Whether `rematerialize` must run: to recompute values, to gather weights again, or to redo views."""
        return bool(self.sharding or self.packings or self.float8 or self.plan.recomputed or self.plan.offloaded)

    def finish_tile(self, tile: TraceCtx) -> TraceCtx:
        """Run the passes of `Stage.TILE` on the body of a loop, and return the last result."""
        return run_passes(Stage.TILE, tile, self)[-1]

    @property
    def fuses_in_registers(self) -> bool:
        """Whether there is a fuser that stores no intermediate tensors, which is true of Inductor."""
        return self.fuser is not None and self.fuser.keeps_in_registers


class Pass(NamedTuple):
    """One entry of `PASSES`. If it `applies`, `function` is called with the trace and the `arguments`."""

    stage: Stage
    function: Callable[..., TraceCtx]
    applies: Callable[[Context], object]
    arguments: Callable[[Context], Sequence[object]] = lambda x: ()


PASSES = (
    Pass(Stage.CAPTURED, open_grouped_matmuls, lambda x: True),
    Pass(Stage.CAPTURED, unmerge_adapters, lambda x: True),
    Pass(Stage.CAPTURED, drop_masks, lambda x: x.examples is not None, lambda x: [x.examples]),
    Pass(Stage.CAPTURED, drop_padding, lambda x: x.examples is not None and not x.context_axis, lambda x: [x.examples]),
    Pass(
        Stage.CAPTURED,
        skip_ignored_labels,
        lambda x: x.examples is not None and not x.context_axis,
        lambda x: [x.examples],
    ),
    Pass(Stage.CAPTURED, shard_features, lambda x: x.splits, lambda x: [x.splits]),
    Pass(Stage.CAPTURED, shard_sequence, lambda x: x.context_axis, lambda x: [x.context_axis]),
    Pass(
        Stage.CAPTURED, skip_ignored_labels, lambda x: x.examples is not None and x.context_axis, lambda x: [x.examples]
    ),
    Pass(Stage.CAPTURED, narrow_adapters, lambda x: x.fuses_in_registers, lambda x: [x.own]),
    Pass(Stage.CAPTURED, multiply_in_float8, lambda x: x.float8, lambda x: [x.float8]),
    Pass(Stage.CAPTURED, dequantize_weights, lambda x: x.packings, lambda x: [x.packings]),
    Pass(Stage.CAPTURED, distribute_experts, lambda x: x.moves_tokens, lambda x: [x.sharding, x.is_of_root]),
    Pass(Stage.CAPTURED, gather_weights, lambda x: x.sharding, lambda x: [x.sharding]),
    Pass(Stage.JOINT, size_chunks, lambda x: x.plan.chunkings, lambda x: [dict(x.plan.chunkings), x.plan.fuses_loss]),
    Pass(Stage.JOINT, mark_cheap, lambda x: x.plan.cheap, lambda x: [x.plan.cheap]),
    Pass(Stage.JOINT, mark_exact, lambda x: (x.fuser or x.plan.tiles) and x.recomputes, lambda x: [x.plan.recomputed]),
    Pass(Stage.JOINT, rematerialize, lambda x: x.recomputes, lambda x: [x.plan.recomputed, x.plan.gathered_before]),
    Pass(Stage.JOINT, offload_saved, lambda x: x.plan.offloaded, lambda x: [x.plan, x.places]),
    Pass(Stage.JOINT, fetch_weights, lambda x: x.fetched, lambda x: [x.fetched]),
    Pass(Stage.GRADIENTS, prune_gradients, lambda x: True, lambda x: [x.present]),
    Pass(Stage.GRADIENTS, flag_absent_gradients, lambda x: x.has_opaque_calls),
    Pass(Stage.GRADIENTS, input_gradients_first, lambda x: x.fuses_in_registers),
    Pass(Stage.GRADIENTS, fold_sums, lambda x: x.fuses_in_registers),
    Pass(Stage.GRADIENTS, average_replicas, lambda x: x.splits, lambda x: [x.splits]),
    Pass(Stage.GRADIENTS, reduce_gradients, lambda x: x.sharding, lambda x: [x.sharding, x.arguments, x.sync, x.plan]),
    Pass(Stage.BACKWARD, scale_in_place, lambda x: x.spent, lambda x: [x.spent]),
    Pass(Stage.BACKWARD, deliver_gradients, lambda x: x.plan.delivers_early, lambda x: [x.stored, x.updates]),
    Pass(Stage.BOTH, bucket_gathers, lambda x: x.plan.bucket_bytes, lambda x: [x.plan.bucket_bytes]),
    Pass(Stage.BOTH, run_in_tiles, lambda x: x.tileable, lambda x: [x.tileable, x.plan, x.finish_tile]),
    Pass(Stage.BOTH | Stage.TILE, lower_float8, lambda x: x.float8),
    Pass(Stage.BOTH, overlap_collectives, lambda x: x.plan.collective_window, lambda x: [x.plan.collective_window]),
    Pass(Stage.BOTH, overlap_copies, lambda x: x.plan.copy_window, lambda x: [x.plan.copy_window]),
    Pass(Stage.BOTH | Stage.TILE, fuse, lambda x: x.plan.fused_by, lambda x: [x.fuser]),
    Pass(Stage.BACKWARD, update_weights, lambda x: x.updates, lambda x: [x.updates, x.aliases]),
    Pass(Stage.BACKWARD, overlap_updates, lambda x: x.updates and x.plan.copy_window, lambda x: [x.plan.copy_window]),
    Pass(Stage.BOTH | Stage.TILE, reuse_buffers, lambda x: x.plan.reuses_buffers, lambda x: [x.fuser]),
)


def run_passes(stages: Stage, trace: TraceCtx, context: Context) -> list[TraceCtx]:
    """Run the passes of these stages that apply. Return `trace`, and then each new trace that a pass has made."""
    traces = [trace]
    for each in PASSES:
        if each.stage & stages and each.applies(context):
            name = f"tracefit's {each.function.__name__}"
            try:
                result = each.function(traces[-1], *each.arguments(context))
            except (AssertionError, AttributeError, LookupError, TypeError, ValueError) as error:
                raise InternalError(f"{name} raised {type(error).__name__}: {error}.") from error
            if result is not traces[-1]:
                result.get_provenance().pss = result.get_provenance().pss or name
                traces.append(result)
    return traces
