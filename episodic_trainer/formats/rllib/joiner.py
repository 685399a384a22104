"""Joins pieces of episodes, which arrive interleaved."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from episodic_trainer.core import pytree
from episodic_trainer.core.episodes import Episode
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.formats.rllib.fragments import Fragment
from episodic_trainer.formats.rows.blocks import breaks

MAX_OPEN_EPISODES = 10_000
"""How many episodes may await more steps. Beyond it, the one idle for longest counts as unfinished."""


@dataclasses.dataclass
class _Pending:
    """The pieces of one episode so far."""

    pieces: list[Fragment] = dataclasses.field(default_factory=list)
    times: set[int] = dataclasses.field(default_factory=set)
    has_end: bool = False

    def overlaps(self, fragment: Fragment) -> bool:
        return not self.times.isdisjoint(fragment.times)

    def add(self, fragment: Fragment) -> None:
        self.pieces.append(fragment)
        self.times.update(fragment.times)
        self.has_end |= fragment.ends


class Joiner:
    """Gathers fragments, and gives each episode as soon as it is whole.

    Attributes:
        n_broken: How many episodes lacked steps. Each unbroken stretch of them became an episode.
    """

    def __init__(self) -> None:
        self.n_broken = 0
        self._open: dict[Any, _Pending] = {}

    def add(self, fragment: Fragment) -> Iterator[Episode]:
        """Takes the next fragment, and yields the episodes that this settles."""
        pending = self._open.pop(fragment.identity, None) or _Pending()
        if pending.overlaps(fragment):  # Another recording has used the same id.
            yield from self._episodes(_join(pending.pieces))
            pending = _Pending()
        pending.add(fragment)
        if pending.has_end:
            whole = _join(pending.pieces)
            # Where steps are numbered, the missing ones may yet come.
            if 't' not in whole.steps or (whole.steps['t'][0] <= 0 and not len(_gaps(whole.steps))):
                yield from self._episodes(whole)
                return
        self._open[fragment.identity] = pending
        if len(self._open) > MAX_OPEN_EPISODES:
            yield from self._episodes(_join(self._open.pop(next(iter(self._open))).pieces))

    def finish(self) -> Iterator[Episode]:
        """Yields the episodes that are still open."""
        for identity in list(self._open):
            yield from self._episodes(_join(self._open.pop(identity).pieces))

    def _episodes(self, whole: Fragment) -> Iterator[Episode]:
        gaps = _gaps(whole.steps).tolist()
        self.n_broken += bool(gaps or ('t' in whole.steps and whole.steps['t'][0] > 1))
        for start, stop in itertools.pairwise([0, *gaps, None]):
            yield _episode(whole.take(slice(start, stop)))


def _join(pieces: list[Fragment]) -> Fragment:
    whole = pieces[0]
    if len(pieces) > 1:
        shared = [name for name in whole.agent_info if all(name in piece.agent_info for piece in pieces)]
        trees = [(piece.steps, {name: piece.agent_info[name] for name in shared}) for piece in pieces]
        steps, agent_info = pytree.concatenate(trees)
        whole = dataclasses.replace(whole, steps=steps, agent_info=agent_info)
    if 't' in whole.steps and (np.diff(whole.steps['t']) < 0).any():
        whole = whole.take(np.argsort(whole.steps['t'], kind='stable'))
    return whole


def _gaps(steps: dict[str, PyTree]) -> np.ndarray:
    """Returns the rows that do not follow from the row before, by their number or by their observation.

    Either will do: filters may change an observation between steps, and agents that take turns skip numbers.
    """
    unnumbered = np.full(len(steps['rewards']) - 1, 'new_obs' in steps)
    is_gap = np.diff(steps['t']) != 1 if 't' in steps else unnumbered
    if 'new_obs' in steps and is_gap.any():
        is_gap &= breaks(steps['obs'], steps['new_obs'], exact=True)
    return np.flatnonzero(is_gap | steps['terminateds'][:-1] | steps['truncateds'][:-1]) + 1


def _episode(whole: Fragment) -> Episode:
    steps = whole.steps
    observations = steps['obs']
    if 'new_obs' in steps:
        observations = pytree.concatenate([observations, pytree.take(steps['new_obs'], slice(-1, None))])
    return Episode.from_arrays(
        observations,
        steps['actions'],
        steps['rewards'],
        terminated=bool(steps['terminateds'][-1]),
        agent_info=whole.agent_info,
        action_space_size=whole.action_space_size or _count_logits(steps['actions'], whole.agent_info),
        info=dict(whole.identity),
    )


def _count_logits(actions: PyTree, agent_info: dict[str, PyTree]) -> int | None:
    """Returns the number of discrete actions, for each of which the policy has recorded a logit."""
    logits = agent_info.get('action_dist_inputs')
    if not isinstance(actions, np.ndarray) or not isinstance(logits, np.ndarray):
        return None
    is_discrete = actions.dtype.kind in 'iu' and actions.ndim == 1 and logits.ndim == 2
    return logits.shape[1] if is_discrete and 0 <= actions.min() <= actions.max() < logits.shape[1] else None
