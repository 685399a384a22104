"""PettingZoo's games of turns as environments. Importing this module imports Gymnasium."""

from typing import Any

import gymnasium
import numpy as np

from episodic_trainer.core.errors import UsageError, suggestion
from episodic_trainer.core.players import PLAYER_REWARDS
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.envs.copies import deepcopy_by_attributes
from episodic_trainer.envs.games import illegal_move
from episodic_trainer.envs.variables import space_text
from episodic_trainer.support.imports import import_extra

_MASK = 'action_mask'
_SIMULTANEOUS = (
    'its agents move at the same time. Choose a game of turns, or have them take turns with '
    "pettingzoo.utils.parallel_to_aec, in which a planner would see the others' moves."
)


class PettingZooEnv(gymnasium.Env):
    """See `pettingzoo_env`.

    Attributes:
        game: The `pettingzoo.AECEnv`, with its wrappers.
    """

    __deepcopy__ = deepcopy_by_attributes

    def __init__(self, game: Any, options: dict[str, Any], player_rewards: bool) -> None:
        self.game = _make(game, options)
        # The checks of planners' copies tell games apart by this, and look into it for shared state.
        self._bare = self.game.unwrapped
        self._agents = tuple(self.game.possible_agents)
        self._rewards_each = len(self._agents) > (1 if player_rewards else 2)
        self.action_space = self._common_space('action', self.game.action_space)
        space = self._common_space('observation', self.game.observation_space)
        self._holds_mask = isinstance(space, gymnasium.spaces.Dict) and _MASK in space.spaces
        if self._holds_mask:
            parts = _without_mask(space.spaces)
            space = gymnasium.spaces.Dict(parts) if isinstance(parts, dict) else parts
        self.observation_space = space
        self.metadata = getattr(self.game, 'metadata', self.metadata)
        self.render_mode = getattr(self.game, 'render_mode', None)
        self._legal: np.ndarray | None = None
        self._has_ended, self._is_truncated = True, False

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[PyTree, dict[str, Any]]:
        super().reset(seed=seed)
        self.game.reset(seed=seed, options=options)
        self._has_ended = self._is_truncated = False
        return self._observe(np.zeros(len(self._agents)))

    def step(self, action: Any) -> tuple[PyTree, float, bool, bool, dict[str, Any]]:
        if self._is_truncated:  # A planner asks what would follow, but the game takes no more moves.
            observation, info = self._observe(np.zeros(len(self._agents)))
            return observation, 0.0, False, True, info
        self._check_legal(action)
        mover = self._agents.index(self.game.agent_selection)
        rewards = self._play(action)
        if not self._rewards_each and len(rewards) == 2 and abs(rewards.sum()) > 1e-6 * abs(rewards).sum():
            raise UsageError(
                f"The game '{self.game}' gave its two players the rewards {rewards.tolist()}, which do not "
                "sum to zero. Set player_rewards=True in pettingzoo_env, and use a 'value' of shape (2,)."
            )
        observation, info = self._observe(rewards)
        terminated = self._has_ended and not self._is_truncated
        return observation, float(rewards[mover]), terminated, self._is_truncated, info

    def render(self) -> Any:
        return self.game.render() if self.render_mode else None

    def close(self) -> None:
        self.game.close()

    def _common_space(self, what: str, space_of: Any) -> Any:
        first, *others = self._agents
        for other in others:
            if space_of(other) != space_of(first):
                raise UsageError(
                    f"One network plays every side, but in '{self.game}' the {what} space of {first!r} is "
                    f'{space_text(space_of(first))} and that of {other!r} is {space_text(space_of(other))}. '
                    'Pad them to one space.'
                )
        return space_of(first)

    def _check_legal(self, action: Any) -> None:
        """Refuses what PettingZoo would punish by ending the game."""
        if self._has_ended:
            raise illegal_move(action, [])
        if self._legal is not None:
            start: int = self.action_space.start  # type: ignore[attr-defined]
            if not (0 <= action - start < len(self._legal) and self._legal[action - start]):
                raise illegal_move(action, (start + np.flatnonzero(self._legal)).tolist())

    def _play(self, action: Any) -> np.ndarray:
        """Makes a move, and the empty moves by which agents drop out. Returns everyone's reward for them."""
        game, rewards = self.game, np.zeros(len(self._agents))
        for _ in range(len(self._agents) + 1):
            game.step(action)
            given, terminations, truncations = game.rewards, game.terminations, game.truncations
            rewards += [given.get(agent, 0) for agent in self._agents]
            alive = [agent for agent in game.agents if not terminations[agent]]
            selected = game.agent_selection
            self._has_ended = all(truncations[agent] for agent in alive)
            # When time runs out, the last observation is for someone who could have gone on.
            if not alive or (selected in alive and (self._has_ended or not truncations[selected])):
                self._is_truncated = self._has_ended and bool(alive)
                return rewards
            action = None
        raise UsageError(
            f"The game '{game}' keeps selecting {selected!r}, who has dropped out. Have its step call "
            '_was_dead_step for such an agent.'
        )

    def _observe(self, rewards: np.ndarray) -> tuple[PyTree, dict[str, Any]]:
        agent = self.game.agent_selection
        observation, info = self.game.observe(agent), dict(self.game.infos.get(agent, {}))
        if self._holds_mask:
            info[_MASK], observation = observation[_MASK], _without_mask(observation)
        self._legal = None
        if info.get(_MASK) is not None and isinstance(self.action_space, gymnasium.spaces.Discrete):
            self._legal = np.array(info[_MASK], bool)
            if self._is_truncated and not self._legal.any():  # Agents are still asked for a value there.
                self._legal[:] = True
            info[_MASK] = self._legal.copy()
        if len(self._agents) > 1:
            info['player'] = self._agents.index(agent)
        if self._rewards_each:
            info[PLAYER_REWARDS] = rewards
        return observation, info


