"""A network's losses, metrics and optimizer as plain data, so that it loads without its program."""

import json
from typing import Any

from episodic_trainer.networks.lazy_keras import keras
from episodic_trainer.networks.objective.objective import Objective
from episodic_trainer.networks.optimizers import places_of_averages
from episodic_trainer.networks.precision import dtype_policy_of


def describe_training(objective: Objective, optimizer: Any) -> dict[str, Any]:
    """Returns JSON for each of Keras's own objects, and `None` for users' code, which is never saved."""
    return {
        'dtype_policy': dtype_policy_of(objective.graph.model),
        'optimizer': _describe(optimizer),
        'averages': places_of_averages(optimizer, objective.graph.model),
        'loss': [_describe(loss) for loss in objective.losses],
        'loss_weights': objective.loss_weights,
        'metrics': [[text for text in map(_describe, metrics) if text] for metrics in objective.metrics],
    }


def _describe(thing: Any) -> str | None:
    if not (thing is None or isinstance(thing, str) or getattr(thing, '__module__', '').startswith('keras.')):
        return None
    try:
        text = json.dumps(keras.saving.serialize_keras_object(thing))
        rebuild(text)
    except Exception:  # It holds something of the user's, such as a schedule.
        return None
    return text


def rebuild(text: str) -> Any:
    """Returns the object that `text` describes, running no code of its own."""
    return keras.saving.deserialize_keras_object(json.loads(text), safe_mode=True)
