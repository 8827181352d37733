"""The autograd graph of an eager call, apart from the tensors that it saved.

Those are the op's inputs, its results, or parts of one flat tensor. So a plan can free, offload or recompute them.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.autograd.graph import GradientEdge, get_gradient_edge

from tracefit.compat.fake import storage_id
from tracefit.errors import TracefitError

_ALIGNMENT = 256
Gradients = list[torch.Tensor | None]


class _Shared:
    """What the graph's nodes know of their tape. They must not keep it alive."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.gradients: Gradients | None = None
        self.sources: dict[int | None, torch.Tensor] = {}


class _Enter(torch.autograd.Function):
    """The autograd node that collects the gradients of a call's inputs.

    As leaves, the graph would hold their memory.
    """

    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, shared: _Shared, tensors: dict[int, torch.Tensor]) -> Any:
        """Return aliases of the tensors, which have this node as their `grad_fn`."""
        ctx.set_materialize_grads(False)
        ctx.shared, ctx.indices = shared, [*tensors]
        return tuple(each.detach() for each in tensors.values())

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        """Add the gradients to the tape's totals."""
        if (totals := ctx.shared.gradients) is None:
            raise TracefitError(
                f"{ctx.shared.name} runs eagerly, and has stored a tensor that was then differentiated outside it. "
                "Return that tensor."
            )
        for at, gradient in zip(ctx.indices, gradients, strict=True):
            if gradient is not None:  # Each reentrant checkpoint delivers its own part.
                totals[at] = gradient if totals[at] is None else totals[at] + gradient
        return None, None, None