def _without_mask(parts: dict[str, Any]) -> Any:
    """Returns the rest of an observation or of its space."""
    rest = {key: part for key, part in parts.items() if key != _MASK}
    return rest['observation'] if list(rest) == ['observation'] else rest


def _import_pettingzoo() -> Any:
    return import_extra('pettingzoo', 'pettingzoo', 'Playing a PettingZoo game')


def _make(game: Any, options: dict[str, Any]) -> Any:
    pettingzoo = _import_pettingzoo()
    if isinstance(game, str):
        made = _make_registered(pettingzoo, game, options)
    elif callable(game):
        made = game(**options)
    else:
        raise UsageError(
            f"game must be a name such as 'connect_four_v3', or a function that makes a new AECEnv for each "
            f'environment, not {game!r:.80}.'
        )
    if isinstance(made, pettingzoo.ParallelEnv):
        raise UsageError(f"The game '{made}' is a ParallelEnv: {_SIMULTANEOUS}")
    if not isinstance(made, pettingzoo.AECEnv):
        raise UsageError(f'game must make a pettingzoo.AECEnv, but it made {made!r:.80}.')
    return made


def registered_id(name: str) -> str:
    """Returns PettingZoo's own id for a game of turns."""
    pettingzoo = _import_pettingzoo()
    ids = game_ids(pettingzoo.aec_registry)
    if name not in ids:
        if name in game_ids(pettingzoo.parallel_registry):
            raise UsageError(f"The game '{name}' is a ParallelEnv: {_SIMULTANEOUS}")
        raise UsageError(f"PettingZoo has no game '{name}'.{suggestion(name, ids)}")
    return ids[name]


def _make_registered(pettingzoo: Any, name: str, options: dict[str, Any]) -> Any:
    try:
        return pettingzoo.make('aec', registered_id(name), **options)
    except pettingzoo.env_registry.exceptions.FailedToImport as error:
        raise UsageError(f'{error} The cause: {error.__cause__}.') from error
    except TypeError as error:
        raise UsageError(f"PettingZoo cannot make '{name}' with {options}: {error}") from error


def game_ids(registry: dict[str, Any]) -> dict[str, str]:
    """Returns the id for each way to write a game: with its family or without, and with '_v' or '-v'."""
    short = {id.rpartition('/')[2]: id for id in registry} | {id: id for id in registry}
    return {'_v'.join(name.rsplit('-v', 1)): id for name, id in short.items()} | short
