"""Rows that pair a step with one up to n steps later, for bootstrapping from a network.

A row's target is `return_ + discount * (the value of next_observation)`. Its window is shortened at
the episode's end. Where a truncated episode lacks something that a row needs of the final
observation, windows stop at the last recorded step, which has nothing to bootstrap from itself.
"""

from typing import NamedTuple

import numpy as np

from episodic_trainer.config.registry import configurable
from episodic_trainer.core.episodes import EXPLORED, Episode
from episodic_trainer.core.errors import UsageError, check_count
from episodic_trainer.core.players import from_seat
from episodic_trainer.core.pytree import PyTree, tree_map
from episodic_trainer.core.signatures import without_text
from episodic_trainer.functions import episode_fields, multistep


class NStepTransition(NamedTuple):
    """N transitions stacked on axis 0, each of which spans up to n steps.

    A row's target is `return_ + discount * (the value of next_observation)`.

    Attributes:
        observation: The observation before the first of those steps.
        action: The action taken there.
        return_: `[N]` float32: the discounted sum of those steps' rewards.
        discount: `[N]` float32: the factor on the next observation's value. It is negative where the other
            player moves there, and 0 after termination.
        next_observation: The observation after the last of those steps.
    """

    observation: PyTree
    action: PyTree
    return_: np.ndarray
    discount: np.ndarray
    next_observation: PyTree


class SarsaTransition(NamedTuple):
    """An `NStepTransition` that also has the next action.

    Attributes:
        observation: The observation before the first of up to n steps.
        action: The action taken there.
        return_: `[N]` float32: the discounted sum of those steps' rewards.
        discount: `[N]` float32: the factor on the next observation's value. It is negative where the other
            player moves there, and 0 after termination.
        next_observation: The observation after the last of those steps.
        next_action: The action taken at `next_observation`.
    """

    observation: PyTree
    action: PyTree
    return_: np.ndarray
    discount: np.ndarray
    next_observation: PyTree
    next_action: PyTree


@configurable
def n_step_transitions(episode: Episode, n: int = 1, discount: float = 1.0) -> NStepTransition:
    """Returns an n-step transition from each step of an episode.

    Args:
        episode: The episode. If it was truncated and lacks its final observation, its last step gets no row.
        n: The most steps that a transition spans. Those near the end span fewer.
        discount: The discount for each step, from 0 to 1. It multiplies any in `transition_batch.discount`.
    """
    return NStepTransition(*_known_rows(episode, _look_ahead(episode, n, discount, {})))


@configurable
def sarsa_transitions(episode: Episode, n: int = 1, discount: float = 1.0) -> SarsaTransition:
    """Returns an n-step transition from each step of an episode, with the action that followed it.

    Args:
        episode: The episode. If it was truncated, its last step gets a row only if both the final observation
            and `final_agent_info['action']` were recorded.
        n: The most steps that a transition spans. Those near the end span fewer.
        discount: The discount for each step, from 0 to 1. It multiplies any in `transition_batch.discount`.
    """
    rows = _look_ahead(episode, n, discount, {'action': episode_fields.field(episode, 'action')})
    return SarsaTransition(*_known_rows(episode, rows))


@configurable
def bootstrap_extras(
    episode: Episode,
    n: int = 1,
    discount: float = 1.0,
    next_action: bool = False,
    until_explored: bool = False,
) -> dict[str, PyTree]:
    """Returns the trainer's `extras=` for `BootstrapTargets`, which makes n-step targets when it samples.

    The result is a dict with a row for each step:

    - 'return', 'discount' and 'next_observation', as in `NStepTransition`.
    - 'known': false on a row with nothing to bootstrap from, which must be left out of the loss.
    - 'next_legal_actions': the recorded legal actions. If none were recorded but `episode.action_space_size`
      is set, all actions are legal.
    - 'next_action', if asked for. A discrete action is counted from 0.

    With `agent_info['player_rewards']` for P players, 'return' is `[T, P]` and begins with the player to
    move. 'next_seat' is then the index in it of the player who moves at the next observation.

    Args:
        episode: An episode of T steps.
        n: The most rewards that are summed before bootstrapping.
        discount: The discount for each step, from 0 to 1. It multiplies any in `transition_batch.discount`.
        next_action: Whether to include the action taken at the next observation, which 'sarsa' needs.
        until_explored: Whether a sum stops before a step that `agent_info['explored']` marks, since the
            rewards from there on are not the policy's.
    """
    wanted = {}
    if (legal := episode_fields.agent_infos(episode).get('legal_actions')) is not None:
        wanted['legal_actions'] = legal
    if next_action:
        wanted['action'] = episode_fields.field(episode, 'action')
    explored = episode_fields.agent_infos(episode).get(EXPLORED) if until_explored else None
    rows = _look_ahead(episode, n, discount, wanted, explored)
    if next_action:
        rows['next_action'] = episode_fields.action_indices(episode, rows['next_action'])
    if legal is None and (size := getattr(episode, 'action_space_size', None)):
        # Stored episodes often lack what agents record, and their rows must mix with the agents'.
        rows['next_legal_actions'] = np.ones((len(rows['known']), size), bool)
    return rows


