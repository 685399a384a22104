import math
import statistics

import pytest

from episodic_trainer.sweeps.grid import Grid
from episodic_trainer.sweeps.optuna_search import MedianRule, Search

pytest.importorskip('optuna')


def search(kind, grid, n_points, score=lambda point: 0.0, maximize=True, seed=0):
    proposer, tried = Search(kind, Grid.parse(grid), maximize=maximize, n_startup=5, seed=seed), []
    while len(tried) < n_points and (point := proposer.propose(tried)) is not None:
        assert Grid.parse(grid).holds(point)
        tried.append((point, score(point)))
    return [point for point, _ in tried]


@pytest.mark.parametrize('sign', [1, -1])
def test_tpe_closes_in_on_the_best_value(sign):
    def miss(point):
        return abs(math.log10(point['a.x']) + 1)

    grid = {'a.x': {'low': 1e-6, 'high': 1, 'log': True}}
    late = search('tpe', grid, 30, lambda point: -sign * miss(point), maximize=sign > 0)[15:]
    assert statistics.median(map(miss, late)) < 0.8  # For uniform draws it is 2.


def test_a_search_ends_when_it_has_tried_everything_once():
    grid = {'a.n': {'low': 1, 'high': 3}, ('a.x', 'a.y'): [(0, 'u'), (1, 'v')]}
    points = search('random', grid, 10)
    expected = [(n, x, y) for n in (1, 2, 3) for x, y in [(0, 'u'), (1, 'v')]]
    assert sorted((each['a.n'], each['a.x'], each['a.y']) for each in points) == expected


def test_tpe_takes_running_and_failed_settings():
    grid = {'a.x': {'low': 1.00001, 'high': 1.00002}}
    points = search('tpe', grid, 12, lambda point: None if point['a.x'] > 1.000015 else math.nan)
    assert len({each['a.x'] for each in points}) == 12


def test_a_narrowed_grid_no_longer_holds_old_points():
    narrow = Grid.parse({'a.x': {'low': 0, 'high': 2}})
    points = [{'a.x': 2}, {'a.x': 3}, {'a.x': 0.5}, {'a.y': 1}]
    assert list(map(narrow.holds, points)) == [True, False, False, False]


def test_the_median_rule_waits_for_its_startup_and_its_grace():
    rule, poor = MedianRule(maximize=False, n_startup=3, grace_epochs=2), {1: 9.0, 2: 8.0, 3: 7.0}
    for level in (1.0, 5.0, 20.0):
        assert rule.stopping_epoch(poor, 0) is None
        rule.add_finished(dict.fromkeys((1, 2, 3), level))
    assert [rule.stopping_epoch(poor, after) for after in (0, 2, 3)] == [2, 3, None]
    assert rule.stopping_epoch({1: 9.0, 2: 4.0, 3: 9.0}, 0) is None
