"""The spelling of column names."""

import functools
import re
from collections.abc import Iterable

# x', x(t+1), nextobs and obs2, whose marks are no words of their own.
_LATER_SIGN = re.compile(
    r"['′’](?=[^']*$)|(?<![a-z])t\s*\+\s*1(?!\d)|\+\s*1$|^next(?=obs|state)"
    r'|(?:(?<=^s)|(?<=^obs)|(?<=^state)|(?<=^observation))2(?!\d)',
    re.IGNORECASE,
)
_LATER_WORD = re.compile(r'(?<![^_])(next|nxt|new|prime|after|successor|tp_?1|t_?plus_?1)(?![^_])')
_PRESENT_WORD = re.compile(r'(?<![^_])(t|now|cur|curr|current|old|before)(?![^_])')


@functools.lru_cache(maxsize=1 << 16)
def normalise(name: str) -> str:
    """Spells 'Next Obs[3]' and 'nextObs3' alike: 'next_obs_3'."""
    spaced = re.sub(r'(?<=[a-z])(?=[A-Z])|(?<=[A-Za-z])(?=\d+\W*$)', '_', name)
    return re.sub(r'[\W_]+', '_', spaced.lower()).strip('_')


def has_word(name: str, words: str) -> bool:
    """Says whether whole words of a name match the regular expression `words`."""
    return bool(re.search(f'(?<![^_])({words})(?![^_])', normalise(name)))


def later_twins(names: Iterable[str]) -> dict[str, str]:
    """Pairs each name such as 'next_x', 'x_next' or "x'" with the 'x' whose next value it holds."""
    tenses = {name: _tense(name) for name in names}
    present = {key: name for name, (key, is_later) in reversed(tenses.items()) if not is_later}
    return {name: present[key] for name, (key, is_later) in tenses.items() if is_later and key in present}


@functools.lru_cache(maxsize=1 << 16)
def _tense(name: str) -> tuple[str, bool]:
    """Returns a name without its words of time, and whether they speak of the next step."""
    unquoted = re.sub(r"'([^']*)'", r'\1', name.strip())
    bare, count = _LATER_WORD.subn('', normalise(_LATER_SIGN.sub(' next ', unquoted)))
    return normalise(_PRESENT_WORD.sub('', bare)) or normalise(bare), count > 0
