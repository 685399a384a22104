import functools

import gymnasium
import numpy as np
import pytest

import episodic_trainer as et
from episodic_trainer.core import pytree
from tests.agents.pancakes import Pancakes, sliding


def walks(env_fn, n_episodes=8, seed=0, first_episode=0, **options):
    agent = et.ReversedWalks(**options)
    return [*et.iter_episodes(env_fn, agent, n_episodes=n_episodes, seed=seed, first_episode=first_episode)]


def assert_same(ours, theirs):
    np.testing.assert_equal(*([pytree.named_leaves(x.transition_batch) for x in xs] for xs in (ours, theirs)))


def test_an_episode_is_what_the_environment_gives_for_its_actions():
    episodes = walks(Pancakes, length=9)
    assert {*map(len, episodes)} == {9}
    for episode in episodes:
        env, steps = Pancakes(), episode.transition_batch
        env.stack = steps.observation['stack'][0].tolist()
        seen, rewards, ends, _, _ = zip(*map(env.step, steps.action), strict=True)
        np.testing.assert_equal((pytree.stack(seen), rewards), (steps.next_observation, steps.reward))
        assert [*ends] == steps.done.tolist() == [False] * 8 + [True]
        assert (episode.solved, episode.return_, episode.action_start) == (True, sum(rewards), 2)


def test_an_episode_depends_on_its_seed_and_index_and_not_on_array_step():
    episodes = walks(functools.partial(sliding, 3, 3), seed=3)
    assert_same(episodes[5:], walks(functools.partial(sliding, 3, 3, plain=True), 3, 3, first_episode=5))
    other = walks(functools.partial(sliding, 3, 3), seed=4)
    assert len({each.transition_batch.action.tobytes() for each in episodes + other}) == 16
    steps = episodes[0].transition_batch
    assert (steps.agent_info['legal_actions'][:, 0] == (steps.observation.argmin(1) > 2)).all()


def test_walks_on_the_cube_take_every_short_way_and_no_wasteful_one():
    ends = {
        x.transition_batch.observation[0].tobytes() for x in walks('episodic_trainer/Cube-v0', 2000, length=2)
    }
    assert len(ends) == 114
    actions = np.array([x.transition_batch.action for x in walks('episodic_trainer/Cube-v0', 200)])
    first, second, third = actions[:, :-2], actions[:, 1:-1], actions[:, 2:]
    is_opposite = abs(first // 2 - second // 2) == 3
    assert (first == second).any() and is_opposite.any()
    assert not ((first == second ^ 1) | (first == second) & (first == third)).any()
    assert not (is_opposite & (first == third ^ 1)).any()


class Corridor(gymnasium.Env):
    """The goal is anywhere. The last square is a pit, and the first has a wall before it."""

    observation_space, action_space = gymnasium.spaces.MultiDiscrete([6, 6]), gymnasium.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.goal = int(self.np_random.integers(1, 4))
        self.place = self.goal if options == {'home': 1} else 0
        return np.array([self.place, self.goal]), {}

    def step(self, action):
        self.place = max(0, self.place + 2 * action - 1)
        return np.array([self.place, self.goal]), 0.0, self.place in (5, self.goal), False, {}


def test_walks_stop_at_walls_and_pits_and_start_at_their_own_goals():
    episodes = walks(Corridor, 40, inverse_actions=[1, 0], goal_options={'home': 1})
    starts = [(*each.transition_batch.observation[0], len(each)) for each in episodes]
    assert {*starts} == {(end, goal, abs(end - goal)) for end in (0, 4) for goal in (1, 2, 3)}
    assert episodes[0].transition_batch.agent_info == {}


@pytest.mark.parametrize(
    ('env_fn', 'options', 'message'),
    [
        (Corridor, {}, 'inverse_actions'),
        (Corridor, {'inverse_actions': [1, 0]}, 'must start at the goal'),
        (Pancakes, {'inverse_actions': [0, 1, 2, 3]}, 'each from 2 to 5'),
        (Pancakes, {'inverse_actions': [2, 3, 5, 4]}, 'action [45] does not undo the action [45]'),
        (sliding, {'inverse_actions': [1, 0, 3, 2]}, 'not legal'),
        ('Pendulum-v1', {}, 'Discrete'),
    ],
)
def test_mistakes_are_named(env_fn, options, message):
    with pytest.raises(et.UsageError, match=message):
        walks(env_fn, **options)
