"""Planning in a latent model that is exactly right must give what planning in the environment gives."""

import gymnasium as gym
import numpy as np
import pytest

import episodic_trainer as et
from episodic_trainer.agents.simulators.latent_model import LatentModel
from episodic_trainer.collection.latent_reanalysis import LatentReanalysis
from episodic_trainer.core import pytree
from episodic_trainer.functions.unrolls import unroll_extras
from tests.agents.doubles import Counter, FunctionNetwork

Leaf = et.TensorSignature


def rule(stones, action, n_values):
    """Returns the stones that are left, the rewards from the mover on, and by how much the turn moves on."""
    left = stones - action
    rewards = np.cos(np.multiply.outer(left * 3 + action, np.arange(1, n_values + 1)))
    return left, rewards, np.where(left % 4 == 0, 0, action)


class Stones(gym.Env):
    """Players take 1 to 3 stones. Some moves give another turn, or skip a player. The first cannot be 2."""

    action_space, observation_space = gym.spaces.Discrete(3, start=1), gym.spaces.Box(-9, 99, (1,))

    def __init__(self, names):
        self.names, self.n_values = names, len(names) if len(names) > 2 else 1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.stones, self.player = int(self.np_random.integers(6, 14)), len(self.names) - 1
        return np.float32([self.stones]), self.info(np.zeros(3)) | {'action_mask': np.array([1, 0, 1], bool)}

    def step(self, action):
        mover = self.player
        self.stones, rewards, turn = rule(self.stones, int(action), self.n_values)
        self.player = int(mover + turn) % len(self.names)
        return (
            np.float32([self.stones]),
            rewards[0],
            self.stones <= 0,
            False,
            self.info(np.roll(rewards, mover)),
        )

    def info(self, rewards):
        info = {'player': self.names[self.player]} if len(self.names) > 1 else {}
        return info | ({'player_rewards': rewards} if self.n_values > 1 else {})


class Uncopyable(Stones):
    n_steps = 0

    def __deepcopy__(self, memo):
        raise AssertionError('It was copied.')

    __copy__ = __reduce_ex__ = __deepcopy__

    def step(self, action):
        Uncopyable.n_steps += 1
        return super().step(action)


def exact_network(n_players, phase=0.0):
    """Its latent is no observation: it holds the stones' negative, after a constant."""
    n_values, n_movers = n_players if n_players > 2 else 1, 1 + max(2, n_players)
    heads, latent = {'value': Leaf((n_values,)), 'policy': Leaf((3,))}, Leaf((2,))

    def represent(stones):
        return np.hstack([np.ones_like(stones), -stones]).astype(np.float32)

    def predict(latents):
        policy = 2 + np.sin(latents[:, 1:] * [1, 2, 3] + phase)
        value = np.sin(latents[:, 1:] * np.arange(1, n_values + 1) + phase)
        return {'value': value, 'policy': policy / policy.sum(1, keepdims=True)}

    def dynamics(inputs):
        left, rewards, turns = rule(
            -inputs['latent'][:, 1].astype(int), 1 + inputs['action'].argmax(1), n_values
        )
        movers = np.where(left <= 0, 0, 1 + turns % n_players)
        return {'latent': represent(left[:, None]), 'reward': rewards, 'next_mover': np.eye(n_movers)[movers]}

    events = {'latent': latent, 'reward': heads['value'], 'next_mover': Leaf((n_movers,))}
    entries = {
        'representation': FunctionNetwork(et.NetworkSignature(Leaf((1,)), latent), represent),
        'dynamics': FunctionNetwork(
            et.NetworkSignature({'latent': latent, 'action': Leaf((3,))}, events), dynamics
        ),
        'prediction': FunctionNetwork(et.NetworkSignature(latent, heads), predict),
    }
    signature = et.NetworkSignature(Leaf((1,)), heads)
    signature = signature.with_entry_points({name: each.signature for name, each in entries.items()})
    network = FunctionNetwork(signature, lambda stones: predict(represent(stones)))
    network.entry_points = entries
    return network


class OwnModel(LatentModel):
    """A search takes it for any model, and goes through `start` and `step`."""


class Alone:
    def __init__(self, **options):
        self.search = et.GumbelAgent(**options)

    def act(self, situation):
        return (yield from self.search.act(situation))


def assert_same(ours, theirs, keys=('value', 'qualities', 'action_histogram', 'legal_actions')):
    np.testing.assert_array_equal(ours.transition_batch.action, theirs.transition_batch.action)
    for key in keys:
        infos = (each.transition_batch.agent_info[key] for each in (ours, theirs))
        np.testing.assert_allclose(*infos, atol=1e-5)


