"""Stepping the states of many searches at once: by an environment's `array_step`, or by any `Model`."""

import itertools
import pickle
from collections.abc import Generator, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from episodic_trainer.agents.simulators.env_copies import detached
from episodic_trainer.agents.simulators.model import EnvModel, Model, Outcome, imagine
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
        self, estimates: Any, steps: Steps, rows: np.ndarray
    ) -> Generator[Request, PyTree, tuple[Sequence[np.ndarray], np.ndarray]]:
        """Returns what `estimates` reads from the network, and the entry in it for each of some steps."""

    def ask(self, inputs: PyTree, entry_point: str) -> Generator[Request, PyTree, PyTree]:
        """Returns the outputs of one of the network's entry points, for a batch."""

    def follow(
        self, thoughts: list[Generator[Request, PyTree, Any]]
    ) -> Generator[Request, PyTree, list[Any]]:
        """Returns what each of some generators of requests returns."""


class Stepper(Protocol):
    """Steps states that are kept in an array. Its `Steps` may give a list of observations."""

    def step(
        self, trees: np.ndarray, states: np.ndarray, actions: np.ndarray, seeds: np.ndarray
    ) -> Generator[Request, PyTree, Steps]:
        """Returns the outcomes, with `[B, n_values]` rewards. `trees` says whose each state is."""


class KeyedStepper(Stepper, Protocol):
    """One that also tells states apart. A search needs that only for random steps and reused subtrees."""

    def keys(self, steps: Steps) -> np.ndarray:
        """Returns `[B]` int64 hashes of the observations, legal moves and players."""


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
        keys = _keys.row_keys([*pytree.leaves(observations), legal, players], np.arange(size))
        return keys[:, 0].astype(np.int64)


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
            player = mover(info, set(self))  # It refuses a third.
            self[player] = 1 - next(iter(self.values())) if self else int(player == 1)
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
        outcomes: Iterable[tuple[Any, ...]] = map(imagine, states, moves)
        if type(self._model) is not EnvModel:
            outcomes = yield from self._outcomes(owners, states, moves)
        n_actions, _, _, n_values = self._game
        following, legal, has_masks = np.empty(size, object), np.ones((size, n_actions), bool), False
        observations: list[PyTree] = [None] * size
        rewards, players = [], [0] * size
        terminated, truncated, random = np.zeros((3, size), bool)
        for row, (state, observation, reward, has_ended, is_cut_off, info, is_random) in enumerate(outcomes):
            rewards.append(reward if n_values == 1 else detached(info.get(PLAYER_REWARDS)))
            if is_random:
                random[row] = True
            if has_ended:
                terminated[row] = True
                continue
            if is_cut_off:
                truncated[row] = True
            reader, seats = self._readers[owners[row]]
            if (mask := reader.read(observation, info)) is not None:
                legal[row], has_masks = mask, True
            following[row], observations[row], players[row] = state, detached(observation), seats.of(info)
        try:
            table = np.array(rewards, np.float64).reshape(size, n_values)
        except ValueError as error:
            wanted = 'a reward' if n_values == 1 else f"{n_values} numbers as info['{PLAYER_REWARDS}']"
            raise UsageError(f'Every step must give {wanted} ({error}).') from error
        steps = Steps(following, observations, table, terminated, legal if has_masks else None)
        return steps._replace(
            players=np.array(players), truncated=truncated, random=random if random.any() else None
        )

    def _outcomes(
        self, owners: list[int], states: np.ndarray, actions: list[int]
    ) -> Generator[Request, PyTree, list[Outcome]]:
        thoughts, start = [], 0
        for owner, run in itertools.groupby(owners):
            rows = slice(start, start := start + len([*run]))
            thoughts.append(self._model.step(self._situations[owner], [*states[rows]], actions[rows]))
        outcomes = [*itertools.chain.from_iterable((yield from self._oracle.follow(thoughts)))]
        if len(outcomes) != len(owners):
            raise UsageError(f'{type(self._model).__name__}.step must return an Outcome for each state.')
        return outcomes

    def keys(self, steps: Steps) -> np.ndarray:
        size, keys = len(steps.states), []
        legal = np.ones((size, self._game.n_actions), bool) if steps.legal is None else steps.legal
        for seen, mask, player in zip(steps.observations, legal, steps.players.tolist(), strict=True):  # type: ignore[union-attr]
            is_plain = type(seen) is np.ndarray and not seen.dtype.hasobject
            keys.append(
                hash((seen.tobytes() if is_plain else pickle.dumps(detached(seen)), mask.tobytes(), player))
            )
        return np.array(keys, np.int64)
