import random
import threading
import warnings

import gymnasium as gym
import numpy as np
import pytest

import episodic_trainer as et
from episodic_trainer.cli.main import main
from episodic_trainer.envs.variables import EnvSnapshot, Variables

SHARED = np.random.default_rng(0)


def walk(draw=lambda env: env.np_random.random(), start=None, seed_fn=lambda seed: seed):
    """Returns a new class, of which nothing is known yet. Its episodes are three numbers from `draw`."""

    class Walk(gym.Env):
        observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

        def __init__(self):
            self.die = gym.spaces.Discrete(2)
            self.rng, self.legacy, self.python = (
                np.random.default_rng(4),
                np.random.RandomState(4),
                random.Random(4),
            )

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed_fn(seed))
            self.time = 0
            if start:
                start(self, seed)
            return np.zeros(1, np.float32), {}

        def step(self, action):
            self.time += 1
            return np.float32([draw(self)]), 1.0, self.time == 3, False, {}

    return Walk


class RunningScale(gym.RewardWrapper):
    running_mean = 1.0

    def reward(self, reward):
        self.running_mean = 0.9 * self.running_mean + 0.2 * reward
        return reward / self.running_mean


class RunningPeak(gym.ObservationWrapper):
    high = 1e-9

    def observation(self, observation):
        self.high = max(self.high, float(observation[0]))
        return observation / self.high


def wrapped(wrapper):
    return lambda: wrapper(walk()())


FAULTS = [
    (walk(lambda env: np.random.rand()), 'global generator np.random'),
    (walk(lambda env: random.random()), 'global generator random'),
    (walk(lambda env: env.rng.random()), 'Walk.rng, which reset'),
    (walk(lambda env: env.legacy.rand()), 'Walk.legacy, which reset'),
    (walk(lambda env: env.python.random()), 'Walk.python, which reset'),
    (walk(lambda env: SHARED.random()), 'SHARED, which reset'),
    (walk(lambda env: env.die.sample()), 'Walk.die.np_random, which reset'),
    (wrapped(RunningPeak), 'RunningPeak keeps running statistics'),
    (walk(seed_fn=lambda seed: None), 'Walk.np_random, which reset'),
    (walk(seed_fn=lambda seed: 42), 'the same seed whichever'),
    (wrapped(gym.wrappers.NormalizeObservation), 'NormalizeObservation keeps running statistics'),
    (wrapped(gym.wrappers.NormalizeReward), 'NormalizeReward keeps running statistics'),
    (wrapped(RunningScale), 'RunningScale keeps running statistics'),
]


@pytest.mark.parametrize(('env_fn', 'message'), FAULTS)
@pytest.mark.filterwarnings('ignore:Plans in Walk may be wrong')
def test_a_fault_is_named_by_the_check_and_on_first_use(env_fn, message):
    (problem,) = et.check_env(env_fn).problems
    assert message in problem
    with pytest.warns(UserWarning, match=message):
        et.play(env_fn, et.RandomAgent(), n_episodes=3) + et.play(env_fn, et.RandomAgent(), seed=1)


def frozen():
    env = gym.wrappers.NormalizeReward(walk()())
    env.update_running_mean = False
    return env


@pytest.mark.parametrize(
    'env_fn',
    [
        walk(),
        walk(lambda env: 0.5),
        walk(lambda env: env.legacy.rand(), lambda env, seed: env.legacy.seed(seed)),
        walk(lambda env: env.python.random(), lambda env, seed: env.python.seed(seed)),
        walk(lambda env: env.die.sample(), lambda env, seed: env.die.seed(seed)),
        wrapped(gym.wrappers.RecordEpisodeStatistics),
        wrapped(lambda env: gym.wrappers.FrameStackObservation(env, 2)),
        frozen,
        et.in_a_row_env,
        *['Blackjack-v1', 'FrozenLake-v1', 'Pendulum-v1', 'Taxi-v4', 'episodic_trainer/Recall-v0'],
    ],
)
def test_a_sound_environment_raises_no_alarm(env_fn):
    report = et.check_env(env_fn, max_steps=8)
    assert report.ok, str(report)
    with warnings.catch_warnings(action='error'):
        et.play(env_fn, et.RandomAgent(), n_episodes=4, max_steps=8)


