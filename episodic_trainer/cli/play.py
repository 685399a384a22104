"""`play`: a person plays a run's agent in a terminal."""

import argparse
import re
import sys
import textwrap
from typing import Any

import numpy as np

from episodic_trainer.cli.boards import board_text, move_name
from episodic_trainer.cli.env_flag import in_named_env
from episodic_trainer.cli.live_game import LiveGame
from episodic_trainer.cli.tables import table
from episodic_trainer.core.errors import UsageError, check_count, suggestion
from episodic_trainer.envs.make import close_env
from episodic_trainer.runs.saved_run import saved_run_agent
from episodic_trainer.support.text import printable

_COMMANDS = {
    'hint': 'what the agent thinks of your moves',
    'undo': 'take back your last move',
    'board': 'show the position and your moves again',
    'new': 'start another game',
    'help': 'this list',
    'quit': 'stop',
}
_SHORT = {'h': 'hint', 'u': 'undo', 'b': 'board', 'moves': 'board', '?': 'help', 'q': 'quit', 'exit': 'quit'}
_MAX_ROWS = 10


def main(args: argparse.Namespace) -> None:
    seed = check_count('--seed', args.seed, 0)
    if args.n_simulations is not None:
        check_count('--n_simulations', args.n_simulations, 0)
    saved = saved_run_agent(args.run, args.n_simulations, best=args.best, bindings=args.gin_param)
    env = in_named_env(args, saved.experiment, saved.predictor).make_env()
    try:
        game = LiveGame(env, saved.agent, saved.predictor, seed)
        if args.side >= game.n_seats:
            raise UsageError(
                f'The game is for {game.n_seats} players, so --side is at most {game.n_seats - 1}.'
            )
        print(f'You play against {type(saved.agent).__name__}. Type a move, or {", ".join(_COMMANDS)}.')
        print('Expected results are for the player who moves: higher is better.')
        _Terminal(game, args.side, args.hints).run()
    finally:
        close_env(env)


class _Terminal:
    """The dialogue with the person, who is the `side`-th to move."""

    def __init__(self, game: LiveGame, side: int, always_hints: bool) -> None:
        self._game, self._side, self._always_hints = game, side, always_hints
        self._own_turns: list[int] = []  # How many moves came before each of the person's.

    def run(self) -> None:
        self._advance()
        while (line := self._read()) is not None:
            word = _SHORT.get(_plain(line), _plain(line))
            if (action := self._legal_move(line)) is not None:
                self._own_turns.append(len(self._game.moves))
                self._game.play(action)
                self._advance()
            elif word == 'quit':
                return
            elif word in _COMMANDS:
                getattr(self, f'_{word}')()
            elif word:
                self._object(line)

    def _read(self) -> str | None:
        try:
            line = input('undo, new or quit> ' if self._game.is_over else 'Your move> ').strip()
        except EOFError:
            print()
            return None
        if not sys.stdin.isatty():  # A terminal would have shown it.
            print(printable(line))
        return line

    def _advance(self) -> None:
        """Lets the agent move until it is the person's turn."""
        game = self._game
        while not game.is_over and game.seat != self._side:
            self._show_position()
            action = game.choice()
            print(f'The agent plays {self._label(action)}.\n{self._opinions(action, _MAX_ROWS)}')
            game.play(action)
        self._board()
        if self._always_hints and not game.is_over:
            self._hint()

    def _show_position(self) -> None:
        print(f'\n{board_text(self._game.env, self._game.observation)}\n')

    def _board(self) -> None:
        self._show_position()
        if not self._game.is_over:
            print(self._list_moves())
            return
        own, others = self._game.returns(self._side)
        verdict = 'You won!' if own > max(others) else 'You lost.' if own < max(others) else 'It is a draw.'
        print(f'{verdict} Your return is {own + 0.0:g}.')

    def _hint(self) -> None:
        if self._game.is_over:
            print('The game is over.')
            return
        action = self._game.choice()
        print(f'The agent would play {self._label(action)}.\n{self._opinions(action, None)}')

    def _undo(self) -> None:
        if not self._own_turns:
            print('You have made no move to take back.')
            return
        self._game.rewind(self._own_turns.pop())
        self._advance()

    def _new(self) -> None:
        self._own_turns.clear()
        self._game.seed += 1
        self._game.rewind(0)
        self._advance()

    def _help(self) -> None:
        print('Type the number of a move, or its name if it has one. The commands are:')
        print('\n'.join(f'  {name:7}{meaning}' for name, meaning in _COMMANDS.items()))

    def _names(self) -> dict[int, str]:
        return {action: move_name(self._game.env, action) for action in self._game.legal_moves()}

    def _label(self, action: int) -> str:
        name = move_name(self._game.env, action)
        return f'{action} [{name}]' if name not in ('', str(action)) else str(action)

    def _list_moves(self) -> str:
        labels = [self._label(action).replace(' ', '\0') for action in self._game.legal_moves()]
        text = textwrap.fill('Your moves: ' + '  '.join(labels), 100, break_on_hyphens=False)
        return text.replace('\0', ' ')

    def _legal_move(self, line: str) -> int | None:
        names = self._names()
        if re.fullmatch(r'[+-]?[0-9]{1,18}', line):
            return int(line) if int(line) in names else None
        for spell in (str, _plain):  # In chess, bxc3 and Bxc3 differ.
            found = [action for action, name in names.items() if name and spell(name) == spell(line)]
            if len(found) == 1:
                return found[0]
        return None

    def _object(self, line: str) -> None:
        if self._game.is_over:
            print('The game is over.')
            return
        hint = suggestion(line.lower(), [*_COMMANDS, *filter(None, self._names().values())])
        print(f"'{printable(line[:40])}' is not a legal move.{hint}\n{self._list_moves()}")

    def _opinions(self, chosen: int, max_rows: int | None) -> str:
        """Returns a table of the moves, from the chosen one down."""
        view = self._game.view()
        shares, results = view.shares, view.results
        order = sorted(self._game.legal_moves(), key=lambda a: (a != chosen, -shares.get(a, 0), a))
        columns: dict[str, Any] = {'Move': self._label}
        if shares:
            columns['Share'] = lambda action: f'{shares[action]:.0%}'
        if results:
            columns['Expected result'] = lambda a: _signed(results[a]) if a in results else 'not tried'
        lines = []
        if len(columns) > 1:
            lines.append(
                table([*columns], ([cell(a) for cell in columns.values()] for a in order[:max_rows]))
            )
            if max_rows is not None and len(order) > max_rows:
                lines.append(f'and {len(order) - max_rows:,} more')
        if view.value is not None:
            lines.append(f'The position is worth {_signed(view.value)}.')
        return textwrap.indent('\n'.join(lines), '    ')


def _signed(value: float) -> str:
    return f'{np.round(value, 2) + 0.0:+.2f}'


def _plain(text: str) -> str:
    return ''.join(text.lower().split())
