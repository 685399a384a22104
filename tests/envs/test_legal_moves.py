import functools

import gymnasium as gym
import numpy as np
import pytest

import episodic_trainer as et
from episodic_trainer.envs.legal_moves import LegalMoves
from tests.agents.doubles import FunctionNetwork, constant_network

spaces = gym.spaces
AGENTS = [
    et.RandomAgent(),
    et.PolicyAgent(temperature=1, epsilon=0.3),
    et.PUCTAgent(n_simulations=6, temperature=1),
    et.GumbelAgent(n_simulations=6, epsilon=0.3),
    et.ShootingAgent(n_rollouts=4, horizon=3, epsilon=0.3),
    et.BestFirstAgent(max_expansions=4),
]
FORMS = ['info', 'list', 'observation', 'method']


def mask_at(time):
    return np.isin(np.arange(4), [time % 4, (time + 2) % 4] if time % 3 else [time % 4])


class Strict(gym.Env):
    """Its legal moves change with each step, and it refuses the others, in copies too."""

    observation_space = spaces.Dict(time=spaces.Box(0, 99, (1,)))

    def __init__(self, form, start=0, length=6):
        self.form, self.length, self.action_space = form, length, spaces.Discrete(4, start=start)
        if form == 'observation':
            self.observation_space = spaces.Dict(**self.observation_space, action_mask=spaces.MultiBinary(4))

    def look(self):
        observation, mask = {'time': np.float32([self.time])}, mask_at(self.time).astype(np.int8)
        if self.form == 'observation':
            observation['action_mask'] = mask
        listed = (np.flatnonzero(mask) + self.action_space.start).tolist()
        return observation, {'info': {'action_mask': mask}, 'list': {'legal_moves': listed}}.get(
            self.form, {}
        )

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.look()

    def step(self, action):
        assert self.action_space.contains(action)
        assert mask_at(self.time)[action - self.action_space.start]
        self.time += 1
        observation, info = self.look()
        return observation, np.array([0.5]), False, self.time == self.length, info


class Asked(Strict):
    def action_masks(self):
        return mask_at(self.time).tolist()


class Rewound(Asked):
    def clone_state(self):
        return self.time

    def restore_state(self, state):
        self.time = state


def strict(form, start=0):
    if form == 'rewound':
        return Rewound(form, start)
    return gym.Wrapper(Asked(form, start)) if form == 'method' else Strict(form, start)


@pytest.mark.parametrize('agent', AGENTS, ids=lambda agent: type(agent).__name__)
@pytest.mark.parametrize(('form', 'start'), [*zip([*FORMS, 'rewound'], [3, -2, 0, -1, 1], strict=True)])
def test_every_agent_keeps_to_every_form_and_records_it(agent, form, start):
    [episode] = et.play(lambda: strict(form, start), agent)
    legal = np.array([mask_at(time) for time in range(7)])
    assert episode.return_ == 3
    np.testing.assert_array_equal(et.mask_legal_actions(episode, None), legal[:6])
    extras = et.bootstrap_extras(episode)
    np.testing.assert_array_equal(extras['next_legal_actions'], legal[1:])
    indices = episode.transition_batch.action - start
    np.testing.assert_array_equal(et.target_action(episode), np.eye(4)[indices])


def test_the_legal_moves_are_recorded_for_an_agent_of_ones_own():
    class First:
        def act(self, situation):
            return et.legal_actions(situation).argmax(), {}

    [episode] = et.play(lambda: strict('method'), First())
    assert episode.transition_batch.action.tolist() == [0, 1, 0, 3, 0, 1]
    np.testing.assert_array_equal(et.mask_legal_actions(episode, None), [*map(mask_at, range(6))])
    np.testing.assert_array_equal(episode.final_agent_info['legal_actions'], mask_at(6))


class Dials(gym.Env):
    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.MultiDiscrete([3, 2], start=[-1, 5])

    def __init__(self, mask):
        self.info = {'action_mask': mask}

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), self.info

    def step(self, action):
        assert action.tolist() in ([-1, 6], [1, 6])
        return np.zeros(1, np.float32), 0.0, False, False, self.info


@pytest.mark.parametrize('agent', [AGENTS[0], AGENTS[1], AGENTS[4]], ids=lambda agent: type(agent).__name__)
@pytest.mark.parametrize(
    'mask', [(np.int8([1, 0, 1]), np.int8([0, 1])), [1, 0, 1, 0, 1], np.array([[1, 0, 1], [0, 1, 1]], bool)]
)
def test_multidiscrete_masks(agent, mask):
    network = constant_network({'policy': [[0.3, 0.4, 0.3], [0.5, 0.2, 0.3]]}, mask_mode='legal')
    [episode] = et.play(lambda: Dials(mask), agent, network, max_steps=20)
    actions, legal = episode.transition_batch.action, [[1, 0, 1], [0, 1, 0]]
    assert np.unique(actions, axis=0).tolist() == [[-1, 6], [1, 6]]
    assert et.mask_legal_actions(episode, None).tolist() == [legal] * 20
    assert all(masks['policy'].tolist() == [legal] for _, masks in network.calls)
    np.testing.assert_array_equal(et.target_action_part(episode, n_values=3), np.eye(3)[actions - [-1, 5]])


@pytest.mark.parametrize(
    ('size', 'given', 'expected'),
    [
        (3, [0, 1, 2], [1, 1, 1]),
        (3, [0, 1, 1], [0, 1, 1]),
        (3, np.array([1, 0]), [1, 1, 0]),
        (3, range(1), [1, 0, 0]),
        (2, {0, 1}, [1, 1]),
        (2, [1], [0, 1]),
        (2, [1, 1], [1, 1]),
        (2, [False, True], [0, 1]),
        (2, np.int8([0, 1]), [0, 1]),
    ],
)
def test_lists_are_told_from_masks(size, given, expected):
    assert LegalMoves(spaces.Discrete(size)).read(0, {'legal_actions': given}).tolist() == expected


