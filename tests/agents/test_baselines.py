import numpy as np
import pytest

from episodic_trainer.agents.baselines import BalancingAgent, RandomAgent
from episodic_trainer.collection.play import play, summarize
from episodic_trainer.core.errors import UsageError
from tests.agents.doubles import Counter


def test_the_random_agent_is_uniform_over_legal_moves():
    (episode,) = play(lambda: Counter(1000, info=lambda _: {'action_mask': [1, 0, 1]}), RandomAgent())
    counts = np.bincount(episode.transition_batch.action)
    assert counts[1] == 0
    assert 450 < counts[0] < 550


def test_the_random_agent_is_seeded_in_other_spaces_too():
    first, again, other = (
        play('Pendulum-v1', RandomAgent(), seed=seed, max_steps=5)[0].transition_batch.action.tolist()
        for seed in (0, 0, 1)
    )
    assert first == again != other


def test_the_controller_balances_unless_it_is_noisy():
    assert summarize(play('CartPole-v1', BalancingAgent(), n_episodes=10))['return_min'] == 500
    assert summarize(play('CartPole-v1', BalancingAgent(epsilon=1), n_episodes=10))['return_mean'] < 50
    with pytest.raises(UsageError, match='only CartPole'):
        play('Pendulum-v1', BalancingAgent())
