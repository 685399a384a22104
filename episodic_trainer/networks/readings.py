"""What a run reads off a network to tell how its training goes."""

import math
from typing import Any, NamedTuple

import numpy as np

from episodic_trainer.core.head_kinds import ValueKind
from episodic_trainer.core.signatures import HeadSignature, NetworkSignature
from episodic_trainer.networks.heads.activations import Elementwise, HeadActivation
from episodic_trainer.networks.lazy_keras import keras
from episodic_trainer.networks.network import KerasNetwork
from episodic_trainer.networks.objective.loss_forms import options_of

_FAR = 1e4


class HeadTraits(NamedTuple):
    """What is declared about a head.

    Attributes:
        activation: Its name, or '' if it is not known.
        bounds: The lowest and highest output. They are infinite where there is no bound, or none is known.
        fits_targets: Whether the output is meant to be like the target. Logits and quantiles are not.
    """

    activation: str
    bounds: tuple[float, float]
    fits_targets: bool


def gradient_norm(network: object) -> float | None:
    """Returns the global norm of the gradient before clipping, as a mean over the latest training's steps."""
    return network._objective.gradient_norm if isinstance(network, KerasNetwork) else None


def head_traits(network: object, signature: NetworkSignature) -> list[HeadTraits]:
    """Returns those of each head. Of a network that is not ours, only its `signature` can tell."""
    if not isinstance(network, KerasNetwork):
        return [HeadTraits('', _bounds(head, None), True) for head in signature.heads]
    objective = network._objective
    parts = zip(
        signature.heads, objective.graph.activations, objective.losses, objective.loss_weights, strict=True
    )
    return [
        HeadTraits(
            _name(activation),
            _bounds(head, activation),
            bool(weight) and not objective.own_code and _compares_outputs(head, loss),
        )
        for head, activation, loss, weight in parts
    ]


def _name(activation: HeadActivation) -> str:
    if isinstance(activation, Elementwise):
        return str(getattr(activation.function, '__name__', activation.function))
    name = type(activation).__name__
    return {'HeadActivation': '', 'NoActivation': 'linear', 'Sigmoid': 'sigmoid', 'Softmax': 'softmax'}.get(
        name, name
    )


def _bounds(head: HeadSignature, activation: HeadActivation | None) -> tuple[float, float]:
    for kind in (activation.output_kind() if activation else None, head.kind):
        if kind is not None and kind.bounds is not None:
            return kind.bounds
    if not isinstance(activation, Elementwise):
        return -math.inf, math.inf
    logits = np.concatenate([[-_FAR, _FAR], np.linspace(-8, 8, 65)]).astype(np.float32)
    rows = logits.reshape(-1, *[1] * len(head.output.shape)) * np.ones(head.output.shape, np.float32)
    outputs = keras.ops.convert_to_numpy(activation.activate(keras.ops.convert_to_tensor(rows)))
    low, high = (round(float(each), 2) + 0.0 for each in (outputs.min(), outputs.max()))
    return low if low > -8 else -math.inf, high if high < 8 else math.inf


def _compares_outputs(head: HeadSignature, loss: Any) -> bool:
    """A user's own loss may read the output as anything, unless the head's kind says what it is."""
    if loss is None:
        return True
    if options_of(loss).get('from_logits'):
        return head.kind is not None and not isinstance(head.kind, ValueKind)
    is_of_keras = isinstance(loss, str) or getattr(loss, '__module__', '').startswith('keras.')
    return is_of_keras or (head.kind is not None and head.kind.bounds is not None)
