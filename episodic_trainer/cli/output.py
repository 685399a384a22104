"""What the commands that write episodes share."""

import argparse
from collections.abc import Iterable, Iterator

from episodic_trainer.core.episodes import Episode
from episodic_trainer.formats.dataset import Dataset
from episodic_trainer.formats.write import WRITERS, write_episodes
from episodic_trainer.support.imports import tqdm


def add_output_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares how the output is written."""
    parser.add_argument(
        '--format',
        choices=list(WRITERS),
        help='what to write (default: tf_agents if the output ends in .tfrecord, else minari)',
    )
    parser.add_argument('--overwrite', action='store_true', help='replace a dataset that is already there')
    parser.add_argument(
        '--episodes_per_shard', type=int, metavar='N', help='split TF-Agents records into files of N episodes'
    )


def write_output(dataset: Dataset, args: argparse.Namespace) -> None:
    """Writes `dataset` to `args.output` under a progress bar, and says what was written."""
    n_steps, total_return = 0, 0.0

    def counted(episodes: Iterable[Episode]) -> Iterator[Episode]:
        nonlocal n_steps, total_return
        for episode in tqdm.tqdm(
            episodes, total=dataset.n_episodes, unit=' episodes', leave=False, disable=None
        ):
            n_steps += len(episode)
            total_return += episode.return_ or 0.0
            yield episode

    # An argument that was not given is left to gin.
    given = {name: getattr(args, name) for name in ('format', 'episodes_per_shard')}
    options = {name: value for name, value in given.items() if value is not None}
    count = write_episodes(counted(dataset), args.output, overwrite=args.overwrite, source=dataset, **options)
    print(
        f'Wrote {count:,} episodes ({n_steps:,} steps) from {dataset.format} to {args.output}. '
        f'Their mean return is {total_return / count:.4g}.'
    )
