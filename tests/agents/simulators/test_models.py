import gymnasium as gym
import numpy as np
import pytest

import episodic_trainer as et
from tests.agents.doubles import Counter, FunctionNetwork, constant_network


class Dice(gym.Env):
    """Earns a random number. Like many a user's, its saved state holds its generator's."""

    observation_space, action_space = Counter.observation_space, gym.spaces.Discrete(2)
    n_restored = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.total = np.zeros(1, np.float32)
        return self.total, {}

    def step(self, action):
        self.total += action
        return self.total, self.np_random.random(), False, False, {}

    def clone_state(self):
        return self.total[0], self.np_random.bit_generator.state

    def restore_state(self, state):
        Dice.n_restored += 1
        self.total[0], self.np_random.bit_generator.state = state


class Probe:
    """Steps a model twice from the present state, and then once more from the first outcome."""

    def __init__(self, model, actions=(1, 0, 1)):
        self.model, self.actions = model, actions

    def act(self, situation):
        state = self.model.start(situation)
        first = yield from self.model.step(situation, [state] * 2, self.actions[:2])
        second = yield from self.model.step(situation, [first[0].state], self.actions[2:])
        self.outcomes = first + second
        return self.actions[0], {}


def imagine(model, env, predictor=None, **options):
    probe = Probe(model, **options)
    et.decide(probe, env, *env.reset(seed=0), predictor, seed=1)
    return probe.outcomes


@pytest.mark.parametrize('wrapped', [False, True])
def test_the_environment_is_rewound_unless_a_wrapper_has_a_say_and_its_luck_is_never_foreseen(wrapped):
    env, Dice.n_restored = gym.wrappers.TimeLimit(Dice(), 2), 0
    if wrapped:
        env = gym.wrappers.TransformObservation(env, lambda x: 10 * x, None)
    outcomes = imagine(et.EnvModel(), env)
    assert Dice.n_restored == (0 if wrapped else 3)
    assert [each.observation[0] / (10 if wrapped else 1) for each in outcomes] == [1, 0, 2]
    assert [(each.truncated, each.random) for each in outcomes] == [
        (False, True),
        (False, True),
        (True, True),
    ]
    assert env.unwrapped.total == 0
    future = [env.step(0)[1] for _ in range(2)]
    assert future == np.random.default_rng(0).random(2).tolist()
    assert len({each.reward for each in outcomes} | set(future)) == 5


@pytest.mark.parametrize('env', [Counter(), et.in_a_row_env()])
def test_steps_without_luck_are_not_marked_random(env):
    assert not any(each.random for each in imagine(et.EnvModel(), env, actions=(0, 1, 2)))


def world(function, observation, action, head='observation_change', members=(), **options):
    """Returns predictors whose world model computes its three heads with `function`."""
    shapes = et.TensorSignature((*members, *observation.shape)), et.TensorSignature((*members, 1))
    heads = {head: shapes[0], 'reward': shapes[1], 'done': shapes[1]}
    signature = et.NetworkSignature({'observation': observation, 'action': action}, heads, **options)
    model = FunctionNetwork(signature, lambda x: dict(zip(heads, function(**x), strict=True)))
    return {'agent': constant_network({'value': [0], 'policy': [0.2, 0.3, 0.5]}), 'model': model}


ONE, THREE = et.TensorSignature((1,)), et.TensorSignature((3,))


@pytest.mark.parametrize(
    ('head', 'expected'), [('observation_change', [3, 0, 6]), ('next_observation', [3, 0, 3])]
)
def test_a_learned_model_follows_its_heads_within_the_space(head, expected):
    def function(observation, action):
        return action @ [[-2], [3], [0]], observation + 0.5, 0.4 + observation / 10

    outcomes = imagine(et.LearnedModel(), Counter(), world(function, ONE, THREE, head))
    assert [each.observation[0] for each in outcomes] == expected
    assert [(each.reward, each.terminated) for each in outcomes] == [(0.5, False), (0.5, False), (3.5, True)]


def test_an_ensemble_is_averaged_and_integers_are_rounded():
    def function(observation, action):
        members = action[:, None] * [[1], [2]]
        return members, members, 0 * members

    env = Counter(action_space=gym.spaces.Box(0, 9, (1,)))
    env.observation_space = gym.spaces.Box(0, 9, (1,), np.uint8)
    predictors = world(function, ONE, ONE, members=(2,))
    outcomes = imagine(et.LearnedModel(), env, predictors, actions=np.array([[1.25], [4], [1.25]]))
    assert [(each.observation[0], each.reward) for each in outcomes] == [(2, 1.875), (6, 6), (4, 1.875)]


@pytest.mark.parametrize('kind', [et.PUCTAgent, et.GumbelAgent, et.ShootingAgent])
def test_a_planner_believes_its_learned_model_and_never_steps_the_environment(kind):
    class Untouchable(Counter):
        step = None

    predictors = world(lambda observation, action: (observation, action[:, :1], observation + 1), ONE, THREE)
    env = Untouchable()
    assert et.decide(kind(model=et.LearnedModel()), env, *env.reset(), predictors)[0] == 0


@pytest.mark.parametrize(
    ('predictor', 'env', 'message'),
    [
        (constant_network([0]), Counter(), "network named 'model'"),
        (None, et.in_a_row_env(), 'whose move'),
        (world(None, ONE, THREE, head='next'), Counter(), "its heads \\['next'"),
        (world(None, THREE, THREE), Counter(), 'does not fit the space'),
        (world(None, ONE, THREE, mask_mode='add'), Counter(), "mask_mode='loss'"),
        (world(lambda observation, action: [observation * np.nan] * 3, ONE, THREE), Counter(), 'NaN'),
    ],
)
def test_mistakes_are_explained(predictor, env, message):
    with pytest.raises(et.UsageError, match=message):
        imagine(et.LearnedModel(), env, predictor)


def test_the_change_is_the_next_observation_less_the_present_one():
    observations = {'cell': np.array([5, 2, 3], np.uint8), 'speed': np.array([[1.0], [4.0], [2.0]])}
    change = et.target_observation_change(et.Episode.from_arrays(observations, [0, 0], [0, 0]))
    np.testing.assert_equal(change, {'cell': [[-3], [1]], 'speed': [[3], [-2]]})
    unfinished = et.Episode.from_arrays([1, 3], [0, 0], [0, 0])
    np.testing.assert_equal(et.target_observation_change(unfinished), [[2], [np.nan]])
