"""A short, seeded run of the simulation in benchmarks/gate.py."""

import pytest

from benchmarks.gate import CASES, false_wins, rows_to_win


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_a_challenger_that_is_no_better_seldom_wins(case):
    # At the level of 5%, more than 6 wins in 50 has a chance of about 1%.
    assert false_wins(case, trials=50, sample=500_000) <= 6 / 50


@pytest.mark.parametrize("case", CASES[:3], ids=lambda case: case.name)
def test_a_better_challenger_wins_soon(case):
    assert rows_to_win(case, 0.05, trials=5, sample=50_000) < 2000
    assert rows_to_win(case, 0.01, trials=5, sample=200_000) < 10_000
