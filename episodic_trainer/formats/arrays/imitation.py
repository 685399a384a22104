"""The `imitation` package's trajectories: a Hugging Face dataset with a row for each.

Their `infos` are jsonpickle, which can run code, and are left out. `npz.py` reads the older files.
"""

import contextlib
import pathlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from episodic_trainer.core.episodes import Episode
from episodic_trainer.core.errors import DataError
from episodic_trainer.formats.dataset import Dataset, common_path
from episodic_trainer.formats.inventory import brief
from episodic_trainer.formats.io import arrow_arrays, json_files
from episodic_trainer.formats.io.blame import blame
from episodic_trainer.formats.io.remarks import warn

TITLE = 'imitation'
_ROLES = {'observation': 'obs', 'action': 'acts', 'reward': 'rews', 'terminated': 'terminal'}
_STATE = 'state.json'


def detect(path: pathlib.Path) -> bool:
    """Says whether `path` is Arrow or Parquet with the lists of a whole trajectory in each row."""
    with path.open('rb') as file:
        if file.read(4) not in (b'\xff\xff\xff\xff', b'PAR1'):
            return False
    with contextlib.suppress(Exception):  # The reader of tables will say what is wrong.
        kinds = {field.name: field.type for field in _schema(path)}
        is_list = {name: hasattr(kind, 'value_type') for name, kind in kinds.items()}
        return is_list['obs'] and is_list['acts'] and is_list['infos'] and not is_list['terminal']
    return False


def open_files(paths: list[pathlib.Path]) -> Dataset:
    """Opens shards. Where `state.json` lists those of a folder, others are caches, and are left out."""
    listed = {folder: _listed(folder) for folder in {path.parent for path in paths}}
    caches = [path for path in paths if listed[path.parent] and path.name not in listed[path.parent]]
    caches = caches if len(caches) < len(paths) else []
    shards = [path for path in paths if path not in caches]
    with blame(shards[0]):
        names = _schema(shards[0]).names

    def read() -> Iterator[Episode]:
        for shard in shards:
            with blame(shard):
                for batch in _batches(shard):
                    if ('rews' in batch.schema.names) != ('rews' in names):
                        raise DataError(f'only one of it and {shards[0].name} has rewards. Read them apart.')
                    yield from (_episode(batch.slice(index, 1)) for index in range(len(batch)))

    return Dataset(
        common_path(shards),
        'imitation (Hugging Face dataset)',
        read,
        left_out_files=dict.fromkeys(caches, f'not listed in {_STATE}'),
        columns={role: [name] for role, name in _ROLES.items() if name in names},
        left_out_columns={
            name: 'no part of a step that is read' for name in names if name not in _ROLES.values()
        },
    )


def _listed(folder: pathlib.Path) -> list[str]:
    """Returns the shards that a saved dataset consists of, all of which must be there."""
    if not (folder / _STATE).is_file():
        return []
    with blame(folder / _STATE):
        names = [each['filename'] for each in json_files.read_json(folder / _STATE).get('_data_files', ())]
        if missing := [name for name in names if not (folder / name).is_file()]:
            warn(f'{folder} lacks {brief(missing)}, which its {_STATE} lists.')
    return names


def _schema(path: pathlib.Path) -> Any:
    if arrow_arrays.is_parquet(path):
        return arrow_arrays.open_parquet(path).schema_arrow
    return next(arrow_arrays.feather_batches(path, max_rows=1)).schema


def _batches(path: pathlib.Path) -> Iterator[Any]:
    if arrow_arrays.is_parquet(path):
        return arrow_arrays.parquet_batches(arrow_arrays.open_parquet(path))
    return arrow_arrays.feather_batches(path, max_rows=1024)


def _episode(row: Any) -> Episode:
    def steps(name: str) -> np.ndarray:
        values = arrow_arrays.to_numpy(row[name].flatten(), row.schema.field(name).type.value_field)
        if not isinstance(values, np.ndarray) or values.dtype.hasobject:
            raise DataError(f'{name!r} does not hold numbers of one shape for each step.')
        return values

    observations, actions = steps('obs'), steps('acts')
    rewards = steps('rews') if 'rews' in row.schema.names else np.zeros(len(actions), np.float32)
    return Episode.from_arrays(observations, actions, rewards, terminated=bool(row['terminal'][0].as_py()))
