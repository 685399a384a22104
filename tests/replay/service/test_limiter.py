"""The limiter's rule, and the server's lines, which need no cluster."""

import concurrent.futures
import time

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest

import episodic_trainer as et
from episodic_trainer.replay.service import server as server_module
from episodic_trainer.replay.service.limiter import Limiter
from episodic_trainer.replay.service.server import HeldBack, ReplayServer


def test_the_bounds_are_those_worked_by_hand():
    limiter = Limiter(min_size=10, samples_per_insert=2, tolerance=6)
    assert not limiter.allows_draw(1, n_added=9) and limiter.allows_add(1000, n_added=9)
    assert limiter.allows_draw(6, n_added=10) and not limiter.allows_draw(7, n_added=10)
    assert limiter.allows_add(3, n_added=10) and not limiter.allows_add(4, n_added=10)
    limiter.n_sampled = 20  # On target for 20 rows.
    assert limiter.allows_draw(8, n_added=21) and not limiter.allows_draw(9, n_added=21)
    assert limiter.allows_add(2, n_added=21) and not limiter.allows_add(3, n_added=21)
    assert '21 rows were added and 20 sampled' in limiter.why_no_draw(13, 21)
    assert '3 more must be added' in limiter.why_no_draw(13, 21)
    assert '4 more must be sampled' in limiter.why_no_add(4, 21)
    limiter.check_add(6, 21)
    with pytest.raises(et.UsageError, match='never admit 7 rows.*at least 7, or add at most 6'):
        limiter.check_add(7, 21)


def test_without_a_ratio_only_the_minimum_size_counts():
    limiter = Limiter(5, None, None)
    assert not limiter.allows_draw(1, 4) and limiter.allows_draw(10**9, 5) and limiter.allows_add(10**9, 5)


@hypothesis.given(
    st.integers(0, 50),
    st.sampled_from([0.1, 0.5, 1, 3, 32]),
    st.integers(16, 100),
    st.lists(st.tuples(st.integers(1, 40), st.integers(1, 300)), min_size=1, max_size=8),
)
def test_the_sides_never_wait_for_each_other_and_sampling_never_runs_ahead(min_size, ratio, tolerance, sizes):
    limiter, n_added = Limiter(min_size, ratio, tolerance), 0
    for n_add, n_draw in sizes:
        n_add = min(n_add, int(2 * tolerance / ratio))
        while not limiter.allows_draw(n_draw, n_added):
            limiter.check_add(n_add, n_added)
            assert limiter.allows_add(n_add, n_added, waiting_draw=n_draw)
            n_added += n_add
        limiter.n_sampled += n_draw
        assert n_added >= min_size and limiter.n_sampled <= ratio * (n_added - min_size) + tolerance


@pytest.mark.parametrize(('rule', 'expected'), [((10, 2, 99), 77), ((10, 3, 6), 120), ((0, None, None), 77)])
def test_a_count_is_restored_unless_it_was_made_under_another_ratio(rule, expected):
    saved, limiter = Limiter(10, 2, 6), Limiter(*rule)
    saved.n_sampled = 77
    limiter.set_state(saved.get_state(), n_added=50)
    assert limiter.n_sampled == expected
    with pytest.raises(et.UsageError, match='format version 2'):
        limiter.check_state(saved.get_state() | {'version': 2})


@pytest.mark.parametrize(
    ('options', 'message'),
    [
        ({'samples_per_insert': 2}, 'go together'),
        ({'tolerance': 2}, 'go together'),
        ({'samples_per_insert': 0, 'tolerance': 2}, 'samples_per_insert must be'),
        ({'samples_per_insert': 8, 'tolerance': 3}, 'tolerance must be a number from 4'),
        ({'min_size': 11, 'capacity': 10}, 'never reaches min_size=11'),
        ({'timeout': -1}, 'timeout must be'),
        ({'eviction': 'newest'}, 'eviction must be'),
        ({'name': ''}, 'name must be text'),
        ({'actor_options': {'max_restarts': 1}}, 'come back empty'),
    ],
)
def test_bad_options_are_refused_before_ray_starts(options, message):
    with pytest.raises(et.UsageError, match=message):
        et.ReplayService(**options)


class Line:
    """A server on target with 10 rows, at one sample an insert and a tolerance of 4."""

    def __init__(self):
        signature = {'x': et.TensorSignature((), 'int64'), 'nothing': None}
        options = {'datapoint_signature': signature, 'capacity': 100, 'hierarchy_depth': 0}
        self.server = ReplayServer(options, Limiter(10, 1, 4))
        self.server.add([({'x': np.arange(10), 'nothing': None}, ())])

    def add(self, n, ticket=None):
        return self.server.call('add', ([({'x': [0] * n, 'nothing': None}, ())],), ticket)

    def sample(self, n, ticket=None):
        return self.server.call('sample', (n, 'sample', {'batch_size': n}), ticket)

    def join(self, request, ticket):
        waiting = f'waiting_to_{request.side}'
        before = self.server.statistics()[waiting]
        turn = concurrent.futures.ThreadPoolExecutor(1).submit(self.server.wait, request, ticket, 30)
        while self.server.statistics()[waiting] == before:
            time.sleep(0.001)
        return turn


def test_a_small_request_does_not_overtake_a_large_one(monkeypatch):
    monkeypatch.setattr(server_module, '_TURN_SECONDS', 60)
    line = Line()
    assert line.sample(20) == HeldBack('sample', 20)
    turn = line.join(HeldBack('sample', 20), ticket=1)
    assert line.sample(1) == HeldBack('sample', 1)
    assert 'first in line has 20 rows' in str(line.server.wait(HeldBack('sample', 1), 2, 0))
    assert [line.add(8) for _ in range(3)] == [None, None, HeldBack('add', 8)]
    assert turn.result() is None
    rows, _ = line.sample(20, ticket=1)
    assert len(rows['x']) == 20 and line.add(8) is None


def test_a_caller_who_never_takes_its_turn_changes_nothing_and_loses_it(monkeypatch):
    monkeypatch.setattr(server_module, '_TURN_SECONDS', 0.05)
    line = Line()
    turns = [line.join(line.add(n), ticket=n) for n in (7, 5)]
    line.sample(4)
    assert [turn.result() for turn in turns] == [None, None] and line.add(5, ticket=5) is None
    counts = {'rows': 15, 'added': 15, 'sampled': 4, 'waiting_to_add': 0, 'waiting_to_sample': 0}
    assert line.server.statistics() == counts
