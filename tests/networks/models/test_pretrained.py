import json
import shutil
import sys

import huggingface_hub.constants
import keras
import numpy as np
import pytest
import safetensors.numpy

import episodic_trainer as et
from episodic_trainer.networks.models.pretrained import pretrained_resnet

MEAN, STD = [0.6, 0.4, 0.2], [0.2, 0.3, 0.5]
CONFIG = {'architecture': 'resnet18', 'pretrained_cfg': {'mean': MEAN, 'std': STD}}
NORM = ('weight', 'bias', 'running_mean', 'running_var')


def random_resnet(sizes=(3, 3), depths=(2, 1)):
    """Returns the same tensors under timm's names and under those of transformers."""
    rng, timm, transformers = np.random.default_rng(0), {}, {}

    def add(conv, norm, unit, n_outputs, n_inputs, size):
        kernel = rng.normal(size=(n_outputs, n_inputs, size, size)) / size / n_inputs**0.5
        timm[f'{conv}.weight'] = transformers[f'resnet.{unit}.convolution.weight'] = np.float32(kernel)
        for part, low in zip(NORM, (0.5, -0.3, -0.5, 0.5), strict=True):
            values = np.float32(rng.uniform(low, low + 1, n_outputs))
            timm[f'{norm}.{part}'] = transformers[f'resnet.{unit}.normalization.{part}'] = values
        timm[f'{norm}.num_batches_tracked'] = np.array(7)

    add('conv1', 'bn1', 'embedder.embedder', width := 4, 3, 7)
    for stage, depth in enumerate(depths):
        for block in range(depth):
            ours, theirs = f'layer{stage + 1}.{block}', f'encoder.stages.{stage}.layers.{block}'
            widths = [width, *[5] * (len(sizes) - 1), (stage + 1) * 2 * len(sizes)]
            for i, size in enumerate(sizes):
                names = f'{ours}.conv{i + 1}', f'{ours}.bn{i + 1}', f'{theirs}.layer.{i}'
                add(*names, widths[i + 1], widths[i], size)
            if widths[-1] != width:
                add(
                    f'{ours}.downsample.0', f'{ours}.downsample.1', f'{theirs}.shortcut', widths[-1], width, 1
                )
            width = widths[-1]
    timm['fc.weight'] = transformers['classifier.1.weight'] = np.ones((2, width), np.float32)
    return timm, transformers


def write(folder, tensors, config=CONFIG):
    folder.mkdir(exist_ok=True)
    safetensors.numpy.save_file(tensors, folder / 'model.safetensors')
    (folder / 'config.json').write_text(json.dumps(config))
    return folder