class _Saved:
    """A tensor that autograd has saved. It holds the `tensor` itself, or describes a view into a `source`.

    A source is the index of an input or a result, or None for the flat tensor.
    """

    def __init__(self, tensor: torch.Tensor, shared: _Shared, source: int | None) -> None:
        self.tensor: torch.Tensor | None = tensor.detach()
        self.version, self.source, self._shared = tensor._version, source, shared

    def point(self, source: int | None, start: int) -> None:
        """Release the tensor, and remember it as a view that begins `start` bytes after the start of `source`."""
        assert self.tensor is not None
        self._layout = self.tensor.dtype, self.tensor.shape, self.tensor.stride(), start
        self.tensor, self.source = None, source

    def unpacked(self) -> torch.Tensor:
        """The saved tensor, rebuilt as a view of its source if it was released."""
        if self.tensor is not None:
            return self.tensor
        (dtype, shape, strides, start), source = self._layout, self._shared.sources[self.source]
        view = torch.empty(0, dtype=dtype, device=source.device)
        return view.set_(source.untyped_storage(), (_start_of(source) + start) // dtype.itemsize, shape, strides)


def _start_of(tensor: torch.Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.itemsize


class Tape:
    """The autograd graph of one run of an opaque call, whose saved tensors are handed back for the backward pass.

    The tensors that the backward op is given are numbered: the inputs first, and then the results.
    """

    def __init__(self, name: str) -> None:
        self._shared, self._saved = _Shared(name), list[_Saved]()
        self._strides: dict[int, tuple[int, ...]] = {}
        self._edges: list[GradientEdge | None] = []
        self.anchor = torch.empty(0, requires_grad=True, device="cpu")
        self.read: set[int] = set()  # The indices of the tensors of which it has saved a view.
        self._bytes = 0

    def entered(self, tensors: Mapping[int, torch.Tensor]) -> dict[int, torch.Tensor]:
        """Return aliases of the tensors, whose gradients this tape collects under the same indices."""
        with torch.enable_grad():
            aliases = _Enter.apply(self.anchor, self._shared, dict(tensors)) if tensors else ()
        return dict(zip(tensors, aliases, strict=True))

    @contextlib.contextmanager
    def recording(self, inputs: Mapping[int, int]) -> Iterator[None]:
        """In this block, the tape notes each tensor that autograd saves. `inputs` maps an input's id to its index."""
        shared, saved = self._shared, self._saved

        def pack(tensor: torch.Tensor) -> _Saved:
            saved.append(_Saved(tensor, shared, inputs.get(id(tensor._base if tensor._is_view() else tensor))))
            return saved[-1]

        with torch.autograd.graph.saved_tensors_hooks(pack, _Saved.unpacked):
            yield

    def close(
        self, results: Sequence[torch.Tensor], given: Mapping[int, torch.Tensor], first: int, device: torch.device
    ) -> torch.Tensor:
        """Take the saved tensors out of the graph, and return the flat byte tensor that has those not in `given`.

        `given` has the tensors that the backward op will be given, by index. `first` is the index of the first result.
        """
        self._edges = [get_gradient_edge(each) if each.requires_grad else None for each in results]
        by_storage = {storage_id(each): at for at, each in given.items() if at >= first}
        rest: dict[int, list[_Saved]] = {}
        for each in self._saved:
            tensor = each.tensor
            if type(tensor) is not torch.Tensor or tensor.layout is not torch.strided or tensor.device != device:
                continue
            if tensor._version != each.version or tensor.is_conj() or tensor.is_neg():
                each.tensor = tensor if tensor._version == each.version else _Overwritten(tensor)
            elif (source := each.source if each.source in given else by_storage.get(storage_id(tensor))) is not None:
                self.read.add(source)
                self._strides[source] = given[source].stride()
                each.point(source, _start_of(tensor) - _start_of(given[source]))
            else:
                rest.setdefault(storage_id(tensor), []).append(each)
        self._saved.clear()
        spans = [_span([x.tensor for x in views]) for views in rest.values()]
        self._bytes = sum(_aligned(end - start) for start, end in spans)
        flat, at = torch.empty(self._bytes, dtype=torch.uint8, device=device), 0
        for views, (start, end) in zip(rest.values(), spans, strict=True):
            flat[at : at + end - start] = flat.new_empty(0).set_(views[0].tensor.untyped_storage())[start:end]  # type: ignore[union-attr]
            for each in views:
                each.point(None, at + _start_of(each.tensor) - start)  # type: ignore[arg-type]
            at += _aligned(end - start)
        return flat

    def edges(self) -> list[GradientEdge]:
        """The gradient edges of the results that need a gradient. They are known after `close`."""
        return [each for each in self._edges if each is not None]

    def backward(self, flat: torch.Tensor, given: Mapping[int, torch.Tensor], incoming: Gradients, count: int) -> Any:
        """Run autograd from the results' `incoming` gradients, and return the gradients of the first `count` inputs."""
        shared = self._shared
        if len(flat) != self._bytes:
            raise TracefitError(
                f"{shared.name} runs eagerly, and did other work when it was recomputed for the backward pass. "
                "Make it deterministic, or leave it out of Rematerialize."
            )
        shared.sources = {None: flat} | {at: _with_strides(given[at], x) for at, x in self._strides.items()}
        gradients: Gradients = [None] * count
        shared.gradients = gradients
        pairs = [(x, y) for x, y in zip(self._edges, incoming, strict=True) if x is not None and y is not None]
        try:
            if pairs:
                torch.autograd.backward([x for x, _ in pairs], [y for _, y in pairs], retain_graph=True)
        finally:
            shared.sources, shared.gradients = {}, None
        return gradients


class _Overwritten(torch.Tensor):
    """A placeholder for a saved tensor that was then written to. As in eager, it raises only if backward needs it."""

    def __new__(cls, like: torch.Tensor) -> "_Overwritten":
        return torch.Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=like.device)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise RuntimeError("A tensor that is needed for a gradient has been modified by an in-place operation.")


def _span(views: Sequence[Any]) -> tuple[int, int]:
    """The start and the end, in bytes, of the part of their storage that the views cover. The start is aligned."""
    ends = (
        _start_of(x) + x.itemsize * (1 + sum((n - 1) * s for n, s in zip(x.shape, x.stride(), strict=True)))
        for x in views
        if x.numel()
    )
    start = min(map(_start_of, views)) // 16 * 16
    return start, max(ends, default=start)


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _with_strides(tensor: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    if all(size == 1 or one == other for size, one, other in zip(tensor.shape, tensor.stride(), strides, strict=True)):
        return tensor
    first = tuple(slice(None if stride else 1) for stride in strides)  # An expanded dimension has one element.
    copy = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device)
    copy[first] = tensor[first]
    return copy
