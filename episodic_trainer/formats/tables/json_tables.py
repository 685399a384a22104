"""Tables in JSON: objects that are steps or whole episodes, one to a line or in one document."""

import dataclasses
import functools
import io
import itertools
import json
import math
import re
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

import numpy as np

from episodic_trainer.core.errors import DataError, UsageError
from episodic_trainer.formats.io import json_files, limits
from episodic_trainer.formats.io.archives import open_bytes
from episodic_trainer.formats.rows import demonstrations
from episodic_trainer.formats.rows.blocks import END_FLAGS
from episodic_trainer.formats.rows.columns import (
    FLAG_ROLES,
    Columns,
    given_roles,
    resolve,
    roles_in,
    used_names,
)
from episodic_trainer.formats.rows.names import normalise
from episodic_trainer.formats.tables import file_kinds
from episodic_trainer.formats.tables.cells import as_column, pa
from episodic_trainer.formats.tables.file_kinds import COMMENT, Block, RawTable, arrow_columns, chunks
from episodic_trainer.support.imports import LazyModule
from episodic_trainer.support.text import open_text

pa_json: Any = LazyModule('pyarrow.json')

Record: TypeAlias = dict[str, Any]
"""A JSON object, with nested keys joined by '.'."""

MAX_DOCUMENT_CHARACTERS = 1 << 28
_BLOCK_ROWS = 1 << 13
_NOT_BRACKETS = bytes(set(range(256)) - set(b'[]{}'))
_KEY = re.compile(r'"([^"\n]*)" ?:')
_STEPS = 'steps'
_STATISTICS = {'mean', 'std', 'min', 'max'}


@dataclasses.dataclass
class JsonLines(RawTable):
    """One JSON object a line. `names` grows as keys are met.

    Attributes:
        columns: The user's mapping, by which an episode's lists are told apart.
        holds_episodes: Whether each object is an episode, and not a step.
    """

    columns: Columns | None = None
    holds_episodes: bool = False

    def start(self, records: list[Record]) -> None:
        """Learns from the first records what they are, and the first names."""
        self.holds_episodes = are_episodes(records, self.columns)
        self.names = list(self._rows(records[0], 0)[0] if self.holds_episodes else records[0])
        limits.check_columns(len(self.names))

    def blocks(self, names: list[str]) -> Iterator[Block]:
        for block in self._blocks():
            self.names = list(dict.fromkeys([*self.names, *block.cells]))
            limits.check_columns(len(self.names))
            yield block

    def _blocks(self) -> Iterator[Block]:
        for number, chunk in chunks(self, 0, None):
            block = None if self.holds_episodes else _read_regular(chunk, number)
            yield from [block] if block else self._to_blocks(self._records(chunk, number))

    def _records(self, chunk: str, first: int) -> Iterator[tuple[int, Record]]:
        for number, line in enumerate(io.StringIO(chunk, newline='\n'), first):
            if COMMENT.match(line) and len(roles_in(_KEY.findall(line))) > 1 and '{' in line:
                self.remark(number, file_kinds.COMMENTED_OUT)
            try:
                yield from ((number, record) for record in line_records(line))
            except ValueError as error:
                if line.endswith('\n') or not line.lstrip().startswith(('{', '[')):
                    raise DataError(
                        f'{self.where(number)}: {line.strip()!r:.60} is not a JSON object ({error}). '
                        'Write one object for each step or episode, on a line of its own.'
                    ) from error
                self.cut_at = number

    def _to_blocks(self, records: Iterable[tuple[int, Record]]) -> Iterator[Block]:
        numbered = (
            (number, row)
            for index, (number, record) in enumerate(records)
            for row in (self._rows(record, number, index) if self.holds_episodes else [record])
        )
        while batch := list(itertools.islice(numbered, _BLOCK_ROWS)):
            numbers, rows = zip(*batch, strict=True)
            names = dict.fromkeys(itertools.chain.from_iterable(rows))
            _check_density(len(names), len(rows), sum(map(len, rows)))
            yield Block(
                {name: as_column([row.get(name) for row in rows]) for name in names}, np.array(numbers)
            )

    def _rows(self, episode: Record, number: int, index: int = 0) -> list[Record]:
        """Returns the steps of an episode, under an id that no other has."""
        try:
            rows = _steps(episode, self.columns)
        except DataError as error:
            raise DataError(f'{self.where(number) if number else self.path}: {error}') from error
        self.unread |= dict.fromkeys(_unread(episode, rows, self.columns), 'not a value for each step')
        limits.check_columns(len(self.unread))
        if number and _has_single_reward(episode, self.columns):
            self.remark(number, 'an episode with a single reward gets it on its last step, and 0 before.')
        id_ = f'{self.path}:{number:012}:{index:09}'
        return [row | {'episode': id_} for row in rows]