def forward(tensors, pictures, n_stages):
    """What PyTorch computes, with nothing folded."""

    def windows(x, size, stride, fill):
        x = np.pad(x, [(0, 0), *[(size // 2, size // 2)] * 2, (0, 0)], constant_values=fill)
        return np.lib.stride_tricks.sliding_window_view(x, (size, size), (1, 2))[:, ::stride, ::stride]

    def unit(x, conv, norm, stride):
        kernel = tensors[f'{conv}.weight']
        gain, bias, mean, variance = (tensors[f'{norm}.{part}'] for part in NORM)
        x = np.einsum('bhwcij,ocij->bhwo', windows(x, kernel.shape[-1], stride, 0), kernel)
        return (x - mean) / np.sqrt(variance + 1e-5) * gain + bias

    x = windows(unit((pictures - MEAN) / STD, 'conv1', 'bn1', 2).clip(0), 3, 2, -np.inf).max((-2, -1))
    for block in sorted({key[:8] for key in tensors if key.startswith('layer') and int(key[5]) <= n_stages}):
        stride, y = 2 if block.endswith('.0') and block != 'layer1.0' else 1, x
        for i, step in enumerate([1, stride, 1] if f'{block}.conv3.weight' in tensors else [stride, 1], 1):
            y = unit(y.clip(0), f'{block}.conv{i}', f'{block}.bn{i}', step)
        if f'{block}.downsample.0.weight' in tensors:
            x = unit(x, f'{block}.downsample.0', f'{block}.downsample.1', stride)
        x = (x + y).clip(0)
    return x


def encode(pictures, *args, **options):
    inputs = keras.Input(pictures.shape[1:])
    return np.array(keras.Model(inputs, pretrained_resnet(inputs, *args, **options))(np.float32(pictures)))


def random_pictures(n_channels=3):
    return np.random.default_rng(1).random((2, 32, 21, n_channels))  # Even and odd sizes are padded unalike.


@pytest.mark.parametrize(('sizes', 'n_stages'), [((3, 3), 1), ((3, 3), 2), ((1, 3, 1), 2)])
def test_it_computes_what_pytorch_does(tmp_path, sizes, n_stages):
    tensors, _ = random_resnet(sizes)
    features = encode(random_pictures(), write(tmp_path, tensors), n_stages=n_stages)
    assert features.std((0, 1, 2)).max() > 0.1
    np.testing.assert_allclose(features, forward(tensors, random_pictures(), n_stages), atol=1e-4)


def test_it_reads_the_files_of_transformers(tmp_path):
    tensors, renamed = random_resnet((1, 3, 1))
    write(tmp_path, renamed, {'model_type': 'resnet', 'hidden_act': 'relu'})
    (tmp_path / 'preprocessor_config.json').write_text(json.dumps({'image_mean': MEAN, 'image_std': STD}))
    expected = forward(tensors, random_pictures(), 2)
    np.testing.assert_allclose(encode(random_pictures(), tmp_path), expected, atol=1e-4)


@pytest.mark.parametrize(('n_frames', 'n_colours'), [(1, 1), (4, 1), (2, 3)])
def test_frames_give_what_their_mean_gives_in_colour(tmp_path, n_frames, n_colours):
    tensors, pictures = random_resnet(depths=[1])[0], random_pictures(n_frames * n_colours)
    mean = pictures.reshape(2, 32, 21, n_frames, n_colours).mean(3) * np.ones(3)
    features = encode(pictures, write(tmp_path, tensors), n_stages=1)
    np.testing.assert_allclose(features, forward(tensors, mean, 1), atol=1e-4)


@pytest.mark.filterwarnings('error:LiteRT')
def test_a_network_with_two_cameras_needs_the_files_only_to_be_built(tmp_path, monkeypatch):
    folder = write(tmp_path / 'resnet', random_resnet(depths=[1])[0])
    rng = np.random.default_rng(0)
    inputs = {'top': rng.random((4, 12, 12, 3), np.float32), 'wrist': rng.random((4, 12, 12, 2), np.float32)}
    leaves = {key: et.TensorSignature(each.shape[1:]) for key, each in inputs.items()}

    def model_fn(signature):
        cameras = {key: keras.Input(leaf.shape, name=key) for key, leaf in signature.input.items()}
        top = pretrained_resnet(cameras['top'], folder, n_stages=1, trainable=True)
        wrist = pretrained_resnet(cameras['wrist'], folder, n_stages=1)
        return keras.Model(cameras, keras.layers.Dense(2)(keras.layers.Flatten()(top + wrist)))

    network = et.KerasNetwork(
        et.NetworkSignature(leaves, et.TensorSignature((2,))), model_fn=model_fn, seed=0
    )
    shutil.rmtree(folder)
    monkeypatch.setitem(sys.modules, 'safetensors.numpy', None)
    before = network.params
    network.train(lambda: [(inputs, np.ones((4, 2), np.float32))], 1)
    assert sorted(map(np.array_equal, before, network.params)) == [False] * 9 + [True] * 6
    backwards = inputs | {'wrist': inputs['wrist'][..., ::-1]}
    assert np.abs(network.predict(inputs) - network.predict(backwards)).max() > 1e-4
    network.save(tmp_path / 'network')
    loaded = et.load_network(tmp_path / 'network')
    assert len(loaded.model.trainable_weights) == 9
    np.testing.assert_allclose(loaded.predictor().predict(inputs), network.predict(inputs), atol=1e-4)
    assert loaded._freezer._template is not None
    assert len(et.warm_start(loaded, network, freeze='pretrained').frozen) == 7
    assert len(loaded.model.trainable_weights) == 2


@pytest.mark.parametrize(
    ('tensors', 'config', 'message'),
    [
        ({}, {'architecture': 'resnetblur18'}, "architecture in its config.json is 'resnetblur18'"),
        ({}, {'architecture': 'vit_base_patch16_224'}, 'not a plain ResNet'),
        ({}, {'model_args': {'act_layer': 'silu'}}, 'sets model_args'),
        ({}, {'model_type': 'resnet', 'downsample_in_bottleneck': True}, 'sets downsample_in_bottleneck'),
        ({}, {'pretrained_cfg': {'mean': MEAN}}, 'three above 0 as std'),
        ({'conv1.weight': None, 'conv1.0.weight': np.ones((4, 3, 3, 3))}, {}, "no tensor 'conv1.weight'"),
        ({'layer2.0.se.fc1.weight': np.ones((2, 8, 1, 1))}, {}, "no place for its tensor 'layer2.0.se.fc1"),
        ({'layer1.0.conv2.weight': np.ones((4, 1, 3, 3))}, {}, r'\(4, 1, 3, 3\) in place of \(4, 5, 3, 3\)'),
        ({'conv1.weight': np.ones((4, 3, 7, 7), np.int8)}, {}, 'quantised to int8'),
        ({'bn1.running_var': -np.ones(4)}, {}, 'damaged: conv1 and bn1'),
    ],
)
def test_other_models_are_refused(tmp_path, tensors, config, message):
    tensors = {key: each for key, each in (random_resnet()[0] | tensors).items() if each is not None}
    (tmp_path / 'preprocessor_config.json').write_text('{}')
    with pytest.raises(et.UsageError, match=message):
        encode(random_pictures(), write(tmp_path, tensors, CONFIG | config), n_stages=1)


def test_mistakes_are_explained(tmp_path, monkeypatch):
    def check(message, name=tmp_path, dtype='float32', **options):
        with pytest.raises(et.UsageError, match=message):
            pretrained_resnet(keras.Input((8, 8, 3), dtype=dtype), name, **options)

    monkeypatch.setattr(huggingface_hub.constants, 'HF_HUB_OFFLINE', True)
    write(tmp_path, random_resnet()[0])
    check('floats from 0 to 1', dtype='uint8')
    check('n_stages must be at most 2', n_stages=3)
    check('has no revisions', revision='main')
    check('neither a folder nor a model', tmp_path / 'absent')
    check('cannot be downloaded .* give that as name', 'nobody/nothing')
    (tmp_path / 'model.safetensors').write_bytes(b'cut off')
    check('cannot be read')
    (tmp_path / 'model.safetensors').rename(tmp_path / 'pytorch_model.bin')
    check('has no model.safetensors')
    monkeypatch.setitem(sys.modules, 'huggingface_hub', None)
    check(r'pip install .*\[pretrained\]', 'nobody/nothing')
