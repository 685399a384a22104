"""Episodes that are yet to be played, as a dataset that any writer can save."""

import contextlib
import pathlib
from collections.abc import Iterator, Sequence

from episodic_trainer.core.episodes import Episode
from episodic_trainer.core.errors import UsageError, check_count
from episodic_trainer.core.protocols import Agent
from episodic_trainer.formats.dataset import Dataset
from episodic_trainer.runs.experiment import Experiment, Predictors
from episodic_trainer.support.imports import gym


def recording(
    experiment: Experiment,
    agent: Agent | None,
    predictor: Predictors,
    seeds: Sequence[int],
    n_episodes: int | None,
    n_steps: int | None,
) -> Dataset:
    """Returns episodes of `agent`, or of the network alone, with the facts of their environment.

    The seeds take turns, until there are `n_episodes`, or at least `n_steps`, in all. Functions bound to
    `iter_episodes.observers` are called with each episode.
    """
    if agent is None and predictor is None:
        raise UsageError("The config has no Experiment.agent to play. Bind one, or give a run's folder.")
    if len(set(seeds)) < len(seeds):
        raise UsageError(f'The seeds {list(seeds)} repeat, and so would their episodes. Give each once.')
    if n_steps is None:
        n_episodes = check_count('n_episodes', 10 * len(seeds) if n_episodes is None else n_episodes)
    else:
        check_count('n_steps', n_steps)

    def read() -> Iterator[Episode]:
        count = total = 0
        with contextlib.ExitStack() as stack:
            shares = [n_episodes and len(range(turn, n_episodes, len(seeds))) for turn in range(len(seeds))]
            players = [
                stack.enter_context(
                    contextlib.closing(experiment.play(agent, predictor, seed, n_episodes=share))
                )
                for seed, share in zip(seeds, shares, strict=True)
                if share != 0
            ]
            while count != n_episodes and (n_steps is None or total < n_steps):
                episode = next(players[count % len(players)])
                count, total = count + 1, total + len(episode)
                yield episode

    env = experiment.make_env()
    with contextlib.closing(env):
        dataset = Dataset(
            pathlib.Path(), 'the environment', read, n_episodes, env.observation_space, env.action_space
        )
        if isinstance(spec := getattr(env, 'spec', None), gym.envs.registration.EnvSpec):
            dataset.format = dataset.env_id = spec.id
            dataset.env_kwargs, dataset.max_episode_steps = dict(spec.kwargs), spec.max_episode_steps
            dataset.env_wrappers = tuple(wrapper.name for wrapper in spec.additional_wrappers)
            dataset.reward_threshold = spec.reward_threshold
    if experiment.solved_threshold is not None:
        dataset.reward_threshold = experiment.solved_threshold
    return dataset
