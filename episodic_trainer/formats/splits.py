"""The splits into which files sort their episodes: the option `split`, and which episodes are held out."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeVar

from episodic_trainer.core.episodes import SPLIT
from episodic_trainer.core.errors import UsageError, suggestion

_Key = TypeVar('_Key')

ALL = 'all'
_HELD_OUT = dict.fromkeys(('val', 'valid', 'validation', 'eval', 'dev'), 'validation') | {'test': 'test'}


def choose_split(
    episodes: Iterable[_Key], splits: Mapping[str, Collection[_Key]], split: str | None, what: object
) -> dict[_Key, dict[str, Any]]:
    """Returns the episodes to read, in their order, each with the entries for its `info`.

    They get a `SPLIT` only if some of them are held out and some are not. So a split that is asked for by
    name can be trained on, and data that is all 'train' is divided as data without splits is.

    Args:
        episodes: All of them, by any kind of key.
        splits: The keys in each split that the files name. Splits may overlap.
        split: The user's option: a name, or `None` or 'all' for every episode.
        what: The file or folder, for messages.
    """
    if split not in (None, ALL) and split not in list(splits):
        fix = f'Pass split= one of {list(splits)}.' if splits else 'It names no splits, so leave that out.'
        raise UsageError(f'{what} has no split {split!r}.{suggestion(str(split), splits)} {fix}')
    wanted = set(splits[split]) if split is not None and split in splits else None
    held = {key: kind for name in splits if (kind := _held_out_as(name)) for key in splits[name]}
    kinds = {key: held.get(key, 'train') for key in episodes if wanted is None or key in wanted}
    is_divided = 'train' in kinds.values() and len(set(kinds.values())) > 1
    return {key: {SPLIT: kind} if is_divided else {} for key, kind in kinds.items()}


def _held_out_as(name: str) -> str | None:
    """Goes by the first word: 'val_seen' is held out, but '20_percent_valid' belongs to another division."""
    return _HELD_OUT.get(re.split(r'[\W_\d]', name.lower())[0])
