"""Rebuilding a network from its saved state alone."""

import json
from typing import Any

import numpy as np

from episodic_trainer.core.errors import UsageError
from episodic_trainer.core.signatures import NetworkSignature
from episodic_trainer.networks.heads.activations import HeadActivation
from episodic_trainer.networks.lazy_keras import keras
from episodic_trainer.networks.models.graph import from_json, graph_from_json
from episodic_trainer.networks.network import KerasNetwork
from episodic_trainer.networks.trainable import Trainable


class NeedsModelFn(UsageError):
    """The saved architecture holds layers of the user's own."""


def network_from_state(state: dict[str, Any], **options: Any) -> KerasNetwork:
    """Returns the saved network. `options` are arguments of `KerasNetwork` that replace the saved ones.

    Users' own losses and optimizers are not saved. Unless they are given again, the network predicts,
    but refuses to train or evaluate.
    """
    signature, recipe = NetworkSignature.from_state(state), state['recipe']
    heads = signature.output_structure
    is_as_saved = 'model_fn' not in options and not options.get('normalize_inputs')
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
        'dtype_policy': None if options.get('precision') else recipe.get('dtype_policy'),
        'precision': None,
        'devices': None,  # The run's config may name more than there are here.
    }
    losses, missing_code = _saved_losses(recipe, options)
    network = KerasNetwork(signature, **(saved | losses | options))
    network._follow_trainable(Trainable.saved(state))
    if recipe.get('own_code') == 'model_fn' and not network._objective.own_code and 'loss' not in options:
        missing_code.append('model_fn')  # Its compute_loss is no part of the architecture.
    if 'optimizer' not in options and not recipe['optimizer']:
        missing_code.append('optimizer')
    network.missing_code = missing_code
    if 'optimizer' in options or 'optimizer' in missing_code:
        state = _with_fitting_optimizer(state, network.get_state(), 'optimizer' in options)
    if not is_as_saved:
        network.set_state(state)
    elif difference := network._take_state(state):
        raise NeedsModelFn(
            f'Rebuilt from its saved layers, the network does not compute what it did: {difference}. A layer '
            'has changed, or keeps data outside its weights and its config. Pass the model_fn (and '
            'normalize_inputs) that built it.'
        )
    return network


def _saved_losses(recipe: dict[str, Any], options: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Returns the arguments that differ where there is a `loss_fn`, and those that need the user's code."""
    had_loss_fn = recipe.get('own_code') == 'loss_fn'
    if options.get('loss_fn'):
        return {'loss': None, 'loss_weights': recipe.get('named_weights')}, []
    if 'loss' in options:
        return {}, []
    if had_loss_fn:
        stand_in = {'loss': None, 'loss_fn': _placeholder, 'loss_weights': recipe['named_weights']}
        return stand_in, ['loss_fn']
    return {}, ['loss'] if None in recipe['loss'] else []


def _with_fitting_optimizer(state: dict[str, Any], fresh: dict[str, Any], is_given: bool) -> dict[str, Any]:
    """Starts another kind of optimizer afresh, with only the averaged weights of the saved one."""
    shapes = [[np.shape(value) for value in each['optimizer']] for each in (state, fresh)]
    texts = [each['recipe']['optimizer'] for each in (state, fresh)]
    classes = {json.loads(text)['class_name'] for text in texts if text}
    if is_given and shapes[0] == shapes[1] and len(classes) <= 1:
        return state
    ours, theirs = fresh['recipe']['averages'], state['recipe'].get('averages', ())
    if len(ours) == len(theirs):
        for our_place, their_place in zip(ours, theirs, strict=True):
            fresh['optimizer'][our_place] = state['optimizer'][their_place]
    recipe = state['recipe'] | {'undecayed': fresh['recipe']['undecayed']}
    return state | {'optimizer': fresh['optimizer'], 'recipe': recipe}


def _check_head_is_defined(config: dict[str, Any]) -> None:
    """Sees each dict of an architecture, and refuses the one that describes an unknown head."""
    if config.keys() == {'kind', 'options'}:
        try:
            HeadActivation.find_class(config['kind'])
        except UsageError as error:
            raise NeedsModelFn(*error.args) from None


def _placeholder(target: Any, output: Any) -> Any:
    return 0 * target
