"""What layers keep outside their weights, such as a vocabulary, or a constant that is made from weights."""

import contextlib
import inspect
import pathlib
import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np

from episodic_trainer.networks.keras_private import all_layers
from episodic_trainer.networks.lazy_keras import keras
from episodic_trainer.networks.precision import in_float32, overriding

_ADAPTED = ('mean', 'bin_boundaries', 'lookup_table')  # What `adapt` replaces in Keras's own layers.
_CONFIGURED = ('input_mean', 'input_variance', 'bin_boundaries')  # The data in their configs.


class LayerState:
    """The rest of a model's state: what its layers give Keras to save, and users' layers' own arrays.

    A traced function holds all of that as constants, so it must be traced again when `has_changed`.
    """

    def __init__(self, model: Any) -> None:
        self._layers = [each for each in all_layers(model) if _is_adaptable(each) or _is_users(each)]
        self._savers = [each for each in self._layers if _is_adaptable(each) or _has_hooks(each)]
        self._refresh_normalizations()
        self._watched = [
            (layer, name)
            for layer in self._layers
            for name in (*_ADAPTED, *_arrays(layer), *_options(layer))
            if name in vars(layer)
        ]
        self._seen = [getattr(*each) for each in self._watched]
        self._was_set = False

    def has_changed(self) -> bool:
        """Says whether the state was set, or a layer was adapted or given an option, since the last call."""
        if any(map(_has_stale_statistics, self._savers)):
            self._refresh_normalizations()
        before, was_set = self._seen, self._was_set
        self._seen, self._was_set = [getattr(*each) for each in self._watched], False
        return was_set or any(old is not new for old, new in zip(before, self._seen, strict=True))

    @contextlib.contextmanager
    def following_weights(self) -> Iterator[None]:
        """Has each layer whose weights are changed meanwhile derive anew what it makes from them."""
        before = [layer.get_weights() for layer in self._savers]
        yield
        for layer, weights in zip(self._savers, before, strict=True):
            if not all(map(np.array_equal, weights, layer.get_weights())):
                _load_variables(layer, _variables(layer))
                self._refresh_normalizations()
                self._was_set = True

    def get_state(self) -> list[dict[str, Any]]:
        states: list[dict[str, Any]] = []
        for layer in self._layers:
            states.append({'class': type(layer).__name__, 'arrays': _arrays(layer)})
            if layer in self._savers:
                states[-1] |= {'variables': _variables(layer), 'assets': _assets(layer)}
        return states

    def set_state(self, states: list[dict[str, Any]]) -> None:
        """Takes the state of a model that has the same such layers, and passes over that of any other."""
        if [type(layer).__name__ for layer in self._layers] != [state['class'] for state in states]:
            return
        for layer, state in zip(self._layers, states, strict=True):
            if 'variables' in state:
                _load_variables(layer, state['variables'])
                _load_assets(layer, state['assets'])
            for name, array in state['arrays'].items():
                _set_array(layer, name, array)
            self._was_set = True
        self._refresh_normalizations()

    def _refresh_normalizations(self) -> None:
        """Keras caches the statistics in the dtype that the layer computes in, and 16 bits lose them."""
        for layer in self._layers:
            if isinstance(layer, keras.layers.Normalization) and layer.built:
                with in_float32(layer):
                    if layer.input_mean is None:
                        layer.finalize_state()
                    else:
                        layer.build_from_config(layer.get_build_config())


def holds_data(layer: Any) -> bool:
    """Says whether a layer that is no model has any state for a `LayerState`."""
    is_own = _is_users(layer) and isinstance(layer, keras.Layer) and not isinstance(layer, keras.Model)
    return _is_adaptable(layer) or (is_own and (_has_hooks(layer) or bool(_arrays(layer))))


def _is_adaptable(layer: Any) -> bool:
    layers = keras.layers
    return isinstance(layer, layers.Normalization | layers.Discretization | layers.IntegerLookup)


def _has_stale_statistics(layer: Any) -> bool:
    """Keras's `set_weights` does not reach the statistics that a `Normalization` computes with."""
    if not isinstance(layer, keras.layers.Normalization) or not layer.built or layer.input_mean is not None:
        return False
    pairs = (layer.mean, layer.adapt_mean), (layer.variance, layer.adapt_variance)
    return any(
        keras.ops.convert_to_numpy(used).tobytes() != weight.numpy().tobytes() for used, weight in pairs
    )


def _options(layer: Any) -> list[str]:
    """Returns the numbers that a user's layer keeps from its constructor, such as a temperature."""
    names = inspect.signature(type(layer).__init__).parameters if _is_users(layer) else ()
    return [name for name in names if isinstance(vars(layer).get(name), int | float)]


def _is_users(thing: Any) -> bool:
    return thing.__module__.partition('.')[0] not in ('keras', 'episodic_trainer')


def _has_hooks(layer: Any) -> bool:
    hooks = ('load_own_variables', 'load_assets', 'finalize_state')
    return any(_is_users(getattr(layer, name)) for name in hooks if hasattr(layer, name))


def _arrays(layer: Any) -> dict[str, np.ndarray]:
    """Returns copies of the attributes that hold numbers, and that are not weights."""
    arrays = {}
    for name, value in vars(layer).items():
        is_array = isinstance(value, np.ndarray | np.generic) or keras.ops.is_tensor(value)
        if name in _CONFIGURED or (_is_users(layer) and is_array and not isinstance(value, keras.Variable)):
            with contextlib.suppress(TypeError, NotImplementedError):  # Left behind by a traced call.
                arrays[name] = np.array(value)
    return {name: array for name, array in arrays.items() if array.dtype.kind in 'biuf'}


def _set_array(layer: Any, name: str, array: np.ndarray) -> None:
    current = vars(layer).get(name)
    if name in _CONFIGURED:
        setattr(layer, name, array.tolist())
    elif hasattr(current, 'assign'):
        current.assign(array)
    elif not hasattr(type(layer), name):
        setattr(layer, name, keras.ops.array(array) if keras.ops.is_tensor(current) else np.array(array))


def _variables(layer: Any) -> dict[str, Any]:
    store: dict[str, Any] = {}
    layer.save_own_variables(store)
    return {key: value if isinstance(value, str | bytes) else np.array(value) for key, value in store.items()}


def _load_variables(layer: Any, store: dict[str, Any]) -> None:
    layer.load_own_variables(store)
    if hasattr(layer, 'finalize_state') and _is_users(layer.finalize_state):
        layer.finalize_state()


def _assets(layer: Any) -> dict[str, np.ndarray]:
    if not hasattr(layer, 'save_assets'):
        return {}
    with tempfile.TemporaryDirectory() as folder, _vocabulary_as_asset(layer):
        layer.save_assets(folder)
        files = sorted(filter(pathlib.Path.is_file, pathlib.Path(folder).iterdir()))
        return {file.name: np.fromfile(file, np.uint8) for file in files}


def _load_assets(layer: Any, assets: dict[str, np.ndarray]) -> None:
    if assets:
        with tempfile.TemporaryDirectory() as folder, _vocabulary_as_asset(layer):
            for name, content in assets.items():
                content.tofile(pathlib.Path(folder, pathlib.Path(name).name))
            layer.load_assets(folder)
        if isinstance(layer, keras.layers.IntegerLookup) and layer.input_vocabulary is not None:
            layer.input_vocabulary = layer.get_vocabulary(include_special_tokens=False)


def _vocabulary_as_asset(layer: Any) -> contextlib.AbstractContextManager[None]:
    """Keras leaves a vocabulary that was given, and not adapted, to the config."""
    return overriding(layer, 'input_vocabulary', None)
