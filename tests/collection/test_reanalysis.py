import numpy as np
import pytest

import episodic_trainer as et
from episodic_trainer.support.archive import read_archive, write_archive
from tests.agents.doubles import constant_network

AGENT = et.GumbelAgent(n_simulations=2, discount=0.5)


def network(value):
    return constant_network({'value': [value], 'policy': [0.5, 0.5]}, input_shape=(4,))


def played(n_episodes):
    return et.play('CartPole-v1', AGENT, network(0), n_episodes=n_episodes, max_steps=3, solved_threshold=3)


def test_old_episodes_come_back_with_the_same_steps_and_new_targets():
    episodes = played(8)
    hook = et.Reanalysis('CartPole-v1', AGENT, network(10), period=2, ratio=1.5, capacity=5)
    results = [hook(episode) for episode in episodes]
    assert [len(result) for result in results] == [1, 1, 1, 4, 1, 4, 1, 4]
    by_seed = {episode.info['seed']: index for index, episode in enumerate(episodes)}
    assert sorted(by_seed[each.info['seed']] for each in results[-1]) == [3, 4, 5, 7]
    for fresh in results[-1][1:]:
        old = episodes[by_seed[fresh.info['seed']]]
        np.testing.assert_equal(fresh.transition_batch[:5], old.transition_batch[:5])
        assert (fresh.truncated, fresh.solved, fresh.final_agent_info['value']) == (True, True, 6)
        assert old.transition_batch.agent_info['value'].tolist() == [1] * 3
        assert fresh.transition_batch.agent_info['value'].tolist() == [6] * 3


def test_a_restored_hook_goes_on_as_the_first_does(tmp_path):
    episodes = played(12)
    first, second = (et.Reanalysis('CartPole-v1', AGENT, network(1), period=2, seed=n) for n in (1, 2))
    for episode in episodes[:9]:
        first(episode)
    write_archive(tmp_path / 'hook', 'hook', first.get_state())
    second.set_state(read_archive(tmp_path / 'hook', 'hook'))
    ours, theirs = (
        [each.transition_batch for episode in episodes[9:] for each in hook(episode)]
        for hook in (first, second)
    )
    assert len(ours) == 7
    np.testing.assert_equal(ours, theirs)


def test_episodes_that_cannot_be_repeated_are_refused():
    hook, episodes = et.Reanalysis('CartPole-v1', AGENT, network(0), period=1), played(2)
    with pytest.raises(et.UsageError, match=r"info\['seed'\]"):
        hook(et.Episode.from_arrays([0, 0], [0], [0]))
    episodes[0].info['seed'] += 1
    hook(episodes[0])
    with pytest.raises(et.UsageError, match='other observations'):
        hook(episodes[1])
