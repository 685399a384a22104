import numpy as np

from episodic_trainer.core.batches import Batch, SampleInfo


def make():
    rows = np.array([1, 2, 3])
    return Batch({'x': rows}, {'a': 10 * rows, 'b': None}, None, info=SampleInfo(rows, rows, rows, -rows))


def test_map_reaches_every_array_and_keeps_none():
    batch = make().map(lambda rows: rows[1:])
    assert (batch.size, batch.target['a'].tolist(), batch.info.priority.tolist()) == (2, [20, 30], [-2, -3])
    assert batch.target['b'] is batch.mask is batch.valid is None


def test_map_pairs_batches_by_key():
    other = make().replace(target={'b': None, 'a': np.array([1, 1, 1])})
    assert make().map(np.subtract, other).target['a'].tolist() == [9, 19, 29]


def test_replace_makes_a_copy():
    batch = make()
    assert (batch.replace(weight=2).weight, batch.weight) == (2, None)
