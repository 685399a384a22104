"""The full check of an environment, which resets and steps it for that purpose."""

import contextlib
import dataclasses
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from episodic_trainer.agents.baselines import RandomAgent
from episodic_trainer.agents.simulators.env_copies import Simulator, is_predictable
from episodic_trainer.collection.env_watch import Findings, Watch
from episodic_trainer.collection.play import EnvFn, check_env_fn
from episodic_trainer.collection.requests import Answerer
from episodic_trainer.collection.rollout import Job, Recorder
from episodic_trainer.config.registry import configurable
from episodic_trainer.core import pytree
from episodic_trainer.core.episodes import Episode
from episodic_trainer.core.errors import UsageError, check_count, counted
from episodic_trainer.core.players import PLAYER_REWARDS, check_player_rewards, check_players
from episodic_trainer.core.protocols import Decision, Situation
from episodic_trainer.envs import spaces
from episodic_trainer.envs.copies import copy_env
from episodic_trainer.envs.make import close_env
from episodic_trainer.envs.variables import EnvSnapshot, digest, env_name, space_text
from episodic_trainer.support.seeds import seeded_globals

_SEEDS = (0, 1, 2)


@dataclasses.dataclass
class EnvReport:
    """What `check_env` found. Print it to read it.

    Attributes:
        name: The environment's id or name.
        problems: A sentence for each thing that would give wrong results, with its fix.
        notes: A sentence for each thing that is in order, and for each limit that is not a fault.
    """

    name: str
    problems: list[str] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)

    @property
    def ok(self) -> bool:
        """Whether there are no problems."""
        return not self.problems

    def __str__(self) -> str:
        verdict = 'no problems' if self.ok else counted(len(self.problems), 'problem')
        lines = [f'  {note}' for note in self.notes] + [f'  Problem: {each}' for each in self.problems]
        return '\n'.join([f'{self.name}: {verdict}', *lines])


@configurable
def check_env(env: EnvFn | str | Any, *, max_steps: int = 100) -> EnvReport:
    """Plays a few short random episodes in an environment, and reports what would give wrong results.

    It checks the API, the spaces, the seeding, the wrappers, a game's players and their rewards, and the
    copies that planners step.

    Args:
        env: An id, a function that makes the environment, or an environment, which is then reset and stepped.
        max_steps: The most steps in each episode. It plays up to seven episodes.
    """
    max_steps = check_count('max_steps', max_steps)
    with contextlib.ExitStack() as stack:
        stack.enter_context(seeded_globals(0))
        name = env if isinstance(env, str) else None
        if isinstance(env, type) or not hasattr(env, 'step'):
            env = check_env_fn(env)()
            stack.callback(close_env, env)
        report = EnvReport(name or env_name(env))
        with _reporting(report):
            checker = _Checker(env, max_steps, report)
            episodes = [checker.play(seed) for seed in _SEEDS]
            checker.check_observations(episodes)
            checker.check_game(episodes)
            checker.check_seeds(episodes)
            checker.check_copies()
    return report


@contextlib.contextmanager
def _reporting(report: EnvReport) -> Iterator[None]:
    """Turns a refusal, and the warnings that come from this package, into problems."""
    refusals = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter('always')
        try:
            yield
        except UsageError as error:
            refusals.append(str(error))
    package = __file__.rpartition('collection')[0]
    ours = [str(each.message) for each in caught if each.filename.startswith(package)]
    report.problems = list(dict.fromkeys(ours + report.problems + refusals))


