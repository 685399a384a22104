"""Converts episodes from any readable format to a writable one."""

import argparse
from collections.abc import Iterator

import tqdm

from episodic_trainer.data.episodes import Episode
from episodic_trainer.formats.reading import open_dataset
from episodic_trainer.formats.writing import WRITERS, write_episodes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the command's arguments."""
    parser.add_argument('path', metavar='PATH', help='a file, folder, quoted glob or Minari id to read')
    parser.add_argument('output', metavar='OUTPUT', help='where to write the new dataset')
    parser.add_argument(
        '--format',
        choices=list(WRITERS),
        help='what to write (default: tf_agents if OUTPUT ends in .tfrecord, else minari)',
    )
    parser.add_argument(
        '--overwrite', action='store_true', help='replace a dataset that is already at OUTPUT'
    )
    parser.add_argument(
        '--episodes_per_shard', type=int, metavar='N', help='split TF-Agents records into files of N episodes'
    )


def main(args: argparse.Namespace) -> None:
    """Runs the command."""
    dataset = open_dataset(args.path)
    n_steps = 0

    def counted() -> Iterator[Episode]:
        nonlocal n_steps
        for episode in tqdm.tqdm(
            dataset, total=dataset.n_episodes, unit=' episodes', leave=False, disable=None
        ):
            n_steps += len(episode)
            yield episode

    # An argument that was not given is left to gin.
    given = {name: getattr(args, name) for name in ('format', 'episodes_per_shard')}
    options = {name: value for name, value in given.items() if value is not None}
    count = write_episodes(counted(), args.output, overwrite=args.overwrite, source=dataset, **options)
    print(f'Wrote {count:,} episodes ({n_steps:,} steps) from {dataset.format} to {args.output}.')
