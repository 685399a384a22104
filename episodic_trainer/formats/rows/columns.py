"""Works out what each column of a table, or each array of a file, stands for."""

import contextlib
import dataclasses
import fnmatch
import functools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from episodic_trainer.core.errors import DataError, UsageError, suggestion, wrong_value
from episodic_trainer.formats.io import limits
from episodic_trainer.formats.rows.names import has_word, later_twins, normalise

Path: TypeAlias = tuple[str, ...]
"""A role, followed by dict keys."""

Layout: TypeAlias = dict[Path, str | list[str]]
"""For each leaf, the column that holds it, or the columns that are stacked into it."""

Columns: TypeAlias = Mapping[str, Any]
"""For some roles: a name, a pattern such as 'joint_*', a list or dict of these, or `None` for no column."""

ROLES = {
    'observation': 'observation obs state',
    'action': 'action act ac',
    'reward': 'reward rew',
    'next_observation': 'next_observation next_obs new_obs next_state observation_next obs_next',
    'discount': 'discount',
    'terminated': 'terminated terminal termination is_terminal is_terminated done is_done',
    'truncated': 'truncated timeout time_out truncation is_truncated time_limit_truncated',
    'end': 'end episode_end episode_terminal end_index episode_end_index end_indices '
    'episode_end_indices is_last',
    'start': 'start episode_start start_index episode_start_index start_indices '
    'episode_start_indices is_first',
    'length': 'length episode_length ep_length ep_len traj_length trajectory_length',
    'episode': 'episode episode_id episode_index episode_idx episode_number episode_num episode_no eps_id ep '
    'ep_id trajectory trajectory_id traj traj_id',
    'step': 'step t timestep time_step step_id step_index step_idx frame_index',
    'time': 'time timestamp time_stamp datetime date_time date timestamp_utc timestamp_ms timestamp_ns '
    'unix_time time_s time_sec time_of_day',
    'env': 'env_id env_index env_idx env_num env_rank env worker_id worker',
    'solved': 'solved success is_success is_solved',
    'agent_info': 'agent_info policy_info info',
}
"""The names by which each role is known, the preferred one first. A plural counts too."""

_ESSENTIAL_ROLES = ('observation', 'action', 'reward')
NESTED_ROLES = ('observation', 'action', 'next_observation', 'agent_info')
FLAG_ROLES = ('terminated', 'truncated', 'end', 'start', 'solved')

_NAMES = {
    name + plural: role for role, names in ROLES.items() for name in names.split() for plural in ('', 's')
}
_LETTERS = {'observation': 's', 'action': 'a', 'reward': 'r'}
_ABOUT_AN_ACTION = '(log)?prob(s|ability|abilities)?|logp|logits?|propensity|masks?'
_ROW_NUMBER = re.compile(r'(unnamed(_\d+)?|index|level_0|index_level_\d+)?')


@dataclasses.dataclass(frozen=True)
class _ParsedName:
    """A name taken apart: 'obs/arm_2' is the stem 'obs', the keys ('arm',) and the index 2."""

    name: str
    stem: str
    keys: Path
    index: int | None

    @classmethod
    @functools.lru_cache(maxsize=1 << 16)
    def of(cls, name: str) -> '_ParsedName':
        whole = normalise(name)
        if whole in _NAMES:
            return cls(name, whole, (), None)
        numbered = re.fullmatch(r'(.*\D)(\d{1,9})[\])\s]*', name, re.DOTALL)
        if numbered and not normalise(numbered[1]):
            numbered = None
        stem, *keys = re.split(r'[/.]', numbered[1].rstrip(' _-./[(') if numbered else name.strip())
        limits.check_nesting(len(keys), f'The name {name!r:.80}')
        return cls(name, normalise(stem), tuple(keys), int(numbered[2]) if numbered else None)


def roles_in(names: Iterable[str]) -> set[str]:
    """Returns which of observation, action and reward `names` suggest, to tell a header from other lines."""
    prefixes = ('_'.join(normalise(name[:80]).split('_')[:count]) for name in names for count in (1, 2, 3))
    return set(_ESSENTIAL_ROLES).intersection(map(_NAMES.get, prefixes))


