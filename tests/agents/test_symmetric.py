import functools

import numpy as np
import pytest

import episodic_trainer as et

SQUARE = et.square_symmetries({'policy': 'flat'})


class Lopsided:
    """A tic-tac-toe network that no symmetry leaves as it is."""

    heads = {'policy': et.TensorSignature((9,)), 'value': et.TensorSignature((1,))}  # noqa: RUF012
    signature = et.NetworkSignature(et.TensorSignature((3, 3, 2)), heads, {'policy': 'legal'})
    weights = np.random.default_rng(0).normal(size=(18, 10))

    def predict(self, inputs, masks=None):
        hidden = np.tanh(inputs.reshape(-1, 18) @ self.weights + self.weights[0])
        legal = (masks or {}).get('policy')
        odds = np.exp(hidden[:, :9]) * (1 if legal is None else legal)
        return {'policy': odds / odds.sum(1, keepdims=True), 'value': hidden[:, 9:]}


def test_the_average_is_that_of_turning_the_boards_and_masks_by_hand():
    rng, policies, values = np.random.default_rng(1), [], []
    boards, legal = rng.random((5, 3, 3, 2)), rng.random((5, 3, 3)) < 0.7
    for mirror in (slice(None), slice(None, None, -1)):
        for turns in range(4):
            images, masks = (np.rot90(each[:, mirror], turns, (1, 2)) for each in (boards, legal))
            outputs = Lopsided().predict(images, {'policy': masks.reshape(5, 9)})
            policies.append(np.rot90(outputs['policy'].reshape(5, 3, 3), -turns, (1, 2))[:, mirror])
            values.append(outputs['value'])
    averaged = et.SymmetricPredictor(Lopsided(), SQUARE).predict(boards, {'policy': legal.reshape(5, 9)})
    np.testing.assert_allclose(averaged['policy'], np.mean(policies, 0).reshape(5, 9))
    np.testing.assert_allclose(averaged['value'], np.mean(values, 0))


def test_a_negated_head_is_negated_back_and_other_changes_are_refused():
    boards, network = np.random.default_rng(1).random((5, 3, 3, 2)), Lopsided()
    odd = et.SymmetricPredictor(network, et.Symmetry(et.negate, {'value': et.negate})).predict(boards)[
        'value'
    ]
    np.testing.assert_allclose(2 * odd, network.predict(boards)['value'] - network.predict(-boards)['value'])
    with pytest.raises(et.UsageError, match='only reorder and negate'):
        et.SymmetricPredictor(network, et.Symmetry(et.negate, {'value': lambda rows: 1 - rows}))


@pytest.mark.parametrize(
    'agent', [et.PolicyAgent(temperature=1.0), et.PUCTAgent(n_simulations=6), et.RandomAgent()]
)
def test_an_agent_plays_as_with_an_averaged_predictor(agent):
    play = functools.partial(et.play, et.in_a_row_env, n_episodes=3)
    wrapped = et.SymmetricAgent(agent, SQUARE)
    assert hasattr(wrapped, 'for_play') == hasattr(agent, 'for_play')
    ours, theirs = play(wrapped, Lopsided()), play(agent, et.SymmetricPredictor(Lopsided(), SQUARE))
    for one, other in zip(ours, theirs, strict=True):
        np.testing.assert_equal(one.transition_batch.action, other.transition_batch.action)
        for name, values in one.transition_batch.agent_info.items():
            np.testing.assert_allclose(values, other.transition_batch.agent_info[name], atol=1e-6)
