"""Rebuilding a network from its saved state alone."""

import json
from typing import Any

from episodic_trainer.core.errors import UsageError
from episodic_trainer.core.signatures import NetworkSignature
from episodic_trainer.networks.heads.activations import HeadActivation
from episodic_trainer.networks.lazy_keras import keras
from episodic_trainer.networks.models.graph import from_json, graph_from_json
from episodic_trainer.networks.network import KerasNetwork


class NeedsModelFn(UsageError):
    """The saved architecture holds layers of the user's own."""


def network_from_state(state: dict[str, Any], **options: Any) -> KerasNetwork:
    """Returns the saved network. `options` are arguments of `KerasNetwork` that replace the saved ones.

    Users' own losses and optimizers are not saved. Unless they are given again, the network predicts,
    but refuses to train or evaluate.
    """
    signature, recipe = NetworkSignature.from_state(state), state['recipe']
    heads = signature.output_structure
    if 'model_fn' not in options:
        if (graph := graph_from_json(recipe['architecture'])) is None:
            json.loads(recipe['architecture'] or 'null', object_hook=_check_head_is_defined)
            newer = ' It may also be from a newer Keras than this one.' if recipe['architecture'] else ''
            raise NeedsModelFn(
                'The saved model has layers of your own, and a checkpoint holds no code. Pass the model_fn '
                '(and normalize_inputs) that built it, or register its layers with '
                f'keras.saving.register_keras_serializable.{newer}'
            )
        options['model_fn'] = lambda _: graph
    averages = recipe.get('averages', ())
    stand_in = keras.optimizers.SGD(use_ema=bool(averages))  # It only holds the averaged weights.
    saved = {
        'optimizer': from_json(recipe['optimizer']) if recipe['optimizer'] else stand_in,
        'loss': heads.unflatten(from_json(text) if text else _placeholder for text in recipe['loss']),
        'loss_weights': heads.unflatten(recipe['loss_weights']),
        'metrics': heads.unflatten([*map(from_json, texts)] for texts in recipe['metrics']),
        'weight_decay': 0.0,  # It is in the optimizer's own config.
        'normalize_inputs': False,
        'dtype_policy': recipe.get('dtype_policy'),
    }
    network = KerasNetwork(signature, **(saved | options))
    lacking = {'loss': None in recipe['loss'], 'optimizer': recipe['optimizer'] is None}
    network.missing_code = [name for name, lacks in lacking.items() if lacks and name not in options]
    if 'optimizer' in network.missing_code:
        fresh = network.get_state()
        for ours, theirs in zip(fresh['recipe']['averages'], averages, strict=True):
            fresh['optimizer'][ours] = state['optimizer'][theirs]
        state = state | {'optimizer': fresh['optimizer']}
    network.set_state(state)
    return network


def _check_head_is_defined(config: dict[str, Any]) -> None:
    """Sees each dict of an architecture, and refuses the one that describes an unknown head."""
    if config.keys() == {'kind', 'options'}:
        try:
            HeadActivation.find_class(config['kind'])
        except UsageError as error:
            raise NeedsModelFn(*error.args) from None


def _placeholder(target: Any, output: Any) -> Any:
    return 0 * target
