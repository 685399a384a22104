import collections

import gymnasium as gym
import numpy as np
import pytest

import episodic_trainer as et
from tests.agents.doubles import Counter


def first_times(length, most_moves):
    episodes = et.play(lambda: Counter(length), et.RandomAgent(), n_episodes=400, random_opening=most_moves)
    assert all(len(each) == length - each.transition_batch.observation[0, 0] for each in episodes)
    return collections.Counter(int(each.transition_batch.observation[0, 0]) for each in episodes)


def test_episodes_begin_after_any_number_of_moves_up_to_the_most():
    assert first_times(9, 3) == pytest.approx(dict.fromkeys(range(4), 100), abs=30)


def test_an_opening_stops_short_of_the_end():
    assert first_times(2, 3) == pytest.approx({0: 100, 1: 300}, abs=30)


def test_openings_are_legal_and_varied_and_reanalysis_repeats_them():
    games = et.play(et.in_a_row_env, et.RandomAgent(), n_episodes=40, random_opening=8)
    assert len({game.transition_batch.observation[0].tobytes() for game in games}) > 25
    again = et.Reanalysis(et.in_a_row_env, et.RandomAgent(), None, period=1, random_opening=8)
    _, refreshed = [again(game) for game in games[:2]][-1]
    np.testing.assert_array_equal(refreshed.observations(), games[0].observations())
    with pytest.raises(et.UsageError, match='random_opening=8, but Reanalysis has 0'):
        et.Reanalysis(et.in_a_row_env, et.RandomAgent(), None)(games[0])


def test_continuous_actions_are_refused():
    with pytest.raises(et.UsageError, match='random_opening needs Discrete'):
        et.play(lambda: Counter(action_space=gym.spaces.Box(0, 1)), et.RandomAgent(), random_opening=1)
