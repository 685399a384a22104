import numpy as np
import pytest

import episodic_trainer as et
from episodic_trainer.functions.implicit_q import ImplicitQLearning, implicit_q_extras

QUALITIES = np.array([[1, 5], [7, 3], [4, 8], [0, 4]], np.float32)
VALUES = np.array([[2], [6], [7], [10]], np.float32)
TARGETS = {'policy': et.target_action, 'value': et.target_return, 'qualities': et.target_return_and_action}


class TableNetwork:
    """Has the values of the tables for its four states."""

    def __init__(self, episode, scale=1.0):
        self.signature = et.infer_signature(episode, target=TARGETS, output={'qualities': et.ActionValues(2)})
        self.scale = scale

    def predict(self, inputs, masks=None):
        return {'qualities': self.scale * QUALITIES[inputs], 'value': self.scale * VALUES[inputs]}

    def predictor(self):
        return self


def walk(n_observations=4, terminated=False, **options):
    """Goes through states 0 to 3, by actions whose advantages are 3, -3 and 1."""
    return et.Episode.from_arrays(
        np.arange(n_observations),
        [1, 1, 1],
        [10, 20, 40],
        terminated=terminated,
        action_space_size=2,
        **options,
    )


def transformed(episode, scale=1.0, weight=None, **options):
    targets = {name: function(episode) for name, function in TARGETS.items()}
    batch = et.Batch(et.input_observation(episode), targets, None, weight, implicit_q_extras(episode, 1, 0.5))
    return ImplicitQLearning(**options)(batch, TableNetwork(episode, scale))


@pytest.mark.parametrize(('terminated', 'last'), [(False, 45), (True, 40)])
def test_targets_bootstrap_from_the_next_value_unless_the_episode_terminated(terminated, last):
    target = transformed(walk(terminated=terminated)).target
    assert target['value'].tolist() == [[13], [23.5], [last]]
    assert target['qualities'].tolist() == [[13, 1], [23.5, 1], [last, 1]]


@pytest.mark.parametrize('scale', [1e-9, 1, 1e9])
def test_weights_grow_with_the_advantage_on_any_scale(scale):
    weight = transformed(walk(), scale, {'policy': np.array([1, 1, 2])}, temperature=2, max_weight=1.5).weight
    expected = np.minimum(np.exp([3, -3, 1] / (2 * np.std([3, -3, 1]))), 1.5)
    np.testing.assert_allclose(weight['value'], expected / expected.mean(), 1e-5)
    np.testing.assert_allclose(weight['policy'], weight['value'] * [1, 1, 2])
    assert weight['qualities'].tolist() == [1, 1, 1]


def test_a_critic_that_knows_nothing_clones():
    assert transformed(walk(), 0.0).weight['policy'].tolist() == [1, 1, 1]


def test_only_a_step_with_nothing_after_it_is_left_out():
    assert all(each[2] == 0 < each[1] for each in transformed(walk(3)).weight.values())
    assert transformed(walk(agent_info={'legal_actions': np.ones((3, 2))})).weight['value'].all()


def test_the_next_input_is_made_as_the_input_is():
    inputs = {'twice': lambda episode: 2 * et.input_observation(episode)}
    assert implicit_q_extras(walk(), 2, input=inputs)['next_input']['twice'].tolist() == [4, 6, 6]


def test_missing_extras_are_named():
    with pytest.raises(et.UsageError, match='extras=implicit_q_extras'):
        ImplicitQLearning()(et.Batch(np.arange(3), None, None), TableNetwork(walk()))
