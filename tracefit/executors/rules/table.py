"""The rules of each of torch's operators."""

import torch

from tracefit.compat.functional import IN_PLACE_RANDOM_OPS
from tracefit.compat.private import OpOverload
from tracefit.executors.rules import (
    attention,
    convolution,
    elementwise,
    indexing,
    matmul,
    quantized,
    reductions,
    sharding,
)
from tracefit.executors.rules.base import Rules, Trait, two_temporaries
from tracefit.integrations.transformers.tracing import MATMUL_FORMULAS

# A name stands for all overloads of an operator, apart from those that are named themselves, as `view.dtype` is.
_BY_NAME = {
    f"aten::{name}": rules
    for family in (elementwise, reductions, indexing, matmul, convolution)
    for names, rules in family.RULES.items()
    for name in names.split()
} | {name: matmul.UNKNOWN.but(sharding=sharding.matmul(formula)) for name, formula in MATMUL_FORMULAS.items()}
_BY_NAME |= quantized.RULES | attention.PLANNED_FLEX


def has_own_rules(overload: OpOverload) -> bool:
    """Whether the tables name this operator, so that its rules are not one of the defaults."""
    return overload._schema.name in _BY_NAME


def rules_for(overload: OpOverload) -> Rules:
    """The overload's rules from the tables, or else a default: for a random op, a view, a pointwise op or the rest."""
    if rules := _BY_NAME.get(overload.name()) or _BY_NAME.get(overload._schema.name):
        return rules
    if overload.overloadpacket in IN_PLACE_RANDOM_OPS:
        return elementwise.RANDOM.but(Trait.METADATA_ONLY)
    if overload.is_view:
        return elementwise.VIEW
    if torch.Tag.pointwise in overload.tags:
        return elementwise.ELEMENTWISE
    return Rules(scratch=two_temporaries) if overload.namespace == "aten" else matmul.UNKNOWN
