"""Episodes from a Gymnasium vector environment, whose automatic resets are not steps."""

import inspect
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import optree

from episodic_trainer.collection.rollout import Track, check_decision
from episodic_trainer.config.registry import configurable
from episodic_trainer.core import pytree
from episodic_trainer.core.episodes import Episode
from episodic_trainer.core.errors import UsageError, check_count
from episodic_trainer.core.players import PLAYER_REWARDS
from episodic_trainer.core.protocols import Decision
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.envs import legal_moves, spaces
from episodic_trainer.support.imports import gym


@configurable
def play_vector(env: Any, policy: Callable[..., Decision], n_steps: int, *, seed: int = 0) -> list[Episode]:
    """Resets a vector environment, steps it `n_steps` times, and returns its episodes, oldest first.

    Episodes that are still running at the end are kept, as truncated. `solved` is left as `None`. In a game,
    `info['player']` and `info['player_rewards']` are recorded as by `play`.

    Args:
        env: A `gymnasium.vector.VectorEnv` that resets by itself, at the same step or at the next.
        policy: A function `observations -> (actions, agent_info)`, with a row for each environment in every
            array. If it has a parameter `legal_actions`, that gets the legal moves as booleans:
            `[n_envs, n_actions]` for `Discrete` actions. They are recorded either way, and an illegal move
            gets a warning.
        n_steps: How many times to call `env.step`.
        seed: The seed of the environment's reset.
    """
    mode = getattr(env, 'metadata', {}).get('autoreset_mode')
    resets_later = mode == gym.vector.AutoresetMode.NEXT_STEP
    if not resets_later and mode != gym.vector.AutoresetMode.SAME_STEP:
        raise UsageError(
            f"play_vector needs a vector environment whose metadata['autoreset_mode'] is NEXT_STEP or "
            f'SAME_STEP, but it is {mode}. For a single environment, use play.'
        )
    observations, info = env.reset(seed=check_count('seed', seed, 0))
    masks = _Masks(env, policy)
    legal = masks.read(observations, info)
    tracks = [_begin(observations, legal, index) for index in range(env.num_envs)]
    running: list[Track | None] = list(tracks)
    final_movers: dict[Track, dict[str, PyTree]] = {}
    for _ in range(check_count('n_steps', n_steps)):
        decision = policy(observations, **masks.options(legal))
        actions, agent_info = check_decision(decision, 'policy', 'actions')
        actions = np.asarray(actions) if isinstance(actions, list) else actions
        decisions = [
            (_row(actions, index), _game_info(info, index, 'player') | _row(agent_info, index))
            for index in range(env.num_envs)
        ]
        observations, rewards, terminated, truncated, info = env.step(spaces.spare_action(actions))
        legal = masks.read(observations, info)
        for index, track in enumerate(running):
            has_ended = terminated[index] or truncated[index]
            if track is not None:  # Otherwise this call only reset the environment.
                masks.check(decisions[index][0], track.legal[-1])
                if has_ended and not resets_later:
                    last, last_info = (
                        pytree.tree_map(np.array, info['final_obs'][index]),
                        info.get('final_info', {}),
                    )
                    track.legal += masks.read_final(last, _own_info(last_info, index))
                else:
                    last, last_info = _row(observations, index), info
                    track.legal.append(legal[index])
                decisions[index][1].update(_game_info(last_info, index, PLAYER_REWARDS))
                final_movers[track] = {} if terminated[index] else _game_info(last_info, index, 'player')
                track.add(decisions[index], spaces.as_reward(rewards[index]), last, terminated[index])
                if not has_ended:
                    continue
            running[index] = None
            if track is None or not resets_later:
                running[index] = new = _begin(observations, legal, index)
                tracks.append(new)
    observation_space = getattr(env, 'single_observation_space', None)
    return [
        track.episode(observation_space, env.single_action_space, final_movers[track] or None)
        for track in tracks
        if track.steps
    ]


