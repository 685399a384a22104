"""An encoder that starts from a ResNet's published weights, rebuilt from Keras's own layers."""

import dataclasses
import importlib
import itertools
import json
import os
import pathlib
import re
from typing import Any

import numpy as np

from episodic_trainer.config.registry import configurable
from episodic_trainer.core.errors import DataError, UsageError, check_count, wrong_value
from episodic_trainer.networks.lazy_keras import Tensor, keras
from episodic_trainer.support.imports import import_extra
from episodic_trainer.support.text import read_text

# Tensors do not show strides, activations or blurring, so the config must rule out any unusual ones.
_PLAIN_IN_TIMM = re.compile(r'resnet\d+|wide_resnet\d+_2')
_PLAIN_IN_TRANSFORMERS = {
    'hidden_act': 'relu',
    'downsample_in_first_stage': False,
    'downsample_in_bottleneck': False,
}
_TO_TIMM_NAMES: tuple[tuple[str, Any], ...] = (
    (r'^resnet\.', ''),
    (r'^embedder\.embedder\.convolution', 'conv1'),
    (r'^embedder\.embedder\.normalization', 'bn1'),
    (r'^encoder\.stages\.(\d)\.layers', lambda match: f'layer{int(match[1]) + 1}'),
    (r'\.layer\.(\d)\.convolution', lambda match: f'.conv{int(match[1]) + 1}'),
    (r'\.layer\.(\d)\.normalization', lambda match: f'.bn{int(match[1]) + 1}'),
    (r'\.shortcut\.convolution', '.downsample.0'),
    (r'\.shortcut\.normalization', '.downsample.1'),
)
_NOT_IN_ENCODER = re.compile(r'^(fc|classifier)\.|\.num_batches_tracked$')
_BATCH_NORM_EPSILON = 1e-5


