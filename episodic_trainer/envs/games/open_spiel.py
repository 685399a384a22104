"""OpenSpiel's games as environments. Importing this module imports Gymnasium."""

import copy
from typing import Any

import gymnasium
import numpy as np

from episodic_trainer.core.errors import UsageError, check_choice, suggestion
from episodic_trainer.core.players import PLAYER_REWARDS
from episodic_trainer.envs.games import illegal_move
from episodic_trainer.envs.games.open_spiel_boards import from_second_side, observation_order
from episodic_trainer.support.imports import import_extra


class OpenSpielEnv(gymnasium.Env):
    """See `open_spiel_env`.

    Attributes:
        game: The `pyspiel.Game`.
        state: The present `pyspiel.State`. Each step replaces it with another, so clone it to change it.
    """

    metadata = {'render_modes': ['ansi'], 'render_fps': 2}  # noqa: RUF012
    _second_order: np.ndarray | None = None  # In place of `_order`, for the second player.

    def __init__(
        self, game: Any, render_mode: str | None, board: bool = False, egocentric: bool = False
    ) -> None:
        pyspiel = _import_pyspiel()
        self.game = load_game(game)
        self.render_mode = render_mode and check_choice('render_mode', render_mode, ('ansi',))
        self._n_players = n_players = self.game.num_players()
        is_zero_sum = self.game.get_type().utility == pyspiel.GameType.Utility.ZERO_SUM
        self._rewards_each = n_players > (2 if is_zero_sum else 1)
        # What is added to an observation to name each mover, whom many games' tensors leave out.
        self._marks = np.eye(n_players, dtype=np.float32)[:, 1 if n_players <= 2 else 0 :]
        self._n_actions = self.game.num_distinct_actions()
        planes_first = self.game.observation_tensor_layout() == pyspiel.TensorLayout.CHW
        order = observation_order(self.game, planes_first, board or egocentric)
        marks = self.game.observation_tensor_size() + np.arange(self._marks.shape[1])
        self._order = np.concatenate([order, np.broadcast_to(marks, order.shape[:-1] + marks.shape)], -1)
        if egocentric:
            self._order, self._second_order = order, from_second_side(self.game, order)
        self.action_space = gymnasium.spaces.Discrete(self._n_actions)
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, self._order.shape, np.float32)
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
        observation, info = self._observe(self.state.current_player())
        if self._rewards_each:
            info[PLAYER_REWARDS] = np.zeros(self._n_players)
        return observation, info

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        before, action = self.state, int(action)
        if action not in (legal := before.legal_actions()):  # OpenSpiel would apply some illegal ones.
            raise illegal_move(action, legal)
        mover = before.current_player()
        self.state = state = before.child(action)
        self._sample_chance_moves()
        over = state.is_terminal()
        observation, info = self._observe((mover + 1) % self._n_players if over else state.current_player())
        if self._rewards_each:
            info[PLAYER_REWARDS] = np.subtract(state.returns(), before.returns())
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
        info = {'action_mask': legal, 'player': player} if self._n_players > 1 else {'action_mask': legal}
        return self._tensor(self.state, player), info

    def _tensor(self, state: Any, player: int) -> np.ndarray:
        tensor = np.array(state.observation_tensor(player), np.float32)
        if player and self._second_order is not None:
            return tensor.take(self._second_order)
        return np.concatenate([tensor, self._marks[player]]).take(self._order)


def load_game(game: Any) -> Any:
    """Returns the `pyspiel.Game` of a name, or the one given. It refuses a game that cannot be played."""
    pyspiel = _import_pyspiel()
    game = game if isinstance(game, pyspiel.Game) else _load(pyspiel, game)
    _check_supported(pyspiel.GameType, game)
    return game


def _import_pyspiel() -> Any:
    return import_extra('pyspiel', 'open_spiel', 'Playing an OpenSpiel game')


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
    kind = game.get_type()
    faults = {
        'its players do not take turns': kind.dynamics != kinds.Dynamics.SEQUENTIAL,
        'it has hidden information, which a planner would see': (
            kind.information != kinds.Information.PERFECT_INFORMATION
        ),
        'it draws its own random numbers, which a planner would foresee': (
            kind.chance_mode == kinds.ChanceMode.SAMPLED_STOCHASTIC
        ),
        'it has no observation tensor': not kind.provides_observation_tensor,
    }
    if found := [fault for fault, present in faults.items() if present]:
        raise UsageError(
            f"The game '{kind.short_name}' is not supported: {'; '.join(found)}. Choose a game of turns and "
            'perfect information.'
        )
    options = game.get_parameters()
    if (
        kind.short_name == 'hex'
        and options.get('plain_obs_tensor')
        and options['num_rows'] != options['num_cols']
    ):
        raise UsageError(
            "On an oblong board, OpenSpiel's 'hex' writes its plain tensor to the wrong cells, and can "
            'corrupt memory. Leave out plain_obs_tensor.'
        )
