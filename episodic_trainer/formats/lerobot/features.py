"""Works out what each feature of a LeRobot dataset stands for."""

import collections
import re
from collections.abc import Iterable
from typing import Any

from episodic_trainer.core.errors import DataError, UsageError
from episodic_trainer.formats.rows.columns import Columns, Layout, given_roles, select, used_names

Features = dict[str, dict[str, Any]]
"""As in `info.json`: each has a 'dtype' and a 'shape'."""

TASK = 'task_index'
COUNTERS = ('timestamp', 'frame_index', 'episode_index', 'index', TASK)
"""The features that LeRobot adds to every dataset."""

SCALAR_ROLES = {
    'reward': ('next.reward', 'reward', 'rewards'),
    'terminated': ('next.terminated', 'next.done', 'is_terminal', 'terminated', 'done'),
    'truncated': ('next.truncated', 'truncated'),
    'solved': ('next.success', 'success', 'is_success'),
    'discount': ('next.discount',),
}
"""The names for each role that has one number a step, the preferred one first."""

_ROLES = ('observation', 'action', 'agent_info', *SCALAR_ROLES)


def is_camera(feature: dict[str, Any]) -> bool:
    return feature['dtype'] in ('video', 'image')


def unreadable(features: Features) -> dict[str, str]:
    """Returns why some features cannot be read."""
    reasons = {}
    for name, feature in features.items():
        details = feature.get('info') or feature.get('video_info') or {}
        if feature['dtype'] == 'video' and (details.get('video.is_depth_map') or details.get('is_depth_map')):
            reasons[name] = 'a video of depths, which cannot be read'
        elif not re.fullmatch(r'video|image|string|bool|u?int\d+|float\d+', feature['dtype']):
            reasons[name] = f'of the dtype {feature["dtype"]:.40}, which cannot be read'
    return reasons


def by_convention(features: Features, *, has_tasks: bool) -> Layout:
    """Places the features by their names. What has no other role is agent info."""
    names = [name for name in features if name not in COUNTERS]
    layout: Layout = {}
    for role, known in {'action': ('action', 'actions'), **SCALAR_ROLES}.items():
        if present := [name for name in known if name in names]:
            layout[role,] = present[0]
    if ('action',) not in layout:
        parts = {name: re.fullmatch(r'actions?\.(.+)', name) for name in names}
        layout |= {('action', part[1]): name for name, part in parts.items() if part}
    seen = [
        name
        for name in names
        if name.startswith('observation.')
        or name in ('observation', 'state')
        or (is_camera(features[name]) and not name.startswith('next.'))
    ]
    layout |= {('observation', key): name for name, key in _short_keys(seen).items()}
    if has_tasks and TASK in features:
        layout.setdefault(('observation', 'task'), TASK)
    taken = set(used_names(layout))
    return layout | {('agent_info', n): n for n in names if n not in taken and not is_camera(features[n])}


def _short_keys(names: list[str]) -> dict[str, str]:
    """Gives 'observation.state' the key 'state', and 'observation.images.top' 'top'. Rivals stay whole."""
    short = {name: re.sub(r'^observation\.(images\.)?(?=.)', '', name) for name in names}
    counts = collections.Counter([*short.values(), 'task'])
    return {name: key if counts[key] == 1 else name for name, key in short.items()}


def with_columns(layout: Layout, names: Iterable[str], columns: Columns | None) -> Layout:
    """Returns `layout` with the roles that the user has mapped replaced."""
    names, given = list(names), given_roles(columns)
    chosen: Layout = {}
    for role, spec in given.items():
        if role in _ROLES:
            chosen |= select((role,), spec, names, names)
        elif spec not in (None, *COUNTERS):
            raise UsageError(
                f'In a LeRobot dataset, columns can map {", ".join(_ROLES)}, but not {role}. To read its '
                "Parquet files as plain tables, without cameras and tasks, set format='tables'."
            )
    taken = set(used_names(chosen))
    kept = {
        path: name
        for path, name in layout.items()
        if path[0] not in given and not (path[0] == 'agent_info' and name in taken)
    }
    layout = kept | chosen
    for role in ('observation', 'action'):
        if not used_names(layout, role):
            raise DataError(
                f'no feature is named as the {role}. The features are {", ".join(names):.1000}. Choose with '
                f"columns={{'{role}': 'its name'}}."
            )
    return layout


def element_names(features: Features) -> dict[str, list[str]]:
    """Returns the names of the elements of each vector that has them."""
    found = {}
    for name, feature in features.items():
        names = feature.get('names')
        if isinstance(names, dict):  # As in {'motors': [...]}.
            names = [each for group in names.values() if isinstance(group, list) for each in group]
        if isinstance(names, list) and [len(names)] == feature['shape']:
            found[name] = names
    return found
