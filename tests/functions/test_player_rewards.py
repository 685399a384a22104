"""Episodes that give every player's reward, against loops that follow one player at a time."""

import functools

import numpy as np
import pytest

import episodic_trainer as et
from tests.functions.episodes import numbered

DISCOUNT = 0.9
ENDINGS = {
    'terminated': ('value', 'player'),
    'truncated': ('value', 'player'),
    'no final value': ('player',),
    'no final mover': ('value',),
}
games = pytest.mark.parametrize(
    'movers', [[0, 2, 2, 1, 0, 3, 1, 1, 2], [1, 0, 0, 1, 1, 0], [2, 0]], ids=['four', 'two', 'one step']
)
endings = pytest.mark.parametrize('ending', ENDINGS)
close = functools.partial(np.testing.assert_allclose, atol=1e-5)


class Game:
    """An episode with random rewards and values. The last of `movers` is at the final observation."""

    def __init__(self, movers, ending='terminated'):
        rng = np.random.default_rng(len(movers))
        self.movers, self.length, self.size = movers, len(movers) - 1, max(movers) + 1
        self.rewards = rng.normal(size=(self.length, self.size))
        self.values = rng.normal(size=(self.length + 1, self.size))
        self.terminated, self.own_discounts = ending == 'terminated', rng.choice([0.5, 1], self.length)
        final = {'value': self.values[-1], 'player': -4 if self.terminated else movers[-1]}
        self.episode = numbered(
            self.rewards[range(self.length), movers[:-1]],
            terminated=self.terminated,
            agent_info={'player': movers[:-1], 'player_rewards': self.rewards, 'value': self.values[:-1]},
            discount=self.own_discounts,
            final_agent_info={key: final[key] for key in ENDINGS[ending]},
        )
        self.reach = self.length - ending.startswith('no')

    def n_step(self, n, reach=None, bootstraps=True):
        result = np.zeros((self.length, self.size))
        for start, element in np.ndindex(result.shape):
            player = (self.movers[start] + element) % self.size
            end, factor = min(start + n, self.reach if reach is None else reach), 1
            for time in range(start, end):
                result[start, element] += factor * self.rewards[time, player]
                factor *= DISCOUNT * self.own_discounts[time]
            if bootstraps and not (self.terminated and end == self.length):
                result[start, element] += factor * self.values[end, (player - self.movers[end]) % self.size]
        return result


@games
@endings
def test_returns_follow_each_player(movers, ending):
    game = Game(movers, ending)
    episode, length = game.episode, game.length
    summed = game.n_step(length, length, bootstraps=False)
    assert et.target_return(episode, DISCOUNT).dtype == np.float32
    close(et.target_return(episode, DISCOUNT), summed)
    close(et.target_value(episode), game.values[:-1])
    for n in (1, 2, 3, 20):
        close(et.target_n_step_return(episode, n, DISCOUNT), game.n_step(n))
    mixed = sum(0.3 * 0.7 ** (n - 1) * game.n_step(n) for n in range(1, 10)) + 0.7**9 * game.n_step(10)
    close(et.target_lambda_return(episode, DISCOUNT, 0.7), mixed)
    advantages = mixed[:, 0] - game.values[:-1, 0]
    close(et.target_advantage(episode, DISCOUNT, 0.7), advantages[:, None])
    close(et.weight_advantage(episode, DISCOUNT, 0.7, 4), np.exp(advantages / 4))
    return_fn = functools.partial(et.target_return, discount=DISCOUNT)
    close(et.target_action_return(episode, return_fn, 5), np.tile(summed[:, :1], 5))
    close(et.target_action_return(episode, et.target_reward, 2)[:, 1], episode.transition_batch.reward)


class Table:
    """A network that looks up the outputs for numbered observations."""

    n_steps, params = 0, ()

    def __init__(self, outputs):
        self.outputs = outputs
        self.signature = et.NetworkSignature(et.TensorSignature(()), et.TensorSignature(outputs.shape[1:]))

    def predict(self, observations):
        return self.outputs[observations]

    def clone(self):
        return self


def bootstrapped(game, outputs, kind='value', window=None):
    target = np.zeros((game.length, *outputs.shape[1:]))
    extras = et.bootstrap_extras(game.episode, 2, DISCOUNT)
    rows = et.Batch(np.arange(game.length), target, np.ones_like(target), extras=extras)
    fresh = et.BootstrapTargets(kind)(et.windows(rows, window) if window else rows, Table(outputs))
    return et.flatten_sequences(fresh) if window else fresh


@games
@endings
@pytest.mark.parametrize('window', [None, 3])
def test_fresh_targets_follow_each_player(movers, ending, window):
    game = Game(movers, ending)
    reach = game.length - (ending == 'no final mover')
    members = np.stack([game.values] * 2, 1)
    for outputs in (game.values, members):
        fresh = bootstrapped(game, outputs, window=window)
        close(fresh.target.reshape(game.length, -1, game.size)[:, -1], game.n_step(2, reach))
        assert fresh.mask[:reach].all() and not fresh.mask[reach:].any()


def test_rewrites_change_everyones_rewards():
    game = Game([0, 2, 2, 1, 0])
    normalizer = et.RewardNormalizer(discount=0, clip=1)
    for rewrite, expected in [
        (functools.partial(et.floor_rewards, minimum=0), np.maximum(game.rewards, 0)),
        (functools.partial(et.replace_rewards, value=2), np.full((4, 3), 2)),
        (normalizer, np.clip(game.rewards / game.rewards.std(), -1, 1)),
    ]:
        steps = rewrite(game.episode).transition_batch
        close(steps.agent_info['player_rewards'], expected)
        close(steps.reward, expected[range(4), [0, 2, 2, 1]])
    close(game.episode.transition_batch.agent_info['player_rewards'], Game([0, 2, 2, 1, 0]).rewards)


@pytest.mark.parametrize(
    ('function', 'changes', 'message'),
    [
        (et.n_step_transitions, {}, 'Use bootstrap_extras'),
        (et.sarsa_transitions, {}, 'Use bootstrap_extras'),
        (et.hindsight, {}, 'cannot relabel a game'),
        (et.target_return, {'player': None}, r"no 'player'"),
        (et.target_return, {'player': np.array([1, 2, 3])}, r'from 0 to 2, but it gives \[1, 2, 3\]'),
        (et.target_return, {'player_rewards': np.ones((3, 3))}, "must be the mover's own"),
        (et.target_return, {'player_rewards': np.ones(3)}, 'a number for each player'),
        (et.target_return, {'player_rewards': None}, "two of zero sum.*'player_rewards'"),
        (et.target_value, {'value': np.ones(3)}, r'shape \(3, 3\)'),
        (et.target_lambda_return, {'value': np.ones(3)}, r"head 'value' the shape \(3,\)"),
    ],
)
def test_what_cannot_be_right_is_refused(function, changes, message):
    episode = Game([0, 2, 1, 0]).episode
    with pytest.raises(et.UsageError, match=message):
        function(episode.with_steps(agent_info=episode.transition_batch.agent_info | changes))


@pytest.mark.parametrize(('kind', 'width'), [('max', 3), ('value', 1)])
def test_only_a_value_for_each_player_is_bootstrapped(kind, width):
    with pytest.raises(et.UsageError, match=r'head of shape \(3,\)'):
        bootstrapped(Game([0, 2, 1, 0]), np.zeros((4, width)), kind)
