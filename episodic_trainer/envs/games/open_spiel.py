"""OpenSpiel's games as environments. Importing this module imports Gymnasium."""

import copy
from typing import Any

import gymnasium
import numpy as np

from episodic_trainer.core.errors import UsageError, check_choice, suggestion
from episodic_trainer.envs.games import illegal_move
from episodic_trainer.support.imports import import_extra


class OpenSpielEnv(gymnasium.Env):
    """See `open_spiel_env`.

    Attributes:
        game: The `pyspiel.Game`.
        state: The present `pyspiel.State`. Each step replaces it with another, so clone it to change it.
    """

    metadata = {'render_modes': ['ansi'], 'render_fps': 2}  # noqa: RUF012

    def __init__(self, game: Any, render_mode: str | None) -> None:
        pyspiel = import_extra('pyspiel', 'open_spiel', 'Playing an OpenSpiel game')
        self.game = game if isinstance(game, pyspiel.Game) else _load(pyspiel, game)
        _check_supported(pyspiel.GameType, self.game)
        self.render_mode = render_mode and check_choice('render_mode', render_mode, ('ansi',))
        self._has_opponent = self.game.num_players() == 2
        self._n_actions = self.game.num_distinct_actions()
        self._shape = tuple(self.game.observation_tensor_shape())
        self._planes_first = self.game.observation_tensor_layout() == pyspiel.TensorLayout.CHW
        self.action_space = gymnasium.spaces.Discrete(self._n_actions)
        shape = self._arrange(np.zeros(self._shape, np.float32), 0).shape
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, shape, np.float32)
        self.state = self.game.new_initial_state()

    def clone_state(self) -> Any:
        return self.state

    def restore_state(self, state: Any) -> None:
        self.state = state

    def __deepcopy__(self, memo: dict[int, Any]) -> 'OpenSpielEnv':
        clone = copy.copy(self)
        clone.np_random = copy.deepcopy(self.np_random, memo)
        return clone

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.state = self.game.new_initial_state()
        self._sample_chance_moves()
        return self._observe(self.state.current_player())

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        before, action = self.state, int(action)
        if action not in (legal := before.legal_actions()):  # OpenSpiel would apply some illegal ones.
            raise illegal_move(action, legal)
        mover = before.current_player()
        self.state = state = before.child(action)
        self._sample_chance_moves()
        over = state.is_terminal()
        observation, info = self._observe(
            (mover + 1) % (1 + self._has_opponent) if over else state.current_player()
        )
        return observation, state.player_return(mover) - before.player_return(mover), over, False, info

    def render(self) -> Any:
        return str(self.state) if self.render_mode else None

    def observe(self, state: Any) -> np.ndarray:
        """Returns the observation of any `pyspiel.State` of this game in which a player is to move."""
        return self._tensor(state, state.current_player())

    def _sample_chance_moves(self) -> None:
        while self.state.is_chance_node():
            moves, chances = zip(*self.state.chance_outcomes(), strict=True)
            totals = np.cumsum(chances)
            self.state.apply_action(moves[totals.searchsorted(self.np_random.random() * totals[-1], 'right')])

    def _observe(self, player: int) -> tuple[np.ndarray, dict[str, Any]]:
        legal = np.zeros(self._n_actions, bool)
        legal[self.state.legal_actions()] = True
        info = {'action_mask': legal, 'player': player} if self._has_opponent else {'action_mask': legal}
        return self._tensor(self.state, player), info

    def _tensor(self, state: Any, player: int) -> np.ndarray:
        return self._arrange(np.array(state.observation_tensor(player), np.float32), player)

    def _arrange(self, tensor: np.ndarray, player: int) -> np.ndarray:
        """Puts planes last, and adds the mover, whom many games' tensors leave out."""
        tensor = tensor.reshape(self._shape if len(self._shape) == 3 else -1)
        if tensor.ndim == 3 and self._planes_first:
            tensor = tensor.transpose(1, 2, 0)
        arranged = np.full((*tensor.shape[:-1], tensor.shape[-1] + self._has_opponent), player, np.float32)
        arranged[..., : tensor.shape[-1]] = tensor
        return arranged


def _load(pyspiel: Any, game: Any) -> Any:
    if not isinstance(game, str):
        raise UsageError(f"game must be a name such as 'connect_four', or a pyspiel.Game, not {game!r:.80}.")
    name, known = game.partition('(')[0], pyspiel.registered_names()
    if name not in known:
        raise UsageError(f"OpenSpiel has no game '{name}'.{suggestion(name, known)}")
    try:
        return pyspiel.load_game(game)
    except (pyspiel.SpielError, IndexError, ValueError) as error:
        raise UsageError(f"OpenSpiel cannot load '{game}': {error}") from error


def _check_supported(kinds: Any, game: Any) -> None:
    kind, n_players = game.get_type(), game.num_players()
    faults = {
        'its players do not take turns': kind.dynamics != kinds.Dynamics.SEQUENTIAL,
        'it has hidden information, which a planner would see': (
            kind.information != kinds.Information.PERFECT_INFORMATION
        ),
        f'it has {n_players} players': n_players > 2,
        'it is not zero-sum': n_players == 2 and kind.utility != kinds.Utility.ZERO_SUM,
        'it draws its own random numbers, which a planner would foresee': (
            kind.chance_mode == kinds.ChanceMode.SAMPLED_STOCHASTIC
        ),
        'it has no observation tensor': not kind.provides_observation_tensor,
    }
    if found := [fault for fault, present in faults.items() if present]:
        raise UsageError(
            f"The game '{kind.short_name}' is not supported: {'; '.join(found)}. Choose a game of turns and "
            'perfect information, for one player or two of zero sum.'
        )
