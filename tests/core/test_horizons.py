import numpy as np
import pytest

import episodic_trainer as et
from episodic_trainer.core.pictures import shrink


def test_a_history_has_the_present_first_and_repeats_the_first_observation():
    frames = np.arange(1, 4, dtype=np.uint8)[:, None, None, None] * np.uint8([1, 10])[:, None, None]
    observations = {
        'arm': {'at': np.array([[1.0, 10], [2, 30], [4, 70]])},
        'room': np.array([5, 6, 7]),
        'camera': frames * np.ones((32, 40), np.uint8),
    }
    inputs = et.Horizons(history=3).inputs(observations)
    assert inputs['arm/at'].tolist() == [[1, 10] * 3, [2, 30, 1, 10, 1, 10], [4, 70, 2, 30, 1, 10]]
    assert inputs['room'].tolist() == [[5, 5, 5], [6, 5, 5], [7, 6, 5]]
    assert inputs['camera'].shape == (3, 32, 40, 6)
    assert inputs['camera'][1:, 0, 0].tolist() == [[2, 20, 1, 10, 1, 10], [3, 30, 2, 20, 1, 10]]


def test_a_text_depends_on_its_words_and_their_order_alone():
    texts = np.array(['Red on blue.', 'red  on BLUE', 'blue on red'])
    first, same, other = et.Horizons(text_size=16).inputs(texts).tolist()
    assert first == same != other
    assert first == [
        1,
        1,
        1,
        1,
        0,
        1,
        0,
        1,
        0,
        0,
        1,
        2,
        0,
        1,
        0,
        0,
    ]  # Saved networks depend on these numbers.


def test_large_pictures_are_averaged_in_blocks():
    pictures = np.random.default_rng(0).integers(0, 256, (2, 100, 131, 3), np.uint8)
    expected = pictures[:, :99, :129].reshape(2, 33, 3, 43, 3, 3).mean((2, 4))
    np.testing.assert_array_equal(shrink(pictures, 50), np.rint(expected))
    assert shrink(pictures, 32).shape == (2, 33, 43, 3)


def test_pictures_that_were_bytes_in_training_must_be_on_that_scale():
    horizons = et.Horizons(history=1, byte_pictures=['img'])
    assert horizons.inputs({'img': np.full((1, 32, 32), 200.0)})['img'].dtype == np.uint8
    with pytest.raises(et.UsageError, match="'img' holds numbers from 0.8 to 0.8"):
        horizons.inputs({'img': np.full((1, 32, 32), 0.8)})


def test_a_chunk_repeats_the_last_action():
    episode = et.Episode.from_arrays(np.zeros(3), [[1.0], [2], [3]], np.zeros(3))
    assert et.target_chunk(episode, length=3)[..., 0].tolist() == [[1, 2, 3], [2, 3, 3], [3, 3, 3]]
