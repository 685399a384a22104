import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from episodic_trainer.core.episodes import Episode
from episodic_trainer.core.errors import UsageError
from episodic_trainer.functions.transitions import bootstrap_extras, n_step_transitions, sarsa_transitions
from tests.functions import episodes as slow
from tests.functions.episodes import episodes, fractions, numbered


@pytest.mark.parametrize(('terminated', 'discount'), [(False, 0.25), (True, 0)])
def test_a_window_ends_with_its_episode(terminated, discount):
    pair = [numbered([1, 2], terminated=terminated), numbered([100, 100], first=50)]
    first, second = (n_step_transitions(episode, 3, 0.5) for episode in pair)
    assert [field[0] for field in first] == [0, 100, 2, discount, 2]
    assert [field[0] for field in second] == [50, 100, 150, 0, 52]


def test_windows_shorten_at_the_end():
    assert n_step_transitions(numbered([0] * 5), n=3).next_observation.tolist() == [3, 4, 5, 5, 5]


@pytest.mark.parametrize('terminated', [False, True])
def test_two_observations_make_one_transition(terminated):
    rows = n_step_transitions(numbered([7], terminated=terminated), n=3)
    assert [field.tolist() for field in rows] == [[0], [100], [7], [1 - terminated], [1]]


def test_no_final_observation_or_action_is_invented():
    rows = n_step_transitions(numbered([1, 2, 4], final=False, terminated=False), 3, 0.5)
    assert [field.tolist() for field in rows] == [[0, 1], [100, 101], [2, 2], [0.25, 0.5], [2, 2]]
    assert sarsa_transitions(numbered([1, 2, 4], terminated=False)).next_action.tolist() == [101, 102]
    assert sarsa_transitions(numbered([1, 2, 4], final=False)).discount.tolist() == [1, 1, 0]


def slow_rows(episode, n, discount, *keys):
    """`(start, return, discount, end)` for each step that has something to bootstrap from."""
    last = slow.reach(episode, *keys, *([] if episode.has_final_observation else ['never recorded']))
    ends = [min(start + n, last) for start in range(last)]
    return [(start, *slow.slow_window(episode, start, end, discount), end) for start, end in enumerate(ends)]


@settings(max_examples=150)
@given(episodes, st.integers(1, 30), fractions, st.booleans())
def test_transitions_match_a_slow_loop(episode, n, discount, sarsa):
    rows = (sarsa_transitions if sarsa else n_step_transitions)(episode, n, discount)
    expected = slow_rows(episode, n, discount, *['action'] * sarsa)
    last_observation = len(episode.observations()) - 1
    for row, (start, total, factor, end) in zip(zip(*rows, strict=True), expected, strict=True):
        assert row[:5] == pytest.approx((start, 100 + start, total, factor, min(end, last_observation)))
        if sarsa and factor:
            assert row[5] == 100 + end


@settings(max_examples=150)
@given(episodes, st.integers(1, 30), fractions, st.booleans())
def test_extras_match_a_slow_loop(episode, n, discount, next_action):
    extras = bootstrap_extras(episode, n, discount, next_action)
    expected = slow_rows(episode, n, discount, 'legal_actions', *['action'] * next_action)
    assert {len(rows) for rows in extras.values()} == {len(episode)}
    assert ('next_action' in extras) == next_action
    assert extras['known'].tolist() == [time < len(expected) for time in range(len(episode))]
    for start, total, factor, end in expected:
        row = {key: rows[start] for key, rows in extras.items()}
        assert (row['return'], row['discount']) == pytest.approx((total, factor))
        if factor:
            assert row['next_observation'] == end == row.get('next_action', 100 + end) - 100
            np.testing.assert_array_equal(row['next_legal_actions'], slow.at(episode, 'legal_actions', end))


def test_extras_keep_the_nesting_and_dtype_of_observations():
    image = np.arange(12, dtype=np.uint8).reshape(3, 2, 2)
    extras = bootstrap_extras(Episode.from_arrays({'image': image}, [0, 1], [1, 1]))
    np.testing.assert_array_equal(extras.pop('next_observation')['image'], image[1:], strict=True)
    assert {key: rows.dtype for key, rows in extras.items()} == {
        'return': 'f4',
        'discount': 'f4',
        'known': '?',
    }


def test_a_hundred_thousand_steps():
    rows = n_step_transitions(numbered(np.ones(100_000), terminated=False), 30_001)
    spans = np.minimum(30_001, np.arange(100_000, 0, -1))
    np.testing.assert_array_equal(rows.return_, spans)
    np.testing.assert_array_equal(rows.next_observation, rows.observation + spans)


def test_final_legal_actions_of_another_shape_are_refused():
    info = {'agent_info': {'legal_actions': [[1, 0]]}, 'final_agent_info': {'legal_actions': [1]}}
    with pytest.raises(UsageError, match=r"final_agent_info\['legal_actions'\] has shape \(1,\)"):
        bootstrap_extras(numbered([1], terminated=False, **info))