class JsonDocument(JsonLines):
    """One JSON value, which is read whole. Its steps or episodes are counted from 1."""

    def where(self, number: int) -> str:
        return f'{self.path}, {"episode" if self.holds_episodes else "row"} {number}'

    def records(self) -> list[Record]:
        """Returns its steps or episodes; none if it has some other shape."""
        with open_text(self.path, open_bytes(self.path)) as file:
            text = file.read(MAX_DOCUMENT_CHARACTERS + 1)
        if len(text) > MAX_DOCUMENT_CHARACTERS:
            raise DataError(
                f'it is over {MAX_DOCUMENT_CHARACTERS:,} characters long, the limit for one JSON document. '
                "Write one step or episode to a line: to_json(path, orient='records', lines=True)."
            )
        while COMMENT.match(text):
            text = text.lstrip().partition('\n')[2]
        try:
            values = list(json_files.parse_values(text.rstrip('\x1a\0` \n')))
        except RecursionError:
            raise limits.nesting_error('It') from None
        return [record for value in values for record in _document_records(value, self.columns)]

    def _blocks(self) -> Iterator[Block]:
        return self._to_blocks(enumerate(self.records(), 1))


def _read_regular(chunk: str, number: int) -> Block | None:
    """Reads a chunk in which each line is one object; returns `None` for any other."""
    content = chunk.encode()
    brackets = np.frombuffer(content.translate(None, _NOT_BRACKETS), np.uint8)
    depths = np.cumsum(np.where(np.isin(brackets, tuple(b'[{')), 1, -1))
    # Arrow's parser has no bound on nesting, and gives every key a cell in every row.
    if not len(depths) or depths.max() > limits.MAX_NESTING or depths.min() < 0 or chunk[0] != '{':
        return None
    if len(set(_KEY.findall(chunk))) * chunk.count('\n') > 4 * len(chunk):
        return None
    try:
        options = pa_json.ReadOptions(use_threads=False, block_size=len(content) + 1)
        table = pa_json.read_json(pa.BufferReader(content), options)
        table.validate(full=True)
    except pa.ArrowException:
        return None
    if not len(table) == chunk.count('\n') == chunk.count('}\n'):
        return None
    return Block(arrow_columns(table), number + np.arange(len(table)))


def _check_density(n_names: int, n_rows: int, n_values: int) -> None:
    limits.check_columns(n_names)
    if n_names * n_rows > max(1 << 20, 100 * n_values):
        raise DataError(
            f'{n_rows:,} of its objects have {n_names:,} different keys, and under 1% of those cells have a '
            'value. Give the steps the same keys.'
        )


def line_records(line: str) -> list[Record]:
    """Returns the objects on a line, which may be part of a JSON array of them."""
    bare = line.strip().removeprefix('[').removesuffix(']').strip().removesuffix(',')
    if not bare or COMMENT.match(bare):
        return []
    try:
        values = json.loads(f'[{bare}]')
    except RecursionError:
        raise limits.nesting_error('It') from None
    except json.JSONDecodeError as error:
        raise ValueError(error.msg) from None
    if not _are_objects(values):
        raise ValueError('it has no keys')
    return [_flatten(value) for value in values]