@pytest.mark.parametrize('names', [[None], ['x', 'o'], [0, 1, 2]], ids=len)
@pytest.mark.parametrize(
    ('planner', 'model'),
    [
        (et.GumbelAgent, LatentModel),
        (et.PUCTAgent, LatentModel),
        (et.PUCTAgent, OwnModel),
        (Alone, LatentModel),
        (et.ShootingAgent, LatentModel),
    ],
)
def test_an_exact_latent_model_plans_as_the_environment_does_and_never_touches_it(planner, model, names):
    network, Uncopyable.n_steps = exact_network(len(names)), 0
    options = {'horizon': 3, 'n_rollouts': 6} if planner is et.ShootingAgent else {'n_simulations': 12}
    imagined = et.play(lambda: Uncopyable(names), planner(model=model(), **options), network, n_episodes=3)
    assert Uncopyable.n_steps == sum(map(len, imagined))
    real = et.play(lambda: Stones(names), planner(**options), network, n_episodes=3)
    for ours, theirs in zip(imagined, real, strict=True):
        assert_same(ours, theirs)


def test_the_searches_of_many_games_share_each_call():
    network, agent = exact_network(2), et.PUCTAgent(n_simulations=2, model=LatentModel())
    et.play(lambda: Uncopyable([0, 1]), agent, network, n_episodes=5, max_steps=1)
    assert [len(inputs['latent']) for inputs, _ in network.entry_points['dynamics'].calls[:2]] == [5, 5]
    assert not network.calls


@pytest.mark.parametrize('names', [[None], [-1, 1], [0, 1, 2]], ids=len)
def test_reanalysis_gives_what_the_new_network_finds_by_replaying(names):
    agent = et.GumbelAgent(n_simulations=6, root_noise=0.0, model=LatentModel())
    new, env_fn = exact_network(len(names), 1.0), lambda: Uncopyable(names)
    episodes = et.play(env_fn, agent, exact_network(len(names)), n_episodes=8, max_steps=4)
    assert {each.terminated for each in episodes} == {True, False}
    for old in episodes:
        hook, resumed = (LatentReanalysis(None, agent, new, ratio=99, period=1) for _ in range(2))
        replaying = et.Reanalysis(env_fn, agent, new, period=1)
        assert hook(old) == replaying(old) == [old]
        resumed.set_state(hook.get_state())
        (_, ours), (_, theirs) = resumed(episodes[0]), replaying(episodes[0])
        assert_same(ours, theirs)
        for function in (et.target_lambda_return, unroll_extras, et.input_observation):
            pytree.tree_map(
                lambda *x: np.testing.assert_allclose(*x, atol=1e-5), function(ours), function(theirs)
            )


def test_reanalysis_keeps_only_the_latest_steps_and_refreshes_by_its_ratio():
    agent, network = et.GumbelAgent(n_simulations=1, model=LatentModel()), exact_network(1)
    hook = LatentReanalysis(None, agent, network, ratio=1.5, period=4, capacity=12)
    given = [
        hook(et.Episode.from_arrays(np.zeros((3, 1)), [0, 1], [number, 0], action_space_size=3))
        for number in range(10)
    ]
    assert [len(each) - 1 for each in given] == [0, 0, 0, 2, 0, 3, 0, 3, 0, 3]
    assert {each.return_ for each in given[-1][1:]} <= {4, 5, 6, 7}


def test_what_cannot_plan_in_latents_says_so():
    agent, network = et.GumbelAgent(model=LatentModel()), exact_network(1)
    with pytest.raises(et.UsageError, match=r"must take .*'action': \(2,\)"):
        et.play(lambda: Counter(action_space=gym.spaces.Discrete(2)), agent, network)
    entries = dict(network.signature.entry_points)
    masked = et.NetworkSignature(Leaf((2,)), entries['prediction'].output, {'policy': 'legal'})
    network.signature = network.signature.with_entry_points(entries | {'prediction': masked})
    with pytest.raises(et.UsageError, match="'policy' has the mask_mode 'legal'"):
        et.play(lambda: Stones([None]), agent, network)
    network.signature = network.signature.with_entry_points({})
    with pytest.raises(et.UsageError, match='An export holds no entry points'):
        et.play(Counter, agent, network)
    with pytest.raises(et.UsageError, match='This planner needs observations'):
        et.BestFirstAgent(model=LatentModel())
    with pytest.raises(et.UsageError, match='proves nothing'):
        et.PUCTAgent(model=LatentModel(), winning_reward=1)
    with pytest.raises(et.UsageError, match='use Reanalysis'):
        LatentReanalysis(None, et.PUCTAgent(), network)
