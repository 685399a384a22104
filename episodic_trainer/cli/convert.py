"""`convert`: from any readable format to a writable one. `collect` writes in the same way."""

import argparse
from collections.abc import Iterator

from episodic_trainer.cli.flags import add_inputs, add_number, given_flags
from episodic_trainer.core.episodes import Episode
from episodic_trainer.formats.dataset import Dataset
from episodic_trainer.formats.read import open_dataset
from episodic_trainer.formats.write import WRITERS, write_episodes
from episodic_trainer.support.imports import tqdm


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('path', metavar='PATH', help='a file, folder, quoted glob or Minari id to read')
    parser.add_argument('output', metavar='OUTPUT', help='where to write the new dataset')
    add_inputs(parser)
    add_output_arguments(parser)


def main(args: argparse.Namespace) -> None:
    write_output(open_dataset(args.path, **given_flags(args, 'inputs')), args)


def add_output_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares how the output is written."""
    parser.add_argument(
        '--format',
        choices=list(WRITERS),
        help='what to write (default: tf_agents if the output ends in .tfrecord, else minari)',
    )
    parser.add_argument('--overwrite', action='store_true', help='replace a dataset that is already there')
    add_number(parser, '--episodes_per_shard', 'split TF-Agents records into files of N episodes')
    parser.add_argument(
        '--fps', type=float, metavar='F', help="LeRobot's steps a second (default: the data's, or 30)"
    )
    parser.add_argument(
        '--video',
        action='store_true',
        default=None,
        help="store LeRobot's pictures as lossy video, not as PNG",
    )
    parser.add_argument('--task', metavar='TEXT', help="the instruction for all of LeRobot's episodes")


def write_output(dataset: Dataset, args: argparse.Namespace) -> None:
    """Writes `dataset` to `args.output` under a progress bar, and says what was written."""
    n_steps, total_return = 0, 0.0

    def counted() -> Iterator[Episode]:
        nonlocal n_steps, total_return
        bar = tqdm.tqdm(dataset, total=dataset.n_episodes, unit=' episodes', leave=False, disable=None)
        for episode in bar:
            n_steps += len(episode)
            total_return += episode.return_ or 0.0
            yield episode

    options = given_flags(args, 'format', 'episodes_per_shard', 'fps', 'video', 'task')
    count = write_episodes(counted(), args.output, overwrite=args.overwrite, source=dataset, **options)
    returns = f' Their mean return is {total_return / count:.4g}.' if dataset.has_rewards else ''
    print(f'Wrote {count:,} episodes ({n_steps:,} steps) from {dataset.format} to {args.output}.{returns}')
    if dataset.left_out_inputs:
        print(f'Left out of the observation: {", ".join(dataset.left_out_inputs)}.')
