"""An episode depends on its seed, its index and the predictor, wherever and whenever it is played."""

import dataclasses
import functools

import cloudpickle
import numpy as np
import pytest

import episodic_trainer as et
from episodic_trainer.core import pytree
from episodic_trainer.envs.sokoban import level_files

LEVELS = '#####\n#@$.#\n#####\n\n######\n#@ $.#\n#    #\n######\n\n#####\n#$@.#\n#####\n'
ENVS = {
    'cartpole': functools.partial(et.make_env, 'CartPole-v1'),
    'lake': functools.partial(et.make_env, 'FrozenLake-v1'),
    'pendulum': functools.partial(et.make_env, 'Pendulum-v1'),
    'recall': functools.partial(et.make_env, 'episodic_trainer/Recall-v0'),
    'generated': functools.partial(et.make_env, 'episodic_trainer/Sokoban-v0'),
    'levels': functools.partial(et.sokoban_from_files, 'levels.xsb'),
    'in_a_row': et.in_a_row_env,
    'dice': functools.partial(et.open_spiel_env, 'pig(winscore=6)'),
}
DISCRETE = [name for name in ENVS if name != 'pendulum']
AGENTS = {
    'random': (et.RandomAgent, ENVS),
    'policy': (functools.partial(et.PolicyAgent, temperature=1.0, epsilon=0.3), ENVS),
    'exploring': (et.ExploringAgent, ENVS),
    'shooting': (functools.partial(et.ShootingAgent, n_rollouts=3, horizon=2, epsilon=0.3), ENVS),
    'puct': (functools.partial(et.PUCTAgent, n_simulations=5, root_noise=0.3, temperature=1.0), DISCRETE),
    'gumbel': (functools.partial(et.GumbelAgent, n_simulations=5, epsilon=0.3), DISCRETE),
    'best_first': (functools.partial(et.BestFirstAgent, max_expansions=5), ['generated', 'levels']),
    'beam': (functools.partial(et.BeamAgent, width=2, max_depth=4), ['generated']),
    'balancing': (functools.partial(et.BalancingAgent, epsilon=0.3), ['cartpole']),
}


@pytest.fixture(autouse=True)
def _levels(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / 'levels.xsb').write_text(LEVELS)


@pytest.mark.parametrize(
    ('agent', 'env'), [(agent, env) for agent, (_, envs) in AGENTS.items() for env in envs]
)
def test_used_and_new_agents_and_environments_play_alike(agent, env):
    agent, env_fn = AGENTS[agent][0](), ENVS[env]
    sent = cloudpickle.dumps((env_fn, agent))
    play = functools.partial(et.play, n_episodes=4, max_steps=12, seed=3)
    in_one_env = play(env_fn, agent, n_envs=1)
    assert cloudpickle.dumps((env_fn, agent)) == sent

    env_fn, agent = cloudpickle.loads(sent)
    in_new_envs = play(lambda: Renewed(env_fn), Copied(agent), n_envs=1)
    for first, second in zip(in_one_env, in_new_envs, strict=True):
        np.testing.assert_equal(*(pytree.named_leaves(each.transition_batch) for each in (first, second)))
        np.testing.assert_equal(first.final_agent_info, second.final_agent_info)


class Renewed:
    """Makes a new environment at each reset."""

    def __init__(self, env_fn):
        self.env_fn, self.env = env_fn, env_fn()

    def __getattr__(self, name):
        return getattr(self.env, name)

    def reset(self, seed):
        self.env = self.env_fn()
        return self.env.reset(seed=seed)


class Copied:
    """Has a new copy of an agent play each episode, in the environment within a `Renewed`."""

    def __init__(self, agent):
        self.pickled = cloudpickle.dumps(agent)

    def act(self, situation):
        agent = situation.memory.setdefault('copied', cloudpickle.loads(self.pickled))
        return agent.act(dataclasses.replace(situation, env=situation.env.env))


def test_a_level_file_is_parsed_once_for_all_environments():
    assert level_files.shared_levels('levels.xsb') is ENVS['levels']().unwrapped._levels
