"""A tree search playing many episodes by their environment's `array_step`, recorded as arrays.

The episodes are those that `Recorder` would give. Only their resets go through the environment itself.
"""

import inspect
import itertools
from collections.abc import Generator, Iterator
from typing import Any

import numpy as np

from episodic_trainer.agents.search.tree import TreeSearch, first_seed, root_steps
from episodic_trainer.agents.simulators.steppers import ArrayStepper, Seats
from episodic_trainer.collection.requests import Answerer
from episodic_trainer.collection.rollout import STEP_LIMIT, Job, Recorder
from episodic_trainer.core import pytree
from episodic_trainer.core.episodes import Episode, Transition
from episodic_trainer.core.errors import UsageError
from episodic_trainer.core.players import PLAYER_REWARDS
from episodic_trainer.envs import array_steps, spaces
from episodic_trainer.envs.copies import copy_env
from episodic_trainer.envs.legal_moves import LegalMoves
from episodic_trainer.envs.variables import env_name, layers


def can_play_arrays(recorder: Recorder, agent: TreeSearch) -> bool:
    """Says whether one function steps every episode of an environment, and without luck.

    Luck in a real step must come from the environment's own generator, so that a seed repeats the episode.
    """
    step = agent.planning_step(recorder.env)
    if step is None or inspect.ismethod(step):
        return False
    env = copy_env(recorder.env, np.random.default_rng(0))
    observation, info = env.reset(seed=0)
    agent.describe_game(env.action_space, Seats(info))
    legal = LegalMoves(env.action_space, env).present(observation, info)
    return (legal is None or bool(legal.any())) and not array_steps.draws_luck(env, step, legal)


class _Columns(dict[Any, np.ndarray]):
    """Arrays of `[slots, time, ...]`, which grow as episodes do."""

    def __init__(self, n_slots: int) -> None:
        self._n_slots, self._length = n_slots, 64

    def make_room(self, time: int) -> None:
        if time >= self._length:
            self.update({key: np.concatenate([rows, rows], 1) for key, rows in self.items()})
            self._length *= 2

    def write(self, key: Any, slots: Any, times: Any, values: np.ndarray) -> None:
        if key not in self:
            self[key] = np.empty((self._n_slots, self._length, *values.shape[np.ndim(slots) :]), values.dtype)
        elif values.dtype != self[key].dtype:
            self[key] = self[key].astype(np.result_type(self[key], values), copy=False)
        self[key][slots, times] = values