class _Checker:
    """Plays in one environment, since it may not be possible to make two."""

    def __init__(self, env: Any, max_steps: int, report: EnvReport) -> None:
        self._env, self._max_steps, self._report = env, max_steps, report
        self._recorder, self._findings = Recorder(env, None, max_steps), Findings()
        report.notes.append(f'Observations: {space_text(env.observation_space, 400)}')
        report.notes.append(f'Actions: {space_text(env.action_space)}')

    def play(self, seed: int, agent: Any = None, actions_seed: int | None = None) -> Episode:
        """Plays random legal actions, which depend on `actions_seed` or else on `seed`."""
        watch = Watch(self._env, self._findings, self._max_steps)
        job = Job(np.random.default_rng(seed if actions_seed is None else actions_seed), seed)
        answerer = Answerer(None)
        return answerer.finish(self._recorder.record(agent or RandomAgent(), answerer, job, watch))

    def check_observations(self, episodes: list[Episode]) -> None:
        leaves = spaces.leaf_spaces(self._env.observation_space, 'observation')
        batches = [episode.transition_batch for episode in episodes]
        observations = [x for each in batches for x in (each.observation, each.next_observation)]
        seen = [pytree.named_leaves({'observation': each}) for each in observations]
        for name in seen[0]:
            if not (bounds := spaces.space_bounds(leaves.get(name))):
                continue
            values = np.concatenate([each[name] for each in seen])
            if not ((values >= bounds[0]) & (values <= bounds[1])).all():
                self._report.problems.append(
                    f'The {name} leaves its space, {space_text(leaves[name])}: its values run from '
                    f'{values.min():g} to {values.max():g}. Correct one or the other.'
                )
        if not all(np.isfinite(steps.reward).all() for steps in batches):
            self._report.problems.append('A reward is NaN or infinite.')

    def check_game(self, episodes: list[Episode]) -> None:
        """Checks that the players and their rewards are given as returns and searches read them."""
        for steps in (episode.transition_batch for episode in episodes):
            players, table = steps.agent_info.get('player'), steps.agent_info.get(PLAYER_REWARDS)
            if table is not None:
                check_player_rewards(table, players, steps.reward, 'info')
                if not np.isfinite(table).all():
                    self._report.problems.append('A reward is NaN or infinite.')
            elif players is not None:
                try:
                    check_players(set(np.ravel(players).tolist()), "info['player']")
                except UsageError as error:
                    self._report.problems.append(str(error))
                    return
        if table is not None:
            n_players = table.shape[1]
            self._report.notes.append(f"Players: {n_players}, so the head 'value' has shape ({n_players},).")
            if not np.array_equal(self._env.reset(seed=0)[1].get(PLAYER_REWARDS), np.zeros(n_players)):
                self._report.problems.append(
                    f"reset must give {n_players} zeros as info['{PLAYER_REWARDS}'], from which agents learn "
                    'the number of players.'
                )

    def check_seeds(self, episodes: list[Episode]) -> None:
        first, report = _digest(episodes[0]), self._report
        if _digest(self.play(_SEEDS[0])) != first:
            if not self._findings.messages:  # Otherwise the cause is named already.
                report.problems.append(
                    'The same seed and actions gave two different episodes. Have reset clear all state, and '
                    'draw only from self.np_random, after super().reset(seed=seed).'
                )
        elif any(_digest(self.play(seed, actions_seed=_SEEDS[0])) != first for seed in _SEEDS[1:]):
            report.notes.append('Seeds: the same one repeats an episode, and others give other episodes.')
        else:
            report.notes.append('Seeds: they made no difference, as in any deterministic environment.')

    def check_copies(self) -> None:
        try:
            copy_env(self._env, np.random.default_rng(0))
        except UsageError as error:
            self._report.notes.append(f'Planners: they cannot use it. {error}')
            return
        self.play(_SEEDS[0], _Planner())
        if is_predictable(self._env):
            self._report.notes.append('Planners: a copy steps as the original does.')


class _Planner(RandomAgent):
    """Tries its action in a copy first, as planners do."""

    def act(self, situation: Situation) -> Decision:
        decision, snapshot = super().act(situation), EnvSnapshot(situation.env)
        simulator = Simulator(situation.env, np.random.default_rng(0), np.random.default_rng(1))
        simulator.step(simulator.root, decision[0])
        snapshot.restore()
        return decision


def _digest(episode: Episode) -> list[bytes]:
    steps = episode.transition_batch
    return digest(
        [steps.observation, steps.next_observation, steps.reward, steps.agent_info.get(PLAYER_REWARDS)]
    )
