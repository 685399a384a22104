"""`collect`: plays episodes and saves them."""

import argparse
import contextlib
import dataclasses
import functools
import os
import warnings
import zipfile
from collections.abc import Callable, Iterator
from typing import Any

from episodic_trainer.cli.convert import write_output
from episodic_trainer.cli.env_flag import in_named_env
from episodic_trainer.cli.flags import given_flags
from episodic_trainer.config.files import load_config
from episodic_trainer.core.episodes import Episode
from episodic_trainer.core.errors import UsageError, check_count
from episodic_trainer.formats.dataset import Dataset, describe_env
from episodic_trainer.runs.experiment import Experiment
from episodic_trainer.runs.saved_run import reopen_run


def main(args: argparse.Namespace) -> None:
    predictor = None
    if os.path.isdir(args.source) or zipfile.is_zipfile(args.source):
        experiment, predictor = reopen_run(args.source, args.gin_param)
    else:
        load_config([args.source], args.gin_param)
        experiment = Experiment()
    experiment = in_named_env(args, experiment, predictor)
    agent = experiment.agent if predictor is None or args.training_agent else experiment.evaluation_agent
    if agent is None and predictor is None:
        raise UsageError("The config has no Experiment.agent to play. Bind one, or give a run's folder.")
    if experiment.opponent is not None:
        warnings.warn(
            'collect records self-play, not matches against Experiment.opponent, so returns do not say who '
            'won. A greedy agent repeats one game; --training_agent varies them.',
            stacklevel=1,
        )
    if len(set(args.seed)) < len(args.seed):
        raise UsageError(f'The seeds {args.seed} repeat, and so would their episodes. Give each once.')
    for name, count in given_flags(args, 'n_episodes', 'n_steps').items():
        check_count(name, count)
    n_episodes = None if args.n_steps else args.n_episodes or 10 * len(args.seed)
    play = functools.partial(experiment.play, agent, predictor)
    read = functools.partial(_by_turns, play, args.seed, n_episodes, args.n_steps)
    write_output(_dataset(experiment, read, n_episodes), args)


def _by_turns(
    play: Callable[..., Any], seeds: list[int], n_episodes: int | None, n_steps: int | None
) -> Iterator[Episode]:
    """Yields an episode of each seed in turn, until there are `n_episodes`, or at least `n_steps`, in all."""
    with contextlib.ExitStack() as stack:
        players = []
        for turn, seed in enumerate(seeds[:n_episodes]):
            share = n_episodes and len(range(turn, n_episodes, len(seeds)))
            players.append(stack.enter_context(contextlib.closing(play(seed, n_episodes=share))))
        count = total = 0
        while count != n_episodes and (n_steps is None or total < n_steps):
            episode = next(players[count % len(players)])
            count, total = count + 1, total + len(episode)
            yield episode


def _dataset(
    experiment: Experiment, read: Callable[[], Iterator[Episode]], n_episodes: int | None
) -> Dataset:
    """Returns episodes that are yet to be played, with the facts of their environment."""
    with contextlib.closing(experiment.make_env()) as env:
        dataset = dataclasses.replace(describe_env(env), read=read, n_episodes=n_episodes)
    if experiment.solved_threshold is not None:
        dataset.reward_threshold = experiment.solved_threshold
    return dataset
