import numpy as np
import pytest

from episodic_trainer.core.episodes import Episode
from episodic_trainer.core.errors import UsageError


def test_steps_are_aligned():
    episode = Episode.from_arrays([10, 11, 12], [0, 1], [1, 2], agent_info={'value': [5, 6]})
    steps = episode.transition_batch
    assert [field.tolist() for field in steps[:5]] == [[10, 11], [0, 1], [1, 2], [False, True], [11, 12]]
    assert (steps.agent_info['value'].tolist(), steps.discount) == ([5, 6], None)
    assert (len(episode), episode.return_, episode.solved, episode.info) == (2, 3, None, {})
    assert (episode.has_final_observation, episode.observations().tolist()) == (True, [10, 11, 12])


def test_a_missing_final_observation_is_marked():
    episode = Episode.from_arrays([10, 11], [0, 1], [1, 2])
    assert (episode.has_final_observation, episode.observations().tolist()) == (False, [10, 11])


@pytest.mark.parametrize('terminated', [False, True])
@pytest.mark.parametrize('truncated', [None, True])
def test_termination_wins(terminated, truncated):
    episode = Episode.from_arrays([0, 1], [0], [0], terminated=terminated, truncated=truncated)
    assert (episode.terminated, episode.truncated) == (terminated, not terminated)


def test_a_list_of_dicts_is_a_time_axis():
    episode = Episode.from_arrays([{'x': [t, -t]} for t in range(3)], [0, 0], [0, 0])
    assert episode.transition_batch.next_observation['x'].tolist() == [[1, -1], [2, -2]]


def test_with_steps_recomputes_the_return_only_for_new_rewards():
    episode = Episode.from_arrays([0], [0], [1], return_=7, solved=True)
    assert episode.with_steps(action=np.array([1])).return_ == 7
    changed = episode.with_steps(reward=np.array([2.0]))
    assert (changed.return_, changed.solved, changed.has_final_observation) == (2, True, False)
    assert episode.transition_batch.reward.tolist() == [1]


@pytest.mark.parametrize(
    ('changes', 'message'),
    [
        ({'rewards': []}, 'at least one step'),
        ({'rewards': [[1], [2]]}, r'shape \(2, 1\)'),
        ({'observations': [0]}, 'observations must have 3 or 2 rows'),
        ({'observations': {'a': [0, 1], 'b': [0, 1, 2]}}, r'a \(2,\), b \(3,\)'),
        ({'observations': [[0], [1, 2]]}, 'same keys and shape'),
        ({'actions': [0, 1, 2]}, 'actions must have 2 rows'),
        ({'agent_info': {'value': [0, 1, 2]}}, 'final_agent_info'),
        ({'discount': 0.9}, 'discount must have 2 rows'),
    ],
)
def test_arrays_that_do_not_fit_are_explained(changes, message):
    with pytest.raises(UsageError, match=message):
        Episode.from_arrays(**{'observations': [0, 1, 2], 'actions': [0, 1], 'rewards': [1, 2]} | changes)
