"""Turns a stream of blocks of rows, one row per step, into episodes, holding one episode at a time."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from episodic_trainer.core import pytree
from episodic_trainer.core.episodes import Episode
from episodic_trainer.core.errors import DataError, check_count, wrong_value
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.formats.io import limits
from episodic_trainer.formats.io.remarks import Remarks
from episodic_trainer.formats.rows.blocks import END_FLAGS, Rows, breaks, ended, size_in_bytes
from episodic_trainer.formats.rows.names import has_word
from episodic_trainer.formats.rows.times import Times

_ENV_HINT = "If environments take turns in a table, name their column: columns={'env': 'its name'}."


@dataclasses.dataclass(frozen=True)
class Alignment:
    """Which rows hold the parts of a step. Step t's observation is in row t of its episode.

    Attributes:
        action_offset: 1 if step t's action and agent info are in row t + 1, beside the observation
            that they led to.
        reward_offset: Likewise for its reward and discount.
        closing_row: Whether the last row of every episode holds only the final observation. An offset
            implies this, and so does a blank action in that row.
        max_episode_steps: A time limit that the rows do not show.
    """

    action_offset: int = 0
    reward_offset: int = 0
    closing_row: bool = False
    max_episode_steps: int | None = None

    def __post_init__(self) -> None:
        for name, offset in (('action_offset', self.action_offset), ('reward_offset', self.reward_offset)):
            if not isinstance(offset, int) or offset not in (0, 1):
                place = 'in the row of the observation'
                raise wrong_value(name, f'0 ({place} before it) or 1 ({place} after it)', offset)
        if not isinstance(self.closing_row, bool):
            raise wrong_value('closing_row', 'True or False', self.closing_row)
        if self.max_episode_steps is not None:
            check_count('max_episode_steps', self.max_episode_steps)

    @property
    def always_closes(self) -> bool:
        return bool(self.closing_row or self.action_offset or self.reward_offset)


class Cutter:
    """Cuts rows into episodes.

    Episode ids or start flags decide where they exist. Otherwise an episode is over after an end flag
    (and the closing row that may follow it), or where the step number falls back.
    """

    def __init__(self, alignment: Alignment, where: Callable[[Any], str], times: Times | None = None) -> None:
        """`where` gives the file and line that a value of 'row' stands for. `times` read the role 'time'."""
        self._alignment, self._where, self._times = alignment, where, times
        self._remarks = Remarks()

    def episodes(self, blocks: Iterable[Rows]) -> Iterator[Episode]:
        """Returns the episodes in `blocks`, lazily. Rows left over at the end make a truncated one."""
        return filter(None, map(self.build, self.cut(blocks)))

    def cut(self, blocks: Iterable[Rows]) -> Iterator[Rows]:
        """Yields the rows of each episode, wherever the borders of the blocks fall."""
        pieces: list[Rows] = []
        held_rows = held_bytes = 0
        tail: Rows | None = None
        for block in blocks:
            if not (count := len(block['row'])):
                continue
            starts, tail = self._starts(block, tail)
            begin = 0
            for start in self._with_time_limit(starts, held_rows, count):
                if start > begin:
                    pieces.append(pytree.take(block, slice(begin, start)))
                if pieces:
                    yield _join(pieces)
                pieces, held_rows, held_bytes, begin = [], 0, 0, start
            pieces.append(pytree.take(block, slice(begin, None)))
            held_rows += count - begin
            held_bytes += size_in_bytes(pieces[-1])
            what = f'{self._where(pieces[0]["row"][0])}: the episode that starts here'
            limits.check_decompressed_size(held_bytes, what)
        if pieces:
            yield _join(pieces)

    def _starts(self, block: Rows, tail: Rows | None) -> tuple[list[int], Rows]:
        """Returns the rows of `block` that start an episode, and what the next call needs of its last two."""
        marks: Rows = {role: block[role] for role in ('row', 'episode', 'start', 'step') if role in block}
        marks |= {'ended': ended(block), 'closes': self._closes(block)}
        is_explicit = 'episode' in block or 'start' in block
        # Older D4RL files do not mark time limits, but their next observations give them away.
        shows_limits = is_explicit or block.keys() & {'step', 'truncated', 'end'}
        finds_resets = 'next_observation' in block and not shows_limits
        if finds_resets:
            marks |= {role: block[role] for role in ('observation', 'next_observation')}
        if tail is not None:
            marks = _join([tail, marks])
        starts = np.zeros(len(marks['row']), bool)
        if 'episode' in marks:
            starts[1:] = marks['episode'][1:] != marks['episode'][:-1]
        if 'start' in marks:
            starts |= marks['start']
        if not is_explicit:
            over, closes = marks['ended'], marks['closes']
            starts[1:] |= over[:-1] & ~closes[1:]
            starts[2:] |= over[:-2] & closes[1:-1]
            if 'step' in marks:
                starts[1:] |= (marks['step'][1:] <= marks['step'][:-1]) & (marks['step'][1:] <= 1)
        known = 0 if tail is None else len(tail['row'])
        if finds_resets:
            starts[max(known, 1) :] |= self._resets(marks, starts, max(known, 1))
        return np.flatnonzero(starts[known:]).tolist(), pytree.take(marks, slice(-2, None))

    def _resets(self, marks: Rows, starts: np.ndarray, first: int) -> np.ndarray:
        """Returns, for the rows from `first` on, whether one does not follow from the row before it."""
        resets = breaks(marks['observation'], marks['next_observation'])[first - 1 :]
        resets &= ~starts[first:] & ~marks['closes'][first:]
        if resets.any():
            self._warn(
                marks['row'][first + resets.argmax()],
                'the observation is not the next observation of the row before, and nothing marks time '
                'limits. Episodes are truncated wherever that happens.',
            )
        return resets

    def _closes(self, rows: Rows) -> np.ndarray:
        """Returns `[N]` booleans: the rows that a blank action marks as holding only an observation."""
        blank = rows.get('blank', {}).get('action')
        return np.zeros(len(rows['row']), bool) if blank is None or self._alignment.action_offset else blank

    def _with_time_limit(self, starts: list[int], held: int, count: int) -> list[int]:
        if self._alignment.max_episode_steps is None:
            return starts
        limit = int(self._alignment.max_episode_steps) + self._alignment.always_closes
        spans = zip([-held, *starts], [*starts, count], strict=True)
        return sorted({*starts, *(row for begin, end in spans for row in range(begin + limit, end, limit))})

    def build(self, rows: Rows, observations: PyTree = None) -> Episode | None:
        """Returns the episode in `rows`, or `None` if they hold no step.

        Args:
            rows: What `cut` yielded.
            observations: Its T+1 observations, if they are stored apart from the rows.
        """
        rows = self._in_order(rows)
        count, alignment = len(rows['row']), self._alignment
        left_blank = bool(self._closes(rows)[-1])
        length = count - (left_blank or alignment.always_closes)
        if not length:
            self._warn(rows['row'][0], 'an episode with one observation and no step is left out.')
            return None
        terminated = self._is_terminated(rows, length)
        acting = slice(alignment.action_offset, alignment.action_offset + length)
        earning = slice(alignment.reward_offset, alignment.reward_offset + length)
        following = rows.get('next_observation') if length == count else None
        if blank := rows.get('blank'):
            self._check_blanks(rows, {'action': acting, 'reward': earning, 'discount': earning}, length)
            if following is not None and blank['next_observation'][-1]:
                following = None
        self._check_unused_reward(rows, length)
        episode = Episode.from_arrays(
            rows['observation'] if observations is None else observations,
            pytree.take(rows['action'], acting),
            rows['reward'][earning] if 'reward' in rows else np.zeros(length, np.float32),
            terminated=terminated,
            agent_info=pytree.take(rows.get('agent_info'), acting),
            discount=pytree.take(rows.get('discount'), earning),
            solved=bool(rows['solved'].any()) if 'solved' in rows else None,
        )
        if following is not None:
            episode.transition_batch = episode.transition_batch._replace(next_observation=following)
            episode.has_final_observation = True
        value = rows.get('agent_info', {}).get('value')
        if left_blank and isinstance(value, np.ndarray) and np.isfinite(value[-1]).all():
            episode.final_agent_info = {'value': value[-1]}
        return episode

    def _in_order(self, rows: Rows) -> Rows:
        """Sorts an episode's rows by step number or time, and checks that none is doubled or missing."""
        role = next((role for role in ('step', 'time') if role in rows), None)
        if role is None:
            return rows
        keys = rows[role]
        if role == 'time' and self._times:
            keys = self._times.keys(keys, lambda index: self._where(rows['row'][index]))
        if (backward := keys[1:] < keys[:-1]).any():
            row = rows['row'][1 + backward.argmax()]
            is_reversed = bool((keys[1:] <= keys[:-1]).all())
            is_whole_file = role == 'time' and not (
                rows.keys() & {'start', 'next_observation', *END_FLAGS} or self._alignment.max_episode_steps
            )
            if 'episode' not in rows and not (is_reversed and is_whole_file):
                raise DataError(
                    f'{self._where(row)}: the {role} goes back, but no episode ends there. Sort the rows, '
                    f"add an episode column, or ignore this one with columns={{'{role}': None}}."
                )
            if role == 'time':
                self._warn(row, "rows are sorted by time. To keep their order, set columns={'time': None}.")
            # Where the newest row is first, so is the newest of those that share a date.
            order = np.arange(len(keys))[::-1] if is_reversed else np.argsort(keys, kind='stable')
            rows = pytree.take(rows, order)
        elif role == 'time' and not rows.keys() & {'episode', 'env'}:
            self._check_one_stream(rows, keys)
        if role == 'step' and len(gaps := np.diff(rows['step'])):
            if not gaps.all():
                index = int(gaps.argmin())
                raise DataError(
                    f'{self._where(rows["row"][index + 1])}: step {rows["step"][index]} of this episode is '
                    f'also in {self._where(rows["row"][index])}. Remove the repeated row, or give each '
                    f'episode an id of its own. {_ENV_HINT}'
                )
            if gaps.min() == 1 < gaps.max():
                before, after = rows['step'][gaps.argmax() :][:2]
                message = f'step {after} follows step {before}, so rows seem to be missing.'
                self._warn(rows['row'][gaps.argmax() + 1], message, kind='gap')
        return rows

    def _check_one_stream(self, rows: Rows, times: np.ndarray) -> None:
        """Warns if the rows that share a time always differ in a column of ids."""
        ties = np.flatnonzero(times[1:] == times[:-1])
        for name, ids in rows.get('agent_info', {}).items() if len(ties) else ():
            is_id = has_word(name, 'id|idx|agent|actor|rank') and isinstance(ids, np.ndarray)
            if is_id and (ids[ties] != ids[ties + 1]).all() and (ids[1:] <= ids[:-1]).any():
                remark = f'rows of one time differ in {name!r}, but are read as one episode. {_ENV_HINT}'
                self._warn(rows['row'][ties[0] + 1], remark)

    def _is_terminated(self, rows: Rows, length: int) -> bool:
        early = ended(rows)[: length - 1]
        if early.any():
            index = int(early.argmax())
            fix = (
                'If the last row of each episode holds only its final observation, set closing_row=True.'
                if index == len(rows['row']) - 2
                else "If ids are reused, columns={'episode': None, 'start': None} cuts by the flags alone."
            )
            raise DataError(
                f'{self._where(rows["row"][index])}: a flag ends the episode here, but it goes on in '
                f'{self._where(rows["row"][index + 1])}. Rows that are out of order need a step column. {fix}'
            )
        flags = {role for role in END_FLAGS if role in rows and rows[role][length - 1 :].any()}
        return 'terminated' in flags if 'terminated' in rows else flags == {'end'}

    def _check_blanks(self, rows: Rows, used: dict[str, slice], length: int) -> None:
        for role, part in {**used, 'next_observation': slice(length - 1)}.items():
            if role in rows and (blank := rows['blank'][role][part]).any():
                index = (part.start or 0) + int(blank.argmax())
                fix = 'Only the last row of an episode may leave it out.'
                if not index and role in ('action', 'reward'):
                    fix = _offset_hint(role)
                raise DataError(f'{self._where(rows["row"][index])}: there is no {role}. {fix}')

    def _check_unused_reward(self, rows: Rows, length: int) -> None:
        """Speaks up about a reward in the one row of an episode that gives no step its reward."""
        index = 0 if self._alignment.reward_offset else -1
        if length == len(rows['row']) or 'reward' not in rows or not np.nan_to_num(rows['reward'][index]):
            return
        row, reward = rows['row'][index], rows['reward'][index]
        if not self._alignment.always_closes:
            problem = f'there is the reward {reward} but no action'
            raise DataError(f'{self._where(row)}: {problem}. {_offset_hint("reward")}')
        if self._alignment.reward_offset:
            cause = "with reward_offset=1, an episode's first row comes before any action."
        else:
            cause = f"an episode's last row holds only the final observation. {_offset_hint('reward')}"
        self._warn(row, f'the reward {reward} is left out, as are any like it: {cause}', kind='reward')

    def _warn(self, row: Any, message: str, kind: str | None = None) -> None:
        self._remarks.make(f'{self._where(row)}:', message, kind)


def _offset_hint(role: str) -> str:
    return f'If each row holds the {role} that came before its observation, set {role}_offset=1.'


def _join(pieces: list[Rows]) -> Rows:
    return pieces[0] if len(pieces) == 1 else pytree.concatenate(pieces)
