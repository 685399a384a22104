import dataclasses

import gymnasium as gym
import numpy as np
import pytest

import episodic_trainer as et
from episodic_trainer.envs.array_steps import array_step_of
from episodic_trainer.envs.games.in_a_row import InARowEnv


@pytest.mark.parametrize(
    'rules', [(3, 3, 3, False), (6, 7, 4, True), (1, 5, 2, False), (5, 1, 1, True), (9, 10, 5, False)]
)
def test_the_compiled_game_is_the_game(rules):
    env = InARowEnv(*rules, None)
    for game in et.play(lambda: InARowEnv(*rules, None), et.RandomAgent(), n_episodes=40):
        steps = game.transition_batch
        ours = env.array_step(steps.observation.astype(np.uint8), steps.action, steps.action)
        np.testing.assert_array_equal(ours.observations, steps.next_observation, strict=True)
        assert (ours.rewards.tolist(), ours.terminated.tolist()) == (
            steps.reward.tolist(),
            steps.done.tolist(),
        )
        np.testing.assert_array_equal(ours.legal[:-1], steps.agent_info['legal_actions'][1:])
        np.testing.assert_array_equal(ours.players, 1 - steps.agent_info['player'])
    with pytest.raises(ValueError, match='legal moves'):
        env.array_step(np.ones_like(ours.states), steps.action, steps.action)


def test_array_steps_give_way_to_whatever_may_change_the_rules():
    class Renamed(InARowEnv):
        def render(self):
            return ''

    class NoLines(InARowEnv):
        def _has_line(self, stones):
            return False

    rules = 3, 3, 3, False, None
    assert array_step_of(gym.wrappers.TimeLimit(Renamed(*rules), 5)) == InARowEnv(*rules).array_step
    assert array_step_of(NoLines(*rules)) is None
    assert array_step_of(gym.wrappers.TransformReward(InARowEnv(*rules), lambda reward: -reward)) is None


class Wager(gym.Env):
    """Takes `safe`, or a die's number. It ends after two turns."""

    observation_space, action_space = gym.spaces.Box(0, 2, (1,)), gym.spaces.Discrete(2)

    def __init__(self, safe=3):
        self.safe = safe

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.turn = 0
        return np.float32([0]), {}

    def step(self, action):
        self.turn += 1
        reward = self.np_random.integers(1, 7) if action else self.safe
        return np.float32([self.turn]), float(reward), self.turn == 2, False, {}

    def array_state(self):
        return np.array(self.turn)

    def array_step(self, states, actions, seeds):
        rewards, turns = np.where(actions, 1 + seeds % 6, self.safe), states + 1
        return et.Steps(turns, np.float32(turns[:, None]), rewards, turns == 2, random=actions == 1)


def test_luck_is_planned_by_its_mean_and_each_environment_by_its_own_rules():
    safes = iter([3, 4] * 3)
    agent = et.GumbelAgent(n_simulations=1000, discount=1, root_noise=0)
    episodes = et.play(lambda: Wager(next(safes)), agent, n_episodes=6)
    assert [each.transition_batch.action.tolist() for each in episodes] == [[1, 1], [0, 0]] * 3
    last = [each.transition_batch.agent_info['qualities'][1] for each in episodes]
    np.testing.assert_allclose(last, [[3, 3.5], [4, 3.5]] * 3, atol=0.25)
    die = np.random.default_rng(episodes[0].info['seed'])
    assert episodes[0].transition_batch.reward.tolist() == [die.integers(1, 7) for _ in range(2)]


def test_settings_that_cannot_be_compared_are_explained():
    @dataclasses.dataclass(frozen=True)
    class Rules:
        walls: np.ndarray

    class Walled(Wager):
        array_step = Rules(np.zeros(2))

    with pytest.raises(et.UsageError, match='must be hashable'):
        et.play(Walled, et.PUCTAgent())


@pytest.mark.parametrize(
    ('spoil', 'message'),
    [
        (lambda steps: steps._replace(random=None), 'its rewards are .* Steps.random'),
        (lambda steps: steps._replace(observations=steps.observations[::-1] + 1), 'its observations are'),
        (lambda steps: steps._replace(terminated=~steps.terminated), 'its terminated are'),
        (lambda steps: steps._replace(states=steps.states - 1), 'its states are'),
        (lambda steps: steps._replace(legal=np.arange(2) == 0 * steps.states[:, None]), 'its legal are'),
        (lambda steps: steps._replace(players=steps.states), 'its players are'),
        (lambda steps: steps._replace(rewards=steps.rewards[:1]), 'rewards as an array with a row for each'),
        (tuple, 'must return episodic_trainer.Steps'),
    ],
)
def test_array_steps_that_are_not_the_environments_are_refused(spoil, message):
    class Spoilt(Wager):
        def array_step(self, *arrays):
            return spoil(super().array_step(*arrays))

    with pytest.raises(et.UsageError, match=message):
        et.play(Spoilt, et.PUCTAgent())
