"""Stepping the states of many searches at once: by an environment's `array_step`, or by any `Model`."""

import itertools
import pickle
from collections.abc import Generator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from episodic_trainer.agents.simulators.model import EnvModel, Model, imagine
from episodic_trainer.core import pytree
from episodic_trainer.core.errors import UsageError
from episodic_trainer.core.players import PLAYER_REWARDS, mover
from episodic_trainer.core.protocols import Request, Situation
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.envs.array_steps import ArrayStep, Steps
from episodic_trainer.envs.legal_moves import LegalMoves
from episodic_trainer.support.imports import LazyModule

_keys: Any = LazyModule('episodic_trainer.support.row_keys')


class Game(NamedTuple):
    """What searches must have in common to grow side by side.

    Attributes:
        n_values: The elements of a value: 1, unless the game gives every player's reward.
    """

    n_actions: int
    first_action: int
    n_players: int
    n_values: int


class Oracle(Protocol):
    """How searches reach the networks."""

    def evaluate(
        self, observations: PyTree | list[PyTree], masks: PyTree
    ) -> Generator[Request, PyTree, PyTree]:
        """Returns the batch of outputs for a list of observations, or for a batch of them."""

    def follow(
        self, thoughts: list[Generator[Request, PyTree, Any]]
    ) -> Generator[Request, PyTree, list[Any]]:
        """Returns what each of some generators of requests returns."""


class Stepper(Protocol):
    """Steps states that are kept in an array. Its `Steps` may give their observations as a list."""

    def step(
        self, trees: np.ndarray, states: np.ndarray, actions: np.ndarray, seeds: np.ndarray
    ) -> Generator[Request, PyTree, Steps]:
        """Returns the outcomes, with `[B, n_values]` rewards. `trees` says whose each state is."""

    def keys(self, steps: Steps) -> np.ndarray:
        """Returns `[B]` int64 hashes of the observations, legal moves and players."""

    def observations(self, steps: Steps, rows: np.ndarray) -> PyTree | list[PyTree]:
        """Returns some of the observations."""


class ArrayStepper:
    def __init__(self, step: ArrayStep, game: Game) -> None:
        self._step, self._game = step, game

    def step(
        self, trees: np.ndarray, states: np.ndarray, actions: np.ndarray, seeds: np.ndarray
    ) -> Generator[Request, PyTree, Steps]:
        yield from ()
        return self.checked_step(states, actions, seeds)

    def checked_step(self, states: np.ndarray, actions: np.ndarray, seeds: np.ndarray) -> Steps:
        """Gives the arrays the types and shapes that compiled code relies on."""
        steps, size, game = self._step(states, actions, seeds), len(states), self._game
        try:
            return Steps(
                steps.states,
                steps.observations,
                np.ascontiguousarray(steps.rewards, np.float64).reshape(size, game.n_values),
                _conform(steps.terminated, bool, size),
                _conform(steps.legal, bool, (size, game.n_actions)),
                _conform(steps.players, np.int64, size),
                _conform(steps.truncated, bool, size),
                steps.solved,
                _conform(steps.random, bool, size),
            )
        except ValueError as error:
            raise UsageError(f'array_step must give a row for each of its {size} states: {error}.') from error

    def check_players(self, players: np.ndarray) -> None:
        """Refuses players that the game does not have."""
        if len(players) and not 0 <= players.min() <= players.max() < self._game.n_players:
            raise unknown_player(players, self._game)

    def keys(self, steps: Steps) -> np.ndarray:
        observations = pytree.tree_map(lambda leaf: leaf.astype(float), steps.observations)
        size = len(steps.states)
        legal = np.ones((size, self._game.n_actions), bool) if steps.legal is None else steps.legal
        players = np.zeros(size, np.int64) if steps.players is None else steps.players
        return _keys.row_keys([*pytree.leaves(observations), legal, players])[:, 0].astype(np.int64)

    def observations(self, steps: Steps, rows: np.ndarray) -> PyTree:
        given = steps.observations
        return (
            given.take(rows, 0)
            if type(given) is np.ndarray
            else pytree.take(pytree.without_lists(given), rows)
        )


def unknown_player(players: np.ndarray, game: Game) -> UsageError:
    """Returns the refusal of some `Steps.players`."""
    return UsageError(
        f'array_step names the players {np.unique(players).tolist()}, in a game of {game.n_players}. Count '
        f"them from 0, as info['player'] must too, and for more than two give info['{PLAYER_REWARDS}']."
    )


def _conform(array: np.ndarray | None, dtype: type, shape: int | tuple[int, ...]) -> Any:
    return None if array is None else np.ascontiguousarray(array, dtype).reshape(shape)


