import gymnasium as gym

from episodic_trainer.envs import gym_internals


def test_the_constant_attributes_exist():
    wrapper = gym.wrappers.TimeLimit(gym.make('CartPole-v1').unwrapped, 3)
    assert {*vars(wrapper), *dir(gym.Env)} >= gym_internals.CONSTANT_ATTRIBUTES


def test_steps_left_reach_zero_with_the_truncation():
    env = gym.wrappers.TimeLimit(gym.make('CartPole-v1').unwrapped, 3)
    assert gym_internals.steps_left(env) == 3
    env.reset(seed=0)
    steps = [(env.step(0)[3], gym_internals.steps_left(env)) for _ in range(3)]
    assert steps == [(False, 2), (False, 1), (True, 0)]


def test_a_space_holds_a_generator_once_a_part_is_sampled():
    space = gym.spaces.Dict({'arm': gym.spaces.Tuple([gym.spaces.Discrete(2)])})
    assert not gym_internals.holds_generator(space)
    space['arm'][0].sample()
    assert gym_internals.holds_generator(space)
