"""Records the backward pass by running autograd on the fake outputs.

Every differentiable output gets a gradient, so the trace serves any loss. Each op is tagged with the outputs that lead
to its autograd node, which is what lets a later pass drop exactly the ops that eager would not run.
"""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from thunder.core.symbol import BoundSymbol
from torch.autograd.graph import Node, get_gradient_edge

from tracefit.capture.recorder import Place, Recorder
from tracefit.compat import engine, fake, functional, private
from tracefit.errors import TracefitError
from tracefit.executors.aten import operator_for
from tracefit.executors.codegen import take
from tracefit.ir import GradientOf, Origin, Tag, Tensor, Value

INCOMING = "gradients"
_ADD = operator_for(torch.ops.aten.add.Tensor).symbol


def _reach(outputs: dict[int, torch.Tensor]) -> dict[Node, int]:
    reach: dict[Node, int] = {}
    for index, output in outputs.items():
        pending = [get_gradient_edge(output).node]
        while pending:
            node = pending.pop()
            if not reach.get(node, 0) >> index & 1:
                reach[node] = reach.get(node, 0) | 1 << index
                pending += (following for following, _ in node.next_functions if following is not None)
    return reach


@dataclass(frozen=True)
class Output:
    """A differentiable output of the trace. `index` is its position among all outputs."""

    index: int
    is_aliased: bool  # It shares its storage with an input or another output.
    made_from: Collection[int]  # The nearest outputs that it was computed from.
    retains_grad: bool


@dataclass(frozen=True)
class TakesNone:
    """A custom autograd function whose backward expects None for a missing gradient, but was captured with all.

    `outputs` has a bit mask for each of the function's results: the model's outputs that give that result a gradient.
    """

    name: str
    outputs: frozenset[int]

    def check(self, present: int) -> None:
        """Raise if the model outputs in the bit mask `present` give a gradient to only some of the results."""
        if len({bool(each & present) for each in self.outputs}) > 1:
            raise TracefitError(
                f"This loss gives only some results of {self.name} a gradient. Its backward asks for None for the "
                "others, and the trace has its code for tensors. Leave out its set_materialize_grads(False), or let "
                "the loss use the model's other outputs too, times 0 if need be."
            )


