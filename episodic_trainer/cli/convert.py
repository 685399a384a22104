"""`convert`: from any readable format to a writable one. `collect` writes in the same way."""

import argparse
from collections.abc import Iterator

from episodic_trainer.cli.flags import given_flags
from episodic_trainer.core.episodes import Episode
from episodic_trainer.formats.dataset import Dataset
from episodic_trainer.formats.read import open_dataset
from episodic_trainer.formats.write import write_episodes
from episodic_trainer.support.imports import tqdm


def main(args: argparse.Namespace) -> None:
    write_output(open_dataset(args.path, **given_flags(args, 'inputs')), args)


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
