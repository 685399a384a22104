"""Actions that a table writes as words, such as 'left' and 'right'."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np

from episodic_trainer.core.errors import DataError, suggestion, wrong_value
from episodic_trainer.formats.io.remarks import warn
from episodic_trainer.formats.tables import cells
from episodic_trainer.formats.tables.cells import Describe, Values

MAX_WORDS = 10_000

# Numbers with or without a unit, lists, 'tensor(3)', formulas and a spreadsheet's errors.
_NO_WORD = re.compile(r'[-+−.,$€£\s]*\d|[\[({#=].|[\w.]+\([-\d\[]|[-+]?inf(inity)?$', re.IGNORECASE)
_FIX = 'Write them alike or, if each is an action of its own, list them all in action_words=[...].'
_BLANKS = ('', 'nan', 'na', 'n/a', '#n/a', '<na>', 'null')


class ActionWords:
    """Numbers the words of all the files of a dataset: as the user has listed them, or else in sorted order.

    Attributes:
        numbers: The number of each word, after `settle`; empty if actions are not words.
        has_numbers: Whether the actions have turned out to be numbers.
    """

    def __init__(self, words: Sequence[str] | None = None) -> None:
        is_list = isinstance(words, list | tuple) and all(isinstance(word, str) and word for word in words)
        if words is not None and not (is_list and 0 < len(words) == len(set(map(_tidy, words)))):
            raise wrong_value('action_words', "a list of different words, such as ['left', 'right']", words)
        self.numbers = {_tidy(word): number for number, word in enumerate(words or ())}
        self._seen: dict[str, str] = {}
        self._has_words, self.has_numbers = bool(words), False

    def parse(self, column: Any, describe: Describe) -> Values | None:
        """Returns the number of each cell, or `None` if they are not words. Before `settle`, all are 0."""
        if not self._has_words and not cells.is_text(column):
            self.has_numbers = not cells.pa.types.is_null(column.type)
            return None
        distinct, indices = cells.distinct_cells(column)
        texts = ['' if cell is None else _tidy(str(cell)) for cell in distinct]
        blank = np.array([text.lower() in _BLANKS and text not in self.numbers for text in texts], bool)
        filled = {code: text for code, text in enumerate(texts) if not blank[code]}
        if not self._has_words and any(map(_NO_WORD.match, filled.values())):
            self.has_numbers = True
            return None
        for code, text in filled.items():
            if text not in self.numbers and text not in self._seen:
                self._add(text, describe(int((indices == code).argmax())))
        if not self._has_words:  # 'true' and 'none' are words only beside others.
            return None
        return np.array([self.numbers.get(text, 0) for text in texts], np.int64)[indices], blank[indices]

    def _add(self, word: str, place: str) -> None:
        if self.numbers:
            hint = suggestion(word, self.numbers)
            raise DataError(f'{place} is not among the action_words, {list(self.numbers)!r:.200}.{hint}')
        if _NO_WORD.match(word):
            raise DataError(f'{place} is not a word, as the actions before it are. {_FIX}')
        if len(self._seen) == MAX_WORDS:
            raise DataError(f'{place} is beyond the limit of {MAX_WORDS:,} different words as actions.')
        self._seen[word] = place
        self._has_words |= not cells.is_keyword(word)

    def settle(self) -> None:
        """Fixes the numbering, once every file has been parsed."""
        if self.numbers or not self._has_words:
            return
        spellings: dict[str, str] = {}
        for word, place in self._seen.items():
            if (other := spellings.setdefault(_gist(word), word)) != word:
                raise DataError(f'{place} differs from {other!r} only in case or punctuation. {_FIX}')
        self.numbers |= {word: number for number, word in enumerate(sorted(self._seen, key=str.casefold))}
        if all(word.lower() in cells.FLAG_LETTERS for word in self._seen):
            warn(
                f'{next(iter(self._seen.values()))} is read as a word and not as a flag, so the actions are '
                f'{self.numbers}. To confirm or change that order, set action_words={list(self.numbers)}.'
            )


def _tidy(text: str) -> str:
    """Writes accents, wide letters and spaces in one way."""
    return ' '.join(unicodedata.normalize('NFKC', text).replace('\0', '').split())


def _gist(word: str) -> str:
    """Returns what two spellings of a word share. Signs are kept, as 'x+' and 'x-' are different actions."""
    return re.sub(r'[ _.,!\'"]', '', word.casefold()) or word
