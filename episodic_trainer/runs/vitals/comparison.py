"""A policy's actions on recorded observations, beside the recorded actions."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from episodic_trainer.agents.deployed import Policy
from episodic_trainer.core import pytree
from episodic_trainer.core.episodes import Episode
from episodic_trainer.core.errors import UsageError
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.envs.spaces import leaf_spaces
from episodic_trainer.support.imports import gym


class Dimension(NamedTuple):
    """One number of an action."""

    name: str
    is_discrete: bool


class Comparison(NamedTuple):
    """One episode.

    Attributes:
        predicted, demonstrated: `[T, dimensions]`.
        last_known: For each step, the one before that at which its action was planned; -1 if there is none.
        n_played: The steps of a plan.
    """

    predicted: np.ndarray
    demonstrated: np.ndarray
    last_known: np.ndarray
    n_played: int


def dimensions(policy: Policy, columns: Sequence[str] = ()) -> list[Dimension]:
    """Returns those of a policy's actions, under the names of the data's `columns` if each has one."""
    found = [
        Dimension(path + (str(list(index)) if index else ''), not isinstance(space, gym.spaces.Box))
        for path, space in leaf_spaces(policy.action_space, 'action').items()
        for index in np.ndindex(space.shape)
    ]
    if len(columns) == len(found) and len(leaf_spaces(policy.action_space)) == 1:
        return [each._replace(name=str(name)) for each, name in zip(found, columns, strict=True)]
    return found


def compare(
    policy: Policy, episode: Episode, max_steps: int | None = None, observations: PyTree = None
) -> Comparison:
    """Shows the policy an episode's observations in turn, or else these, with any recorded legal moves."""
    steps, n_steps = episode.transition_batch, len(episode)
    sizes = {path: int(np.prod(each.shape)) for path, each in leaf_spaces(policy.action_space).items()}
    recorded = {path: np.reshape(x, (n_steps, -1)) for path, x in pytree.named_leaves(steps.action).items()}
    if (found := {path: rows.shape[1] for path, rows in recorded.items()}) != sizes:
        raise UsageError(
            f"The data's actions have {found.get('', found)} numbers, but the policy's have "
            f'{sizes.get("", sizes)}. Give data like that which it was trained on.'
        )
    observations = steps.observation if observations is None else observations
    legal = steps.agent_info.get('legal_actions') if isinstance(steps.agent_info, dict) else None
    actions, last_known, planned_at = [], [], 0
    policy.reset()
    for step in range(min(n_steps, max_steps or n_steps)):
        planned_at = planned_at if policy.n_planned else step
        last_known.append(planned_at - 1)
        info = None if legal is None else {'legal_actions': legal[step]}
        actions.append(policy.act(pytree.take(observations, step), info))
    n_played = len(actions) - planned_at + policy.n_planned
    predicted = pytree.named_leaves(pytree.stack(actions))
    tables = (
        np.concatenate([leaves[path][: len(actions)].reshape(len(actions), -1) for path in sizes], 1)
        for leaves in (predicted, recorded)
    )
    ours, theirs = (table.astype(float) for table in tables)
    if not np.isfinite(theirs).all():
        raise UsageError('An action is not a finite number. Mend or remove the episode.')
    return Comparison(ours, theirs, np.array(last_known), n_played)


@dataclasses.dataclass
class Scores:
    """Adds up errors over episodes, on the steps for which there is a last action to repeat.

    If no episode has any such step, as when each is one step long, all steps count and nothing is repeated.
    """

    dimensions: list[Dimension]
    n_episodes: int = 0
    _sums: dict[str, Any] = dataclasses.field(default_factory=dict)

    def add(self, comparison: Comparison) -> None:
        predicted, demonstrated, last_known, _ = comparison
        later = last_known >= 0
        errors = {
            'all': predicted - demonstrated,
            'policy': (predicted - demonstrated)[later],
            'repeat': (demonstrated[last_known] - demonstrated)[later],
        }
        for name, error in errors.items():
            terms = np.stack([np.ones_like(error), error == 0, np.abs(error), error**2])
            self._sums[name] = self._sums.get(name, 0) + terms.sum(1)
        self.n_episodes += 1

    def result(self) -> dict[str, Any]:
        """Returns the counts, and each dimension's measures for the 'policy' and for 'repeat'."""
        can_repeat = self._sums['repeat'][0, 0] > 0
        own, rows = self._sums['policy' if can_repeat else 'all'], []
        for index, (name, is_discrete) in enumerate(self.dimensions):
            repeat = _measures(self._sums['repeat'][:, index], is_discrete) if can_repeat else None
            rows.append({'name': name, 'policy': _measures(own[:, index], is_discrete), 'repeat': repeat})
        return {'n_episodes': self.n_episodes, 'n_steps': int(own[0, 0]), 'dimensions': rows}


def _measures(sums: np.ndarray, is_discrete: bool) -> dict[str, float]:
    same, absolute, square = (sums[1:] / sums[0]).tolist()
    return {'accuracy': same} if is_discrete else {'mean_absolute_error': absolute, 'rms_error': square**0.5}
