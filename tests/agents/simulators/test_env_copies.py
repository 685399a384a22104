import copy
import random
import threading
import types

import gymnasium as gym
import numpy as np
import pytest

from episodic_trainer.agents.simulators.env_copies import copy_env
from episodic_trainer.core.errors import UsageError
from tests.agents.doubles import Counter


def started(env):
    env.reset(seed=0)
    return env


def rollout(env, length=12):
    steps = []
    for time in range(length):
        action = time % 2 if hasattr(env.action_space, 'n') else np.ones(1, np.float32)
        observation, reward, terminated, truncated, _ = env.step(action)
        steps.append((np.asarray(observation).tolist(), float(reward), terminated, truncated))
        if terminated or truncated:
            break
    return steps


@pytest.mark.parametrize('id', ['CartPole-v1', 'Acrobot-v1', 'Pendulum-v1', 'Taxi-v4', 'CliffWalking-v1'])
def test_a_copy_goes_on_from_the_same_state_and_time_and_leaves_the_original_alone(id):
    env, twin = (started(gym.make(id, max_episode_steps=7)) for _ in range(2))
    assert rollout(env, 2) == rollout(twin, 2)
    expected = rollout(twin)
    assert len(expected) == 5
    rng = np.random.default_rng(0)
    clone = copy_env(env, rng)
    assert rollout(copy_env(clone, rng)) == rollout(clone) == rollout(env) == expected


def test_a_clone_of_a_stochastic_environment_does_not_see_its_future():
    env, twin = (started(gym.make('FrozenLake-v1', desc=['SFFFFF'] + ['FFFFFF'] * 5)) for _ in range(2))
    future = rollout(twin, 30)
    assert rollout(copy.deepcopy(env), 30) == future
    rng = np.random.default_rng(1)
    assert all(rollout(copy_env(env, rng), 30) != future for _ in range(10))
    assert rollout(env, 30) == future


def seeded_space():
    space = gym.spaces.Dict(x=gym.spaces.Box(0, 1, ()))
    space.seed(0)
    return space


class CopiesItself(Counter):
    def __deepcopy__(self, memo):
        clone = copy.copy(self)
        clone.source = copy.deepcopy(self.source, memo)
        clone.copied_itself = True
        return clone


def with_a_normal_in_hand():
    state = np.random.RandomState(0)
    state.standard_normal()
    return state


@pytest.mark.parametrize('env_class', [Counter, CopiesItself])
@pytest.mark.parametrize('nest', [lambda x: x, lambda x: [{'a': (x,)}], lambda x: types.SimpleNamespace(a=x)])
@pytest.mark.parametrize(
    ('make', 'draw'),
    [
        (lambda: np.random.default_rng(0), lambda source: source.random()),
        (with_a_normal_in_hand, lambda source: source.standard_normal()),
        (lambda: random.Random(0), lambda source: source.random()),
        (seeded_space, lambda source: float(source.sample()['x'])),
    ],
)
def test_every_kind_of_generator_is_replaced_wherever_it_is(env_class, nest, make, draw):
    def find(env):
        source = env.source
        return source[0]['a'][0] if isinstance(source, list) else getattr(source, 'a', source)

    env = started(env_class())
    env.source, env.render_mode = nest(make()), 'human'
    clone = copy_env(env, np.random.default_rng(1))
    assert draw(find(clone)) != draw(make()) == draw(find(env))
    assert clone.np_random is not env.np_random
    assert (clone.render_mode, env.render_mode) == (None, 'human')
    assert hasattr(clone, 'copied_itself') == (env_class is CopiesItself)


def test_mutable_state_is_not_shared_but_aliases_and_methods_follow_the_copy():
    env = started(Counter())
    env.alias, env.advance, env.P, env.seen = env.time, env.step, {0: [1]}, {0}
    clone = copy_env(env, np.random.default_rng(0))
    clone.advance(0)
    clone.P[0].append(2)
    clone.seen.add(1)
    assert (clone.alias[0], env.time[0], env.P, env.seen) == (1, 0, {0: [1]}, {0})


def test_wrappers_keep_their_state_and_rendering_ones_are_left_out():
    class Drawn(Counter):
        render_mode = 'rgb_array'

        def __init__(self):
            super().__init__(length=9)
            self.metadata, self.frames = {'render_modes': ['rgb_array']}, 0

        def render(self):
            self.frames += 1

    env = started(gym.wrappers.FrameStackObservation(gym.wrappers.RenderCollection(Drawn()), 2))
    env.step(0)
    clone = copy_env(env, np.random.default_rng(0))
    assert rollout(clone, 2) == rollout(env, 2)
    assert (clone.unwrapped.frames, env.unwrapped.frames) == (2, 4)


def test_what_cannot_be_copied_is_refused():
    class Simulator(Counter, gym.utils.EzPickle):
        def __init__(self):
            Counter.__init__(self)
            gym.utils.EzPickle.__init__(self)

    with pytest.raises(UsageError, match='Simulator cannot be copied.*EzPickle'):
        copy_env(gym.wrappers.TimeLimit(Simulator(), 5), np.random.default_rng(0))
    env = Counter()
    env.lock = threading.Lock()
    with pytest.raises(UsageError, match='because of a lock'):
        copy_env(env, np.random.default_rng(0))
