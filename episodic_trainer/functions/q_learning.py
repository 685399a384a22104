"""Q-learning for `ActionValues` heads: 'qualities', which seeks rewards, and 'novelty', which explores."""

from typing import Any

import numpy as np

from episodic_trainer.config.registry import configurable
from episodic_trainer.core.batches import Batch
from episodic_trainer.core.episodes import Episode
from episodic_trainer.core.errors import UsageError, check_count, check_range
from episodic_trainer.core.head_kinds import ActionValueKind
from episodic_trainer.core.protocols import Rescalable, require
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.functions import episode_fields
from episodic_trainer.functions.novelty import rarity
from episodic_trainer.functions.transitions import bootstrap_extras

_NOVELTY_DISCOUNT = 0.97
_NOVELTY_CHANCE = 0.25  # That the rarest observation counts as a discovery.
_HOPEFUL_ROWS, _HOPE = 0.2, 0.5  # For each state in a chunk, and their target.
# In units of a head's `std`:
_WIDEST_GAP = 3
_TOO_LARGE, _AFTER_RESCALING = 150, 20


@configurable
def q_learning_extras(episode: Episode, n: int = 3, discount: float = 0.99) -> dict[str, PyTree]:
    """Returns the `extras=` for `QLearning`: each head's `bootstrap_extras`, and the 'legal_actions'.

    Args:
        episode: An episode from one player, or from two whose rewards sum to zero.
        n: The most rewards that 'qualities' sums before bootstrapping. The sum also stops before a step that
            `agent_info['explored']` marks.
        discount: The discount for each step of 'qualities', from 0 to 1.
    """
    if episode_fields.has_player_rewards(episode):
        raise UsageError(
            "QLearning cannot serve a game with 'player_rewards', where the next mover's value says nothing "
            "of this one's. Train Q-values with target_action_return, or plan with GumbelAgent."
        )
    legal = episode_fields.agent_infos(episode).get('legal_actions')
    if legal is None and episode.action_space_size:
        legal = np.ones((len(episode), episode.action_space_size), bool)
    return {
        'qualities': bootstrap_extras(episode, n, discount, next_action=False, until_explored=True),
        'novelty': bootstrap_extras(episode, 1, _NOVELTY_DISCOUNT, next_action=False, until_explored=False),
    } | ({} if legal is None else {'legal_actions': legal})


@configurable
class QLearning:
    """A `batch_transform` that computes new targets for the `ActionValues` heads 'qualities' and 'novelty'.

    It reads the trainer's `extras=q_learning_extras`, and bootstraps from the network's `predictor`. Give the
    optimizer `use_ema=True`, so that the predictor's averaged weights act as a target network. If a head's
    targets grow far beyond its `std`, the `std` is raised.

    The head 'novelty' is optional. It learns the discounted chance of reaching an observation that is rare
    among the sampled rows, or an action that is untried.

    Args:
        action_gap: From 0 to 0.99. An action's target is lowered by this fraction of its gap to the best
            action (advantage learning). The best action keeps its true value, and stands out more from
            errors.
        period: The most training steps before the targets are computed anew.

    Attributes:
        max_chunk_steps: The `period`, which the trainer reads under this name.
    """

    def __init__(self, *, action_gap: float = 0.75, period: int = 40) -> None:
        self._action_gap = check_range('action_gap', action_gap, high=0.99)
        self.max_chunk_steps = check_count('period', period)

    def __call__(self, batch: Batch, network: Rescalable) -> Batch:
        """Returns the batch with new targets. Rows with nothing to bootstrap from are masked out.

        Args:
            batch: Sampled rows, whose `extras` come from `q_learning_extras`.
            network: The network that is being trained.
        """
        require(network, Rescalable, 'QLearning')
        kinds: dict[str, Any] = {head.path: head.kind for head in network.signature.heads}
        names = [name for name in ('qualities', 'novelty') if isinstance(kinds.get(name), ActionValueKind)]
        if 'qualities' not in names or not isinstance(batch.extras, dict) or 'qualities' not in batch.extras:
            raise UsageError(
                "QLearning needs an ActionValues head named 'qualities', and the trainer to have "
                'extras=q_learning_extras. For other heads, use BootstrapTargets.'
            )
        predictor, targets, masks = network.predictor(), dict(batch.target), dict(batch.mask)
        outputs = predictor.predict(batch.input) if self._action_gap else None
        for name in names:
            kind, extras, std = kinds[name], batch.extras[name], network.output_scales[name]
            following = predictor.predict(extras['next_observation'])[name]
            next_value = kind.best_value(following, extras.get('next_legal_actions'))
            if name == 'novelty':
                chance = _NOVELTY_CHANCE * rarity(extras['next_observation'], network.n_steps)
                fresh = chance + (1 - chance) * np.abs(extras['discount']) * next_value.clip(0, 1)
            else:
                fresh = extras['return'] + extras['discount'] * next_value
            if (largest := float(np.abs(fresh).max())) > _TOO_LARGE * std:
                network.rescale_output(name, std := largest / _AFTER_RESCALING)
            actions = targets[name][:, 1:]
            if outputs is not None:
                best = kind.best_value(outputs[name], batch.extras.get('legal_actions'))
                shortfall = best - kind.value_of(outputs[name], actions)
                fresh = fresh - np.minimum(self._action_gap * shortfall, _WIDEST_GAP * std)
            targets[name] = np.column_stack([fresh.astype(np.float32), actions])
            if name == 'novelty':
                _add_hope(targets[name], batch.input, kind, network.n_steps)
            masks[name] = masks[name] * extras['known'][:, None]
        return batch.replace(target=targets, mask=masks)


def _add_hope(targets: np.ndarray, inputs: PyTree, kind: ActionValueKind, seed: int) -> None:
    """Has a few rows say that a random action finds something new, so that untried ones look promising.

    Every state gets about as many such rows, which therefore count only where real ones are scarce.
    """
    rng = np.random.default_rng([seed, 1])
    [rows] = np.nonzero(rng.random(len(targets)) < _HOPEFUL_ROWS * rarity(inputs, seed + 1))
    actions = kind.action(rng.integers(kind.sizes, size=(len(rows), *np.shape(kind.sizes))))
    targets[rows, 0], targets[rows, 1:] = _HOPE, actions.reshape(len(rows), targets.shape[1] - 1)
