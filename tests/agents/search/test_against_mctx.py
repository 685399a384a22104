"""Both tree searches against mctx 0.0.71, on random trees.

benchmarks/peers/mctx_answers.py made `fixtures/mctx.npz`, and describes its arrays.
"""

import functools
import pathlib

import gymnasium
import numpy as np
import pytest

import episodic_trainer as et

pytestmark = [
    pytest.mark.parametrize('width', [2, 3, 6, 20]),
    pytest.mark.parametrize('all_legal', [True, False], ids=['all_legal', 'some_illegal']),
]


@functools.cache
def stored(width):
    with np.load(pathlib.Path(__file__).parent / 'fixtures' / 'mctx.npz') as file:
        return {key.removeprefix(f'{width}/'): file[key] for key in file if key.startswith(f'{width}/')}


class TableEnv(gymnasium.Env):
    """Walks the table from one of its roots, and shows the number of the state."""

    def __init__(self, table, root):
        self.observation_space = gymnasium.spaces.Box(0, len(table['value']), (1,))
        self.action_space = gymnasium.spaces.Discrete(table['child'].shape[1])
        self._table, self._root = table, root
        self._state, self._player = root, 0

    def clone_state(self):
        return self._state, self._player

    def restore_state(self, state):
        self._state, self._player = state

    def reset(self, *, seed=None, options=None):
        self._state, self._player = self._root, 0
        return np.float32([self._state]), self._info(self._table['legal'][self._root])

    def step(self, action):
        table = self._table
        reward = float(table['reward'][self._state, action])
        self._state, self._player = int(table['child'][self._state, action]), 1 - self._player
        info = self._info(np.ones(self.action_space.n, bool))
        return np.float32([self._state]), reward, bool(table['terminal'][self._state]), False, info

    def _info(self, legal):
        two_players = self._table['n_players'][self._root] == 2
        return {'action_mask': legal, 'player': self._player} if two_players else {'action_mask': legal}


class TableNetwork:
    def __init__(self, table):
        heads = {'value': et.TensorSignature((1,)), 'policy': et.TensorSignature(table['prior'].shape[1:])}
        self.signature = et.NetworkSignature(et.TensorSignature((1,)), heads)
        self._table = table

    def predict(self, inputs, masks=None):
        states = inputs[:, 0].astype(int)
        return {'value': self._table['value'][states, None], 'policy': self._table['prior'][states]}


def decisions(table, all_legal, agent_fn):
    """Yields each case's root, its description, and the agent's action and info."""
    roots = np.flatnonzero(table['legal'].all(axis=1) == all_legal).tolist()
    assert len(roots) == 28
    for root in roots:
        settings = {name: table[name][root].item() for name in ('n_simulations', 'discount')}
        env = TableEnv(table, root)
        action, info = et.decide(agent_fn(**settings), env, *env.reset(), TableNetwork(table))
        yield root, f'Root {root}, {table["n_players"][root]} player(s), {settings}', action, info


def assert_close(ours, theirs, case):
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4, err_msg=case)


def test_gumbel_search_agrees_with_mctx(width, all_legal):
    table = stored(width)
    for root, case, action, info in decisions(
        table, all_legal, functools.partial(et.GumbelAgent, root_noise=0)
    ):
        tried = table['gumbel/visits'][root] > 0
        assert_close(info['qualities'][tried], table['gumbel/qualities'][root, tried], case)
        assert_close(info['action_histogram'], table['gumbel/action_weights'][root], case)
        assert action == table['gumbel/action'][root], case


@pytest.mark.parametrize('exploration', [1.25, 4.0])
def test_puct_agrees_with_mctx(width, all_legal, exploration):
    table = stored(width)
    visits, qualities = (table[f'puct_{exploration}/{name}'] for name in ('visits', 'qualities'))
    for root, case, action, info in decisions(
        table, all_legal, functools.partial(et.PUCTAgent, exploration=exploration)
    ):
        tried = visits[root] > 0
        assert_close(info['action_histogram'], visits[root] / table['n_simulations'][root], case)
        assert_close(info['qualities'][tried], qualities[root, tried], case)
        assert visits[root, action] == visits[root].max(), case
