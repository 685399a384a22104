"""Joins TF-Agents' step records into episodes.

A step has a type, FIRST, MID or LAST, and names the type of the next. A LAST step is a boundary: it holds
the final observation, and its action and reward are not real. An episode has terminated if the step that
leads to LAST has discount 0. Some converters, such as TF-Agents' own for D4RL, put a real step there instead.
"""

import pathlib
from collections.abc import Iterator
from typing import TypeAlias

import numpy as np

from episodic_trainer.core import pytree
from episodic_trainer.core.episodes import Episode
from episodic_trainer.core.errors import DataError
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.formats.io import limits
from episodic_trainer.formats.io.remarks import Remarks
from episodic_trainer.formats.rows.blocks import differing_rows
from episodic_trainer.formats.tf_agents.specs import Spec

FIRST, MID, LAST = range(3)

HAS_NEXT_OBSERVATION = 'episodic_trainer/has_next_observation'
"""The flag of transitions that is false where zeros stand for a final observation that nobody recorded."""

Steps: TypeAlias = dict[str, np.ndarray]
"""Steps as `[N, ...]` arrays, keyed by their path in the spec."""

_REAL_LAST_STEP = (
    'has LAST records with a reward or a discount of 0, which a boundary never has. Each is read as the last '
    'step of its episode, which then has no final observation.'
)
_TIME_STEP = {'step_type', 'reward', 'discount', 'observation'}
_TRAJECTORY = _TIME_STEP | {'action', 'next_step_type'}
_TRANSITION = (_TIME_STEP, {'action'}, _TIME_STEP)


class StepLayout:
    """Which columns of a data file's spec play which part in a step.

    Attributes:
        step_type: A path. So are `next_step_type`, `reward` and `discount`.
        observation: A pytree of paths. So are `action`, `agent_info`, and in transitions
            `next_observation`, which is otherwise `None`.
        outer_shape: `(N,)` if each record holds N steps, else `()`.
    """

    def __init__(self, file: pathlib.Path, spec: Spec) -> None:
        self.file, self.spec = file, spec
        tree = _plain(spec.structure.unflatten(spec.structure.paths))
        while isinstance(tree, tuple) and len(tree) == 1:
            tree = tree[0]
        if _has(tree, {'time_step', 'action_step', 'next_time_step'}):
            tree = tree['time_step'], tree['action_step'], tree['next_time_step']
        if _has(tree, _TRAJECTORY):
            step = action = tree
            after = {**tree, 'step_type': tree['next_step_type'], 'observation': None}
        elif isinstance(tree, tuple) and len(tree) == 3 and all(map(_has, tree, _TRANSITION)):
            step, action, after = tree
        else:
            raise _no_episodes(f'its records ({", ".join(spec.structure.paths):.200}) are not steps')
        self.step_type, self.observation = step['step_type'], step['observation']
        self.next_step_type, self.next_observation = after['step_type'], after['observation']
        self.action, self.reward, self.discount = action['action'], after['reward'], after['discount']
        info = action.get('policy_info', action.get('info', ()))
        info = info if isinstance(info, dict) else {'policy_info': info}
        info = {'policy_state': action.get('state', ()), **info}
        self.agent_info = {key: child for key, child in info.items() if pytree.leaves(child)}
        self.outer_shape = self._check_shapes()
        self.action_space_size = self.count_values(self.action) if isinstance(self.action, str) else None

    def count_values(self, path: str) -> int | None:
        """Returns n if each step holds one integer there, which the spec bounds by 0 and n - 1."""
        leaf, bounds = self.spec.columns[path], self.spec.bounds.get(path)
        if bounds is None or leaf.dtype.kind not in 'iu' or leaf.shape != self.outer_shape:
            return None
        high = int(bounds[1].max())
        return high + 1 if not bounds[0].any() and 0 <= high < np.iinfo(np.int32).max else None

    def _check_shapes(self) -> tuple[int, ...]:
        columns = self.spec.columns
        scalars = (self.step_type, self.next_step_type, self.reward, self.discount)
        if not all(isinstance(path, str) for path in scalars):
            raise _no_episodes('its rewards, discounts or step types are nested')
        outer = columns[self.step_type].shape
        for path, leaf in columns.items():
            if len(outer) > 1 or 0 in outer or leaf.shape[: len(outer)] != outer:
                raise _no_episodes(f"'{path}' has shape {leaf.shape} beside step types of shape {outer}")
            if path in scalars and leaf.shape not in (outer, (*outer, 1)):
                raise _no_episodes(f"'{path}' has shape {leaf.shape}, and not one number per step")
        return outer

    def is_real(self, rows: Steps, index: int) -> bool:
        """Says whether a LAST record holds a step. A boundary has no reward, and discount 1 or only zeros."""
        if rows[self.reward][index].any():
            return True
        has_action = any(rows[path][index].any() for path in pytree.leaves(self.action))
        return has_action and not rows[self.discount][index].any()

    def episode(self, rows: Steps, remarks: Remarks) -> Episode | None:
        """Returns the episode in a run of connected steps, unless that is a lone boundary."""
        length = len(rows[self.step_type])
        ends_in_step = False
        if rows[self.step_type][-1] == LAST:
            has_terminated = length > 1 and not rows[self.discount][-2].any()
            ends_in_step = not has_terminated and self.is_real(rows, -1)
            length -= not ends_in_step
            if ends_in_step:
                remarks.make(self.file, _REAL_LAST_STEP)
            elif rows[self.reward][-1].any():
                remarks.make(self.file, 'has a reward after an episode has terminated, which is left out.')
        if not length:
            return None
        steps = {path: column[:length] for path, column in rows.items()}

        def with_final(now: str, after: str) -> np.ndarray:
            return np.concatenate([steps[now], steps[after][-1:]])

        if self.next_observation is None or ends_in_step:
            observations = pytree.tree_map(rows.get, self.observation)
        elif HAS_NEXT_OBSERVATION not in steps or steps[HAS_NEXT_OBSERVATION][-1]:
            observations = pytree.tree_map(with_final, self.observation, self.next_observation)
        else:
            observations = pytree.tree_map(steps.get, self.observation)
        discount = steps[self.discount].reshape(length)
        terminated = bool((ends_in_step or steps[self.next_step_type][-1] == LAST) and discount[-1] == 0)
        actions, agent_info = pytree.tree_map(steps.get, (self.action, self.agent_info))
        return Episode.from_arrays(
            observations,
            actions,
            steps[self.reward].reshape(length),
            terminated=terminated,
            agent_info=agent_info,
            discount=None if (discount[: length - terminated] == 1).all() else discount,
            action_space_size=self.action_space_size,
        )