def _are_objects(values: Any) -> bool:
    return isinstance(values, list) and bool(values) and all(isinstance(value, dict) for value in values)


def _flatten(node: dict[str, Any], prefix: str = '', depth: int = 0) -> Record:
    limits.check_nesting(depth, 'It')
    record: Record = {}
    for key, value in node.items():
        if isinstance(value, dict):
            record |= _flatten(value, f'{prefix}{key}.', depth + 1)
        else:
            record[f'{prefix}{key}'] = value
    return record


def _document_records(value: Any, columns: Columns | None) -> list[Record]:
    """Knows lists of steps or episodes, those under a key, and what pandas' `to_json` writes."""
    if _are_objects(value):
        return [_flatten(each) for each in value]
    if isinstance(value, list):
        return [{_STEPS: each} for each in value] if all(map(_are_objects, value)) else []
    if not isinstance(value, dict) or not value:
        return []
    if isinstance(value.get('columns'), list) and isinstance(value.get('data'), list):  # orient='split'
        names, rows = value['columns'], value['data']
        are_whole = all(isinstance(row, list) and len(row) == len(names) for row in rows)
        if len(set(map(str, names))) < len(names) or not are_whole:
            raise DataError(
                "its 'columns' must differ, and each row of its 'data' must have a cell for each."
            )
        return [_flatten(dict(zip(names, row, strict=True))) for row in rows]
    children = list(value.values())
    if _are_objects(children):
        if all(map(str.isdecimal, value)) or (not roles_in(value) and len(roles_in(children[0])) > 1):
            return [_flatten(value[label]) for label in _in_order(value)]  # orient='index'
        labels = _in_order(dict.fromkeys(itertools.chain.from_iterable(children)))
        if len(_STATISTICS.intersection(labels)) > 1:
            return []
        if all(2 * len(child) > len(labels) for child in children):  # orient='columns'
            return [_flatten({name: cells.get(label) for name, cells in value.items()}) for label in labels]
    if not lead_key(record := _flatten(value), columns) and not _is_episode(record, columns):
        lists = [child for child in children if isinstance(child, list)]
        tables = [records for child in lists if (records := _document_records(child, columns))]
        tables = [records for records in tables if len(roles_in(first_names(records[0]))) > 1] or tables
        if len(tables) > 1:
            raise DataError('it has several lists of steps or episodes. Save each in a file of its own.')
        return tables[0] if tables else [record]
    return _steps(record, columns) if _has_several_episodes(record, columns) else [record]


def _has_several_episodes(record: Record, columns: Columns | None) -> bool:
    """Says whether an object of lists is a whole table, in which ids or flags part the episodes."""

    def lists(*roles: str) -> list[list[Any]]:
        return [record[name] for name in _names(record, columns, *roles) if isinstance(record[name], list)]

    return bool(lists('reward', 'action')) and (
        any(len(set(map(str, ids))) > 1 for ids in lists('episode'))
        or any(any(flags[:-1]) for flags in lists(*END_FLAGS))
        or any(any(flags[1:]) for flags in lists('start'))
    )


def _in_order(labels: Iterable[str]) -> list[str]:
    """Keeps the order of row labels, unless a tool has sorted numbers as text: 0, 1, 10, 2."""
    labels = list(labels)
    return sorted(labels, key=int) if labels == sorted(labels) and all(map(str.isdecimal, labels)) else labels


def first_names(record: Record) -> list[str]:
    """Returns the keys of a record, and those of the first object in each of its lists."""
    lists = [value for value in record.values() if isinstance(value, list) and _are_objects(value[:1])]
    return [*record, *(name for values in lists for name in values[0])]