def resolve(names: Sequence[str], columns: Columns | None, *, is_table: bool) -> Layout:
    """Gives every name a place: as `columns` says, else by its spelling, else in 'agent_info'.

    Args:
        names: The columns or arrays.
        columns: The user's mapping.
        is_table: Whether `obs_x` and `obs_y` make a vector, as they do in a table, or a dict.
    """
    given = given_roles(columns)
    later = later_twins(names)
    present = [name for name in names if name not in later]
    if not roles_in(names) and {_ParsedName.of(name).stem for name in present} >= {*_LETTERS.values()}:
        given = _LETTERS | given
    layout: Layout = {}
    for role, spec in given.items():
        # A pattern or a stem does not sweep up 'x_next' with 'x'.
        is_blind = role in ('observation', 'action')
        layout.update(select((role,), spec, names, present if is_blind else names))
    taken = set(used_names(layout))
    unused = [name for name in names if name not in taken and not is_row_number(name)]
    rest = [_ParsedName.of(name) for name in unused if name not in later]
    # next_observation goes first, or observation would take 'obs_next_0' for one of its own.
    for role in sorted(ROLES, key=lambda role: role != 'next_observation'):
        if role not in given and role != 'agent_info' and role != ('length' if is_table else 'env'):
            found = _find(role, rest, is_table)
            layout.update(found)
            taken.update(used_names(found) if role != 'env' else ())  # Which is agent info as well.
            rest = [column for column in rest if column.name not in taken]
    if 'next_observation' not in given and not used_names(layout, 'next_observation'):
        layout.update(_following(layout, {name: later[name] for name in unused if name in later}))
        taken.update(used_names(layout, 'next_observation'))
    elif 'next_observation' not in given:
        _align_following(layout)
    rest = [_ParsedName.of(name) for name in unused if name not in taken]
    date = next((column for column in rest if normalise(column.name) == 'date'), None)
    if date and is_table and 'time' not in given:
        layout['time',] = [date.name, *used_names(layout, 'time')]
        rest.remove(date)
    done = next((column for column in rest if column.stem in ('done', 'dones') and not column.keys), None)
    if done and ('terminated',) in layout and ('end',) not in layout and 'end' not in given:
        layout['end',] = done.name  # Beside `terminated`, it can only mean that the episode is over.
        rest.remove(done)
    if 'agent_info' not in given:
        layout.update(_extras(rest, is_table))
    _check_complete(layout, names, given)
    return layout


def _following(layout: Layout, later: dict[str, str]) -> Layout:
    """Returns the leaves of the next observation, if each column of the observation has a later twin."""
    twins = {twin: name for name, twin in reversed(later.items())}
    if not twins.keys() >= set(used_names(layout, 'observation')):
        return {}
    return {
        ('next_observation', *keys): twins[leaf] if isinstance(leaf, str) else [twins[name] for name in leaf]
        for (role, *keys), leaf in layout.items()
        if role == 'observation'
    }


def _align_following(layout: Layout) -> None:
    """Stacks 'next_obs_y' and 'next_obs_x' in the order of 'state_x' and 'state_y'."""
    now, following = layout.get(('observation',)), layout.get(('next_observation',))
    if isinstance(now, list) and isinstance(following, list):
        order = {feature(name): index for index, name in enumerate(now)}
        if order.keys() == set(map(feature, following)):
            following.sort(key=lambda name: order[feature(name)])


def is_row_number(name: str) -> bool:
    """Says whether a name is one that pandas gives to its index."""
    return bool(_ROW_NUMBER.fullmatch(normalise(name)))


def check_alike(first: Layout, second: Layout, first_file: object, second_file: object) -> None:
    """Refuses two files that would stack columns of different names into one vector."""
    for path, ours in first.items():
        theirs = second.get(path)
        if (
            path[0] not in NESTED_ROLES
            or ours == theirs
            or not (isinstance(ours, list) and isinstance(theirs, list))
        ):
            continue
        for one, other in zip(ours, theirs, strict=False):
            if path[0] != 'next_observation' and feature(one) != feature(other):
                raise DataError(
                    f'{second_file} has {other!r} in its {"/".join(path)} where {first_file} has {one!r}. '
                    'Give them the same columns, choose some with the option columns, or read them apart.'
                )


def feature(name: str) -> str:
    """Returns 'x' for 'obs_x', 'Observation X' and 'next_obs_x'."""
    words = normalise(name).split('_')
    start = next((count for count in (2, 1) if _NAMES.get('_'.join(words[:count])) in NESTED_ROLES), 0)
    return '_'.join(words[start:])


