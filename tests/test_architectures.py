import pytest
import thunder

from tests.models import ARCHITECTURES, batch, build
from tests.parity import assert_ranks_train_alike, assert_trains_alike, pair
from tests.ranks import on_ranks
from tracefit import FSDP, Rematerialize
from tracefit.ir import Tag


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_rematerialized_training_matches_eager(name):
    eager, jitted = pair(build(name))
    assert_trains_alike(eager, jitted, [batch(name, 0), batch(name, 1), batch(name, 2, length=13, size=3)])
    assert any(Tag.RECOMPUTED in op.tags for op in thunder.last_backward_traces(jitted)[-1].bound_symbols)


@pytest.mark.parametrize("name", ARCHITECTURES)
@on_ranks(2)
def test_sharded_training_matches_eager(name):
    assert_ranks_train_alike(build(name), lambda step, rank: batch(name, 2 * step + rank), FSDP(), Rematerialize())
