"""Showing a game's position and its moves as text."""

import contextlib
import io
import string
import sys
from typing import Any

import numpy as np

from episodic_trainer.core.pytree import PyTree
from episodic_trainer.envs.variables import layers
from episodic_trainer.support.text import printable


def board_text(env: Any, observation: PyTree) -> str:
    """Returns the game's own picture of the position, or else the observation."""
    from episodic_trainer.envs.games.in_a_row import InARowEnv  # It imports Gymnasium.

    game = layers(env)[-1]
    text = _rendered(game)
    if text is None:
        return _observation_text(observation)
    return _numbered(text.split(), env.action_space.n) if type(game) is InARowEnv else text.rstrip()


def move_name(env: Any, action: int) -> str:
    """Returns what the game calls a move in its present position; '' if it has only the number."""
    from episodic_trainer.envs.games.open_spiel import OpenSpielEnv  # It imports Gymnasium.

    for layer in layers(env):
        if hasattr(layer, 'action_name'):
            return printable(layer.action_name(action))
        if isinstance(layer, OpenSpielEnv):
            return printable(layer.state.action_to_string(action))
    return ''


def _rendered(game: Any) -> str | None:
    modes = getattr(game, 'metadata', {}).get('render_modes') or ['ansi']  # Many say nothing of theirs.
    if 'ansi' not in modes or not hasattr(game, 'render'):
        return None
    inner = getattr(getattr(game, 'game', None), 'unwrapped', game)  # PettingZoo's own game does the drawing.
    game.render_mode = inner.render_mode = 'ansi'
    with contextlib.suppress(NotImplementedError), contextlib.redirect_stdout(io.StringIO()) as printed:
        text = game.render()
        text = printed if text is None else text
        text = text.getvalue() if isinstance(text, io.StringIO) else text
        return text if isinstance(text, str) and text.strip() else None
    return None


def _numbered(rows: list[str], n_actions: int) -> str:
    """Numbers the empty cells of `in_a_row_env`, or its columns if stones fall down them."""
    width, n_columns = len(str(n_actions - 1)) + 1, len(rows[0])
    cells = [mark.upper() for row in rows for mark in row]
    if len(cells) == n_actions:
        cells = [str(action) if mark == '.' else mark for action, mark in enumerate(cells)]
    else:
        cells += map(str, range(n_columns))
    lines = (cells[start : start + n_columns] for start in range(0, len(cells), n_columns))
    return '\n'.join(' '.join(cell.rjust(width) for cell in line) for line in lines)


def _observation_text(observation: PyTree) -> str:
    if isinstance(observation, dict | tuple):
        parts = observation.items() if isinstance(observation, dict) else enumerate(observation)
        return '\n'.join(f'{key}:\n{_observation_text(part)}' for key, part in parts)
    array = np.asarray(observation)
    is_planes = array.ndim == 3 and array.shape[-1] <= 26 and np.isin(array, (0, 1)).all()
    if is_planes and array.sum(-1).max() <= 1:
        marks = np.array(['.', *string.ascii_lowercase])[np.where(array.any(-1), array.argmax(-1) + 1, 0)]
        return '\n'.join([*map(' '.join, marks), "(a is the observation's first plane, and so on)"])
    if array.ndim == 3:
        array = np.moveaxis(array, -1, 0)
    return np.array2string(array, threshold=sys.maxsize, formatter={'float_kind': '{:3g}'.format})
