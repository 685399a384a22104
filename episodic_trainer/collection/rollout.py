"""Playing one episode, as a coroutine that pauses whenever the agent asks the network."""

import warnings
from collections.abc import Generator, Sequence
from types import GeneratorType
from typing import Any, NamedTuple

import numpy as np

from episodic_trainer.collection.requests import Answerer
from episodic_trainer.core import pytree
from episodic_trainer.core.episodes import Episode
from episodic_trainer.core.errors import UsageError
from episodic_trainer.core.protocols import Agent, Decision, Request, Situation
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.envs import spaces
from episodic_trainer.support.imports import gym

STEP_LIMIT = 100_000
"""Where an episode is cut off, with a warning, if nothing else limits it."""


class Job(NamedTuple):
    """An episode to play, all of whose randomness comes from `rng`.

    To repeat one, give the `seed` of its reset, and the `actions` to take whatever the agent chooses.
    """

    rng: np.random.Generator
    seed: int | None = None
    actions: Sequence[PyTree] = ()


class Track:
    """An episode so far."""

    def __init__(self, first_observation: PyTree) -> None:
        self._first_observation = first_observation
        self.steps: list[tuple[PyTree, dict[str, PyTree], float, PyTree]] = []
        self.terminated = False

    def add(self, decision: Decision, reward: float, observation: PyTree, terminated: bool) -> None:
        """Adds a step and the observation after it. It keeps the arrays, so give it copies."""
        self.steps.append((*decision, reward, observation))
        self.terminated = bool(terminated)

    def episode(self, action_space: Any, **fields: Any) -> Episode:
        """Returns the steps as an episode, with any further `fields` of `Episode.from_arrays`."""
        actions, agent_infos, rewards, observations = map(list, zip(*self.steps, strict=True))
        return Episode.from_arrays(
            _stack([self._first_observation, *observations], 'The observation'),
            _stack(actions, 'The action'),
            rewards,
            terminated=self.terminated,
            agent_info=_stack(agent_infos, 'agent_info'),
            action_space_size=int(action_space.n) if isinstance(action_space, gym.spaces.Discrete) else None,
            **fields,
        )


class Recorder:
    """Plays episodes in one environment, one after another."""

    def __init__(self, env: Any, solved_threshold: float | None, max_steps: int | None) -> None:
        if isinstance(env, gym.vector.VectorEnv):
            raise UsageError(
                'env_fn returned a vector environment, whose automatic resets would pass for steps. Return a '
                'single environment and set n_envs to play several at once, or use play_vector.'
            )
        if not all(hasattr(env, name) for name in ('reset', 'step', 'observation_space', 'action_space')):
            raise UsageError(f'env_fn must return a Gymnasium environment, but it returned {env!r:.80}.')
        spaces.map_space(spaces.check_starts_at_zero, env.action_space)
        self._env = env
        self._copy_observation = spaces.element_copier(env.observation_space)
        self._copy_action = spaces.element_copier(env.action_space)
        spec = getattr(env, 'spec', None)
        self._threshold = (
            getattr(spec, 'reward_threshold', None) if solved_threshold is None else solved_threshold
        )
        self._limit = max_steps or getattr(spec, 'max_episode_steps', None)

    def record(self, agent: Agent, answerer: Answerer, job: Job) -> Generator[Request, PyTree, Episode]:
        """Plays an episode."""
        env, limit = self._env, len(job.actions) or self._limit
        seed = int(job.rng.integers(2**31)) if job.seed is None else job.seed
        observation, info = env.reset(seed=seed)
        track = Track(self._copy_observation(observation))
        situation = Situation(env, observation, info, job.rng, answerer.signature, {}, answerer.signatures)
        terminated = truncated = False
        while not (terminated or truncated or len(track.steps) == (limit or STEP_LIMIT)):
            action, agent_info = yield from ask(agent, situation)
            if job.actions:
                action = job.actions[len(track.steps)]
            decision = self._copy_action(action), agent_info
            situation.observation, reward, terminated, truncated, situation.info = env.step(action)
            track.add(decision, float(reward), self._copy_observation(situation.observation), terminated)
        if not (terminated or truncated or limit):
            warnings.warn(
                f'An episode was cut off after {STEP_LIMIT:,} steps, because the environment has no time '
                'limit. Set max_episode_steps in make_env, or max_steps in play.',
                stacklevel=1,
            )
        solved = situation.info.get('solved', situation.info.get('is_success'))
        final_agent_info = None if terminated else (yield from ask(agent, situation))[1]
        episode = track.episode(env.action_space, info={'seed': seed}, final_agent_info=final_agent_info)
        if solved is None and self._threshold is not None:
            solved = episode.return_ >= self._threshold  # type: ignore[operator]
        episode.solved = None if solved is None else bool(solved)
        return episode


def ask(agent: Agent, situation: Situation) -> Generator[Request, PyTree, Decision]:
    """Returns the agent's action, and a copy of its `agent_info` with the player who moves."""
    decision: Any = agent.act(situation)
    if type(decision) is GeneratorType:
        decision = yield from decision
    check_decision(decision, f'{type(agent).__name__}.act')
    agent_info = {
        key: pytree.tree_map(np.array, value) if isinstance(value, dict | tuple) else np.array(value)
        for key, value in decision[1].items()
    }
    if 'player' in situation.info:
        agent_info.setdefault('player', np.array(situation.info['player']))
    return decision[0], agent_info


def check_decision(decision: Any, source: str, action: str = 'action') -> Decision:
    """Returns `decision`, which must be one."""
    if not isinstance(decision, tuple) or len(decision) != 2 or not isinstance(decision[1], dict):
        raise UsageError(
            f'{source} must return ({action}, agent_info), with a dict that may be empty, but it returned '
            f'{decision!r:.80}.'
        )
    return decision


def _stack(steps: list[PyTree], what: str) -> PyTree:
    """Stacks the steps' pytrees on a time axis."""
    try:
        return pytree.stack(steps) if pytree.is_container(steps[0]) else np.array(steps)
    except ValueError as error:
        raise UsageError(f'{what} must have the same keys and shapes at every step: {error}') from error
