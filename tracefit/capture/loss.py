"""`ChunkedLoss`: while a call is traced, a cross entropy of logits becomes one op on the projection's own inputs.

Autograd then derives the backward pass around that op, and the logits are left as dead code.
"""

import contextlib
import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import torch
from thunder.core.symbol import BoundSymbol
from torch.overrides import TorchFunctionMode

from tracefit.capture.logits import Follower, Logits, Product
from tracefit.capture.recorder import Recorder
from tracefit.capture.rows import Heads, Wanted, cannot_chunk, check_first_order
from tracefit.capture.terms import Applied, Followed, Given, TermFollower
from tracefit.compat import functional, losses, trl
from tracefit.errors import TracefitError
from tracefit.executors.cross_entropy import Adjustment, Operand, Recipe, summed_dtype
from tracefit.executors.loss import chunked_loss
from tracefit.ir import needed_for, producers

aten = torch.ops.aten
_PRODUCTS = ("aten_mm", "aten_addmm", "aten_bmm", "aten_convolution")
_PICKS = (aten.gather.default, aten.index.Tensor)


class HeadsFound(Exception):
    """The call must be traced again, now that it is known which of its products, by their order, are heads."""

    def __init__(self, heads: frozenset[int]) -> None:
        self.heads = heads


class _Reductions(TorchFunctionMode):
    def __init__(self, instead: Callable[[torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self._instead = instead

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if type(result).__module__ == "torch.return_types":
            return type(result)([*map(self._instead, result)])
        return self._instead(result)


class Chunker:
    """Unless it `is_asked`, it only stands in for a library's own chunks."""

    def __init__(self, recorder: Recorder, is_asked: bool, heads: Collection[int]) -> None:
        self._recorder, self._is_asked, self._known_heads = recorder, is_asked, heads
        self._follower, self._terms, self._heads = Follower(), TermFollower(), Heads(recorder)
        self._chunked: dict[int, Any] = {}  # The results of the products, by id.
        self._paths: list[torch.Tensor] = []
        self._has_loss = False

    @contextlib.contextmanager
    def active(self, mode: functional.Functionalize) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(trl.with_our_chunks(self._of_rows))
            if self._is_asked:
                stack.enter_context(functional.replaced(mode, "observer", self._before))
                stack.enter_context(losses.intercepted(self._loss))
            if self._known_heads:
                stack.enter_context(_Reductions(self._reduction))
            yield

    def clear(self) -> None:
        for each in (self._follower, self._terms, self._heads, self._chunked, self._paths):
            each.clear()

    def lacks_loss(self) -> bool:
        return self._is_asked and not (self._has_loss or self._heads)

    def is_dropped(self, value: object) -> bool:
        if (logits := self._follower.logits_of(value)) and not logits.obstacle:
            return id(logits.product.result) in self._chunked
        found = self._terms.of(value)
        return bool(found and found.is_logits() and all(id(each.result) in self._chunked for each in found.products))

    def check(self, ops: Sequence[BoundSymbol], outputs: Sequence[Any], values: Sequence[Any]) -> None:
        """Once the forward pass has been traced. `outputs` are the proxies of its `values`."""
        if not self._is_asked:
            return
        pairs = zip(outputs, values, strict=True)
        scalars = [each for each, value in pairs if _is_scalar(value)]
        if not self._known_heads and (heads := self._find_heads(ops, outputs, values, scalars)):
            raise HeadsFound(heads)
        if any(tensor._backward_hooks or tensor.retains_grad for tensor in self._paths):
            raise cannot_chunk("a hook is set on the logits")
        trained = [x for x, value in zip(outputs, values, strict=True) if _is_scalar(value) and value.requires_grad]
        needed = producers(needed_for(outputs, ops))
        if (self._has_loss or trained) and any(self._recorder.proxy(x).name in needed for x in self._chunked.values()):
            raise cannot_chunk("the model also uses the logits for something else")
        last = [op for op in ops if op.sym.name in _PRODUCTS][-1:]
        if self.lacks_loss() and last and last[0].output.name in producers(needed_for(trained, ops, lambda op: False)):
            raise cannot_chunk("it is not torch's cross_entropy, nor made of log-probabilities")

    def _find_heads(
        self, ops: Sequence[BoundSymbol], outputs: Sequence[Any], values: Sequence[Any], scalars: Sequence[Any]
    ) -> frozenset[int]:
        """The products whose logits only a loss and reductions need, among them a log-probability."""
        name_of, by_products = lambda x: self._recorder.proxy(x).name, defaultdict(list)
        for _, value, found in self._terms.reductions.values():
            for product in found.products:
                by_products[product].append((value, found))
        heads = set()
        for product, reductions in by_products.items():
            has_loss, name = id(product.result) in self._chunked, name_of(product.result)
            is_picked = any(found.ops[-1] in _PICKS for _, found in reductions)
            if not (has_loss or (is_picked and any(found.is_normalised() for _, found in reductions))):
                continue
            reduced = {name_of(value) for value, _ in reductions}
            later = [op.args for op in ops if op.sym.name in _PRODUCTS]
            rest = [op for op in ops if not any(each.name in reduced for each in op.flat_proxy_outs)]
            kept = outputs
            if has_loss or name in producers(needed_for(scalars, ops)):  # Then the logits are not returned.
                found_in = (self._terms.of(value) for value in values)
                kept = [x for x, own in zip(outputs, found_in, strict=True) if not (own and own.is_logits())]
            if all(name not in producers(each) for each in (needed_for(kept, rest), needed_for(later, ops, _nothing))):
                heads.add(self._terms.products.index(product))
        return frozenset(heads)

    def _before(self, *op: Any) -> Callable[[Any], None]:
        one, other = self._follower.before(*op), self._terms.before(*op)
        return lambda result: one(result) or other(result)

    def _note(self, products: Iterable[Product], path: Sequence[torch.Tensor]) -> None:
        self._chunked |= {id(each.result): each.result for each in products}
        self._paths += path

    def _reduction(self, result: Any) -> Any:
        """A reduction of a head's logits is computed in chunks instead."""
        if id(result) not in self._terms.reductions or (found := self._terms.of(result)) is None:
            return result
        heads = [self._terms.products[at] for at in self._known_heads if at < len(self._terms.products)]
        if found.products.isdisjoint(heads) or not found.is_current():
            return result
        del self._terms.reductions[id(result)]
        self._note(found.products, found.path)
        has_classes = result.dim() > len(found.rows)
        count = result.size(found.class_dim) if has_classes else 1
        wanted = Wanted(found.term, result.dtype, result.requires_grad, count)
        (new,) = self._heads.compute([wanted], found.class_dim)
        new = new.reshape(*found.rows, count).movedim(-1, found.class_dim).reshape(result.shape).contiguous()
        self._terms.note(new, found)
        return new

    def _of_rows(self, function: Any, likes: Any, hidden: Any, weight: Any, bias: Any, targets: Any) -> Any:
        product = Product(hidden, weight, bias, is_cut_off=not torch.is_grad_enabled())
        is_trained = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (hidden, weight, bias))
        term = Applied(function, (product, Given(targets[:, None], (targets.size(0), 1))))
        wanted = (Wanted(Applied(operator.getitem, (term, at)), x, y and is_trained) for at, (x, y) in enumerate(likes))
        return self._heads.compute([*wanted], 1)

    def _loss(self, call: losses.LossCall) -> torch.Tensor:
        self._has_loss = True
        try:
            logits = self._usable(call)
        except TracefitError:
            found = self._terms.of(call.input)
            has_classes = (
                found and not found.is_reduced and found.class_dim == 1 and not call.target.is_floating_point()
            )
            if not (found and has_classes and found.is_current()):
                raise
            return self._loss_of_term(call, found)
        target = call.target.long()
        hidden = functools.reduce(lambda tensor, move: move(tensor), logits.moves, logits.product.hidden)
        hidden = hidden.movedim(logits.class_dim, -1).reshape(-1, logits.product.hidden.size(1))
        weight, extras = logits.product.weight, [each.reshape(-1) if each.dim() else each for each in logits.extras]
        if logits.classes is not None:
            weight = weight[:, logits.classes]
            extras = [each[logits.classes] if each.numel() > 1 else each for each in extras]

        dtype, adjustments, class_weights = call.input.dtype, logits.adjustments, call.weight
        if torch.is_autocast_enabled(hidden.device.type) and dtype.itemsize < 4:
            dtype, class_weights = torch.float32, None if call.weight is None else call.weight.float()
            adjustments += (Adjustment(aten._to_copy.default, (Operand(None),), {"dtype": dtype}),)
        options = {"ignore_index": call.ignore_index, "label_smoothing": call.label_smoothing}
        recipe = Recipe(
            self._recorder.names.like("recipe"), logits.product.bias is not None, adjustments, dtype, options
        )
        self._note([logits.product], logits.path)

        emit = functools.partial(self._emit, recipe, target.reshape(-1), class_weights)
        if call.reduction == "none":
            return _ByRow.apply(emit, hidden, weight, *extras).reshape(target.shape)
        return _reduced(call, _Summed.apply(emit, torch.is_grad_enabled(), hidden, weight, *extras)).to(dtype)

    def _loss_of_term(self, call: losses.LossCall, found: Followed) -> torch.Tensor:
        """For logits that are more than one adjusted product, as with an adapter on the head."""
        self._note(found.products, found.path)
        _check_rows(call)
        dtype = call.input.dtype
        dtype = summed_dtype(dtype) if torch.is_autocast_enabled(call.input.device.type) else dtype
        target = call.target.long().unsqueeze(1)
        operands = found.term, Given(target, target.shape), None if call.weight is None else Given(call.weight)
        function = functools.partial(_row_losses, call.is_nll, dtype, call.ignore_index, call.label_smoothing)
        is_trained = torch.is_grad_enabled() and call.input.requires_grad
        (by_row,) = self._heads.compute([Wanted(Applied(function, operands), dtype, is_trained)], 1)
        if call.reduction == "none":
            return by_row.reshape(call.target.shape)
        return _reduced(call, by_row.sum(dtype=summed_dtype(dtype))).to(dtype)

    def _usable(self, call: losses.LossCall) -> Logits:
        logits = self._follower.logits_of(call.input)
        if logits is None:
            raise cannot_chunk("its logits do not come from a linear projection")
        if logits.obstacle:
            raise cannot_chunk(f"between the projection and the loss, the logits go through {logits.obstacle}")
        if any(functional.unwrap(tensor) is not value for tensor, value in logits.operands):
            raise cannot_chunk("a tensor that the logits are computed from is overwritten before the loss")
        if call.target.is_floating_point():
            raise cannot_chunk("its targets are probabilities, which are as large as the logits")
        if call.is_nll and not logits.is_log_softmax:
            raise cannot_chunk("it is an nll_loss of something other than a log_softmax")
        if logits.class_dim != min(1, call.input.dim() - 1):
            raise cannot_chunk("its classes are not the outputs of the projection")
        _check_rows(call)
        return logits

    def _emit(
        self, recipe: Recipe, target: Any, class_weights: Any, inputs: Sequence[Any], wanted: Sequence[bool], rows: Any
    ) -> tuple[torch.Tensor, list[torch.Tensor | None]]:
        def written(tensor: torch.Tensor | None) -> Any:
            return None if tensor is None else self._recorder.proxy(functional.unwrap(tensor))

        def declared(tensor: torch.Tensor | None) -> Any:
            return None if tensor is None else self._recorder.declare(functional.unwrap(tensor))

        hidden, weight, *extras = inputs
        by_row = hidden.new_empty(hidden.size(0), dtype=recipe.dtype)
        blanks = [
            hidden.new_empty(hidden.shape),
            *(torch.empty_like(each, dtype=summed_dtype(each.dtype)) for each in inputs[1:]),
        ]
        gradients = [blank if wants else None for blank, wants in zip(blanks, wanted, strict=True)]
        args = [
            recipe,
            written(hidden),
            written(weight),
            [*map(written, extras)],
            written(target),
            written(class_weights),
        ]
        results = declared(by_row), tuple(map(declared, gradients))
        self._recorder.emit(chunked_loss.bind([*args, list(wanted), written(rows)], results))
        return by_row, gradients


def _is_scalar(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.dim() == 0


def _nothing(op: BoundSymbol) -> bool:
    return False


def _check_rows(call: losses.LossCall) -> None:
    rows = [size for dim, size in enumerate(call.input.shape) if dim != min(1, call.input.dim() - 1)]
    for size, expected in zip(call.target.shape, rows, strict=True):
        torch._check(size == expected, lambda: "The targets' shape does not fit the logits'.")


def _reduced(call: losses.LossCall, total: torch.Tensor) -> torch.Tensor:
    if call.reduction == "sum":
        return total
    target = call.target.long()
    counted = target != call.ignore_index
    count = (counted if call.weight is None else call.weight[target * counted] * counted).sum(dtype=total.dtype)
    # If every label is ignored, eager's loss is NaN but its gradients are zero.
    return total / torch.where(count == 0, 1, count) + torch.where(count == 0, torch.nan, 0)


def _row_losses(
    is_nll: bool, dtype: torch.dtype, ignored: int, smoothing: float, logits: Any, target: Any, weights: Any
) -> torch.Tensor:
    logs = logits.to(dtype) if is_nll else logits.to(dtype).log_softmax(1)
    logs = logs if weights is None else logs * weights.to(dtype)
    kept = logs.gather(1, torch.where(target == ignored, 0, target))
    kept = (1 - smoothing) * kept + smoothing * logs.mean(1, keepdim=True) if smoothing else kept
    return torch.where(target == ignored, 0, -kept)


class _Summed(torch.autograd.Function):
    """The gradients are computed along with the loss, so the projection runs only once."""

    @staticmethod
    def forward(ctx: Any, emit: Any, in_grad_mode: bool, *inputs: torch.Tensor) -> torch.Tensor:
        by_row, ctx.gradients = emit(inputs, [in_grad_mode and wants for wants in ctx.needs_input_grad[2:]], None)
        return by_row.sum(dtype=summed_dtype(by_row.dtype))

    @staticmethod
    def backward(ctx: Any, scale: torch.Tensor) -> Any:
        check_first_order()
        return None, None, *(None if each is None else each.to(scale.dtype) * scale for each in ctx.gradients)


class _ByRow(torch.autograd.Function):
    """Each row's gradient is known only in backward, so the logits are made again there."""

    @staticmethod
    def forward(ctx: Any, emit: Any, *inputs: torch.Tensor) -> torch.Tensor:
        ctx.emit = emit
        ctx.save_for_backward(*inputs)
        return emit(inputs, [False] * len(inputs), None)[0]

    @staticmethod
    def backward(ctx: Any, rows: torch.Tensor) -> Any:
        check_first_order()
        return None, *ctx.emit(ctx.saved_tensors, ctx.needs_input_grad[1:], rows)[1]
