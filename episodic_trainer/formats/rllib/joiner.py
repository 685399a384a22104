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
        identity, steps = tuple(fragment.ids.items()), fragment.steps
        times = steps['t'].tolist() if 't' in steps else []
        if identity in self._open and not self._open[identity].times.isdisjoint(times):
            yield from self._close(identity)  # Another recording has used the same id.
        pending = self._open[identity] = self._open.pop(identity, _Pending())  # It moves to the end.
        pending.pieces.append(fragment)
        pending.times.update(times)
        pending.has_end |= bool(steps['terminateds'][-1] or steps['truncateds'][-1])
        if pending.has_end:
            pending.pieces = [_join(pending.pieces)]
            steps = pending.pieces[0].steps
            # Where steps are numbered, the missing ones may yet come.
            if 't' not in steps or (steps['t'][0] <= 0 and not _gaps(steps)):
                yield from self._close(identity)
        if len(self._open) > MAX_OPEN_EPISODES:
            yield from self._close(next(iter(self._open)))

    def finish(self) -> Iterator[Episode]:
        """Yields the episodes that are still open."""
        for identity in list(self._open):
            yield from self._close(identity)

    def _close(self, identity: Any) -> Iterator[Episode]:
        whole = _join(self._open.pop(identity).pieces)
        gaps = _gaps(whole.steps)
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


def _gaps(steps: dict[str, PyTree]) -> list[int]:
    """Returns the rows that do not follow from the row before, by their number or by their observation.

    Either will do: filters may change an observation between steps, and agents that take turns skip numbers.
    """
    unnumbered = np.full(len(steps['rewards']) - 1, 'new_obs' in steps)
    is_gap = np.diff(steps['t']) != 1 if 't' in steps else unnumbered
    if 'new_obs' in steps and is_gap.any():
        is_gap &= breaks(steps['obs'], steps['new_obs'], exact=True)
    return (np.flatnonzero(is_gap | steps['terminateds'][:-1] | steps['truncateds'][:-1]) + 1).tolist()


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
        info=whole.ids,
    )


def _count_logits(actions: PyTree, agent_info: dict[str, PyTree]) -> int | None:
    """Returns the number of discrete actions, for each of which the policy has recorded a logit."""
    logits = agent_info.get('action_dist_inputs')
    if not isinstance(actions, np.ndarray) or not isinstance(logits, np.ndarray):
        return None
    is_discrete = actions.dtype.kind in 'iu' and actions.ndim == 1 and logits.ndim == 2
    return logits.shape[1] if is_discrete and 0 <= actions.min() <= actions.max() < logits.shape[1] else None