class Backward:
    """Records the backward pass of a traced forward pass. `outputs` has the differentiable outputs, by index."""

    def __init__(self, recorder: Recorder, outputs: Sequence[Any]) -> None:
        self._recorder = recorder
        self._count = len(outputs)
        self.outputs = {
            index: output
            for index, output in enumerate(outputs)
            if isinstance(output, torch.Tensor) and output.requires_grad
        }
        self._reach = _reach(self.outputs)
        self._gradients: set[str] = set()
        self._running: Node | None = None
        self._finished: Node | None = None
        self._force = False

    def _passing(self) -> dict[tuple[Node | None, int], int]:
        """For each input of a node, the bit mask of the outputs from which other nodes lead there."""
        passing: dict[tuple[Node | None, int], int] = defaultdict(int)
        for node, outputs in self._reach.items():
            for edge in node.next_functions:
                passing[edge] |= outputs
        return passing

    def taking_none(self) -> list[TakesNone]:
        """The custom functions with `set_materialize_grads(False)` whose results a loss could use only in part."""
        passing, masks = self._passing(), defaultdict[Any, set[int]](set)
        for index, output in self.outputs.items():
            passing[get_gradient_edge(output)[:2]] |= 1 << index
        for (node, _), outputs in passing.items():
            if engine.takes_none(node):
                masks[node].add(outputs)
        found = (TakesNone(node.name().removesuffix("Backward"), frozenset(x)) for node, x in masks.items())
        return [*{each for each in found if len(each.outputs) > 1}]

    def describe(self, aliased: Collection[int]) -> tuple[Output, ...]:
        """The differentiable outputs, each after those that it was computed from."""
        passing = self._passing()
        users = {index: passing[get_gradient_edge(output)[:2]] for index, output in self.outputs.items()}
        sources = {index: {inner for inner in users if users[inner] >> index & 1} for index in users}

        def nearest(index: int) -> list[int]:
            return sorted(sources[index].difference(*(sources[inner] for inner in sources[index])))

        return tuple(
            Output(index, index in aliased, nearest(index), self.outputs[index].retains_grad)
            for index in sorted(sources, key=lambda index: len(sources[index]))
        )

    def record(self, leaves: Sequence[torch.Tensor]) -> list[Tensor | None]:
        """Run autograd, recording its ops, and return the proxy of each leaf's gradient, or None if it gets none."""
        recorder = self._recorder
        recorder.locate = self._locate
        tangents = {
            index: torch.empty(output.shape, dtype=output.dtype, device=output.device)
            for index, output in self.outputs.items()
        }
        incoming = {index: recorder.declare(functional.unwrap(t), f"grad_{index}") for index, t in tangents.items()}
        recorder.emit(take.bind([Value(INCOMING, "list")], tuple(incoming.get(index) for index in range(self._count))))
        self._gradients.update(proxy.name for proxy in incoming.values())

        totals: list[Tensor | None] = [None] * len(leaves)
        with contextlib.ExitStack() as hooks:
            for node in self._reach:
                hooks.enter_context(node.register_prehook(functools.partial(self._enter, node)))
                hooks.enter_context(node.register_hook(functools.partial(self._leave, node)))
            for index, leaf in enumerate(leaves):
                hooks.enter_context(leaf.register_hook(functools.partial(self._collect, totals, index)))
                hooks.enter_context(leaf.register_post_accumulate_grad_hook(_forget_gradient))
            # Not autograd.grad, which reentrant checkpointing refuses. One thread, so that sequence numbers compare.
            with torch.autograd.set_multithreading_enabled(False), private.without_autocast():
                try:
                    torch.autograd.backward(list(self.outputs.values()), list(tangents.values()))
                except Exception:
                    place = self._running and recorder.places.get(self._running._sequence_nr())
                    recorder.failed_in = place[0] if place else None
                    raise
        self._running = self._finished = None
        return totals

    def _enter(self, node: Node, _: Any) -> None:
        self._running = node

    def _leave(self, node: Node, results: Sequence[torch.Tensor | None], _: Any) -> Any:
        results = tuple(None if result is None else self._as_gradient(result) for result in results)
        self._running, self._finished = None, node
        return results

    def _as_gradient(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return `tensor`, or a clone that is tagged as a gradient if it does not depend on one.

        A custom backward may return a constant, and that too must be pruned when its node does not run.
        """
        if self._proxy(tensor).name in self._gradients:
            return tensor
        self._force = True
        try:
            return tensor.clone()
        finally:
            self._force = False

    def _collect(self, totals: list[Tensor | None], index: int, gradient: torch.Tensor | None) -> None:
        if gradient is None:
            return
        total, part = totals[index], self._proxy(self._as_gradient(gradient))
        if total is not None:  # Each reentrant checkpoint delivers its own part.
            add = operator_for(torch.ops.aten.add.Tensor)
            op = add.bind((total, part), part.renamed(self._recorder.names.numbered("t")), [Tag.ACCUMULATE])
            part = self._recorder.emit(op).output
        totals[index] = part

    def _proxy(self, tensor: torch.Tensor) -> Any:
        if not functional.is_wrapped(tensor):
            tensor = tensor.clone()
        return self._recorder.proxy(functional.unwrap(tensor))

    def _locate(self, op: BoundSymbol) -> tuple[Place, Iterable[object]]:
        node = fake.running_autograd_node()
        if node not in self._reach:  # The engine's own root, or a graph inside a reentrant checkpoint.
            node = self._running
        place = self._recorder.places.get(node._sequence_nr()) if node is not None else None
        tags: list[object] = [Tag.BACKWARD]
        if self._force or any(arg.name in self._gradients for arg in op.flat_proxy_args):
            self._gradients.update(proxy.name for proxy in op.flat_proxy_outs)
            if node is not None and node is not self._finished and Tag.ACCUMULATE not in op.tags:
                tags.append(GradientOf(self._reach[node]))
            elif op.sym is _ADD:  # Between two nodes, the engine sums what it has for the next ones.
                tags.append(Tag.ACCUMULATE)
        return place or (Origin(), None), tags


def _forget_gradient(leaf: torch.Tensor) -> None:
    leaf.grad = None
