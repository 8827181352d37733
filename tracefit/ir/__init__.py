"""The intermediate representation: the proxies, tags and regions that tracefit's traces are made of.

Traces are functional and in single-assignment form. A pass may rely on an op's inputs and outputs, and on its tags.
"""

from tracefit.compat.bound import map_proxies, proxies_in
from tracefit.ir.proxies import Size, Tensor, Value, contiguous_strides, is_symbol, normal
from tracefit.ir.region import Loop, Region, loops_in, unfused
from tracefit.ir.tags import (
    Call,
    GradientOf,
    Origin,
    Part,
    Payload,
    Random,
    Scratch,
    Tag,
    is_view,
    must_run,
    origin_of,
    placed_like,
    tag_of,
)
from tracefit.ir.traces import (
    Names,
    halves,
    in_order,
    make_trace,
    needed_for,
    ops_of,
    producers,
    results_of,
    rewritten,
    storages_of,
    substitute,
    values_of,
    weights_in,
    with_inputs,
)