@pytest.mark.parametrize(
    ('space', 'info', 'message'),
    [
        (spaces.Discrete(2), {'legal_actions': [0, 1]}, 'could be a mask or a list'),
        (spaces.Discrete(3), {'legal_actions': [1, 3]}, 'or a list of actions from 0 to 2'),
        (spaces.Discrete(3), {'action_mask': [0, -np.inf, 0]}, '0 or 1 for each of the 3'),
        (spaces.Discrete(3), {'action_mask': [1, 0, 0]}, r"and observation\['action_mask'\] give different"),
        (spaces.MultiDiscrete([3, 2]), {'action_mask': ([1, 1], [1, 1, 1])}, r'tuple of masks with \[3, 2\]'),
    ],
)
def test_unclear_masks_are_refused(space, info, message):
    with pytest.raises(et.UsageError, match=message):
        LegalMoves(space).present({'action_mask': [0, 1, 0]}, info)


def test_a_mask_that_cannot_be_obeyed_gets_a_warning():
    with pytest.warns(UserWarning, match=r"info\['action_mask'\] is ignored.*Box"):
        assert LegalMoves(spaces.Box(0, 1, (2,))).present(0, {'action_mask': [1, 0]}) is None


@pytest.mark.parametrize('other', [['up', 'down'], [(0, 1), (2, 2)], 7, True])
def test_something_else_by_the_name_of_legal_moves_gives_way_to_a_real_mask(other):
    class Chatty(Asked):
        def look(self):
            return super().look()[0], {'legal_moves': other}

    with pytest.warns(UserWarning, match=r"info\['legal_moves'\] is ignored"):
        [episode] = et.play(lambda: Chatty('method'), et.PUCTAgent(n_simulations=6))
    np.testing.assert_array_equal(et.mask_legal_actions(episode, None), [*map(mask_at, range(6))])


def test_a_method_that_needs_arguments_is_not_called():
    class PerPlayer(Strict):
        def action_masks(self, player):
            raise AssertionError

    with pytest.warns(UserWarning, match='needs arguments'):
        assert len(et.play(lambda: PerPlayer('info'), et.RandomAgent())[0]) == 6


@pytest.mark.parametrize('agent', [AGENTS[0], AGENTS[1], AGENTS[4]], ids=lambda agent: type(agent).__name__)
@pytest.mark.parametrize(
    ('mask', 'allowed'),
    [
        (np.int8([1, 0, 2]), [[1, 0, 0], [1, 0, 1]]),
        ([0, 1, 1, 0, 1, 1], [[1, 0, 0], [1, 0, 1]]),
        (([0, 1], [1, 0], [1, 1]), [[1, 0, 0], [1, 0, 1]]),
        (np.array([False, True, False]), [[0, 0, 0], [0, 1, 0]]),
    ],
)
def test_multibinary_masks(agent, mask, allowed):
    class Switches(Dials):
        action_space = spaces.MultiBinary(3)

        def step(self, action):
            assert action.tolist() in allowed
            return np.zeros(1, np.float32), 0.0, False, False, self.info

    [episode] = et.play(lambda: Switches(mask), agent, max_steps=20)
    assert np.unique(episode.transition_batch.action, axis=0).tolist() == allowed


def test_a_q_head_bootstraps_from_the_best_legal_move():
    [episode] = et.play(lambda: strict('list', -2), et.RandomAgent())
    heads, extras = et.TensorSignature((4,)), et.bootstrap_extras(episode)
    signature = et.NetworkSignature({'time': et.TensorSignature((1,))}, heads)
    network = FunctionNetwork(signature, lambda x: np.tile(np.float32([4, 3, 2, 1]), (6, 1)))
    network.params, network.n_steps, network.clone = [], 0, lambda: network
    mask = et.mask_action_taken(episode, None)
    batch = et.Batch(episode.transition_batch.observation, np.zeros((6, 4)), mask, extras=extras)
    assert et.BootstrapTargets('max')(batch, network).target[:, 0].tolist() == [3.5, 4.5, 1.5, 4.5, 3.5, 2.5]


@pytest.mark.parametrize('mode', ['NextStep', 'SameStep'])
@pytest.mark.parametrize('form', FORMS)
def test_vector_environments_pass_on_and_record_their_masks(form, mode):
    def make():
        return gym.wrappers.TransformReward(strict(form, -1), np.sum)

    def policy(observations, legal_actions):
        return legal_actions.argmax(1) - 1, {}

    episodes = et.play_vector(gym.vector.SyncVectorEnv([make] * 2, autoreset_mode=mode), policy, 13)
    for episode in episodes[:4]:
        assert episode.transition_batch.action.tolist() == [-1, 0, -1, 2, -1, 0]
        np.testing.assert_array_equal(et.mask_legal_actions(episode, None), [*map(mask_at, range(6))])
        if (form, mode) != ('method', 'SameStep'):  # There, the reset comes before it can be asked.
            np.testing.assert_array_equal(episode.final_agent_info['legal_actions'], mask_at(6))


def test_an_illegal_move_in_a_vector_environment_gets_a_warning():
    [taxi] = [id for id in gym.registry if id.startswith('Taxi-')]
    env = gym.vector.SyncVectorEnv([functools.partial(gym.make, taxi)])
    with pytest.warns(UserWarning, match='illegal move'):
        et.play_vector(env, lambda _: ([5], {}), 2)
