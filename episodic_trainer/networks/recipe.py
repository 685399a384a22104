"""A network's model, losses, metrics and optimizer as plain data, to load them from."""

from typing import Any

from episodic_trainer.networks import optimizers
from episodic_trainer.networks.models.graph import from_json, to_json
from episodic_trainer.networks.models.picture_inputs import moves_channels
from episodic_trainer.networks.objective.objective import Objective
from episodic_trainer.networks.precision import dtype_policy_of


def recipe_of(objective: Objective, optimizer: Any, architecture: str | None) -> dict[str, Any]:
    """Returns what `network_from_state` builds a network from."""
    model = objective.graph.model
    return {
        'architecture': architecture,
        'moves_channels': moves_channels(model),
        'dtype_policy': dtype_policy_of(model),
        'optimizer': _describe(optimizer),
        'averages': optimizers.places_of_averages(optimizer, model),
        'undecayed': optimizers.places_of_undecayed(optimizer, model),
        'own_code': objective.own_code,
        'named_weights': objective.named_weights,
        # A reader that knows no 'own_code' then asks for a loss, and does not train on the default one.
        'loss': [None if objective.named_weights is not None else _describe(x) for x in objective.losses],
        'loss_weights': objective.loss_weights,
        'metrics': [[text for text in map(_describe, metrics) if text] for metrics in objective.metrics],
    }


def _describe(thing: Any) -> str | None:
    """Returns JSON for one of Keras's own objects, and `None` for users' code, which is never saved."""
    if not (thing is None or isinstance(thing, str) or getattr(thing, '__module__', '').startswith('keras.')):
        return None
    text = to_json(thing)
    try:
        from_json(text or '')
    except Exception:  # It holds something of the user's, such as a schedule.
        return None
    return text