def _look_ahead(
    episode: Episode, n: int, discount: float, wanted: dict[str, PyTree], explored: np.ndarray | None = None
) -> dict[str, PyTree]:
    """Returns `bootstrap_extras`. `wanted` holds `[T, ...]` entries that `final_agent_info` may continue."""
    rewards = episode_fields.reward_rows(episode)
    discounts = episode_fields.discounts(episode, discount)
    terminated, has_final = episode_fields.terminated(episode), episode_fields.has_final_observation(episode)
    finals = {key: episode_fields.final_info(episode, key) for key in wanted}
    continues = (
        not terminated
        and has_final
        and episode_fields.knows_final_mover(episode)
        and all(final is not None for final in finals.values())
    )
    length = len(discounts)
    reach = length if terminated or continues else length - 1
    # A step beyond reach changes nothing, so the windows that include it stop before it.
    rewards[..., reach:], discounts[reach:] = 0, 1
    n = check_count('n', n)
    if explored is None:
        sums, discounts, ends = multistep.unroll(rewards, discounts, n)
    else:
        sums, discounts, ends = multistep.unroll_until(rewards, discounts, n, explored)
    # After termination the discount is 0, and the last step stands in for what was not recorded.
    within = np.minimum(ends, length - 1)
    source, index = (
        ('next_observation', ends - 1) if has_final and reach == length else ('observation', within)
    )
    rows = {
        'return': sums.astype(np.float32),
        'discount': discounts.astype(np.float32),
        'next_observation': _take(episode_fields.field(episode, source), index, source),
        'known': np.arange(length) < reach,
    }
    if episode_fields.has_player_rewards(episode):
        seats = episode_fields.seats(episode, len(rewards))
        rows['return'] = from_seat(rows['return'].T, seats[:-1])
        rows['next_seat'] = (seats[np.minimum(ends, reach)] - seats[:-1]) % len(rewards)
    for key, steps in wanted.items():
        rows[f'next_{key}'] = _take(steps, within, key)
        if continues:
            _fill(rows[f'next_{key}'], ends == length, finals[key], f'final_agent_info[{key!r}]')
    return rows


def _take(tree: PyTree, index: np.ndarray | slice, what: str) -> PyTree:
    return episode_fields.map_arrays(lambda rows: rows[index], without_text(tree), what)


def _fill(tree: PyTree, where: np.ndarray, row: PyTree, what: str) -> None:
    def fill(rows: np.ndarray, value: np.ndarray) -> None:
        shape = np.shape(value)
        if shape != rows.shape[1:] and not np.size(value) == rows[0].size == 1:
            raise UsageError(f'{what} has shape {shape}, but that of one step is {rows.shape[1:]}.')
        rows[where] = value

    tree_map(fill, tree, row)


def _known_rows(episode: Episode, rows: dict[str, PyTree]) -> list[PyTree]:
    """Returns the fields of a transition, in order, without the row that is not known."""
    if 'next_seat' in rows:
        raise UsageError(
            "A transition's one return and one discount cannot serve a game with 'player_rewards', where the "
            "next mover's value says nothing of this one's. Use bootstrap_extras, or target_n_step_return."
        )
    known = slice(int(rows.pop('known').sum()))
    steps = {name: episode_fields.field(episode, name) for name in ('observation', 'action')}
    return [_take(tree, known, name) for name, tree in (steps | rows).items()]
