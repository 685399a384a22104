"""What a run's bindings add to the interface of its saved network."""

import re
from collections.abc import Mapping
from typing import Any

from episodic_trainer.agents.action_heads import choice_space, implied_space, one_step
from episodic_trainer.config.bindings import Config, references
from episodic_trainer.core import pytree
from episodic_trainer.core.signatures import NetworkSignature
from episodic_trainer.envs.space_data import nested_space, space_to_data
from episodic_trainer.trainers.infer_interface import PLAIN_INPUTS

_NEEDED = re.compile(
    r'[\w/]+|.*(action_words|Trainer\.input|Agent\.head|evaluation_agent|_action(_part)?\.(start|path))'
)


def with_settings(signature: NetworkSignature, settings: Mapping[str, str], name: str) -> NetworkSignature:
    """Returns the signature of the network `name`, completed from a checkpoint's `settings`."""
    config = Config.from_plain_texts({key: text for key, text in settings.items() if _NEEDED.fullmatch(key)})

    def value(key: str) -> Any:
        return config.expand(config.values.get(f'{name}/{key}', config.values.get(key)))

    inputs = references(pytree.tree_map(config.expand, value('SupervisedTrainer.input')))
    names = [re.sub(r'^.*[@/]|\(\)', '', text) for text in inputs]
    agent = re.match(r'@(.*/)', repr(value('Experiment.evaluation_agent')))
    found = {
        'words': value('open_dataset.action_words'),
        'head': (agent and value(f'{agent[1]}PolicyAgent.head')) or value('PolicyAgent.head'),
        'own_input': next((each for each in names if each not in PLAIN_INPUTS), None),
        'actions': None if signature.interface else _shifted_actions(signature, config),
    }
    found = {key: each for key, each in found.items() if each}
    return signature.with_interface(**found) if found else signature


def _shifted_actions(signature: NetworkSignature, config: Config) -> dict[str, Any] | None:
    """Returns the space of a run from before interfaces, if its targets count actions from another start."""
    starts = {}
    for key, start in config.values.items():
        if key.endswith('.start'):
            path = config.values.get(key.removesuffix('start') + 'path', '')
            starts[f'policy/{path}'.rstrip('/')] = config.expand(start)
    heads = signature.output_structure.unflatten(signature.heads)
    if not starts or not isinstance(heads, dict) or 'policy' not in heads:
        return None

    def space(head: Any) -> Any:
        implied = implied_space(one_step(signature, head)[0])
        sizes = getattr(implied, 'nvec', getattr(implied, 'n', None))
        return (
            choice_space(sizes, starts[head.path]) if starts.get(head.path) and sizes is not None else implied
        )

    return space_to_data(nested_space(pytree.tree_map(space, heads['policy'])))
