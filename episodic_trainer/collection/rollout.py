"""Playing one episode, as a coroutine that pauses whenever the agent asks the network."""

import warnings
from collections.abc import Generator, Sequence
from types import GeneratorType
from typing import Any, NamedTuple

import numpy as np

from episodic_trainer.agents import choices
from episodic_trainer.agents.search.tree import SearchOrder, tree_search_of
from episodic_trainer.collection.env_watch import Watch, check_not_gym, watched
from episodic_trainer.collection.openings import open_at_random
from episodic_trainer.collection.requests import Answerer
from episodic_trainer.core import pytree
from episodic_trainer.core.episodes import Episode
from episodic_trainer.core.errors import UsageError
from episodic_trainer.core.players import PLAYER_REWARDS
from episodic_trainer.core.protocols import Agent, Decision, Request, Situation
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.envs import gym_internals, spaces
from episodic_trainer.envs.legal_moves import LegalMoves
from episodic_trainer.envs.make import says_solved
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
    """An episode so far.

    Attributes:
        legal: The legal moves at each observation, or `None` where the environment gave none. It stays empty
            if the agent records them itself.
    """

    def __init__(self, first_observation: PyTree) -> None:
        self._first_observation = first_observation
        self.steps: list[tuple[PyTree, dict[str, PyTree], float, PyTree]] = []
        self.legal: list[np.ndarray | None] = []
        self.terminated = False

    def add(self, decision: Decision, reward: float, observation: PyTree, terminated: bool) -> None:
        """Adds a step and the observation after it. It keeps the arrays, so give it copies."""
        self.steps.append((*decision, reward, observation))
        self.terminated = bool(terminated)

    def episode(
        self, observation_space: Any, action_space: Any, final_agent_info: Any = None, **fields: Any
    ) -> Episode:
        """Returns the steps as an episode, with any further `fields` of `Episode.from_arrays`."""
        actions, agent_infos, rewards, observations = map(list, zip(*self.steps, strict=True))
        agent_info = _stack(agent_infos, 'agent_info')
        if any(mask is not None for mask in self.legal) and 'legal_actions' not in agent_info:
            everything = LegalMoves(action_space).everything
            legal = np.array([everything if mask is None else mask for mask in self.legal])
            agent_info['legal_actions'] = legal[: len(rewards)]
            if len(legal) > len(rewards) and not self.terminated:
                final_agent_info = {**(final_agent_info or {}), 'legal_actions': legal[-1]}
        return Episode.from_arrays(
            _stack_in([self._first_observation, *observations], observation_space, 'The observation'),
            _stack_in(actions, action_space, 'The action'),
            rewards,
            terminated=self.terminated,
            agent_info=agent_info,
            final_agent_info=final_agent_info,
            **spaces.action_facts(action_space),
            **fields,
        )