def used_names(layout: Layout, *start: str) -> list[str]:
    """Returns the names in `layout`, or those at and beneath a role, or a role and its keys."""
    leaves = (leaf for path, leaf in layout.items() if path[: len(start)] == start)
    return [name for leaf in leaves for name in ([leaf] if isinstance(leaf, str) else leaf)]


def nest(leaves: Mapping[Path, Any]) -> dict[str, Any]:
    """Turns values by path into nested dicts."""
    tree: dict[str, Any] = {}
    for path, leaf in leaves.items():
        functools.reduce(lambda node, key: node.setdefault(key, {}), path[:-1], tree)[path[-1]] = leaf
    return tree


def has_borders(layout: Layout, columns: Columns | None) -> bool:
    """Says whether anything shows where episodes end, or the user has said that a file is one episode."""
    marks = ('episode', 'start', 'length', 'end', 'terminated', 'truncated', 'step', 'next_observation')
    return any(path[0] in marks for path in layout) or 'episode' in given_roles(columns)


def given_roles(columns: Columns | None) -> dict[str, Any]:
    """Returns the user's mapping, checked, under the roles' own names."""
    if not isinstance(columns, Mapping | None):
        raise wrong_value('columns', "a dict such as {'reward': 'score'}", columns)
    given = {}
    for key, spec in (columns or {}).items():
        if normalise(str(key)) not in _NAMES:
            raise UsageError(
                f'columns maps roles to the names in the file, but {key!r} is no role.'
                f'{suggestion(str(key), ROLES)} The roles are {", ".join(ROLES)}.'
            )
        given[_NAMES[normalise(key)]] = spec
    return given


def select(path: Path, spec: Any, names: Sequence[str], matchable: Sequence[str]) -> Layout:
    """Returns the leaves that the user's `spec` names for `path`. Patterns see only `matchable`."""

    def named(wanted: str) -> Layout:
        if wanted not in names:
            with contextlib.suppress(DataError):
                return _named(path, wanted, matchable)
        return _named(path, wanted, names)

    if spec is None:
        return {}
    if path == ('agent_info',) and isinstance(spec, str | list | tuple):
        spec = {name: name for name in ([spec] if isinstance(spec, str) else spec)}
    layout: Layout = {}
    if isinstance(spec, str):
        layout = named(spec)
    elif isinstance(spec, Mapping) and spec:
        for key, child in spec.items():
            layout.update(select((*path, str(key)), child, names, matchable))
    elif isinstance(spec, list | tuple) and spec and all(isinstance(name, str) for name in spec):
        layout = {path: [name for each in spec for name in used_names(named(each))]}
    if path == ('time',) and layout:  # A date and a time of day may lie apart.
        return layout if len(used_names(layout)) > 1 else {path: used_names(layout)[0]}
    if path[0] not in NESTED_ROLES and len(used_names(layout)) == 1:
        return {path: used_names(layout)[0]}
    if not layout or path[0] not in NESTED_ROLES:
        allowed = 'a name, a list of names or a dict of these' if path[0] in NESTED_ROLES else 'one name'
        raise wrong_value(f'columns[{path[0]!r}]', f'{allowed}, or None', spec)
    return layout


def _named(path: Path, wanted: str, names: Sequence[str]) -> Layout:
    """Finds `wanted` as a name, as the stem of numbered or nested names, or as a pattern."""
    key = normalise(wanted)
    if wanted in names:
        return {path: wanted}
    if '*' in wanted:
        matches = [name for name in names if fnmatch.fnmatchcase(name.strip().lower(), wanted.lower())]
        columns = [_ParsedName.of(name) for name in matches]
        if len({(column.stem, column.keys) for column in columns}) == 1:
            matches = [column.name for column in sorted(columns, key=lambda column: column.index or 0)]
        if matches:
            return {path: matches}
    elif alike := [name for name in names if normalise(name) == key]:
        return {path: alike[0]}
    elif beneath := [
        dataclasses.replace(column, keys=column.keys[depth:])
        for column in map(_ParsedName.of, names)
        for depth in range(len(column.keys) + 1)
        if normalise('_'.join((column.stem, *column.keys[:depth]))) == key
    ]:
        return _leaves(path, beneath)
    raise DataError(
        f'columns[{path[0]!r}] names {wanted!r}, which is not there.{suggestion(wanted, names)} '
        f'{_listed(names)}'
    )


