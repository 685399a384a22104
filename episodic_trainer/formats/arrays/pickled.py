"""Pickled dicts of arrays: one for each episode, one for each step, or one for all. No code is run."""

import contextlib
import functools
import pathlib
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from episodic_trainer.core.errors import DataError
from episodic_trainer.formats.arrays import flat
from episodic_trainer.formats.io import limits, pickles
from episodic_trainer.formats.rows.columns import resolve, roles_in, used_names

TITLE = 'pickled arrays'
_START = re.compile(rb'\x80[\x02-\x05](\x95.{8})?([\](}]|(c|\x8c.)collections)', re.DOTALL)
_Leaves = dict[str, np.ndarray | None]
"""Arrays by path. `None` stands for anything else."""


def detect(path: pathlib.Path) -> bool:
    """Says whether `path` is a pickled list or dict with keys for observations and actions."""
    with path.open('rb') as file:
        if not _START.match(file.read(32)):
            return False
        file.seek(0)
        found: set[str] = set()
        for text in pickles.first_texts(file):
            found |= roles_in([text])
            if found >= {'observation', 'action'}:
                return True
    return False


@contextlib.contextmanager
def _open(path: pathlib.Path) -> Iterator[flat.Arrays]:
    limits.check_record_size(path.stat().st_size, 'The pickle')
    content = pickles.load_data(path.read_bytes())
    if isinstance(content, dict):
        yield _as_arrays(_leaves(content))
        return
    if not (isinstance(content, list | tuple) and content and all(isinstance(e, dict) for e in content)):
        raise DataError('it should hold a list with a dict of arrays for each episode.')
    entries = [_leaves(entry) for entry in content]
    actions = next((name for name in entries[0] if 'action' in roles_in([name])), None)
    if actions is None or any(entry.get(actions) is None for entry in entries):
        raise DataError(f"each of its dicts needs numbers under 'action', but the first has {[*entries[0]]}.")
    if _is_step(entries[0], actions):
        yield _as_arrays(_leaves(content))
        return
    with contextlib.suppress(DataError):  # 'action_probs' may come before 'action'.
        actions = used_names(resolve([*entries[0]], {'reward': None}, is_table=False), 'action')[0]
    lengths = [len(np.atleast_1d(entry.get(actions))) for entry in entries]  # type: ignore[arg-type]
    names = dict.fromkeys(name for entry in entries for name in entry)
    arrays = _as_arrays(
        {name: _joined(name, [each.get(name) for each in entries], lengths) for name in names}
    )
    arrays.borders = np.cumsum([0, *lengths])
    yield arrays


open_files = functools.partial(flat.open_files, 'Pickled arrays', _open, expects_timeouts=False)


def _is_step(entry: _Leaves, actions: str) -> bool:
    """Says whether a dict holds one step, and not one episode."""
    shapes = {name: leaf.shape for name, leaf in entry.items() if leaf is not None}
    if len(shapes[actions]) != 1:
        return not shapes[actions]
    # These are the steps of discrete actions, or else the parts of one continuous action.
    count = shapes[actions][0]
    others = (shape for name, shape in shapes.items() if roles_in([name]) and '/' not in name)
    return any(shape[:1] not in ((count,), (count + 1,)) for shape in others)


def _leaves(node: Any, path: str = '') -> _Leaves:
    """Flattens dicts. A list is a time axis, also where it lists dicts."""
    if isinstance(node, list | tuple) and node and all(isinstance(each, dict) for each in node):
        keys = dict.fromkeys(key for each in node for key in each)
        limits.check_array((len(keys), len(node)), 64, f'The list {path!r}')
        node = {key: [each.get(key) for each in node] for key in keys}
    if isinstance(node, dict):
        parts = (_leaves(child, f'{path}/{key}' if path else str(key)) for key, child in node.items())
        return {name: leaf for part in parts for name, leaf in part.items()}
    try:
        array = np.asarray(node) if _is_numbers(node) else None
    except ValueError:
        array = None
    return {path: array if array is not None and array.dtype.kind in 'biuf' else None}


def _is_numbers(node: Any) -> bool:
    if isinstance(node, list | tuple):
        return all(map(_is_numbers, node))
    return isinstance(node, np.ndarray | int | float)


def _joined(name: str, parts: list[Any], lengths: list[int]) -> np.ndarray | None:
    """Puts the episodes' arrays one after another, unless they do not fit together."""
    if all(part is not None and not part.ndim for part in parts):
        return np.array(parts)
    shapes = [None if part is None or not part.ndim else part.shape for part in parts]
    forms = [shape and (shape[0] - length, shape[1:]) for shape, length in zip(shapes, lengths, strict=True)]
    odd = next(
        (i for i, form in enumerate(forms) if not form or form != forms[0] or form[0] not in (0, 1)), None
    )
    if odd is None:
        return np.concatenate(parts)
    if roles_in([name]) and any(shapes):
        has = f'has the shape {shapes[odd]}' if shapes[odd] else 'is missing or no array of numbers'
        raise DataError(
            f'in episode {odd}, of {lengths[odd]} actions, {name!r} {has}. It needs a row for each step, '
            'alike in every episode.'
        )
    return None


def _as_arrays(leaves: _Leaves) -> flat.Arrays:
    arrays = flat.Arrays({name: flat.Array.of(leaf) for name, leaf in leaves.items() if leaf is not None})
    arrays.unread = {name: 'not numbers for each step' for name in leaves if name not in arrays}
    return arrays
