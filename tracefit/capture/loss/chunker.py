"""Deciding, while a call is traced, which losses and reductions of logits to chunk."""

import contextlib
import dataclasses
import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import torch
from thunder.core.symbol import BoundSymbol
from torch.overrides import TorchFunctionMode

from tracefit.capture.loss import calls, cross_entropy
from tracefit.capture.loss.heads import Heads, Wanted, cannot_chunk
from tracefit.capture.loss.terms import Applied, Followed, Given, Matmul, TermFollower, Total
from tracefit.capture.recorder import Recorder
from tracefit.compat import functional
from tracefit.integrations.trl import losses as trl
from tracefit.ir import needed_for, producers
from tracefit.patching import replaced

aten = torch.ops.aten
_MATMULS = ("aten_mm", "aten_addmm", "aten_bmm", "aten_convolution")
_PICKS = (aten.gather.default, aten.index.Tensor, aten.topk.default)


class HeadsFound(Exception):
    """Asks for the call to be traced again, now that `heads` says which matmuls, by their order, are heads."""

    def __init__(self, heads: frozenset[int]) -> None:
        self.heads = heads


class _Reductions(TorchFunctionMode):
    """A mode that passes the result of every torch function through `instead`, which may replace it."""

    def __init__(self, instead: Callable[[torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self._instead = instead

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if type(result).__module__ == "torch.return_types":
            return type(result)([*map(self._instead, result)])
        return self._instead(result)


class Chunker:
    """Replaces one capture's losses and reductions of logits by chunked ops.

    `is_asked` says whether the user gave `ChunkedLoss`. Without it, only TRL's own chunked log-probabilities are
    replaced. `heads` has the indices of the matmuls that an earlier attempt has found to be heads.
    """

    def __init__(self, recorder: Recorder, is_asked: bool, heads: Collection[int]) -> None:
        self._recorder, self._is_asked, self._known_heads = recorder, is_asked, heads
        self._terms, self._heads = TermFollower(), Heads(recorder)
        self._chunked: dict[int, Any] = {}  # The results of the matmuls, by id.
        self._paths: list[torch.Tensor] = []
        self._has_loss = False

    @contextlib.contextmanager
    def active(self, mode: functional.Functionalize) -> Iterator[None]:
        """In this block, follow the matmuls that run in `mode`, and intercept their losses and reductions."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(trl.with_our_chunks(self._of_rows))
            if self._is_asked:
                stack.enter_context(replaced(mode, "observer", self._terms.before))
                stack.enter_context(calls.intercepted(self._loss))
            if self._known_heads:
                stack.enter_context(_Reductions(self._reduction))
                kl_div = torch.kl_div  # F.kl_div divides its result, where no mode sees it.
                stack.enter_context(replaced(torch, "kl_div", lambda *x, **y: self._reduction(kl_div(*x, **y))))
            yield

    def clear(self) -> None:
        """Release all fake tensors."""
        for each in (self._terms, self._heads, self._chunked, self._paths):
            each.clear()

    def lacks_loss(self) -> bool:
        """Whether `ChunkedLoss` was given, but nothing has been chunked."""
        return self._is_asked and not (self._has_loss or self._heads)

    def is_dropped(self, value: object) -> bool:
        """Whether an output is logits that are never made, and so is returned as None."""
        found, allowed = self._terms.of(value), aten._log_softmax.default if self._has_loss else None
        return bool(found and found.is_logits(allowed) and all(id(x.result) in self._chunked for x in found.matmuls))

    def check(self, ops: Sequence[BoundSymbol], outputs: Sequence[Any], values: Sequence[Any]) -> None:
        """After the forward pass, raise `HeadsFound` if there are more heads, or an error if chunking would not work.

        `outputs` are the proxies of the forward pass's output `values`.
        """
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
        last = [op for op in ops if op.sym.name in _MATMULS][-1:]
        if self.lacks_loss() and last and last[0].output.name in producers(needed_for(trained, ops, _nothing)):
            raise cannot_chunk(
                "it is not a function of each row of the logits, or has an op that chunks lack, such as a sort"
            )

    def _find_heads(
        self, ops: Sequence[BoundSymbol], outputs: Sequence[Any], values: Sequence[Any], scalars: Sequence[Any]
    ) -> frozenset[int]:
        """The indices of the matmuls whose logits only reductions need, with a loss or a log-probability among them."""
        name_of, by_matmul = lambda x: self._recorder.proxy(x).name, defaultdict(list)
        for _, value, found in self._terms.reductions.values():
            for matmul in found.matmuls:
                by_matmul[matmul].append((value, found))
        heads, later = set(), [op.args for op in ops if op.sym.name in _MATMULS]
        scored, before_matmuls = producers(needed_for(scalars, ops)), producers(needed_for(later, ops, _nothing))
        for matmul, reductions in by_matmul.items():
            has_loss, name = id(matmul.result) in self._chunked, name_of(matmul.result)
            is_picked = any(found.ops[-1] in _PICKS for _, found in reductions)
            is_normalised = any(found.is_normalised() for _, found in reductions)
            is_compared = any(len(found.matmuls) > 1 for _, found in reductions)
            is_scored = name in scored and (has_loss or is_picked or is_normalised or is_compared)
            if not (has_loss or is_scored or (is_picked and is_normalised)):
                continue
            reduced = {name_of(value) for value, _ in reductions}
            rest = [op for op in ops if not any(each.name in reduced for each in op.flat_proxy_outs)]
            kept = outputs
            if has_loss or is_scored:  # Then the logits are not returned.
                found_in = (self._terms.of(value) for value in values)
                kept = [x for x, own in zip(outputs, found_in, strict=True) if not (own and own.is_logits())]
            if name not in before_matmuls and name not in producers(needed_for(kept, rest)):
                heads.add(self._terms.matmuls.index(matmul))
        return frozenset(heads)

    def _note(self, matmuls: Iterable[Matmul], path: Sequence[torch.Tensor]) -> None:
        self._chunked |= {id(each.result): each.result for each in matmuls}
        self._paths += path

    def _reduction(self, result: Any) -> Any:
        """If `result` is a reduction of a head's logits, return the same computed in chunks. Otherwise return it."""
        if id(result) not in self._terms.reductions or (found := self._terms.of(result)) is None:
            return result
        heads = [self._terms.matmuls[at] for at in self._known_heads if at < len(self._terms.matmuls)]
        if found.matmuls.isdisjoint(heads) or not found.is_current():
            return result
        del self._terms.reductions[id(result)]
        self._note(found.matmuls, found.path)
        if found.total is not None:
            return self._total(result, found, found.total)
        has_vocab_dim = result.dim() > len(found.rows)
        count = result.size(found.vocab_dim) if has_vocab_dim else 1
        wanted = Wanted(found.term, result.dtype, result.requires_grad, count)
        (new,) = self._heads.compute([wanted], found.vocab_dim)
        new = new.reshape(*found.rows, count).movedim(-1, found.vocab_dim).reshape(result.shape).contiguous()
        self._terms.note(new, dataclasses.replace(found, path=(*found.path, new)))
        return new

    def _total(self, result: torch.Tensor, found: Followed, total: Total) -> torch.Tensor:
        """The sum or mean that `result` is, from each row's sum."""
        wanted = Wanted(found.term, found.term.kwargs["dtype"], result.requires_grad)  # type: ignore[union-attr]
        (rows,) = self._heads.compute([wanted], found.vocab_dim)
        new = rows.reshape(*found.rows, 1).movedim(-1, found.vocab_dim).sum(total.dims).reshape(result.shape)
        return (new if total.count is None else new / total.count).to(result.dtype)

    def _of_rows(self, function: Any, likes: Any, hidden: Any, weight: Any, bias: Any, targets: Any) -> Any:
        matmul = Matmul(hidden, weight, bias, is_detached=not torch.is_grad_enabled())
        is_trained = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (hidden, weight, bias))
        term = Applied(function, (matmul, Given(targets[:, None], (targets.size(0), 1))))
        wanted = (Wanted(Applied(operator.getitem, (term, at)), x, y and is_trained) for at, (x, y) in enumerate(likes))
        return self._heads.compute([*wanted], 1)

    def _loss(self, call: calls.LossCall) -> torch.Tensor:
        if call.target.is_floating_point() and self._terms.of(call.target):
            return cross_entropy.of_probabilities(call, self._reduction)
        self._has_loss = True
        if (found := self._terms.of(call.input)) is None:
            if obstacle := self._terms.obstacle(call.input):
                raise cannot_chunk(f"between the projection and the loss, the logits go through {obstacle}")
            raise cannot_chunk("its logits do not come from a linear projection")
        self._note(found.matmuls, found.path)
        return cross_entropy.chunked(self._heads, call, found)


def _is_scalar(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.dim() == 0


def _nothing(op: BoundSymbol) -> bool:
    return False