@dataclasses.dataclass(frozen=True)
class _Convolution:
    """With its batch normalisation folded in, and its kernel in Keras's order."""

    kernel: np.ndarray
    bias: np.ndarray
    stride: int

    def __call__(self, planes: Tensor, activation: str | None = None) -> Tensor:
        size, padding = len(self.kernel), 'same' if self.stride == 1 else 'valid'
        if self.stride > 1 and size > 1:  # With a stride, 'same' pads one side more than PyTorch does.
            planes = keras.layers.ZeroPadding2D(size // 2)(planes)
        layer = keras.layers.Conv2D(
            len(self.bias), size, self.stride, padding, activation=activation, kernel_initializer='zeros'
        )
        planes = layer(planes)
        layer.set_weights([self.kernel, self.bias])
        return planes


@dataclasses.dataclass(frozen=True)
class _Block:
    branch: list[_Convolution]
    shortcut: _Convolution | None

    def __call__(self, planes: Tensor) -> Tensor:
        change = planes
        for convolution in self.branch[:-1]:
            change = convolution(change, 'relu')
        terms = [self.branch[-1](change), self.shortcut(planes) if self.shortcut else planes]
        return keras.layers.ReLU()(keras.layers.Add()(terms))


@configurable
def pretrained_resnet(
    pictures: Tensor,
    name: str | os.PathLike[str] = 'timm/resnet18.a1_in1k',
    *,
    n_stages: int = 2,
    trainable: bool = False,
    revision: str | None = None,
) -> Tensor:
    """Returns the feature map `[B, h, w, channels]` of a pretrained ResNet.

    Args:
        pictures: `[B, H, W, C]`, from 0 to 1. A multiple of 3 channels is read as RGB frames, one after
            another, and any other number as grey frames. The ResNet sees their mean. Their differences go
            through one more convolution, which starts at zero and is always trained.
        name: A plain ResNet of timm or transformers on Hugging Face, or a folder with its files.
        n_stages: How many of the ResNet's stages to keep. A cell of the feature map spans 4 pixels after the
            first stage, and each further stage doubles that.
        trainable: Whether to train the pretrained weights. If so, use a learning rate far below 1e-3: batch
            normalisation is folded into them, and Adam at that rate undoes the pretraining within ten steps.
        revision: A branch, tag or commit on Hugging Face.
    """
    if len(shape := tuple(pictures.shape)) != 4 or not shape[-1] or 'float' not in pictures.dtype:
        raise UsageError(
            f'pretrained_resnet needs floats from 0 to 1 of shape (B, H, W, C), but it got {pictures.dtype} '
            f'of shape {shape}.'
        )
    if not isinstance(name, str | os.PathLike):
        raise wrong_value('name', "a folder, or a model such as 'timm/resnet18.a1_in1k'", name)
    if not isinstance(trainable, bool):
        raise wrong_value('trainable', 'True or False', trainable)
    n_stages, name = check_count('n_stages', n_stages), os.fspath(name)
    mean, std = _input_statistics(name, revision)
    stem, stages = _Weights(name, revision).take_all()
    if n_stages > len(stages):
        raise wrong_value('n_stages', f'at most {len(stages)} for {name!r}', n_stages)

    inputs = keras.Input(shape[1:])
    frame_size = 1 if shape[-1] % 3 else 3
    planes, motion = _on_mean_frame(stem, inputs, frame_size, mean, std), None
    if shape[-1] > frame_size:  # The mean alone would hide which way things move.
        motion = keras.layers.Conv2D(len(stem.bias), 7, 2, use_bias=False, kernel_initializer='zeros')
        changes = inputs[..., frame_size:] - inputs[..., :-frame_size]
        planes = keras.layers.Add()([planes, motion(keras.layers.ZeroPadding2D(3)(changes))])
    planes = keras.layers.ZeroPadding2D(1)(keras.layers.ReLU()(planes))  # So zeros change no maximum.
    planes = keras.layers.MaxPooling2D(3, 2)(planes)
    for block in itertools.chain(*stages[:n_stages]):
        planes = block(planes)
    encoder = keras.Model(inputs, planes, name='pretrained')
    for layer in encoder.layers:
        layer.trainable = trainable or layer is motion
    # Inside a model of its own, every camera's encoder can have that name, which `freeze` matches.
    outer = keras.Input(shape[1:])
    return keras.Model(outer, encoder(outer))(pictures)


def _on_mean_frame(
    stem: _Convolution, frames: Tensor, frame_size: int, mean: np.ndarray, std: np.ndarray
) -> Tensor:
    """Returns what the stem gives for the mean of the frames, standardised and in colour."""
    colours = np.arange(frames.shape[-1]) % 3
    if frame_size == 1:
        frames, colours = keras.layers.Concatenate()([frames] * 3), np.repeat(range(3), len(colours))
    frames = keras.layers.Rescaling((1 / std)[colours].tolist(), (-mean / std)[colours].tolist())(frames)
    return dataclasses.replace(stem, kernel=stem.kernel[:, :, colours] * (3 / len(colours)))(frames)


class _Weights:
    """A model's tensors, each of which must find its place in a plain ResNet."""

    def __init__(self, name: str, revision: str | None) -> None:
        safetensors = import_extra('safetensors.numpy', 'pretrained', 'Reading pretrained weights')
        path = _fetch(name, revision, 'model.safetensors')
        try:
            tensors = safetensors.load_file(path)
        except Exception as error:  # Its own kind, or NumPy's for a dtype that NumPy lacks.
            raise DataError(f'{path} cannot be read ({error}). Download it again.') from error
        self._name, self._left = name, {}
        for key, tensor in tensors.items():
            for pattern, replacement in _TO_TIMM_NAMES:
                key = re.sub(pattern, replacement, key)
            if not _NOT_IN_ENCODER.search(key):
                self._left[key] = tensor

    def take_all(self) -> tuple[_Convolution, list[list[_Block]]]:
        """Returns the stem, and the blocks of each stage."""
        stem = self._convolution('conv1', 'bn1', 3, size=7, stride=2)
        stages: list[list[_Block]] = []
        width = len(stem.bias)
        while f'layer{len(stages) + 1}.0.conv1.weight' in self._left:
            stage, blocks = f'layer{len(stages) + 1}', list[_Block]()
            while f'{stage}.{len(blocks)}.conv1.weight' in self._left:
                blocks.append(self._block(f'{stage}.{len(blocks)}', width, 2 if stages and not blocks else 1))
                width = len(blocks[-1].branch[-1].bias)
            stages.append(blocks)
        if self._left:
            raise _not_plain(self._name, f'there is no place for its tensor {min(self._left)!r}')
        return stem, stages

    def _block(self, path: str, n_inputs: int, stride: int) -> _Block:
        is_bottleneck = f'{path}.conv3.weight' in self._left
        layers = [(1, 1), (3, stride), (1, 1)] if is_bottleneck else [(3, stride), (3, 1)]
        branch, width = [], n_inputs
        for number, (size, step) in enumerate(layers, 1):
            branch.append(self._convolution(f'{path}.conv{number}', f'{path}.bn{number}', width, size, step))
            width = len(branch[-1].bias)
        if stride == 1 and width == n_inputs:
            return _Block(branch, None)
        names = f'{path}.downsample.0', f'{path}.downsample.1'
        return _Block(branch, self._convolution(*names, n_inputs, 1, stride, n_outputs=width))

    def _convolution(
        self, path: str, norm: str, n_inputs: int, size: int, stride: int, n_outputs: int | None = None
    ) -> _Convolution:
        kernel = self._take(f'{path}.weight', (n_outputs, n_inputs, size, size))
        parts = ('weight', 'bias', 'running_mean', 'running_var')
        gain, bias, mean, variance = (self._take(f'{norm}.{part}', kernel.shape[:1]) for part in parts)
        with np.errstate(all='ignore'):
            gain = gain / np.sqrt(variance + _BATCH_NORM_EPSILON)
            kernel, bias = kernel.transpose(2, 3, 1, 0) * gain, bias - mean * gain
        if not (np.isfinite(kernel).all() and np.isfinite(bias).all()):
            raise DataError(f'{self._name!r} is damaged: {path} and {norm} give NaN or infinity.')
        return _Convolution(kernel, bias, stride)

    def _take(self, key: str, shape: tuple[int | None, ...]) -> np.ndarray:
        if key not in self._left:
            raise _not_plain(self._name, f'it has no tensor {key!r}')
        tensor = self._left.pop(key)
        shape = (shape[0] or max((1, *tensor.shape[:1])), *shape[1:])
        if tensor.shape != shape:
            raise _not_plain(self._name, f'its tensor {key!r} has shape {tensor.shape} in place of {shape}')
        if tensor.dtype.kind in 'biu':
            raise _not_plain(self._name, f'its tensor {key!r} is quantised to {tensor.dtype}')
        return tensor.astype(np.float32, copy=False)


def _input_statistics(name: str, revision: str | None) -> tuple[np.ndarray, np.ndarray]:
    """Returns each colour's mean and std, provided that the config is a plain ResNet's."""
    config = _read_json(name, revision, 'config.json')
    if config.get('model_type') == 'resnet':
        unusual = [key for key, plain in _PLAIN_IN_TRANSFORMERS.items() if config.get(key, plain) != plain]
        file, keys = 'preprocessor_config.json', ('image_mean', 'image_std')
        values = _read_json(name, revision, file)
        if not values.get('do_normalize', True):
            values = dict(zip(keys, ([0] * 3, [1] * 3), strict=True))
    elif _PLAIN_IN_TIMM.fullmatch(str(config.get('architecture'))):
        unusual = ['model_args'] if config.get('model_args') else []
        file, keys, values = 'config.json', ('mean', 'std'), config.get('pretrained_cfg', config)
    else:
        kind = config.get('architecture', config.get('model_type'))
        raise _not_plain(name, f'the architecture in its config.json is {kind!r:.80}')
    if unusual:
        raise _not_plain(name, f'its config.json sets {unusual[0]} to {config[unusual[0]]!r:.80}')
    try:
        mean, std = both = np.array([values[key] for key in keys], float).reshape(2, 3)
        if np.isfinite(both).all() and (std > 0).all():
            return mean, std
    except (KeyError, TypeError, ValueError):
        pass
    raise DataError(
        f'The {file} of {name!r} needs three numbers as {keys[0]}, and three above 0 as {keys[1]}.'
    )


def _not_plain(name: str, reason: str) -> UsageError:
    return UsageError(
        f"{name!r} is not a plain ResNet: {reason}. Use one such as 'timm/resnet18.a1_in1k', "
        "'timm/resnet50.a1_in1k' or 'microsoft/resnet-50'."
    )


def _read_json(name: str, revision: str | None, file: str) -> dict[str, Any]:
    text = read_text(path := _fetch(name, revision, file))
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise DataError(f'{path} is not JSON ({error}).') from error
    if not isinstance(content, dict):
        raise DataError(f'{path} must hold a JSON object.')
    return content


def _fetch(name: str, revision: str | None, file: str) -> pathlib.Path:
    """Returns one of a model's files: in its folder, or else in the hub's cache, once it is downloaded."""
    missing = f'{name!r} has no {file}. A model needs JSON configs and safetensors; pickles are never read.'
    if os.path.isdir(folder := os.path.expanduser(name)):
        if revision is not None:
            raise UsageError(
                f'{name!r} is a folder, which has no revisions. Leave out revision={revision!r}.'
            )
        if not (path := pathlib.Path(folder, file)).is_file():
            raise DataError(missing)
        return path
    os.environ.setdefault('HF_HUB_DISABLE_TELEMETRY', '1')
    hub = import_extra('huggingface_hub', 'pretrained', 'Downloading pretrained weights')
    errors = importlib.import_module('huggingface_hub.errors')
    try:
        return pathlib.Path(hub.hf_hub_download(name, file, revision=revision))
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise UsageError(
            f'{name!r} is neither a folder nor a model that you may read on Hugging Face. Give '
            "a name such as 'timm/resnet18.a1_in1k'. For a private or gated model, set HF_TOKEN."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise UsageError(f'{name!r} has no branch, tag or commit {revision!r} on Hugging Face.') from error
    except errors.RemoteEntryNotFoundError as error:
        raise DataError(missing) from error
    except Exception as error:  # The HTTP client's own kinds come through too.
        cause = ' '.join(str(error.__cause__ or error).split())
        raise UsageError(
            f'The {file} of {name!r} cannot be downloaded from Hugging Face ({cause:.300}). Check the name '
            "and the connection, or copy the model's files into a folder and give that as name."
        ) from error
