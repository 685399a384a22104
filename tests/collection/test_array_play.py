"""However a tree search's episodes are played, they are the same."""

import functools

import gymnasium as gym
import numpy as np
import pytest

import episodic_trainer as et
from episodic_trainer.core import pytree
from episodic_trainer.envs.games.in_a_row import InARowEnv
from tests.agents.doubles import FunctionNetwork


class OneByOne(InARowEnv):
    step = InARowEnv.step


class PassesOn:
    """An agent of the user's own around a search, which sees every request."""

    def __init__(self, agent):
        self.agent = agent

    def act(self, situation):
        thinking, answer = self.agent.act(situation), None
        while True:
            try:
                request = thinking.send(answer)
            except StopIteration as stop:
                return stop.value
            assert type(request) is et.Request and not request.batched
            answer = yield request


def board_network():
    heads = {'value': et.TensorSignature((1,)), 'policy': et.TensorSignature((4,))}
    weights = np.random.default_rng(0).integers(-8, 9, (32, 5)) / 8

    def outputs(boards):
        sums = boards.reshape(len(boards), -1) @ weights
        return {'value': np.float32(sums[:, :1] / 4), 'policy': np.float32(sums[:, 1:] ** 2 + 0.5)}

    return FunctionNetwork(
        et.NetworkSignature(et.TensorSignature((4, 4, 2)), heads, {'policy': 'legal'}), outputs
    )


def assert_same(ours, theirs):
    for first, second in zip(ours, theirs, strict=True):
        parts = [
            pytree.named_leaves((each.transition_batch, each.final_agent_info)) for each in (first, second)
        ]
        assert parts[0].keys() == parts[1].keys()
        for path, leaf in parts[0].items():
            np.testing.assert_array_equal(leaf, parts[1][path], strict=True, err_msg=path)
        facts = [{**vars(each), 'transition_batch': 0, 'final_agent_info': 0} for each in (first, second)]
        assert facts[0] == facts[1]


OPTIONS = {'winning_reward': 1, 'reuse_subtree': True, 'n_quick_simulations': 4, 'value_range': (-1, 1)}


@pytest.mark.parametrize('options', [{}, OPTIONS], ids=['plain', 'options'])
@pytest.mark.parametrize(('limit', 'max_steps'), [(99, None), (7, 5)])
@pytest.mark.parametrize(
    'kind',
    [
        functools.partial(et.PUCTAgent, root_noise=0.3, temperature=1),
        functools.partial(et.GumbelAgent, epsilon=0.2),
    ],
)
def test_arrays_single_steps_company_and_the_cache_change_nothing(kind, limit, max_steps, options):
    def play(env, agent, **more):
        def env_fn():
            return gym.wrappers.TimeLimit(env(4, 4, 3, True, None), limit)

        more |= {'max_steps': max_steps, 'random_opening': 3, 'solved_threshold': 1}
        return et.play(env_fn, agent, board_network(), n_episodes=7, **more)

    agent = kind(n_simulations=12, **options)
    expected = play(OneByOne, kind(n_simulations=12, cache_size=0, **options), n_envs=1)
    assert {each.terminated for each in expected} == {True, max_steps is None}
    assert_same(play(InARowEnv, agent, n_envs=3), expected)
    assert_same(play(InARowEnv, kind(n_simulations=12, cache_size=2000, **options)), expected)
    assert_same(play(InARowEnv, PassesOn(agent)), expected)
    assert_same(play(OneByOne, agent), expected)


class Race(gym.Env):
    """Three players move one marker by 1 or 2. Whoever reaches the end wins, and the one before loses."""

    action_space = gym.spaces.Discrete(2, start=1)
    observation_space = gym.spaces.Dict(at=gym.spaces.Box(0, 200, (1,)), odd=gym.spaces.Discrete(2))
    n_steps = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.at, self.player = int(self.np_random.integers(9)), 2
        return self.seen(), {'player': 2, 'player_rewards': np.zeros(3)}

    def seen(self):
        return {'at': np.float32([self.at]), 'odd': self.at % 2}

    def step(self, action):
        Race.n_steps += 1
        self.at += action
        rewards = np.roll([1.0, 0, -1], self.player) * (self.at >= 140)
        mover, self.player = self.player, (self.player + 1) % 3
        info = {'player': self.player, 'player_rewards': rewards, 'solved': self.at == 140}
        return self.seen(), rewards[mover], self.at >= 140, False, info


class ArrayRace(Race):
    def array_state(self):
        return np.array([self.at, self.player])

    @staticmethod
    def array_step(states, actions, seeds):
        at, players = states[:, 0] + actions, (states[:, 1] + 1) % 3
        rewards = np.float32([[0, -1, 1], [1, 0, -1], [-1, 1, 0]])[players] * (at >= 140)[:, None]
        seen = {'at': np.float32(at[:, None]), 'odd': at % 2}
        return et.Steps(
            np.stack([at, players], 1), seen, rewards, at >= 140, players=players, solved=at == 140
        )


def test_deciding_on_arrays_costs_the_environment_no_reset():
    class Cycling(InARowEnv):
        n_resets = 0

        def reset(self, **options):
            self.n_resets += 1
            return super().reset(**options)

    env = Cycling(3, 3, 3, False, None)
    et.play(lambda: env, et.PUCTAgent(), n_episodes=3)
    assert env.n_resets == 1 + 3  # The constructor makes one.


def test_a_users_long_game_for_three_is_recorded_without_its_step():
    play = functools.partial(
        et.play, agent=et.GumbelAgent(n_simulations=2, epsilon=1), n_episodes=8, n_envs=4
    )
    expected = play(Race)
    assert min(map(len, expected)) > 64 and {each.solved for each in expected} == {True, False}
    assert_same(play(ArrayRace), expected)
    Race.n_steps = 0
    play(ArrayRace)
    assert Race.n_steps == 0