class Recorder:
    """Plays episodes in one environment, one after another.

    Attributes:
        limit: The steps after which they are cut off, if anything says so.
    """

    def __init__(
        self,
        env: Any,
        solved_threshold: float | None,
        max_steps: int | None,
        default_max_steps: int | None = None,
        random_opening: int = 0,
    ) -> None:
        if isinstance(env, gym.vector.VectorEnv):
            raise UsageError(
                'env_fn returned a vector environment, whose automatic resets would pass for steps. Return a '
                'single environment and set n_envs to play several at once, or use play_vector.'
            )
        if not all(hasattr(env, name) for name in ('reset', 'step', 'observation_space', 'action_space')):
            raise UsageError(f'env_fn must return a Gymnasium environment, but it returned {env!r:.80}.')
        check_not_gym(env)
        self.env, self._is_new, self._opening = env, True, random_opening
        self._copy_observation = spaces.element_copier(env.observation_space)
        self._copy_action = spaces.element_copier(env.action_space)
        spec = getattr(env, 'spec', None)
        self._threshold = (
            getattr(spec, 'reward_threshold', None) if solved_threshold is None else solved_threshold
        )
        self.limit = max_steps or time_limit(env) or default_max_steps

    def begin(self, agent: Agent, seed: int, watch: Watch | None = None) -> tuple[Any, tuple[PyTree, Any]]:
        """Starts an episode. Returns what to step, and the first observation and info."""
        stepped = watch or (watched(self.env, agent) if self._is_new else self.env)
        self._is_new = False
        return stepped, open_at_random(self.env, stepped, seed, self._opening)

    def info(self, seed: int) -> dict[str, Any]:
        """Returns an episode's `info`: what it takes to begin it again."""
        return {'seed': seed} | ({'random_opening': self._opening} if self._opening else {})

    def judged(self, episode: Episode, solved: Any, is_cut_off: bool) -> Episode:
        """Returns a finished episode, marked as solved by the environment's word or else by its return."""
        if is_cut_off and not self.limit:
            warnings.warn(
                f'An episode was cut off after {STEP_LIMIT:,} steps, because the environment has no time '
                'limit. Set max_episode_steps in make_env, max_steps in play, or Experiment.max_steps.',
                stacklevel=1,
            )
        if solved is None and self._threshold is not None:
            solved = episode.return_ >= self._threshold  # type: ignore[operator]
        episode.solved = None if solved is None else bool(solved)
        return episode

    def record(
        self, agent: Agent, answerer: Answerer, job: Job, watch: Watch | None = None
    ) -> Generator[Request, PyTree, Episode]:
        """Plays an episode, through `watch` if there is one."""
        env, limit = self.env, len(job.actions) or self.limit
        seed = int(job.rng.integers(2**31)) if job.seed is None else job.seed
        stepped, (observation, info) = self.begin(agent, seed, watch)
        track = Track(self._copy_observation(observation))
        situation = answerer.situation(env, observation, info, job.rng, {})
        terminated = truncated = False
        while not (terminated or truncated or len(track.steps) == (limit or STEP_LIMIT)):
            action, agent_info = yield from ask(agent, situation)
            if 'legal_actions' not in agent_info:
                track.legal.append(_copy_legal(situation))
            if job.actions:
                action = job.actions[len(track.steps)]
            decision = self._copy_action(action), agent_info
            situation.actions.append(decision[0])
            result = stepped.step(spaces.spare_action(action))
            situation.observation, reward, terminated, truncated, situation.info = result
            if PLAYER_REWARDS in situation.info:
                agent_info[PLAYER_REWARDS] = np.array(situation.info[PLAYER_REWARDS], np.float64)
            reward = reward if type(reward) is float else spaces.as_reward(reward)
            track.add(decision, reward, self._copy_observation(situation.observation), terminated)
        solved = says_solved(situation.info)
        final_agent_info = None if terminated else (yield from ask(agent, situation))[1]
        if track.legal and not terminated:
            track.legal.append(_copy_legal(situation))
        episode = track.episode(
            env.observation_space, env.action_space, final_agent_info, info=self.info(seed)
        )
        return self.judged(episode, solved, not (terminated or truncated or job.actions))


def time_limit(env: Any) -> int | None:
    """Returns the limit that an environment's spec or a `TimeLimit` around it states."""
    while not (limit := getattr(getattr(env, 'spec', None), 'max_episode_steps', None)):
        if isinstance(env, gym.wrappers.TimeLimit):
            return gym_internals.max_episode_steps(env)
        if not isinstance(env, gym.Wrapper):
            return None
        env = env.env
    return limit


def _copy_legal(situation: Situation) -> np.ndarray | None:
    """Returns the legal moves for the record of an agent that keeps none."""
    moves = choices.legal_moves(situation)
    if moves.everything is None:
        return None
    try:
        legal = moves.present(situation.observation, situation.info)
    except UsageError as error:  # A built-in agent would have raised it. The user's own may understand them.
        if not situation.memory.get('legal_moves_unread'):
            warnings.warn(f'The legal moves are not recorded. {error}', stacklevel=1)
        situation.memory['legal_moves_unread'] = True
        return None
    return None if legal is None else legal.copy()


def ask(agent: Agent, situation: Situation) -> Generator[Request, PyTree, Decision]:
    """Returns the agent's action, and a copy of its `agent_info` with the player who moves."""
    decision: Any
    if (search := tree_search_of(agent)) is not None:
        decision = yield SearchOrder(search, situation)  # type: ignore[misc]
    elif type(decision := agent.act(situation)) is GeneratorType:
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


def _stack_in(steps: list[PyTree], space: Any, what: str) -> PyTree:
    return spaces.in_space_dtypes(_stack(steps, what), space, what)


def _stack(steps: list[PyTree], what: str) -> PyTree:
    """Stacks the steps' pytrees on a time axis."""
    try:
        return pytree.stack(steps) if pytree.is_container(steps[0]) else np.array(steps)
    except ValueError as error:
        raise UsageError(f'{what} must have the same keys and shapes at every step: {error}') from error
