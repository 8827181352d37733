import thunder
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.models import Apply
from tests.parity import assert_same_step, backward_on, jit, op_names, pair
from tracefit import Fit

SHAPES = (2, 3, 4), (6, 4), (4, 6), (1, 24), (24, 1), (24,)
STEPS = st.lists(st.tuples(st.integers(0, 9), st.sampled_from([*SHAPES, "t", "t", "sin"])), min_size=2, max_size=8)


@given(STEPS)
def test_any_tree_of_views_matches_eager(steps):
    def forward(self, x):
        made = [self.linear(x)]
        for at, step in steps:
            old = made[-1 - at % len(made)]
            if step == "t":
                made.append(old.t() if old.ndim < 3 else old.mT)
            else:
                made.append(old.sin() if step == "sin" else old.reshape(step))
        return torch.cat([(each * (1 + at)).cumsum(0).flatten() for at, each in enumerate(made)])

    assert_same_step(*pair(Apply(forward), Fit("1GiB")), backward_on(torch.randn(2, 3, 4)))


def test_views_that_cancel_are_not_taken():
    jitted = jit(Apply(lambda self, x: self.linear(x).view(2, 12).view(24).view(6, 4).t().t().sin()), Fit("1GiB"))
    jitted(torch.randn(6, 4))
    traces = thunder.last_traces(jitted)
    assert "aten_view" in op_names(traces[0]) and "aten_view" not in op_names(traces[-1])


def test_equal_views_that_are_returned_stay_two_tensors():
    jitted = jit(Apply(lambda self, x: ((y := self.linear(x)).view(-1), y.view(-1))), Fit("1GiB"))
    with torch.no_grad():
        first, second = jitted(torch.randn(6, 4))
    assert first is not second and first.data_ptr() == second.data_ptr()