def test_an_agent_that_samples_the_action_space_is_no_fault_of_the_environment():
    class Sampler:
        def act(self, situation):
            return situation.env.action_space.sample(), {}

    with warnings.catch_warnings(action='error'):
        assert len(et.play(walk(), Sampler(), n_episodes=4)) == 4


def test_the_quick_check_makes_no_call_of_its_own_and_draws_nothing():
    calls = []
    env_class = walk(lambda env: calls.append('step') or np.random.rand(), lambda *_: calls.append('reset'))
    np.random.seed(3)
    with pytest.warns(UserWarning, match='global generator'):
        [episode] = et.play(lambda: calls.append('make') or env_class(), et.RandomAgent())
    assert calls == ['make', 'reset', 'step', 'step', 'step']
    expected = np.random.RandomState(3).rand(4)
    np.testing.assert_allclose(episode.transition_batch.next_observation[:, 0], expected[:3])
    assert np.random.rand() == expected[3]


@pytest.mark.parametrize('wrap', [lambda env: env, lambda env: gym.wrappers.TimeLimit(env, 5)])
@pytest.mark.parametrize(
    'methods',
    [
        {'reset': lambda self: np.zeros(1, np.float32)},
        {'reset': lambda self, **options: np.zeros(1, np.float32)},
        {'step': lambda self, action: (np.zeros(1, np.float32), 0.0, True, {})},
    ],
)
def test_the_old_api_is_named_every_time(methods, wrap):
    old = type('Old', (walk(),), methods)
    for _ in range(5):
        with pytest.raises(et.UsageError, match='Old has the old Gym API'):
            et.play(lambda: wrap(old()), et.RandomAgent())


def test_the_full_check_finds_state_that_outlives_a_reset_and_observations_outside_their_space():
    def draw(env):
        env.total = getattr(env, 'total', 0) + 1
        return env.total

    outside, unrepeatable = et.check_env(walk(draw)()).problems
    assert 'leaves its space' in outside and 'values run from' in outside
    assert 'two different episodes' in unrepeatable


def test_an_environment_that_cannot_be_copied_has_no_fault():
    report = et.check_env(walk(start=lambda env, seed: setattr(env, 'lock', threading.Lock())))
    assert report.ok
    assert 'Planners: they cannot use it' in str(report)


def test_the_command_takes_an_id_or_a_file_and_its_status_is_the_verdict(tmp_path, capsys, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    file = tmp_path / 'scaled_pole.py'
    file.write_text(
        'import gymnasium as gym\ndef make():\n'
        "    return gym.wrappers.NormalizeReward(gym.make('CartPole-v1'))\n"
    )
    assert [main(['check', env]) for env in ('CartPole-v1', str(file), f'{file}:mak')] == [0, 1, 2]
    out, err = capsys.readouterr()
    assert 'CartPole-v1: no problems' in out
    assert 'Problem: The wrapper NormalizeReward' in out
    assert 'It defines make' in err


@pytest.mark.parametrize(
    ('env', 'is_named'), [('CartPole-v1', False), ('FrozenLake-v1', True), ('MountainCar-v0', True)]
)
def test_a_symmetry_of_another_environment_is_named(env, is_named, tmp_path):
    et.load_config(['cartpole'], [f"Experiment.env = '{env}'"])
    with warnings.catch_warnings(record=True, action='always') as caught:
        et.Experiment().build_run(tmp_path)
    assert any('symmetry makes states outside' in str(each.message) for each in caught) == is_named


def test_the_work_of_a_look_does_not_grow_with_an_environments_data():
    env = walk()()
    env.table, env.pictures = [[[i] for i in range(300)] for _ in range(300)], np.zeros((99, 99_999))
    env.lookup = dict.fromkeys(range(100_000), 0)
    assert len(Variables(env).found) <= 1000
    assert sum(np.size(each) for each in EnvSnapshot(env).values().values()) < 100_000
