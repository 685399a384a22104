"""Finds parts of an observation that the agent cannot have known when it acted."""

import re
from collections.abc import Iterable, Iterator

import numpy as np

from episodic_trainer.core import pytree
from episodic_trainer.core.episodes import Episode
from episodic_trainer.formats.inventory import brief
from episodic_trainer.formats.io.remarks import warn
from episodic_trainer.formats.rows.columns import Columns, Layout, given_roles, used_names
from episodic_trainer.formats.rows.names import has_word, later_twins

SAMPLE_STEPS = 512
"""How many of a dataset's first steps are compared."""

_MAX_WIDTH = 4096
_MIN_DISTINCT = 3  # Flags and one-hot codes follow each other by design.
_FUTURE = 'next|future|outcome|to_go|rtg|(episode|episodic|final)_(return|reward|score)'
_PAST = r'prev|previous|last|lag\d*|old|before|past|history|tm_?1|t_minus_?1'


def watch(
    episodes: Iterable[Episode], layout: Layout, columns: Columns | None, what: object
) -> Iterator[Episode]:
    """Passes `episodes` on, warning about columns of the observation whose names or values foretell.

    The columns that the user has listed by name are beyond doubt.
    """
    given = given_roles(columns)
    stated = set(pytree.leaves(given.get('observation')))
    seen = used_names(layout, 'observation')
    doubted = [name for name in seen if name not in stated]
    fix = "To choose, or to say that all is well, list the columns: columns={'observation': [...]}."
    if doubted:
        for problem in _by_name(layout, doubted, 'next_observation' in given):
            warn(f'{what}: {problem} {fix}')
    episodes, sample, n_steps = iter(episodes), [], 0
    for episode in episodes if doubted else ():
        sample.append(_Sample(episode, layout))  # Before the caller can change it.
        n_steps += len(episode)
        yield episode
        if n_steps >= SAMPLE_STEPS:
            break
    for kind, names in _by_value(sample, doubted).items():
        warn(f'{what}: the observation has {brief(names)}, which {kind} {fix}')
    yield from episodes


def _by_name(layout: Layout, doubted: list[str], is_next_stated: bool) -> Iterator[str]:
    if suspects := [repr(name) for name in doubted if has_word(name, _FUTURE)]:
        yield f'the observation has {brief(suspects)}, which by its name is known only after the action.'
    if is_next_stated or used_names(layout, 'next_observation'):
        return
    extras = used_names(layout, 'agent_info')
    if later := [repr(name) for name, twin in later_twins(doubted + extras).items() if twin in doubted]:
        yield f'{brief(later)} is taken for a part of the next observation, and kept out of the observation.'
    earlier = '(prev|previous|old)_(obs|observation|state)s?|(obs|observation|state)_(prev|old|before)'
    if before := [name for name in extras if has_word(name, earlier) and not re.match('infos?[./]', name)]:
        yield (
            f'{doubted[0]!r} is read as what the agent saw before it acted. If that is {before[0]!r}, the '
            'result of the action leaks into the input.'
        )


class _Sample:
    """The first steps of an episode.

    Attributes:
        names: The column of each feature. Features that share one cell or array share its name.
        features: `[T, K]` values of the observation.
        following: Those of the step after each, which are 0 after the episode's last.
        rewards: `[T]`.
        total: The whole episode's return.
    """

    def __init__(self, episode: Episode, layout: Layout) -> None:
        steps = episode.transition_batch
        self.rewards = np.array(steps.reward[:SAMPLE_STEPS], float)
        self.total = float(np.sum(steps.reward))
        self.names: list[str] = []
        parts = [np.zeros((len(self.rewards), 0))]
        for (role, *keys), leaf in layout.items():
            if role != 'observation':
                continue
            rows = steps.observation
            for key in keys:
                rows = rows[key]
            names, width = [leaf] if isinstance(leaf, str) else leaf, rows[0].size
            is_named = len(names) in (1, width) and rows.dtype.kind in 'biuf'
            if is_named and 0 < width <= _MAX_WIDTH:
                self.names += names * (width // len(names))
                parts.append(rows[:SAMPLE_STEPS].reshape(-1, width))
        self.features = np.concatenate(parts, axis=1)
        end = np.zeros((int(len(episode) <= SAMPLE_STEPS), len(self.names)))
        self.following = np.concatenate([self.features[1:], end])


def _by_value(sample: list[_Sample], doubted: list[str]) -> dict[str, list[str]]:
    """Returns the columns that foretell something, under words that say what."""
    if sum(len(each.rewards) - 1 for each in sample) < 2:
        return {}
    if len(set(sample[0].names)) < 2:  # One array is the observation as it was recorded.
        return {}
    names, suspects = sample[0].names, set(doubted)
    now = np.concatenate([each.features[:-1] for each in sample])
    after = np.concatenate([each.features[1:] for each in sample])
    rewards = np.concatenate([each.rewards[:-1] for each in sample])[:, None]
    totals = np.concatenate([np.full(len(each.rewards) - 1, each.total) for each in sample])[:, None]
    with np.errstate(all='ignore'):
        n_distinct = 1 + (np.diff(np.sort(now, axis=0), axis=0) > 0).sum(axis=0)
        varies = n_distinct >= _MIN_DISTINCT
        outcomes = {
            "holds the step's own reward.": varies & _are_close(now, rewards),
            "holds the episode's return.": (n_distinct > 1) & (len(now) > 4) & _are_close(now, totals),
            'holds the return from that step on.': varies & _are_returns_to_go(sample),
        }
    found = {
        f'{kind} That is known only after the action.': [
            repr(names[index]) for index in np.flatnonzero(matches) if names[index] in suspects
        ]
        for kind, matches in outcomes.items()
    }
    following = {values.tobytes(): name for name, values in zip(names, _rounded(after), strict=True)}
    moves = varies & (now != after).any(axis=0)
    pairs = [
        (names[i], following.get(values.tobytes())) for i, values in enumerate(_rounded(now)) if moves[i]
    ]
    kind = 'leaks the next state into the input, unless the observation holds a history of earlier steps.'
    found[kind] = [
        f"{name!r} (the next row's {other!r})"
        for name, other in pairs
        if name in suspects and other not in (None, name) and not has_word(other, _PAST)
    ]
    return {kind: list(dict.fromkeys(names)) for kind, names in found.items() if names}


def _are_returns_to_go(sample: list[_Sample]) -> np.ndarray:
    """Returns `[K]` booleans: the features that are the reward plus their own next value, discounted."""
    now = np.concatenate([each.features[: len(each.following)] for each in sample])
    after = np.concatenate([each.following for each in sample])
    rewards = np.concatenate([each.rewards[: len(each.following)] for each in sample])[:, None]
    # With one reward for every step, the time that is left before a limit looks the same.
    if len(np.unique(rewards)) == 1 == len({each.total for each in sample}):
        return np.zeros(now.shape[1], bool)
    fitted = ((now - rewards) * after).sum(axis=0) / (after * after).sum(axis=0)
    discount = np.clip(fitted, 0.5, 1) if len(now) > 5 else 1
    return (np.abs(now - rewards - discount * after) < 0.01 * np.abs(rewards).max()).all(axis=0)


def _are_close(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns `[K]` booleans: the columns that agree in every row, up to the rounding of a log."""
    return (np.abs(first - second) <= 0.005 * np.std(first, axis=0)).all(axis=0)


def _rounded(features: np.ndarray) -> np.ndarray:
    with np.errstate(over='ignore'):
        return features.T.astype(np.float32)