def _find(role: str, columns: list[_ParsedName], is_table: bool) -> Layout:
    """Returns the leaves of `role` by its most preferred name that is present."""
    stems = [stem for stem, other in _NAMES.items() if other == role]
    for stem in stems:
        matches = [column for column in columns if column.stem == stem]
        if role not in NESTED_ROLES:
            matches = [column for column in matches if not column.keys and column.index is None]
        if matches:
            return _leaves((role,), matches)
    for stem in stems if role in NESTED_ROLES else ():
        parts = {
            column.name: normalise(column.name).removeprefix(f'{stem}_')
            for column in columns
            if normalise(column.name).startswith(f'{stem}_')
            and not (role == 'action' and has_word(column.name, _ABOUT_AN_ACTION))
        }
        if parts:
            return {(role,): list(parts)} if is_table else {(role, key): name for name, key in parts.items()}
    return {}


def _leaves(path: Path, columns: list[_ParsedName]) -> Layout:
    """Nests `columns` under `path` by their keys, and stacks those that are numbered."""
    groups: dict[Path, list[_ParsedName]] = {}
    for column in columns:
        groups.setdefault(path + column.keys, []).append(column)
    layout: Layout = {}
    for leaf, group in groups.items():
        rivals = [column for depth in range(1, len(leaf)) for column in groups.get(leaf[:depth], ())]
        numbered = {column.index: column.name for column in group if column.index is not None}
        if rivals or (len(group) > 1 and len(numbered) < len(group)):
            first, second = [*rivals, *sorted(group, key=lambda column: column.index or 0)][:2]
            raise DataError(
                f'both {first.name!r} and {second.name!r} could be the {"/".join(leaf)}. Rename one, or '
                f'choose with columns={{{path[0]!r}: {first.name!r}}}.'
            )
        expected = range(min([1, *numbered]), max(numbered, default=0))
        absent = next((index for index in expected if index not in numbered), None)
        if absent is not None:
            raise DataError(
                f'there is {numbered[max(numbered)]!r} but no number {absent} like it. If that is intended, '
                f'list the names: columns={{{path[0]!r}: [...]}}.'
            )
        layout[leaf] = [numbered[index] for index in sorted(numbered)] or group[0].name
    return layout


def _extras(columns: list[_ParsedName], is_table: bool) -> Iterator[tuple[Path, str | list[str]]]:
    """Places the remaining columns in 'agent_info'. Those that do not nest or stack keep their whole name."""
    groups: dict[str, list[_ParsedName]] = {}
    for column in columns:
        path = (column.stem, *column.keys)
        if not is_table:  # An array's name is not typed by hand, and a number in it is no index.
            path = tuple(column.name.split('/'))
            column = dataclasses.replace(column, index=None)
        if len(path) > 1 and _NAMES.get(path[0]) == 'agent_info':
            path = path[1:]
        groups.setdefault(path[0], []).append(dataclasses.replace(column, keys=path[1:]))
    for key, group in groups.items():
        try:
            is_lone = len(group) == 1 and group[0].index is not None
            layout = {} if is_lone else _leaves(('agent_info', key), group)
        except DataError:
            layout = {}
        yield from layout.items() or [(('agent_info', normalise(each.name)), each.name) for each in group]


def _check_complete(layout: Layout, names: Sequence[str], given: dict[str, Any]) -> None:
    if not used_names(layout, 'action') and {'r', 'l', 't'} <= set(names):
        raise DataError(
            "it is a Monitor log, with each episode's return (r), length (l) and time (t), but no steps to "
            'learn from. Record the observation, action and reward of every step, one row each.'
        )
    for role in _ESSENTIAL_ROLES:
        if not used_names(layout, role) and not (role == 'reward' and role in given):
            without = " Without rewards, set columns={'reward': None}." if role == 'reward' else ''
            example = "['a name', 'another']" if role == 'observation' else "'its name'"
            near = [name for name in names if role[:2] in name.lower()]  # Not 'Intervention', for its ending.
            raise DataError(
                f'nothing is named as the {role}.{suggestion(role, near)} {_listed(names)} '
                f"Rename one, or map it with columns={{'{role}': {example}}}.{without}"
            )
    now = {path[1:] for path in layout if path[0] == 'observation'}
    following = {path[1:] for path in layout if path[0] == 'next_observation'}
    if following and following != now:
        raise DataError(
            f'the next observation has other parts than the observation. {_listed(names)} Map both, or set '
            "columns={'next_observation': None}."
        )


def _listed(names: Sequence[str]) -> str:
    shown = ', '.join(f'{name!r:.40}' for name in names[:20])
    return f'The names are {shown}{", ..." if len(names) > 20 else ""}.'
