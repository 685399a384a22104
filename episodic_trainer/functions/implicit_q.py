"""Implicit Q-learning: a policy that imitates the better actions in stored episodes."""

import math

import numpy as np

from episodic_trainer.config.registry import configurable
from episodic_trainer.core import pytree
from episodic_trainer.core.batches import Batch
from episodic_trainer.core.episodes import Episode
from episodic_trainer.core.errors import UsageError, check_count, check_range
from episodic_trainer.core.head_kinds import ActionValueKind
from episodic_trainer.core.protocols import Learner, MakesPredictors, require
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.functions import episode_fields
from episodic_trainer.functions.inputs import input_observation
from episodic_trainer.functions.transitions import bootstrap_extras

_OWN_SHARE = 0.8  # Of a row's unit of advantage, so much follows its own state, and the rest all states.
_VALUE_WEIGHTS = 0.03, 3.0  # Without a floor, a value that is too high would never be corrected.


@configurable
def implicit_q_extras(
    episode: Episode, n: int = 1, discount: float = 0.99, input: PyTree = input_observation
) -> dict[str, PyTree]:
    """Returns the `extras=` for `ImplicitQLearning`.

    They are the 'return', 'discount' and 'known' of `bootstrap_extras`, and 'next_input', the network's input
    at the state to bootstrap from.

    Args:
        episode: An episode whose `solved` is set.
        n: The most rewards that are summed before bootstrapping.
        discount: The discount for each step, from 0 to 1.
        input: The trainer's input functions, which make 'next_input' from the next observations.
    """
    if episode_fields.has_player_rewards(episode):
        raise UsageError(
            "ImplicitQLearning cannot serve a game with 'player_rewards', where the next mover's value says "
            "nothing of this one's. Clone it, as train --data does."
        )
    # Values here need no legal actions, and the lack of the final ones would cost a row.
    info = {key: x for key, x in episode_fields.agent_infos(episode).items() if key != 'legal_actions'}
    rows = bootstrap_extras(
        episode.with_steps(agent_info=info), n, discount, next_action=False, until_explored=False
    )
    later = episode.with_steps(observation=rows['next_observation'])
    next_input = pytree.tree_map(lambda function: function(later), input)
    return {key: rows[key] for key in ('return', 'discount', 'known')} | {'next_input': next_input}


@configurable
class ImplicitQLearning:
    """A `batch_transform` that has 'policy' imitate each action more, the better the critic finds it.

    The critic is an `ActionValues` head 'qualities' and a head 'value'. Both learn the reward plus the next
    state's discounted value, but 'value' has row weights like the policy's, and so becomes the value of the
    improved policy. No target comes from an action that the data lacks. Since the row weights follow
    'qualities', which averages over what may happen, a lucky step counts no more than an unlucky one.

    It reads the trainer's `extras=implicit_q_extras`, and bootstraps from the network's `predictor`. Give the
    optimizer `use_ema=True`, so that the predictor's averaged weights act as a target network.

    Args:
        temperature: A row's weight is exp(advantage / temperature), with the advantage in standard
            deviations, so that the scale of rewards does not matter. A high temperature gives plain cloning.
        max_weight: The largest row weight. An action whose advantage is 0 has the weight 1.
        period: The most training steps before the targets and row weights are computed anew.

    Attributes:
        max_chunk_steps: The `period`, which the trainer reads under this name.
    """

    def __init__(self, *, temperature: float = 0.3, max_weight: float = 20.0, period: int = 25) -> None:
        self._temperature = check_range('temperature', temperature, 1e-6)
        self._max_weight = check_range('max_weight', max_weight, 1)
        self.max_chunk_steps = check_count('period', period)

    def __call__(self, batch: Batch, network: Learner) -> Batch:
        """Returns the batch with new targets for the critic, and new row weights.

        Args:
            batch: Sampled rows, whose `extras` come from `implicit_q_extras`.
            network: The network that is being trained.
        """
        require(network, MakesPredictors, 'ImplicitQLearning')
        heads, extras = network.signature.output_structure, batch.extras
        kind = {head.path: head.kind for head in network.signature.heads}.get('qualities')
        has_extras = isinstance(extras, dict) and 'next_input' in extras
        if not (isinstance(kind, ActionValueKind) and 'value' in heads.paths and has_extras):
            raise UsageError(
                "ImplicitQLearning needs a head 'value', an ActionValues head 'qualities', and the trainer "
                'to have extras=implicit_q_extras.'
            )
        predictor, actions = network.predictor(), batch.target['qualities'][:, 1:]
        next_value = predictor.predict(extras['next_input'])['value'][:, 0]
        fresh = extras['return'] + extras['discount'] * next_value
        targets = {'value': fresh[:, None], 'qualities': np.column_stack([fresh, actions])}

        outputs = predictor.predict(batch.input)
        advantages = kind.value_of(outputs['qualities'], actions) - outputs['value'][:, 0]
        preferences = self._preferences(advantages, outputs['qualities'])
        ones = np.ones(batch.size)
        factors = {'policy': preferences, 'value': preferences.clip(*_VALUE_WEIGHTS), 'qualities': ones}
        factors = {name: _relative(each * extras['known']) for name, each in factors.items()}
        pairs = zip(heads.keys, heads.broadcast(batch.weight, 'weight', default=None), strict=True)
        weights = [factors.get(keys[0], ones) * (1 if own is None else own) for keys, own in pairs]
        return batch.replace(target=batch.target | targets, weight=heads.unflatten(weights))

    def _preferences(self, advantages: np.ndarray, qualities: np.ndarray) -> np.ndarray:
        """Small advantages count too, in states where no action makes much of a difference."""
        spreads = qualities.std(-1, dtype=float).reshape(len(qualities), -1).mean(1)
        units = advantages.std(dtype=float) * (_OWN_SHARE * _relative(spreads) + 1 - _OWN_SHARE)
        scores = np.divide(advantages, self._temperature * units, out=np.zeros_like(units), where=units > 0)
        return np.exp(np.minimum(scores, math.log(self._max_weight)))


def _relative(values: np.ndarray) -> np.ndarray:
    return values / (values.mean() or 1)
