"""The config `muzero`, on environments that it was not written for."""

import json
import pathlib

import numpy as np

GAME = """
import gymnasium as gym
import numpy as np

class Duel(gym.Env):
    observation_space = gym.spaces.Dict(
        picture=gym.spaces.Box(0, 255, (32, 32, 3), np.uint8), round=gym.spaces.Discrete(5)
    )
    action_space = gym.spaces.Discrete(3, start=-1)

    def __init__(self, prize=1):
        self.prize = prize

    def __deepcopy__(self, memo):
        raise SystemExit('It was copied.')

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.round = 0
        return self.observe()

    def step(self, action):
        assert action + 1 != self.round % 3
        self.round += 1
        observation, info = self.observe()
        return observation, float(self.prize * action), self.round == 4, False, info

    def observe(self):
        observation = {'picture': np.full((32, 32, 3), 60 * self.round, np.uint8), 'round': self.round}
        return observation, {'player': self.round % 2, 'action_mask': np.arange(3) != self.round % 3}
"""
TINY = (
    'KerasNetwork.jit_compile=False',
    'SupervisedTrainer.n_steps_per_epoch=2',
    'SupervisedTrainer.batch_size=4',
    'windows.length=2',
    'latent_network.hidden_sizes=()',
    'Experiment.episodes_per_epoch=4',
    'Experiment.evaluation_episodes=2',
    'LatentReanalysis.period=8',
    'LatentReanalysis.seed=7',
    'SelfRating.n_games=0',
    "python_env.kwargs={'prize': @from_curriculum()}",
    'from_curriculum.stages=[1, 2]',
    'from_curriculum.advance_at=0',
)


def test_it_trains_on_a_game_of_pictures_in_a_dict_that_cannot_be_copied(command):
    pathlib.Path('duel.py').write_text(GAME)
    printed = command('train', 'muzero', '--env', 'duel.py', '--epochs', 1, '--output_dir', 'run', bind=TINY)
    assert not printed.err
    line, config = json.loads(pathlib.Path('run/metrics.jsonl').read_text()), pathlib.Path('run/config.gin')
    assert np.isfinite(line['train/consistency'])
    assert (line['replay/episodes'], line['eval/n_episodes']) == (4, 2)
    assert line['replay/rows'] == 24  # Two episodes have been searched again.
    assert all(each in config.read_text() for each in ('convnet', 'RandomAgent', "'round': 5"))


def test_it_refuses_other_actions(command):
    printed = command('train', 'muzero', '--env', 'MountainCarContinuous-v0', status=2)
    assert 'needs Discrete actions, but they are Box' in printed.err
