"""One line in a table of rules lets tensor parallelism, context parallelism and tiles shard an op."""

import pytest
import thunder
import torch
from torch import nn

from tests.models import block
from tests.parity import assert_same_step, backward_on, pair, split_pair
from tests.ranks import on_ranks
from tests.transforms.test_tiles import FORCED, force, loops
from tracefit import ContextParallel
from tracefit.executors.rules import sharding, table
from tracefit.executors.rules.base import Rules
from tracefit.transforms.tensor_parallel import plan

X = torch.randn(2, 12, 4, generator=torch.manual_seed(0))
WHOLE = 2 * 12 * 32


def rolling():
    def forward(self, x):
        return self.down(self.up(self.linear(x)).sin().unflatten(-1, (4, 8)).roll(1, -1).flatten(2).sin())

    return block(forward, up=nn.Linear(4, 32), down=nn.Linear(32, 4))


def rolled_elements(eager, jitted):
    assert_same_step(eager, jitted, backward_on(X))
    return [op.output.numel for op in thunder.last_traces(jitted)[-1].bound_symbols if "roll" in op.sym.name]


@pytest.mark.parametrize("has_rule", [False, True])
@on_ranks(2)
def test_one_line_serves_all_three(has_rule):
    """Each rank is a new process, which has not yet looked the op up."""
    assert "aten::roll" not in table._BY_NAME
    if has_rule:
        table._BY_NAME["aten::roll"] = Rules(sharding=sharding.along)
    plan._is_about_heads = lambda stop: False
    expected = [WHOLE // 2 if has_rule else WHOLE]
    assert rolled_elements(*split_pair(rolling(), X, plan={"*.up": "column"})) == expected
    assert rolled_elements(*pair(rolling(), ContextParallel())) == expected
    force(pytest.MonkeyPatch())
    eager, tiled = pair(rolling(), *FORCED)
    assert rolled_elements(eager, tiled) == [WHOLE] * (not has_rule)
    assert any("roll" in op.sym.name for loop in loops(tiled)[0] for op in loop.ops) == has_rule
