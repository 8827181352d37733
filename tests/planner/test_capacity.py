"""What `Fit` takes of a GPU, given the figures that CUDA's allocator would report."""

import pytest
import torch

from tracefit import TracefitError
from tracefit.planner import capacity

GIB, GPU = 2**30, torch.device("cuda", 0)


@pytest.fixture
def card(monkeypatch):
    """One of 80 GiB, where this process holds 10."""

    def set_up(others=0, gaps=0, fraction=1.0, is_expandable=True):
        figures = {
            "mem_get_info": ((70 - others - gaps) * GIB, 80 * GIB),
            "memory_allocated": 10 * GIB,
            "memory_reserved": (10 + gaps) * GIB,
            "get_per_process_memory_fraction": fraction,
        }
        for name, figure in figures.items():
            monkeypatch.setattr(torch.cuda, name, lambda _, figure=figure: figure)
        monkeypatch.setattr(capacity, "expand_segments", lambda: is_expandable)

    return set_up


@pytest.mark.parametrize(
    ("state", "reservable", "reserve"),
    [
        ({}, 80, 1.02),
        ({"others": 30}, 50, 1.02),
        ({"gaps": 5}, 75, 1.02),
        ({"fraction": 0.5}, 40, 1.02),
        ({"is_expandable": False}, 80, 1.17),
    ],
)
def test_without_a_budget_it_takes_nearly_all_that_can_be_reserved(card, state, reservable, reserve):
    card(**state)
    assert reservable - 1 <= reserve * capacity.safe_budget(None, GPU, reserve=0) / GIB <= reservable


def test_nccl_gets_room(card):
    card()
    assert capacity.safe_budget(None, GPU, reserve=GIB) < capacity.safe_budget(None, GPU, reserve=0)


def test_a_budget_without_room_for_the_reserve_is_lowered_with_a_warning(card):
    card(is_expandable=False)
    assert capacity.safe_budget(60 * GIB, GPU, reserve=0) == 60 * GIB
    with pytest.warns(UserWarning, match="not 75.0 GiB.*expandable_segments:True"):
        assert capacity.safe_budget(75 * GIB, GPU, reserve=0) < 70 * GIB


def test_a_budget_that_other_processes_have_taken_is_refused(card):
    card(others=30)
    capacity.check_budget(50 * GIB, GPU)
    with pytest.raises(TracefitError, match=r"50\.0 GiB that are usable"):
        capacity.check_budget(51 * GIB, GPU)


def test_a_named_budget_leaves_room_for_the_tensors_that_are_not_the_models(card):
    card()
    assert capacity.safe_budget(70 * GIB, GPU, reserve=0, own_bytes=10 * GIB) == 70 * GIB
    with pytest.warns(UserWarning, match="not 70.0 GiB.*other tensors"):
        assert capacity.safe_budget(70 * GIB, GPU, reserve=0, own_bytes=GIB) < 69 * GIB