class _Masks:
    """The legal moves of each environment in a vector."""

    def __init__(self, env: Any, policy: Callable[..., Decision]) -> None:
        self._space, self._size = env.single_action_space, env.num_envs
        self._moves, self._owner = legal_moves.LegalMoves(self._space), legal_moves.mask_owner(env)
        self._bare = getattr(env, 'unwrapped', env)
        self._calls = isinstance(self._bare, gym.vector.SyncVectorEnv | gym.vector.AsyncVectorEnv) and all(
            self._bare.call('has_wrapper_attr', legal_moves.METHOD)
        )
        try:
            self._is_wanted = 'legal_actions' in inspect.signature(policy).parameters
        except ValueError:  # A compiled function need not have a signature.
            self._is_wanted = False

    def read(self, observations: PyTree, info: dict[str, Any]) -> list[np.ndarray | None]:
        """Returns a mask of its own for each environment, or `None` where there is none."""
        if self._owner is not None:
            info = {legal_moves.METHOD: legal_moves.ask_mask(self._owner), **info}
        elif self._calls:
            info = {legal_moves.METHOD: list(self._bare.call(legal_moves.METHOD)), **info}
        seen = observations if isinstance(observations, dict) else {}
        seen = {key: seen[key] for key in legal_moves.KEYS if key in seen}
        if not seen and info.keys().isdisjoint(legal_moves.KEYS):
            return [None] * self._size
        masks = (
            self._moves.present(_row(seen, index), _own_info(info, index)) for index in range(self._size)
        )
        return [None if mask is None else mask.copy() for mask in masks]

    def read_final(self, observation: PyTree, info: dict[str, Any]) -> list[np.ndarray | None]:
        """Returns the mask of a state that has been reset since, unless it is too late to ask for it."""
        mask = self._moves.read(observation, info)
        return [] if mask is None and (self._calls or self._owner is not None) else [mask]

    def options(self, masks: list[np.ndarray | None]) -> dict[str, Any]:
        """Returns the policy's keyword arguments."""
        if not self._is_wanted:
            return {}
        everything = self._moves.everything
        if everything is None:
            return {'legal_actions': None}
        # A terminal state may allow nothing, and its action only resets the environment.
        rows = [mask if mask is not None and mask.any(-1).all() else everything for mask in masks]
        return {'legal_actions': np.array(rows)}

    def check(self, action: PyTree, mask: np.ndarray | None) -> None:
        """Warns of an illegal action."""
        if mask is None:
            return
        indices = action - getattr(self._space, 'start', 0)
        chosen = np.arange(mask.shape[-1]) == np.reshape(indices, (*mask.shape[:-1], 1))
        if not (chosen & mask).any(-1).all():
            warnings.warn(
                'The policy of play_vector made an illegal move. Give it a parameter legal_actions, which '
                'gets a mask for each environment, and choose among those.',
                stacklevel=3,
            )


def _begin(observations: PyTree, legal: list[np.ndarray | None], index: int) -> Track:
    track = Track(_row(observations, index))
    track.legal.append(legal[index])
    return track


def _game_info(info: dict[str, Any], index: int, key: str) -> dict[str, PyTree]:
    """Returns a copy of one environment's entry `key` in a dict, which is empty if it gave none."""
    own = _own_info(info, index, [key])
    return own and {key: np.array(own[key])}


def _own_info(info: dict[str, Any], index: int, keys: Sequence[str] = legal_moves.KEYS) -> dict[str, Any]:
    """Returns one environment's entries among `keys`. The entry '_key' says which environments gave 'key'."""
    keys = [key for key in keys if key in info]
    return {key: info[key][index] for key in keys if f'_{key}' not in info or info[f'_{key}'][index]}


def _row(batch: PyTree, index: int) -> PyTree:
    """Copies it, because environments reuse their arrays. A batch of text is a tuple of strings."""
    if type(batch) is np.ndarray:
        return np.array(batch[index])
    return optree.tree_map(lambda rows: np.array(rows[index]), batch, is_leaf=_is_text_batch)


def _is_text_batch(node: PyTree) -> bool:
    return isinstance(node, tuple) and bool(node) and isinstance(node[0], str)
