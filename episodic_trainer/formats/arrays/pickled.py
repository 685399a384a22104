"""Pickled dicts of arrays: one for each episode, one for each step, or one for all. No code is run."""

import collections
import contextlib
import functools
import pathlib
import re
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from episodic_trainer.core.errors import DataError
from episodic_trainer.formats.arrays import flat
from episodic_trainer.formats.inventory import brief
from episodic_trainer.formats.io import limits, pickles
from episodic_trainer.formats.rows.blocks import END_FLAGS
from episodic_trainer.formats.rows.columns import ROLES, resolve, roles_in, used_names
from episodic_trainer.formats.rows.names import has_word, normalise

TITLE = 'pickled arrays'
_START = re.compile(rb'\x80[\x02-\x05](\x95.{8})?([\](}]|(c|\x8c.)collections)', re.DOTALL)
_DESCRIBING = 'mean|std|min|max|dim|size|shape|space'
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
            if (roles := roles_in([text])) and not has_word(text, _DESCRIBING):
                found |= roles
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
    actions = _actions(entries[0])
    if _is_step(entries[0], actions):
        yield _as_arrays(_leaves(content))
        return
    essential = {
        name for entry in entries for name, leaf in entry.items() if leaf is not None and _is_needed(name)
    }
    for index, entry in enumerate(entries):
        if lacking := [name for name in sorted({actions, *essential}) if entry.get(name) is None]:
            raise DataError(f'in episode {index}, {lacking[0]!r} is missing or no array of numbers.')
    parts = _by_key(entries)
    lengths = [len(part) for part in parts[actions]]
    arrays = _as_arrays({name: _joined(name, each, lengths) for name, each in parts.items()})
    arrays.borders = np.cumsum([0, *lengths])
    yield arrays


open_files = functools.partial(flat.open_files, 'Pickled arrays', _open, expects_timeouts=False)


def _actions(entry: _Leaves) -> str:
    """Returns the name of the actions or, if they have an unusual one, of an array of the usual length."""
    lengths = {name: len(np.atleast_1d(leaf)) for name, leaf in entry.items() if leaf is not None}
    if not lengths:
        raise DataError(f'its first dict has no arrays of numbers, but only {brief(entry) or "nothing"}.')
    with contextlib.suppress(DataError):
        return used_names(resolve(list(lengths), {'reward': None}, is_table=False), 'action')[0]
    usual = min(statistics.multimode(lengths.values()))
    return next(name for name, length in lengths.items() if length == usual)


def _is_needed(name: str) -> bool:
    return _role(name) in ('observation', 'action', 'reward', 'next_observation', *END_FLAGS)


@functools.lru_cache(maxsize=1024)
def _role(name: str) -> str | None:
    stem = normalise(name.partition('/')[0])
    return next(
        (role for role, names in ROLES.items() if {stem, stem.removesuffix('s')} & {*names.split()}), None
    )


def _by_key(dicts: Sequence[dict[Any, Any]]) -> dict[Any, list[Any]]:
    """Turns a list of dicts into a dict of lists. A key that some of them lack gets only a `None`."""
    counts = collections.Counter(key for each in dicts for key in each)
    return {key: [each[key] for each in dicts] if n == len(dicts) else [None] for key, n in counts.items()}


def _is_step(entry: _Leaves, actions: str) -> bool:
    """Says whether a dict holds one step, and not one episode."""
    action = np.asarray(entry[actions])
    if action.ndim != 1:
        return not action.ndim
    # These are the steps of discrete actions, or else the parts of one continuous action.
    arrays = [(_role(name), leaf) for name, leaf in entry.items() if leaf is not None]
    rows = [(role, leaf) for role, leaf in arrays if role in ('observation', 'reward')]
    if any(not leaf.ndim or len(leaf) - len(action) not in (0, 1) for _, leaf in rows):
        return True
    has_one_flag = any(role in END_FLAGS and not leaf.ndim for role, leaf in arrays)
    are_vectors = all(role == 'observation' and leaf.ndim == 1 for role, leaf in rows)
    return action.dtype.kind == 'f' and has_one_flag and are_vectors


def _leaves(node: Any, path: str = '') -> _Leaves:
    """Flattens dicts. A list is a time axis, also where it lists dicts."""
    if isinstance(node, list | tuple) and node and all(isinstance(each, dict) for each in node):
        node = _by_key(node)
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
    if any(part is None for part in parts):
        return None
    if not any(part.ndim for part in parts):
        return np.array(parts)
    pairs = zip(map(np.atleast_1d, parts), lengths, strict=True)
    forms = [(len(part) - length, part.shape[1:]) for part, length in pairs]
    odd = [index for index, form in enumerate(forms) if form != forms[0] or form[0] not in (0, 1)]
    if odd and _is_needed(name):
        raise DataError(
            f'in episode {odd[0]}, of {lengths[odd[0]]} actions, {name!r} has the shape '
            f'{parts[odd[0]].shape}. It needs a row for each step, alike in every episode.'
        )
    return None if odd else np.concatenate(parts)


def _as_arrays(leaves: _Leaves) -> flat.Arrays:
    arrays = flat.Arrays({name: flat.Array.of(leaf) for name, leaf in leaves.items() if leaf is not None})
    arrays.unread = {name: 'not numbers for each step' for name in leaves if name not in arrays}
    return arrays
