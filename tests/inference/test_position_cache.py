import pickle

import numpy as np
import pytest

import episodic_trainer as et
from episodic_trainer.inference.position_cache import PositionCache, cache_for
from episodic_trainer.support.row_keys import row_keys
from tests.agents.doubles import Counter, FunctionNetwork, constant_network

SIGNATURE = et.NetworkSignature(et.TensorSignature((3,)), {'value': et.TensorSignature((1,))})


def test_rows_that_differ_in_any_bit_or_place_have_other_keys():
    signs = np.float32([[(-1) ** (row >> bit & 1) for bit in range(14)] for row in range(1 << 14)])
    for arrays in ([signs], [signs[:, :7], signs[:, 7:]], [signs[:, :3] > 0, signs[:, 3:].astype(float)]):
        rows = np.arange(len(signs))
        keys = row_keys(arrays, rows)
        assert len(set(keys[:, 0].tolist())) == len(set(keys[:, 1].tolist())) == len(signs)
        np.testing.assert_array_equal(row_keys([each[::-1] for each in arrays], rows[:9]), keys[:-10:-1])


@pytest.mark.parametrize('capacity', [4, 50, 1000])
def test_it_gives_the_networks_answers_and_asks_only_what_it_has_no_room_for(capacity):
    cache, rng, asked = PositionCache([1], 36 * capacity), np.random.default_rng(0), []

    def predict(rows):
        asked.extend(map(tuple, rows[0]))
        return [rows[0] @ [[1], [10], [100]]]

    for size in rng.integers(2, 20, 200):
        rows = rng.integers(5, size=(size, 3))
        (outputs,), entries = cache.look_up([rows], np.arange(size - 1, 0, -1), predict)
        assert outputs[entries].tolist() == (rows[:0:-1] @ [[1], [10], [100]]).tolist()
    assert (len(asked) == 125) == (capacity > 125)


def test_a_failed_call_leaves_no_false_answer():
    cache, rows = PositionCache([1], 1000), ([np.ones((1, 3))], np.arange(1))
    with pytest.raises(ZeroDivisionError):
        cache.look_up(*rows, lambda _: 1 / 0)
    (outputs,), entries = cache.look_up(*rows, lambda _: [[[7]]])
    assert outputs[entries] == 7


def test_searches_share_answers_but_not_between_different_legal_moves():
    network = constant_network({'value': [1], 'policy': [0.2, 0.3, 0.5]}, mask_mode={'policy': 'legal'})

    class Doors(Counter):
        def step(self, action):
            return *super().step(action)[:4], {'action_mask': np.arange(3) != action}

    et.play(Doors, et.GumbelAgent(), network, n_episodes=4)
    asked = [
        (row.item(), None if masks is None else tuple(masks['policy'][index]))
        for inputs, masks in network.calls
        for index, row in enumerate(inputs)
    ]
    assert len(asked) == len(set(asked)) == 1 + 3 + 3


def test_a_network_that_changes_between_episodes_is_asked_again():
    worth = np.zeros(1, np.float32)
    signature = et.NetworkSignature(et.TensorSignature((1,)), {'value': et.TensorSignature((1,))})
    network = FunctionNetwork(signature, lambda x: {'value': 0 * x + worth})
    agent = et.PUCTAgent(n_simulations=1, discount=1)
    for episode in et.iter_episodes(Counter, agent, network, n_episodes=3, n_envs=1):
        assert episode.transition_batch.agent_info['value'][0] == 1 + worth
        worth += 1


def test_a_predictor_keeps_its_cache_and_answers_batches_of_any_size():
    predictor = et.KerasNetwork(SIGNATURE).predictor()
    assert cache_for(predictor, (1,), 1000) is cache_for(predictor, (1,), 1000)
    assert cache_for(pickle.loads(pickle.dumps(predictor)), (1,), 1000) is not cache_for(
        predictor, (1,), 1000
    )
    rows = np.random.default_rng(0).random((40, 3), np.float32)
    expected = predictor.predict(rows)['value']
    for size in (1, 7, 33, 2, 40):
        np.testing.assert_array_equal(predictor.predict(rows[:size])['value'], expected[:size])
    with pytest.raises(et.UsageError, match='shape'):
        predictor.predict(rows[:5, :2])