class ArrayPlay:
    """Plays an episode in each of some slots. A slot takes the next job when its episode ends."""

    def __init__(self, recorder: Recorder, agent: TreeSearch, answerer: Answerer, n_slots: int) -> None:
        self._recorder, self._agent, self._answerer = recorder, agent, answerer
        self._env, self._step = recorder.env, agent.planning_step(recorder.env)
        self._bare, self._moves = layers(self._env)[-1], LegalMoves(self._env.action_space, self._env)
        self._facts = spaces.action_facts(self._env.action_space)
        self._seen, self._done, self._recorded = (_Columns(n_slots) for _ in range(3))
        self._jobs: list[Any] = [None] * n_slots  # Each one's index, and the seed of its reset.
        self._kept: list[Any] = [None] * n_slots
        self._solved: list[bool | None] = [None] * n_slots
        self._times, self._seeds, self._limits, self._players = np.zeros((4, n_slots), np.int64)
        self._is_playing, self._is_cut_off = np.zeros((2, n_slots), bool)
        self._legal = np.ones((n_slots, len(self._moves.everything)), bool)
        self._states: Any = None

    def episodes(self, jobs: Iterator[tuple[int, Job]]) -> Generator[tuple[int, Episode], None, None]:
        """Yields each job's index and episode, as they end."""
        while True:
            for slot, job in zip(np.flatnonzero(~self._is_playing).tolist(), jobs, strict=False):
                self._begin(slot, *job)
            slots = np.flatnonzero(self._is_playing)
            if not len(slots):
                return
            actions, info = self._search(slots)
            ended = []
            if (is_cut_off := self._is_cut_off[slots]).any():  # Their search was of the final observation.
                ended = [(slots[row], pytree.take(info, row)) for row in np.flatnonzero(is_cut_off)]
                slots, actions, info = pytree.take((slots, actions, info), ~is_cut_off)
            if len(slots):
                ended += zip(self._advance(slots, actions, info), itertools.repeat(None))
            for slot, final_info in ended:
                yield self._jobs[slot][0], self._episode(slot, final_info)

    def _begin(self, slot: int, index: int, job: Job) -> None:
        seed = int(job.rng.integers(2**31))
        observation, info = self._recorder.begin(self._agent, seed)[1]
        if self._bare.array_step != self._step:
            raise UsageError(
                f'{env_name(self._env)}.array_step is another function after a reset. Put what differs '
                'between episodes into array_state(), or make array_step an ordinary method.'
            )
        state = np.asarray(self._bare.array_state())
        if self._states is None:
            self._states = np.empty((len(self._jobs), *state.shape), state.dtype)
            self._structure, self._names_players = pytree.Structure(observation), 'player' in info
            self._gives_all_rewards = PLAYER_REWARDS in info
            self._game = self._agent.describe_game(self._env.action_space, Seats(info))
            self._stepper = ArrayStepper(self._step, self._game)  # type: ignore[arg-type]
        for place, leaf in enumerate(self._structure.flatten(observation)):
            self._seen.write(place, slot, 0, np.asarray(leaf))
        legal = self._moves.present(observation, info)
        self._states[slot], self._legal[slot] = state, True if legal is None else legal
        self._players[slot], self._limits[slot] = Seats(info).of(info), array_steps.steps_left(self._env)
        self._jobs[slot], self._kept[slot], self._seeds[slot] = (index, seed), None, first_seed(job.rng)
        self._times[slot], self._is_playing[slot], self._is_cut_off[slot] = 0, True, False

    def _search(self, slots: np.ndarray) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        agent, answerer = self._agent, self._answerer
        times, players = self._times[slots], self._players[slots]
        observations = self._structure.unflatten([rows[slots, times] for rows in self._seen.values()])
        roots = root_steps(self._states[slots], observations, self._legal[slots], players)
        search = agent.new_search(self._game, self._stepper, answerer.oracle(agent), answerer.signature)
        kept = [self._kept[slot] for slot in slots.tolist()] if agent.reuses_subtree else None
        limits = np.maximum(1, self._limits[slots] - times)
        actions, info = answerer.finish(search.run(roots, self._seeds[slots] + times, limits, kept))
        for row, slot in enumerate(slots.tolist() if kept else ()):
            self._kept[slot] = search.subtree(row).after([actions[row]])
        return actions, info | ({'player': players} if self._names_players else {})

    def _advance(self, slots: np.ndarray, actions: np.ndarray, info: dict[str, np.ndarray]) -> list[int]:
        """Makes and records the moves. Returns the slots whose episodes have terminated."""
        times = self._times[slots]
        steps = self._stepper.checked_step(self._states[slots], actions.copy(), np.zeros_like(actions))
        if steps.random is not None:
            raise UsageError(f'{env_name(self._env)}.array_step must give Steps.random always, or never.')
        rewards = steps.rewards[:, 0]
        if self._gives_all_rewards:
            info[PLAYER_REWARDS] = steps.rewards
            rewards = steps.rewards[np.arange(len(slots)), info['player']]
        longest = int(times.max()) + 1
        for columns in (self._seen, self._done, self._recorded):
            columns.make_room(longest)
        for key, values in info.items():
            self._recorded.write(key, slots, times, values)
        self._done.write('action', slots, times, actions.astype(self._env.action_space.dtype, copy=False))
        self._done.write('reward', slots, times, rewards)
        self._times[slots] = times = times + 1
        for place, leaf in enumerate(self._structure.flatten(steps.observations)):
            self._seen.write(place, slots, times, leaf)
        self._states[slots], self._legal[slots] = steps.states, True if steps.legal is None else steps.legal
        self._players[slots] = 0 if steps.players is None else steps.players
        is_late = times >= np.minimum(self._limits[slots], self._recorder.limit or STEP_LIMIT)
        self._is_cut_off[slots] = is_late if steps.truncated is None else is_late | steps.truncated
        self._stepper.check_players(self._players[slots[~steps.terminated]])
        if steps.solved is not None:
            for slot, solved in zip(slots.tolist(), steps.solved.tolist(), strict=True):
                self._solved[slot] = solved
        return slots[steps.terminated].tolist()

    def _episode(self, slot: int, final_info: dict[str, np.ndarray] | None) -> Episode:
        length, space = int(self._times[slot]), self._env.observation_space
        self._is_playing[slot], self._kept[slot] = False, None
        observations = self._structure.unflatten(
            [rows[slot, : length + 1].copy() for rows in self._seen.values()]
        )
        actions, rewards = (rows[slot, :length].copy() for rows in self._done.values())
        observations = spaces.in_space_dtypes(observations, space, 'The observation')
        done = np.zeros(length, bool)
        done[-1] = final_info is None
        info = {key: rows[slot, :length].copy() for key, rows in self._recorded.items()}
        before, after = pytree.take(observations, slice(-1)), pytree.take(observations, slice(1, None))
        episode = Episode(
            Transition(before, actions, rewards, done, after, info),
            final_agent_info=final_info and pytree.tree_map(np.array, final_info),
            info=self._recorder.info(self._jobs[slot][1]),
            **self._facts,
        )
        is_at_limit = final_info is not None and length == STEP_LIMIT
        return self._recorder.judged(episode, self._solved[slot], is_at_limit)