class Seats(dict[Any, int]):
    """Numbers the players of one episode from 0, whatever `info['player']` calls them. 0 and 1 stay so."""

    def __init__(self, info: dict[str, Any]) -> None:
        self._is_fixed = PLAYER_REWARDS in info
        if self._is_fixed and (np.ndim(info[PLAYER_REWARDS]) != 1 or not 0 < len(info[PLAYER_REWARDS]) < 64):
            raise UsageError(
                f"info['{PLAYER_REWARDS}'] must have a number for each of up to 63 players, but it is "
                f'{info[PLAYER_REWARDS]!r:.80}.'
            )
        self.n_values = len(info[PLAYER_REWARDS]) if self._is_fixed else 1
        self.n_players = self.n_values if self._is_fixed else 1 + (info.get('player') is not None)
        self.update({player: player for player in range(self.n_values * self._is_fixed)})

    def of(self, info: dict[str, Any]) -> int:
        """Returns the number of the player to move."""
        player = info.get('player')
        if isinstance(player, np.ndarray):
            player = player.item()
        if player not in self:
            if self._is_fixed:
                raise UsageError(
                    f"With {self.n_players} {PLAYER_REWARDS}, info['player'] must count from 0 to "
                    f'{self.n_players - 1}, but it is {player!r}.'
                )
            player, taken = mover(info, set(self)), set(self.values())
            self[player] = int(0 in taken or (player == 1 and not taken))
        return self[player]


class ModelStepper:
    """Keeps a `Model`'s states in an array of objects, and gives observations as a list."""

    def __init__(
        self,
        model: Model,
        game: Game,
        oracle: Oracle,
        situations: Sequence[Situation],
        readers: Sequence[tuple[LegalMoves, Seats]],
    ) -> None:
        self._model, self._game, self._oracle = model, game, oracle
        self._situations, self._readers = situations, readers

    def step(
        self, trees: np.ndarray, states: np.ndarray, actions: np.ndarray, seeds: np.ndarray
    ) -> Generator[Request, PyTree, Steps]:
        owners, moves, size = trees.tolist(), actions.tolist(), len(states)
        if type(self._model) is EnvModel:
            outcomes = [*map(imagine, states, moves)]
        else:
            thoughts, start = [], 0
            for owner, run in itertools.groupby(owners):
                rows = slice(start, start := start + len([*run]))
                thoughts.append(self._model.step(self._situations[owner], [*states[rows]], moves[rows]))
            outcomes = [*itertools.chain.from_iterable((yield from self._oracle.follow(thoughts)))]
            if len(outcomes) != size:
                raise UsageError(f'{type(self._model).__name__}.step must return an Outcome for each state.')
        following, observations, rewards, terminated, truncated, infos, random = zip(*outcomes, strict=True)
        masks, players = [None] * size, [0] * size
        for row, info in enumerate(infos):
            if not terminated[row]:
                reader, seats = self._readers[owners[row]]
                masks[row], players[row] = reader.read(observations[row], info), seats.of(info)  # type: ignore[call-overload]
        return Steps(
            np.fromiter(following, object, size),
            observations,
            self._rewards(rewards, infos),
            np.array(terminated, bool),
            stack_legal(masks, self._game.n_actions),
            np.array(players, np.int64),
            np.array(truncated, bool),
            random=np.array(random, bool) if any(random) else None,
        )

    def _rewards(self, own: Sequence[float], infos: Sequence[dict[str, Any]]) -> np.ndarray:
        n_values = self._game.n_values
        try:
            rewards = own if n_values == 1 else [info[PLAYER_REWARDS] for info in infos]
            return np.array(rewards, np.float64).reshape(len(own), n_values)
        except (KeyError, ValueError) as error:
            wanted = 'a reward' if n_values == 1 else f"{n_values} numbers as info['{PLAYER_REWARDS}']"
            raise UsageError(f'Every step must give {wanted} ({error}).') from error

    def keys(self, steps: Steps) -> np.ndarray:
        size, keys = len(steps.states), []
        legal = np.ones((size, self._game.n_actions), bool) if steps.legal is None else steps.legal
        for seen, mask, player in zip(steps.observations, legal, steps.players.tolist(), strict=True):  # type: ignore[union-attr]
            is_plain = type(seen) is np.ndarray and not seen.dtype.hasobject
            keys.append(hash((seen.tobytes() if is_plain else pickle.dumps(seen), mask.tobytes(), player)))
        return np.array(keys, np.int64)

    def observations(self, steps: Steps, rows: np.ndarray) -> list[PyTree]:
        return [*map(steps.observations.__getitem__, rows.tolist())]


def stack_legal(masks: Sequence[np.ndarray | None], n_actions: int) -> np.ndarray | None:
    """Returns `[B, A]` booleans, in which `None` allows everything; or `None`, if all are that."""
    missing = [mask is None for mask in masks]
    if all(missing):
        return None
    everything = np.ones(n_actions, bool) if any(missing) else None
    return np.array([everything if mask is None else mask for mask in masks], bool)
