import functools

import keras
import numpy as np

import episodic_trainer as et
from episodic_trainer.networks.models.picture_layers import Contrast, RandomShift, SpatialSoftmax


def test_a_spatial_softmax_gives_each_channels_row_and_column():
    planes = np.zeros((1, 7, 4, 2), np.float32)
    planes[0, 1, 3, 0] = planes[0, 6, 1, 1] = 4
    np.testing.assert_allclose(SpatialSoftmax()(planes)[0], [-2, 3, 3, -1, np.tanh(2), np.tanh(2)], atol=1e-5)


def test_contrast_takes_out_each_pictures_own_colour():
    pictures = np.random.default_rng(0).integers(
        0, [[[[60, 120, 250]]], [[[250, 9, 30]]]], (2, 5, 4, 3), np.uint8
    )
    centred = pictures - pictures.mean((1, 2), keepdims=True)
    planes, colours = Contrast(255)(pictures)
    np.testing.assert_allclose(colours, pictures.mean((1, 2)) / 255, rtol=1e-5)
    scale = np.sqrt((centred**2).mean((1, 2, 3), keepdims=True) + 12.75**2)
    np.testing.assert_allclose(planes, centred / scale, atol=1e-5)


def test_pictures_are_shifted_only_in_training_and_repeat_their_edge():
    picture, layer = np.arange(30, dtype=np.uint8).reshape(5, 6), RandomShift(1)
    padded = np.pad(picture, 1, 'edge')
    shifts = {padded[row : row + 5, column : column + 6].tobytes() for row in range(3) for column in range(3)}
    assert {
        np.asarray(layer(picture[None, ..., None], training=True)).tobytes() for _ in range(120)
    } == shifts
    np.testing.assert_array_equal(layer(picture[None, ..., None])[0, ..., 0], picture)


def test_a_detached_head_changes_nothing_that_the_others_use():
    vector, rng = et.TensorSignature((2,)), np.random.default_rng(0)
    signature = et.NetworkSignature(vector, {'policy': vector, 'value': vector})
    model_fn = functools.partial(et.mlp, hidden_sizes=(8,), detached=['value'])
    network = et.KerasNetwork(
        signature, model_fn=model_fn, optimizer=keras.optimizers.SGD(0.1), jit_compile=False, seed=0
    )
    inputs = rng.normal(size=(16, 2))
    before = network.predict(inputs)
    network.train(lambda: [(inputs, {'policy': before['policy'], 'value': np.ones((16, 2))})], 1)
    after = network.predict(inputs)
    np.testing.assert_allclose(after['policy'], before['policy'], atol=1e-6)
    assert np.square(after['value'] - 1).mean() < 0.9 * np.square(before['value'] - 1).mean()
