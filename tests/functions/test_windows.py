import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import episodic_trainer as et
from episodic_trainer.core.batches import Batch, SampleInfo
from episodic_trainer.core.errors import UsageError
from episodic_trainer.functions.windows import flatten_sequences, windows


def numbered_rows(size):
    steps = np.arange(1, size + 1)
    return Batch(
        input={'observation': steps, 'state': np.stack([steps, -steps], axis=1)},
        target={'value': 10.0 * steps[:, None], 'state': None},
        mask={'value': np.ones((size, 1), np.float32), 'state': None},
        weight=steps / 2,
        extras={'known': np.ones(size, bool)},
    )


def test_the_last_window_is_padded_with_zeros():
    cut = windows(numbered_rows(7), length=3, period=3)
    assert cut.input['observation'].tolist() == [[1, 2, 3], [4, 5, 6], [7, 0, 0]]
    assert cut.input['state'].tolist() == [[1, -1], [4, -4], [7, -7]]
    assert cut.valid.tolist() == [[1, 1, 1], [1, 1, 1], [1, 0, 0]]
    np.testing.assert_array_equal(cut.mask['value'], np.float32(cut.valid[..., None]), strict=True)
    np.testing.assert_array_equal(cut.extras['known'], cut.valid, strict=True)
    assert (cut.target['value'][2].tolist(), cut.weight[2].tolist()) == ([[70], [0], [0]], [3.5, 0, 0])
    assert cut.target['state'] is cut.mask['state'] is cut.info is None


def test_burn_in_is_marked_by_valid_alone():
    cut = windows(numbered_rows(6), length=3, burn_in=1)
    assert cut.input['observation'].tolist() == [[1, 2, 3], [3, 4, 5], [5, 6, 0]]
    assert cut.valid.tolist() == [[1, 1, 1], [0, 1, 1], [0, 1, 0]]
    assert cut.mask['value'][..., 0].tolist() == [[1, 1, 1], [1, 1, 1], [1, 1, 0]]


@settings(max_examples=200)
@given(st.integers(1, 30), st.integers(1, 8), st.integers(1, 10), st.integers(0, 7))
@example(100_000, 8, 5, 2)
def test_windows_match_a_slow_loop(size, length, period, burn_in):
    burn_in %= length
    steps, valid, covered = [], [], set()
    for start in range(0, size, period):
        counted = set(range(start + (burn_in if start else 0), min(start + length, size)))
        if counted - covered:
            covered |= counted
            steps.append([time + 1 if time < size else 0 for time in range(start, start + length)])
            valid.append([time in counted for time in range(start, start + length)])
    cut = windows(numbered_rows(size), length, period, burn_in)
    assert (cut.input['observation'].tolist(), cut.valid.tolist()) == (steps, valid)
    assert cut.input['state'][:, 0].tolist() == [window[0] for window in steps]


@given(st.integers(1, 30), st.integers(1, 8), st.integers(0, 7))
@example(100_000, 8, 3)
def test_by_default_each_step_counts_once_so_flattening_gives_the_rows_back(size, length, burn_in):
    rows = numbered_rows(size)
    flat = flatten_sequences(windows(rows, length, burn_in=burn_in % length))
    del rows.input['state']
    np.testing.assert_equal(vars(flat), vars(rows))


def test_flattening_repeats_what_belongs_to_a_whole_window():
    cut = windows(numbered_rows(3), 2).replace(info=SampleInfo(*[np.array([8, 9])] * 4))
    assert flatten_sequences(cut).info.key.tolist() == [8, 8, 9]


def test_flattening_a_pytree():
    steps = {'reward': np.array([[1, 2], [3, 0]])}
    assert flatten_sequences(steps)['reward'].tolist() == [1, 2, 3, 0]
    assert flatten_sequences(steps, steps['reward'] > 0)['reward'].tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ('call', 'message'),
    [
        (lambda rows: windows(rows, 0), 'length must be'),
        (lambda rows: windows(rows, 2, period=0), 'period must be'),
        (lambda rows: windows(rows, 2, burn_in=2), 'less than length'),
        (lambda rows: windows(windows(rows, 2), 2), 'windows already'),
        (lambda rows: windows(rows.replace(weight=np.ones(2)), 2), 'must have 3 rows'),
        (flatten_sequences, 'not made of windows'),
        (lambda rows: flatten_sequences([np.ones((2, 3)), np.ones((2, 4))]), r'the axes \(2, 3\)'),
    ],
)
def test_mistakes_are_explained(call, message):
    with pytest.raises(UsageError, match=message):
        call(numbered_rows(3))


def sample(signature, **options):
    """Returns rows of an episode whose observed 'state' equals its reward."""
    numbers = np.arange(1.0, 7)
    observations = {'state': numbers[:, None], 'goal': np.ones((6, 1))}
    trainer = et.SupervisedTrainer(signature, target=et.target_reward, seed=0, **options)
    trainer.add_episode(et.Episode.from_arrays(observations, np.zeros(6, int), numbers))
    return trainer.sample(16)


def test_an_observation_named_state_is_not_a_recurrent_state():
    one = et.TensorSignature((1,))
    signature = et.NetworkSignature({'state': one, 'goal': one}, one)
    mirror = et.Symmetry({'state': et.negate}, et.negate)
    cut = sample(signature, transform=lambda rows: windows(rows, 3))
    mirrored = sample(signature, transform=mirror)
    assert cut.input['state'].shape == (16, 3, 1)
    assert mirrored.target.max() < 0
    for rows in (cut, mirrored, flatten_sequences(cut), mirror(cut), et.RandomSymmetry([mirror])(cut)):
        np.testing.assert_array_equal(rows.input['state'], rows.target)


def test_a_model_of_whole_windows_may_take_their_first_state():
    steps = et.TensorSignature((3, 1))
    signature = et.NetworkSignature({'state': et.TensorSignature((1,)), 'goal': steps}, steps)
    cut = sample(signature, transform=lambda rows: windows(rows, 3))
    np.testing.assert_array_equal(cut.input['state'], cut.target[:, 0])
    assert cut.has_state
