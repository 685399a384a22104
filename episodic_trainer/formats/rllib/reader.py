"""Reads RLlib's offline data: JSON batches, and rows of steps or of episode chunks from Ray Data."""

import pathlib
import re
from collections.abc import Iterator

from episodic_trainer.core.episodes import Episode
from episodic_trainer.core.errors import UsageError
from episodic_trainer.formats.dataset import Dataset, common_path
from episodic_trainer.formats.io import arrow_arrays
from episodic_trainer.formats.io.blame import blame
from episodic_trainer.formats.io.json_files import read_head
from episodic_trainer.formats.io.remarks import warn
from episodic_trainer.formats.rllib.batch_files import read_batches, without_repeats
from episodic_trainer.formats.rllib.fragments import cut_batch
from episodic_trainer.formats.rllib.joiner import Joiner

TITLE = 'RLlib'
_HEAD_CHARACTERS = 1 << 16
_JSON_LINE = re.compile(r'^[ \t]*[{\[]', re.MULTILINE)
_BATCH = re.compile(r'"type"\s*:\s*"(Sample|MultiAgent)Batch"|"policy_batches"\s*:')
_ROW = re.compile(r'"eps_id"\s*:[^\n]*"(module_id|new_obs)"\s*:')


def detect(path: pathlib.Path) -> bool:
    """Says whether `path` is a file that RLlib wrote."""
    if arrow_arrays.is_parquet(path):
        try:
            with arrow_arrays.open_parquet(path) as file:
                schema = file.schema_arrow
            return {'eps_id', 'obs', 'new_obs'} <= set(schema.names) or schema.names == ['item']
        except Exception as error:
            if isinstance(error.__cause__, ImportError):
                raise
            return False
    head = read_head(path, _HEAD_CHARACTERS)
    return bool(_JSON_LINE.search(head) and (_BATCH.search(head) or _ROW.search(head)))


def open_files(paths: list[pathlib.Path], *, module_id: str | None = None) -> Dataset:
    """Opens the files of a recording. In multi-agent data, each agent has episodes of its own.

    Args:
        paths: The files, in the order in which they were written.
        module_id: Keeps only the episodes of the policy with this id.
    """
    root = common_path(paths)
    kinds = dict.fromkeys('Parquet' if arrow_arrays.is_parquet(path) else 'JSON' for path in paths)
    return Dataset(root, f'RLlib ({" and ".join(kinds)})', lambda: _read(paths, root, module_id))


def _read(paths: list[pathlib.Path], root: pathlib.Path, module_id: str | None) -> Iterator[Episode]:
    joiner = Joiner()
    modules = set()
    for path in without_repeats(paths):
        for place, batch in read_batches(path):
            with blame(path, place):
                for fragment in cut_batch(batch):
                    modules.add(module := fragment.ids.get('module_id'))
                    if module_id in (None, module):
                        yield from joiner.add(fragment)
    yield from joiner.finish()
    if module_id not in (None, *modules):
        raise UsageError(f'{root} has no module_id {module_id!r}, only {sorted(map(str, modules))}.')
    if joiner.n_broken:
        warn(
            f'{root}: steps are missing from {joiner.n_broken} episodes, so each unbroken stretch is read as '
            'an episode of its own. Check that all the files of the recording are there.'
        )
