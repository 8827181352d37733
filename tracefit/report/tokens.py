"""What a report says of the masks, scores and labels that `Fit` has left out or kept."""

from collections import defaultdict
from collections.abc import Iterator

from tracefit.errors import listing, printable
from tracefit.executors.attention import attention
from tracefit.executors.rules.attention import WRITTEN_OUT
from tracefit.executors.tokens import COUNT, visible_tokens
from tracefit.ir import halves, origin_of, tag_of
from tracefit.report.facts import Facts
from tracefit.report.names import alike, folded
from tracefit.transforms.attention.rewrite import MaskRecipe
from tracefit.transforms.chunks import is_loss
from tracefit.transforms.graph import Kept


def describe_tokens(facts: Facts) -> Iterator[str]:
    """The summary's sentences on what attention and the head leave out, and on why they do not."""
    ops = halves(facts.run.program.lowered.joint.trace)[0]
    masks = {op.output.name: op.args[0].description for op in ops if op.args and isinstance(op.args[0], MaskRecipe)}
    masks |= {op.output.name: masks[op.args[1].name] for op in ops if op.sym is visible_tokens.symbol}
    modules: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    for op in ops:
        if "visible" in op.kwargs:
            what = "No mask and no matrix of scores is" if op.kwargs["kernel"] == WRITTEN_OUT else "No mask is"
            mask = masks[op.kwargs["visible"].name]
            modules[f"{what} made in", f" (when captured: {mask})" * bool(mask)][origin_of(op).module] = None
        elif (kept := tag_of(op, Kept)) and is_loss(op):
            yield f"Padded tokens are computed, because {kept.reason}."
        elif kept:
            what = "The mask is" if op.sym is attention.symbol else "All attention scores are"
            modules[f"{what} made in", f", because {kept.reason}"][origin_of(op).module] = None
    for (start, end), names in modules.items():
        places = (printable(folded(group)) or "the model" for group, _ in alike((name, None) for name in names))
        yield f"{start} {listing(places, 3)}{end}."
    if COUNT in (symbols := facts.timeline.sizes.symbols):
        yield f"Padding is dropped: the layers run on {symbols[COUNT]} tokens."
    if any("only" in op.kwargs for op in ops):
        yield "Rows whose label is ignored skip the head."