def _names(record: Record, columns: Columns | None, *roles: str) -> list[str]:
    """Returns the keys that have any of `roles`; none if the record lacks a role that steps need."""
    keys = tuple(record)
    if _has_total(record) and 'reward' not in given_roles(columns):
        keys = tuple(key for key in keys if key != 'reward')
    stated = json.dumps(columns, default=repr)
    by_role = _names_by_role(keys, stated, resolve)
    if not by_role and _may_lack_rewards(record):
        by_role = _names_by_role(keys, stated, demonstrations.resolve)
    return [name for role in roles for name in by_role.get(role, ())]


def _may_lack_rewards(record: Record) -> bool:
    """Tells a demonstration from settings such as 'action_size', and from what only wraps the steps."""
    firsts = (value[0] for value in record.values() if isinstance(value, list) and _are_objects(value[:1]))
    has_actions = any(
        normalise(key.partition('.')[0]) in ('action', 'actions', 'act', 'acts') for key in record
    )
    return has_actions and not any(len(roles_in(first_names(first))) > 1 for first in firsts)


def _has_total(record: Record) -> bool:
    """Says whether a record is an episode with one 'reward' beside its 'rewards'."""
    has_lists = all(isinstance(record.get(key), list) for key in ('actions', 'rewards'))
    return has_lists and _is_number(record.get('reward')) and 'action' not in record


@functools.lru_cache(maxsize=64)
def _names_by_role(names: tuple[str, ...], columns: str, find_roles: Any) -> dict[str, list[str]]:
    try:
        layout = find_roles(names, json.loads(columns), is_table=True)
    except UsageError:  # The reader says what is wrong.
        return {}
    return {role: used_names(layout, role) for role in {path[0] for path in layout}}


def lead_key(record: Record, columns: Columns | None) -> str | None:
    """Returns the key that has one value for each step."""
    return next(iter(_names(record, columns, 'reward', 'action')), None)


def _step_key(record: Record, columns: Columns | None) -> str | None:
    """Returns the key under which an episode lists its steps as objects."""
    keys = (
        key for key, value in record.items() if _are_objects(value) and lead_key(_flatten(value[0]), columns)
    )
    return next(keys, None)


def _is_episode(record: Record, columns: Columns | None) -> bool:
    """Says whether a lone object with a list of steps is an episode, and does not merely wrap a table."""
    key = _step_key(record, columns)
    if key is None or are_episodes([step := _flatten(record[key][0])], columns):
        return False
    return not _names(step, columns, 'episode', 'start', 'step', *END_FLAGS) or any(
        name in record for name in _names(step | record, columns, *FLAG_ROLES)
    )


def are_episodes(records: list[Record], columns: Columns | None) -> bool:
    """Tells episodes from steps, which may have a list of rewards too: one for each agent."""
    first = records[0]
    if _step_key(first, columns):
        return True
    if not (lead := lead_key(first, columns)):
        return False
    if not isinstance(first[lead], list):
        return _has_single_reward(first, columns)
    if not _names(first, columns, 'reward'):
        return normalise(lead) in ('actions', 'acts')
    counters = [name for name in _names(first, columns, 'step') if not normalise(name).endswith('s')]
    if any(not isinstance(first[name], list) for name in counters):
        return False
    lengths = {len(record[lead]) for record in records if isinstance(record.get(lead), list)}
    flags = [first[name] for name in _names(first, columns, *END_FLAGS)]
    goes_on = bool(flags) and not any(flags)
    return normalise(lead).endswith('s') or len(lengths) > 1 or not (lengths == {1} or goes_on)


def only_describes(record: Record, columns: Columns | None) -> bool:
    """Says whether a lone object without rewards gives the shapes or names of steps, and holds none."""
    if 'reward' in given_roles(columns) or _names(record, columns, 'reward') or _step_key(record, columns):
        return False
    if not are_episodes([record], columns):
        return True
    acts, seen = (record[_names(record, columns, role)[0]] for role in ('action', 'observation'))
    if not isinstance(seen, list) or all(isinstance(each, str) for each in seen):
        return True
    return len(acts) == 1 and isinstance(seen[0], int) and not _names(record, columns, *FLAG_ROLES)


