"""Keras's optimizers, schedules and losses under their own names in gin.

Registering the classes themselves would import TensorFlow before a config could be checked. So each
name is a function that makes the object, with the class's parameters listed here.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from episodic_trainer.config.registry import register_factory
from episodic_trainer.core.errors import UsageError
from episodic_trainer.networks.lazy_keras import keras, own_layers

_OPTIMIZER = (
    'learning_rate weight_decay clipnorm clipvalue global_clipnorm use_ema ema_momentum '
    'ema_overwrite_frequency gradient_accumulation_steps '
)
_ADAM = _OPTIMIZER + 'beta_1 beta_2 epsilon '
_DECAY = 'initial_learning_rate decay_steps '

PARAMETERS = {
    'optimizers': {
        'Adadelta': _OPTIMIZER + 'rho epsilon',
        'Adafactor': _OPTIMIZER + 'beta_2_decay epsilon_1 epsilon_2 clip_threshold relative_step',
        'Adagrad': _OPTIMIZER + 'initial_accumulator_value epsilon',
        'Adam': _ADAM + 'amsgrad',
        'Adamax': _ADAM,
        'AdamW': _ADAM + 'amsgrad',
        'Lamb': _ADAM,
        'Lion': _OPTIMIZER + 'beta_1 beta_2',
        'Muon': 'learning_rate weight_decay adam_weight_decay adam_lr_ratio momentum ns_steps exclude_layers',
        'Nadam': _ADAM,
        'RMSprop': _OPTIMIZER + 'rho momentum epsilon centered',
        'SGD': _OPTIMIZER + 'momentum nesterov',
    },
    'optimizers.schedules': {
        'CosineDecay': _DECAY + 'alpha warmup_target warmup_steps',
        'CosineDecayRestarts': 'initial_learning_rate first_decay_steps t_mul m_mul alpha',
        'ExponentialDecay': _DECAY + 'decay_rate staircase',
        'InverseTimeDecay': _DECAY + 'decay_rate staircase',
        'PiecewiseConstantDecay': 'boundaries values',
        'PolynomialDecay': _DECAY + 'end_learning_rate power cycle',
    },
    'losses': {
        'BinaryCrossentropy': 'from_logits label_smoothing',
        'BinaryFocalCrossentropy': 'apply_class_balancing alpha gamma from_logits label_smoothing',
        'CategoricalCrossentropy': 'from_logits label_smoothing',
        'CategoricalFocalCrossentropy': 'alpha gamma from_logits label_smoothing',
        'CategoricalHinge': '',
        'CosineSimilarity': '',
        'Hinge': '',
        'Huber': 'delta',
        'KLDivergence': '',
        'LogCosh': '',
        'MeanAbsoluteError': '',
        'MeanAbsolutePercentageError': '',
        'MeanSquaredError': '',
        'MeanSquaredLogarithmicError': '',
        'Poisson': '',
        'SparseCategoricalCrossentropy': 'from_logits',
        'SquaredHinge': '',
    },
}


def _register(module: str, name: str, parameters: str, find: Callable[[], Any]) -> None:
    def make(**options: Any) -> Any:
        try:
            return find()(**options)
        except (TypeError, ValueError) as error:
            raise UsageError(f'{name} refuses its bindings {options}: {error}') from error

    declared = [inspect.Parameter(each, inspect.Parameter.KEYWORD_ONLY) for each in parameters.split()]
    if module == 'keras.losses':
        kind = inspect.Parameter.KEYWORD_ONLY
        declared.append(inspect.Parameter('reduction', kind, default='sum_over_batch_size'))
    make.__signature__ = inspect.Signature(declared)  # type: ignore[attr-defined]
    make.__name__ = name
    register_factory(make, module, name)


def register_keras_names() -> None:
    """Makes the names known to gin."""
    for module, classes in PARAMETERS.items():
        for name, parameters in classes.items():
            find = functools.partial(functools.reduce, getattr, [*module.split('.'), name], keras)
            _register(f'keras.{module}', name, parameters, find)
    _register('episodic_trainer', 'AddMask', 'mode', lambda: own_layers.AddMask)
