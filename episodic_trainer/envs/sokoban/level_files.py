"""The text files that hold Sokoban levels: Boxoban, .xsb and .sok."""

import functools
import itertools
import os
import pathlib
import re
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from episodic_trainer.config.registry import configurable
from episodic_trainer.core.errors import DataError, UsageError
from episodic_trainer.envs.sokoban.level_arrays import from_squares
from episodic_trainer.support.text import read_text

Paths: TypeAlias = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

MAX_SIDE = 256
MAX_FILE_BYTES = 256 << 20

_SUFFIXES = ('.txt', '.xsb', '.sok')
_SQUARE = '[-_ #$b.*B@p+P]'
# A row between walls that holds a piece is a row even with a stray character, which is then reported.
_ROW = re.compile(rf'[-_ \d(|]*[#*B](?:{_SQUARE}|[\d()|])*(?<!\d)| *#(?=.*[$@])(?!.*[a-z]{{3}}).*#')
_COMMENT = re.compile(r'(?im)^comment: *\n(?:(?!comment:).*\n)*?comment[-_]end')
_INVISIBLE = str.maketrans({'\xa0': ' ', '\u200b': None, '\x1a': None})


@configurable
def read_sokoban_levels(path: Paths) -> list[np.ndarray]:
    """Returns the levels in Boxoban, .xsb or .sok files, in order.

    Each is `[H, W, 4]` uint8, with planes for walls, boxes, goals and the player. Titles, comments and
    solutions are skipped, and run-length encoding is expanded.

    Args:
        path: A file, a folder of .txt, .xsb and .sok files, or a list of either.

    Raises:
        DataError: With the file and line, if a level cannot be played.
    """
    return [level for file in _find_files(path) for level in _read_file(file)]


class LevelSet:
    """Levels that many environments share, and that copying an environment leaves shared."""

    def __init__(self, files: Sequence[pathlib.Path]) -> None:
        self.name = str(files[0]) if len(files) == 1 else f'{files[0]} and the other files'
        self.levels = [level for file in files for level in _read_file(file)]
        self.shape = tuple(max(level.shape[axis] for level in self.levels) for axis in (0, 1))

    def __deepcopy__(self, memo: dict[int, Any]) -> 'LevelSet':
        return self


def shared_levels(path: Paths) -> LevelSet:
    """Reads the levels, unless that was done lately and the files have not changed."""
    files = [(file.absolute(), file.stat()) for file in _find_files(path)]
    return _cached(tuple((file, status.st_mtime_ns, status.st_size) for file, status in files))


@functools.lru_cache(maxsize=4)
def _cached(stamps: tuple[tuple[pathlib.Path, int, int], ...]) -> LevelSet:
    return LevelSet([file for file, _, _ in stamps])


def _find_files(paths: Paths) -> list[pathlib.Path]:
    listed: Sequence[Any] = paths if isinstance(paths, list | tuple) else [paths]
    if not listed or not all(isinstance(each, str | os.PathLike) and os.fspath(each) for each in listed):
        raise UsageError(f'Sokoban levels come from a file, a folder or a list of them, not {paths!r:.80}.')
    files = []
    for path in (pathlib.Path(each).expanduser() for each in listed):
        if not path.exists():
            raise DataError(f'There is no file or folder of Sokoban levels at {path}.')
        if not path.is_dir():
            files.append(path)
            continue
        found = [
            file
            for file in sorted(path.iterdir())
            if file.suffix.lower() in _SUFFIXES and not file.name.startswith('.') and file.is_file()
        ]
        if not found:
            raise DataError(f'{path} holds no .txt, .xsb or .sok file. Name the folder that does.')
        files += found
    return files


def _read_file(file: pathlib.Path) -> list[np.ndarray]:
    levels = []
    for number, rows in _boards(read_text(file, MAX_FILE_BYTES)):
        try:
            levels.append(_parse(rows))
        except UsageError as error:
            raise DataError(f'{file}, line {number}: {error}') from None
    if not levels:
        raise DataError(f'{file} holds no Sokoban level: rows of the characters # @ + $ * . and space.')
    return levels


def _boards(text: str) -> Iterator[tuple[int, list[str]]]:
    """Yields each run of board rows, with the number of its first line."""
    text = text.translate(_INVISIBLE).expandtabs()
    text = _COMMENT.sub(lambda comment: '\n' * comment[0].count('\n'), text)
    lines = enumerate((line.partition(';')[0].rstrip() for line in text.split('\n')), 1)
    for is_board, run in itertools.groupby(lines, lambda line: bool(_ROW.fullmatch(line[1]))):
        numbers, rows = zip(*run, strict=True)
        # Walls alone are a banner, and one row is a title.
        if is_board and (len(rows) > 1 or '|' in rows[0]) and re.search('[$b.@p+P]', ''.join(rows)):
            yield numbers[0], list(rows)


def _parse(rows: list[str]) -> np.ndarray:
    rows = [row for line in rows for row in _expand(line).split('|') if row]
    width = max(map(len, rows), default=0)
    if max(width, len(rows)) > MAX_SIDE:
        raise UsageError(f'The level is larger than {MAX_SIDE} squares a side.')
    squares = ''.join(row.ljust(width) for row in rows)
    if stray := re.sub(_SQUARE, '', squares):
        raise UsageError(f'The level holds {stray[0]!r}, but a square is one of # @ + $ * . and space.')
    return from_squares(squares, len(rows), width)


def _expand(line: str) -> str:
    """Undoes run-length encoding, as in '3#' and '2(#-)'."""

    def repeat(match: re.Match[str]) -> str:
        count = int(match[1][:9] or 1)
        if len(match.string) + count * len(match[2]) > MAX_SIDE**2:
            raise UsageError(f'The level is larger than {MAX_SIDE} squares a side.')
        return match[2] * count

    while re.search(r'[\d()]', line):
        shorter = re.sub(r'(\d+)([^\d()])', repeat, line, count=1)
        if shorter == line:
            shorter = re.sub(r'(\d*)\(([^\d()]*)\)', repeat, line, count=1)
        if shorter == line:
            raise UsageError(f'The row {line!r:.60} has a count or a bracket that applies to nothing.')
        line = shorter
    return line