class Stream:
    """Cuts the steps of one environment, which arrive in pieces of any size, into episodes."""

    def __init__(self, layout: StepLayout) -> None:
        self.layout = layout  # It names the file that the steps are coming from.
        self._pieces: list[Steps] = []
        self._held_bytes = 0
        self._remarks = Remarks()

    def add(self, steps: Steps) -> Iterator[Episode]:
        """Yields the episodes that `steps` complete."""
        layout = self.layout
        types = steps[layout.step_type]
        both = np.concatenate([types, steps[layout.next_step_type].reshape(-1)])
        if len(unknown := both[~np.isin(both, (FIRST, MID, LAST))]):
            raise DataError(f'{layout.file} has the step type {unknown[0]}, but only 0, 1 and 2 exist.')
        follows = np.zeros(len(types), bool)
        follows[1:] = self._follows(pytree.take(steps, slice(-1)), pytree.take(steps, slice(1, None)))
        if self._pieces:
            last_held = pytree.take(self._pieces[-1], slice(-1, None))
            follows[:1] = self._follows(last_held, pytree.take(steps, slice(1)))
        start = 0
        for cut in np.flatnonzero(~follows).tolist():
            self._hold(steps, start, cut)
            is_first = not self._pieces
            is_lone_last = types[cut] == LAST and (is_first or layout.is_real(steps, cut))
            if types[cut] != FIRST and not is_lone_last:
                self._report_gap(is_first)
            yield from self.finish()
            start = cut
        self._hold(steps, start, len(types))

    def finish(self, *, only_whole: bool = False) -> Iterator[Episode]:
        """Yields the episode in the steps that are left; with `only_whole`, if no record of it is missing."""
        pieces, self._pieces, self._held_bytes = self._pieces, [], 0
        if pieces and (not only_whole or self._has_ended(pieces[-1])):
            # Joining also copies, so that a kept episode does not keep its neighbours in memory.
            rows = {path: np.concatenate([piece[path] for piece in pieces]) for path in pieces[0]}
            if (episode := self.layout.episode(rows, self._remarks)) is not None:
                yield episode

    def _hold(self, steps: Steps, start: int, stop: int) -> None:
        if start < stop:
            self._pieces.append(pytree.take(steps, slice(start, stop)))
            if stop == len(steps[self.layout.step_type]):
                self._held_bytes += max(rows.nbytes for rows in self._pieces[-1].values())
                limits.check_decompressed_size(self._held_bytes, f'{self.layout.file} holds an episode that')

    def _has_ended(self, steps: Steps) -> bool:
        layout = self.layout
        last_types = [layout.step_type] + ([] if layout.next_observation is None else [layout.next_step_type])
        return any(steps[path][-1] == LAST for path in last_types)

    def _follows(self, before: Steps, after: Steps) -> np.ndarray:
        """Returns `[N]`: whether each step of `after` carries on the episode of that in `before`."""
        layout = self.layout
        types = after[layout.step_type]
        follows = (types != FIRST) & (types == before[layout.next_step_type].reshape(-1))
        follows &= before[layout.step_type] != LAST
        if layout.next_observation is not None:
            seen = [after[path] for path in pytree.leaves(layout.observation)]
            expected = [before[path] for path in pytree.leaves(layout.next_observation)]
            follows &= ~differing_rows(seen, expected, exact=True) | (types == LAST)
        return follows

    def _report_gap(self, is_first: bool) -> None:
        if not is_first and self.layout.next_observation is None:
            raise DataError(
                f'{self.layout.file} has a step that does not follow from the one before it. If N '
                'environments took turns in it, pass n_envs=N; if its steps were shuffled, use read_records.'
            )
        self._remarks.make(
            self.layout.file,
            'has steps whose episode began elsewhere. Each unbroken run of them is read as an episode, so '
            'those returns are partial.',
        )


def _plain(tree: PyTree) -> PyTree:
    """Turns named tuples into dicts and lists into tuples, which can be pickled and mean one thing."""
    if not pytree.is_container(tree):
        return tree
    children = {key: _plain(child) for key, child in pytree.children(tree).items()}
    return children if isinstance(tree, dict) or hasattr(tree, '_fields') else tuple(children.values())


def _has(node: PyTree, keys: set[str]) -> bool:
    return isinstance(node, dict) and keys <= node.keys()


def _no_episodes(reason: str) -> DataError:
    return DataError(f'it holds no episodes, as {reason}. Read it with read_records or records_dataset.')
