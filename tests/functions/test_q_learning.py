import numpy as np
import pytest

import episodic_trainer as et
from episodic_trainer.core import pytree
from episodic_trainer.functions.novelty import rarity

TABLE = np.array([[1, 5, 2], [7, 3, 0], [4, 9, 6], [8, 2, 30]], np.float32)


class TableNetwork:
    """Has the values of `TABLE` for its four states, and a tenth of them for novelty."""

    n_steps = 0

    def __init__(self, episode, std=10.0):
        self.target = dict.fromkeys(('qualities', 'novelty'), et.target_return_and_action)
        self.signature = et.infer_signature(episode, target=self.target, output=et.ActionValues(3))
        self.output_scales = {'qualities': std, 'novelty': 1.0}

    def predict(self, inputs, masks=None):
        return {'qualities': TABLE[inputs], 'novelty': TABLE[inputs] / 100}

    def predictor(self):
        return self

    def rescale_output(self, path, std):
        self.output_scales[path] = std


def walk(terminated=False, **agent_info):
    """Goes through states 0 to 3, by the actions 0, 0 and 2."""
    final = {key: np.array([True, True, False]) for key in agent_info.keys() & {'legal_actions'}}
    return et.Episode.from_arrays(
        np.arange(4),
        [0, 0, 2],
        [10, 20, 40],
        terminated=terminated,
        agent_info=agent_info,
        final_agent_info=final,
        action_space_size=3,
    )


def targets(episode, n=1, action_gap=0.0, network=None):
    network = network or TableNetwork(episode)
    stored = {head: function(episode) for head, function in network.target.items()}
    masks = {head: np.ones_like(rows) for head, rows in stored.items()}
    batch = et.Batch(np.arange(3), stored, masks, extras=et.q_learning_extras(episode, n, 0.5))
    fresh = et.QLearning(action_gap=action_gap)(batch, network).target
    assert fresh['qualities'][:, 1].tolist() == [0, 0, 2]
    return {head: rows[:, 0].tolist() for head, rows in fresh.items()}


def test_targets_bootstrap_from_the_best_action_until_termination():
    assert targets(walk())['qualities'] == [10 + 7 / 2, 20 + 9 / 2, 40 + 30 / 2]
    assert targets(walk(terminated=True), n=2)['qualities'] == [10 + 20 / 2 + 9 / 4, 20 + 40 / 2, 40]


def test_a_window_ends_before_a_step_that_explored():
    episode = walk(explored=np.array([True, False, True]))
    assert targets(episode, n=3)['qualities'] == [10 + 20 / 2 + 9 / 4, 20 + 9 / 2, 40 + 30 / 2]
    assert et.bootstrap_extras(episode, 3)['return'].tolist() == [70, 60, 40]  # Only if asked.


def test_illegal_moves_count_neither_for_the_next_value_nor_for_the_gap():
    legal = np.array([[1, 0, 1], [1, 1, 1], [1, 0, 1]], bool)
    fresh = targets(walk(legal_actions=legal), action_gap=0.5)['qualities']
    assert fresh == [10 + 7 / 2 - (2 - 1) / 2, 20 + 6 / 2, 40 + 8 / 2]


def test_the_opponents_value_counts_against_the_mover_but_its_novelty_does_not():
    alone, game = (targets(walk(True, **info)) for info in ({}, {'player': np.array([0, 1, 0])}))
    assert game['qualities'] == [10 - 7 / 2, 20 - 9 / 2, 40]
    assert game['novelty'] == alone['novelty']


def test_a_head_is_rescaled_only_when_its_targets_outgrow_it():
    for std, grows in ((1e-12, True), (1.0, False)):
        targets(walk(), network=(network := TableNetwork(walk(), std)))
        assert (network.output_scales['qualities'] > 1) == grows


def test_rarity_counts_discrete_states_exactly():
    counts = [500, 1, 30, 2, 200]
    states = np.repeat(np.arange(5), counts)
    for observations in (states, np.eye(5)[states], {'a': states % 2, 'b': 1e9 + 1e-3 * (states // 2)}):
        np.testing.assert_allclose(rarity(observations, 0), 1 / np.repeat(counts, counts))


@pytest.mark.parametrize('scale', [1e-6, 1e6])
def test_rarity_follows_the_density_on_any_scale(scale):
    points = np.random.default_rng(0).standard_normal((4000, 2))
    mean = np.mean([rarity(points * [scale, 1], seed) for seed in range(8)], 0)
    distance = np.linalg.norm(points, axis=1)
    assert mean[distance > 3].mean() > 2 * mean[(distance > 1.5) & (distance < 2)].mean()
    assert mean[(distance > 1.5) & (distance < 2)].mean() > 2 * mean[distance < 0.5].mean()


def test_novelty_hopes_for_untried_actions_in_every_state_alike():
    counts = [3000, 300, 30]
    states = np.repeat(np.arange(3), counts)
    extras = pytree.take(et.q_learning_extras(walk(), 1, 0.5), states)
    network, hoped = TableNetwork(walk()), np.zeros((3, 3))
    stored = dict.fromkeys(network.target, np.zeros((len(states), 2), np.float32))
    for network.n_steps in range(100):
        fresh = et.QLearning()(et.Batch(states, stored, stored, extras=extras), network).target
        assert not fresh['qualities'][:, 1].any()
        np.add.at(hoped, (states, fresh['novelty'][:, 1].astype(int)), 1)
    assert hoped[:, 1:].all()
    assert hoped[:, 1:].sum(1).max() < 3 * hoped[:, 1:].sum(1).min()
