from hypothesis import given
from hypothesis import strategies as st

from tests.sweep import chosen


@given(st.sets(st.text(), max_size=50), st.integers(0, 10**7), st.integers(1, 20))
def test_turns_in_a_row_run_each_test_once_in_even_shares(names, first, count):
    shares = [chosen(names, turn, count) for turn in range(first, first + count)]
    assert sorted(name for each in shares for name in each) == sorted(names)
    assert max(map(len, shares)) - min(map(len, shares)) <= 1
