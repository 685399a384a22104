"""Rebuilding a network from its saved state alone."""

import json
from typing import Any

from episodic_trainer.core.errors import UsageError
from episodic_trainer.core.signatures import NetworkSignature
from episodic_trainer.networks.heads.activations import HeadActivation
from episodic_trainer.networks.lazy_keras import keras
from episodic_trainer.networks.models.graph import from_json
from episodic_trainer.networks.network import KerasNetwork
from episodic_trainer.networks.recipe import rebuild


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
        if (graph := from_json(recipe['architecture'])) is None:
            json.loads(recipe['architecture'] or 'null', object_hook=_check_head_is_defined)
            newer = ' It may also be from a newer Keras than this one.' if recipe['architecture'] else ''
            raise NeedsModelFn(
                'The saved model has layers of your own, and a checkpoint holds no code. Pass the model_fn '
                '(and normalize_inputs) that built it, or register its layers with '
                f'keras.saving.register_keras_serializable.{newer}'
            )
        options['model_fn'] = lambda _: graph
    saved = {
        'optimizer': rebuild(recipe['optimizer']) if recipe['optimizer'] else _stand_in(recipe),
        'loss': heads.unflatten(rebuild(text) if text else _placeholder for text in recipe['loss']),
        'loss_weights': heads.unflatten(recipe['loss_weights']),
        'metrics': heads.unflatten([*map(rebuild, texts)] for texts in recipe['metrics']),
        'weight_decay': 0.0,  # It is in the optimizer's own config.
        'normalize_inputs': False,
        'dtype_policy': recipe.get('dtype_policy'),
    }
    network = KerasNetwork(signature, **(saved | options))
    lacking = {'loss': None in recipe['loss'], 'optimizer': recipe['optimizer'] is None}
    network.missing_code = [name for name, lacks in lacking.items() if lacks and name not in options]
    if 'optimizer' in network.missing_code:
        state = state | {'optimizer': _state_of_stand_in(network.get_state(), state)}
    network.set_state(state)
    return network


def _check_head_is_defined(config: dict[str, Any]) -> None:
    """Sees each dict of an architecture, and refuses the one that describes an unknown head."""
    if config.keys() == {'kind', 'options'}:
        try:
            HeadActivation.find_class(config['kind'])
        except UsageError as error:
            raise NeedsModelFn(*error.args) from None


def _stand_in(recipe: dict[str, Any]) -> Any:
    """Returns an optimizer that never steps, and only holds the averaged weights for predictors."""
    return keras.optimizers.SGD(use_ema=bool(recipe.get('averages')))


def _state_of_stand_in(fresh: dict[str, Any], saved: dict[str, Any]) -> list[Any]:
    values = fresh['optimizer']
    for ours, theirs in zip(fresh['recipe']['averages'], saved['recipe'].get('averages', ()), strict=True):
        values[ours] = saved['optimizer'][theirs]
    return values


def _placeholder(target: Any, output: Any) -> Any:
    return 0 * target