def _has_single_reward(record: Record, columns: Columns | None) -> bool:
    """Says whether a record has lists named as 'observations' and 'actions' are, but one reward."""
    rewards, actions, observations = (
        _names(record, columns, role) for role in ('reward', 'action', 'observation')
    )
    if not rewards or not _is_number(record[rewards[0]]) or normalise(rewards[0]).endswith('s'):
        return False
    if not normalise(actions[0]).endswith('s') or _names(record, columns, 'next_observation'):
        return False
    if any(not normalise(name).endswith('s') for name in _names(record, columns, 'step')):
        return False
    acts, seen = record[actions[0]], record[observations[0]]
    if not (isinstance(acts, list) and isinstance(seen, list) and acts and len(seen) - len(acts) in (0, 1)):
        return False
    return isinstance(seen[0], list | dict) or normalise(observations[0]) in ('observations', 'states')


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float)


def _unread(episode: Record, rows: list[Record], columns: Columns | None) -> Iterator[str]:
    """Yields the keys of an episode whose values are in none of its `rows`."""
    steps_key, names = _step_key(episode, columns), {*rows[0], *rows[-1]}
    rewards = _names(rows[0], columns, 'reward')
    for name, value in episode.items():
        if _is_number(value) and rewards and name in ('reward', *rewards):
            total = sum(row[rewards[0]] for row in rows if _is_number(row.get(rewards[0])))
            if not math.isclose(value, total, rel_tol=1e-3):
                yield f'{name} (single value)'
        elif name not in (steps_key, *names) and not any(each.startswith(f'{name}.') for each in names):
            yield name


def _steps(episode: Record, columns: Columns | None) -> list[Record]:
    """Returns a row for each step, and one for the final observation if there is one."""
    if key := _step_key(episode, columns):
        rows = [_flatten(step) for step in episode[key]]
        length, facts = len(rows), {name: episode[name] for name in episode if name not in rows[0]}
    else:
        rows, length = _transpose(episode, columns)
        facts = episode
    # Of what it says about itself as a whole, only how it ended belongs to a step.
    for name in _names(rows[0] | facts, columns, *FLAG_ROLES):
        if name in facts and not isinstance(facts[name], list):
            for index, row in enumerate(rows):
                row[name] = facts[name] if index == length - 1 else None
    return rows


def _transpose(episode: Record, columns: Columns | None) -> tuple[list[Record], int]:
    """Turns an episode's lists into rows, and counts its steps."""
    if not (lead := lead_key(episode, columns)):
        raise DataError(f'the episode lacks observations, actions or rewards. It has {list(episode)!r:.200}.')
    lists = {name: values for name, values in episode.items() if isinstance(values, list)}
    if _has_single_reward(episode, columns):
        n_actions = len(lists[_names(episode, columns, 'action')[0]])
        lists[lead] = [episode[lead] if index == n_actions - 1 else 0 for index in range(n_actions)]
    if not (length := len(lists.get(lead, ()))):
        raise DataError(f'{lead!r} must be a list with a value for each step, but is {episode[lead]!r:.40}.')
    observations = _names(episode, columns, 'observation')
    count = length + (len(lists.get(observations[0], ())) == length + 1)
    expected = dict.fromkeys(_names(episode, columns, 'action', 'next_observation'), length)
    expected |= dict.fromkeys(observations, count)
    for name in _names(episode, columns, 'discount', *FLAG_ROLES):
        if name in lists and len(lists[name]) != count:
            expected[name] = length
    for name, size in expected.items():
        if (actual := len(lists.get(name, ()))) != size:
            raise DataError(
                f'{lead!r} has {length} values, but {name!r} has {actual}. Give each list a value for '
                'each step. Only the observations may have one more, the final one.'
            )
    lists = {name: values for name, values in lists.items() if len(values) in (length, count)}
    rows = itertools.zip_longest(*lists.values())
    return [_flatten(dict(zip(lists, row, strict=True))) for row in rows], length
