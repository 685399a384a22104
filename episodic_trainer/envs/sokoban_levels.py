"""Sokoban levels as arrays, and the text files that hold them: Boxoban, .xsb and .sok."""

import codecs
import functools
import itertools
import os
import pathlib
import re
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from episodic_trainer.data.config import configurable
from episodic_trainer.data.errors import DataError, UsageError, check_count

Paths: TypeAlias = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

WALL, BOX, GOAL, PLAYER = range(4)
N_PLANES = 4
MAX_SIDE = 256

_SUFFIXES = ('.txt', '.xsb', '.sok')
# The first character of each group is the one that is written.
_SQUARES = {
    ' -_': (),
    '#': (WALL,),
    '$b': (BOX,),
    '.': (GOAL,),
    '*B': (BOX, GOAL),
    '@p': (PLAYER,),
    '+P': (GOAL, PLAYER),
}
_PLANES = np.zeros((128, N_PLANES), np.uint8)
for _characters, _planes in _SQUARES.items():
    _PLANES[list(_characters.encode())] = [plane in _planes for plane in range(N_PLANES)]

_SQUARE = '[-_ #$b.*B@p+P]'
# A row between walls that holds a piece is a row even with a stray character, which is then reported.
_ROW = re.compile(rf'[-_ \d(|]*[#*B](?:{_SQUARE}|[\d()|])*(?<!\d)| *#(?=.*[$@])(?!.*[a-z]{{3}}).*#')
_COMMENT = re.compile(r'(?im)^comment: *\n(?:(?!comment:).*\n)*?comment[-_]end')
_INVISIBLE = str.maketrans({'\xa0': ' ', '\ufeff': None, '\u200b': None, '\x1a': None})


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
    try:
        content = file.read_bytes()
    except OSError as error:
        raise DataError(f'{file} cannot be read: {error.strerror}.') from error
    is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # Boards are ASCII, so the encoding of titles does not matter.
    text = content.decode('utf-16' if is_wide else 'utf-8-sig', 'replace')
    levels = []
    for number, rows in _boards(text):
        try:
            levels.append(_parse(rows))
        except UsageError as error:
            raise DataError(f'{file}, line {number}: {error}') from None
    if not levels:
        raise DataError(f'{file} holds no Sokoban level: rows of the characters # @ + $ * . and space.')
    return levels


def _boards(text: str) -> Iterator[tuple[int, list[str]]]:
    """Yields each run of board rows, with the number of its first line."""
    text = re.sub(r'\r\n?', '\n', text).translate(_INVISIBLE).expandtabs()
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
    return check_level(_PLANES[np.frombuffer(squares.encode(), np.uint8)].reshape(len(rows), width, N_PLANES))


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


def check_level(planes: np.ndarray) -> np.ndarray:
    """Returns a playable level with a wall all around it, or says what is wrong with it."""
    if planes.ndim != 3 or planes.shape[2] != N_PLANES or (planes.astype(bool) != planes).any():
        raise UsageError(f'A level is an [H, W, 4] array of 0 and 1, but this has shape {planes.shape}.')
    planes = planes.astype(np.uint8)
    _, n_boxes, n_goals, n_players = planes.sum((0, 1)).tolist()
    if n_players != 1 or n_boxes != n_goals or not n_boxes:
        raise UsageError(
            f'A level needs one player and as many goals as boxes, but this has {n_players} player(s), '
            f'{n_boxes} box(es) and {n_goals} goal(s). Look for a missing row or a stray character.'
        )
    if (planes[..., WALL] + planes[..., BOX] + planes[..., PLAYER] > 1).any():
        raise UsageError('A square of the level holds more than one of a wall, a box and the player.')
    return planes if _is_walled(planes) else _wall_in(planes)


def _is_walled(planes: np.ndarray) -> bool:
    walls = planes[..., WALL]
    return bool(walls[0].all() and walls[-1].all() and walls[:, 0].all() and walls[:, -1].all())


def _wall_in(planes: np.ndarray) -> np.ndarray:
    """Turns all that the player is walled off from into wall, including boxes that decorate the outside."""
    height, width, _ = planes.shape
    inside = np.zeros((height, width), bool)
    pending = [divmod(int(planes[..., PLAYER].argmax()), width)]
    while pending:
        row, column = pending.pop()
        if not (inside[row, column] or planes[row, column, WALL]):
            if row in (0, height - 1) or column in (0, width - 1):
                raise UsageError(
                    f"The level's wall is open in its row {row + 1}, column {column + 1}. Look for a missing "
                    'row, a stray character, or lost spaces.'
                )
            inside[row, column] = True
            pending += [(row - 1, column), (row + 1, column), (row, column - 1), (row, column + 1)]
    if (planes[~inside, BOX] != planes[~inside, GOAL]).any():
        raise UsageError('The level has a box or a goal that the player is walled off from.')
    planes[~inside] = _PLANES[ord('#')]
    return planes


def check_shape(shape: Any) -> tuple[int, int]:
    """Returns a board's (H, W)."""
    if not isinstance(shape, list | tuple) or len(shape) != 2:
        raise UsageError(f'shape must be (height, width), but it is {shape!r}.')
    return check_count('The height', shape[0], 3), check_count('The width', shape[1], 3)


def check_fits(size: Sequence[int], shape: Sequence[int], what: str) -> None:
    """Refuses levels of `size` that a board of `shape` cannot hold."""
    if size[0] > shape[0] or size[1] > shape[1]:
        raise UsageError(f'{what} needs a board of shape {tuple(size)}, but the shape is {tuple(shape)}.')


def pad(planes: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Returns a new `[*shape, 4]` array with the level in its middle, and walls elsewhere."""
    height, width, _ = planes.shape
    check_fits((height, width), shape, 'The level')
    padded = np.tile(_PLANES[ord('#')], (*shape, 1))
    top, left = (shape[0] - height) // 2, (shape[1] - width) // 2
    padded[top : top + height, left : left + width] = planes
    return padded


def as_text(planes: np.ndarray) -> str:
    """Returns a level as .xsb text."""
    characters = {planes: characters[0] for characters, planes in _SQUARES.items()}
    return ''.join(
        ''.join(characters[tuple(np.flatnonzero(square))] for square in row) + '\n' for row in planes
    )
