import pickle

import numpy as np
import pytest

from episodic_trainer.core.errors import UsageError
from episodic_trainer.core.signatures import NetworkSignature, TensorSignature, differences

THREE = TensorSignature((3,))
LABEL = TensorSignature((), 'int32', n_values=3)


def head(mode, target=None):
    return NetworkSignature(THREE, THREE, mode, target).heads[0]


def test_equal_signatures_however_they_are_written():
    assert TensorSignature([3], '>f4') == THREE == TensorSignature.of_rows(np.zeros((5, 3), np.float32))
    first = NetworkSignature(THREE, {'a': THREE, 'b': [THREE]}, {'a': 'legal'})
    second = NetworkSignature(THREE, {'b': (THREE,), 'a': THREE}, {'b': 'loss', 'a': 'legal'})
    assert len({first, second, pickle.loads(pickle.dumps(first))}) == 1
    other = NetworkSignature(THREE, first.output)
    assert first != other
    assert differences(first.describe(), other.describe()) == (
        "output['a'] is float32[3], 'loss' mask, not float32[3], 'legal' mask"
    )


def test_values_that_fit_are_cast():
    rows = TensorSignature((), 'uint8').conform([0.0, 255.0], 'x')
    assert (rows.tolist(), rows.dtype) == ([0, 255], np.uint8)
    assert THREE.conform([[0.1, np.inf, 1]], 'x').dtype == np.float32


@pytest.mark.parametrize(
    ('signature', 'rows', 'message'),
    [
        (THREE, np.zeros((5, 1)), r'shape \(5, 1\), but the signature needs \(5, 3\)'),
        (THREE, np.zeros(3), 'needs a batch axis'),
        (THREE, [[1, 2, 3], [1]], 'rows of different shapes'),
        (THREE, {'a': 1}, 'a dict with the keys'),
        (THREE, [[1e300, 0, 0]], r'1e\+300'),
        (TensorSignature((), 'uint8'), [0.7], '0.7'),
        (TensorSignature((), 'uint8'), [300], '300'),
        (TensorSignature((), 'uint8'), [-1], '-1'),
        (TensorSignature((), bool), [2], 'holds 2'),
        (LABEL, [np.nan], 'nan'),
        (LABEL, [0, 3], 'only 0 to 2'),
    ],
)
def test_rows_that_do_not_fit_are_refused(signature, rows, message):
    with pytest.raises(UsageError, match=message):
        signature.conform(rows, 'x')


@pytest.mark.parametrize(
    ('build', 'message'),
    [
        (lambda: TensorSignature(4), r'like \(4,\)'),
        (lambda: TensorSignature((None, 4)), 'without the batch axis'),
        (lambda: TensorSignature((), 'flot'), 'not a dtype'),
        (lambda: TensorSignature((), n_values=2), 'an integer one'),
        (lambda: NetworkSignature((4,), THREE), 'input must be a TensorSignature'),
        (lambda: NetworkSignature(THREE, THREE, 'legl'), "Did you mean 'legal'"),
        (lambda: NetworkSignature(THREE, {'a/b': THREE, 'a': {'b': THREE}}), 'the same path'),
        (lambda: NetworkSignature(THREE, THREE, target=[LABEL]), 'one TensorSignature for each head'),
    ],
)
def test_a_wrong_signature_is_explained(build, message):
    with pytest.raises(UsageError, match=message):
        build()


def test_masks_may_be_shaped_like_the_rows_the_target_or_the_output():
    assert head('loss').conform_mask([1, 0], 'mask', (2,)).tolist() == [[1, 1, 1], [0, 0, 0]]
    assert head('loss', LABEL).conform_mask([[1, 1, 1], [0, 0, 0]], 'mask', (2,)).tolist() == [1, 0]
    assert head('legal', LABEL).conform_mask([[0.5, 0, -2]], 'mask', (1,)).tolist() == [[True, False, True]]
    assert head('add').conform_mask([[0.5, 0, -2]], 'mask', (1,)).tolist() == [[0.5, 0, -2]]


@pytest.mark.parametrize(
    ('mask', 'message'),
    [([[1, 0, 1]], "mask_mode='legal'"), ([-1], 'negative'), ([np.nan], 'finite'), ([1, 1], 'shape')],
)
def test_a_wrong_mask_is_explained(mask, message):
    with pytest.raises(UsageError, match=message):
        head('loss', LABEL).conform_mask(mask, 'mask', (1,))


def test_only_masks_that_change_outputs_are_flattened():
    signature = NetworkSignature(THREE, dict.fromkeys('abc', THREE), {'a': 'add', 'c': 'legal'})
    assert [mask.tolist() for mask in signature.flatten_masks(None, 1)] == [[[0, 0, 0]], [[1, 1, 1]]]
    assert signature.flatten_masks({'c': [[0, 1, 0]]}, 1)[1].tolist() == [[0, 1, 0]]


def test_inputs_must_agree_on_the_batch_size():
    signature = NetworkSignature({'x': THREE, 'state': LABEL}, {'state': THREE})
    assert signature.is_recurrent
    assert [x.tolist() for x in signature.flatten_inputs({'x': [[1, 2, 3]], 'state': [2]})] == [
        [2],
        [[1, 2, 3]],
    ]
    with pytest.raises(UsageError, match=r"inputs\['x'\] has shape \(1, 3\)"):
        signature.flatten_inputs({'x': [[1, 2, 3]], 'state': [2, 2]})
