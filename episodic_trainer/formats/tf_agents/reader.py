"""Reads the trajectories and transitions that TF-Agents' `TFRecordObserver` writes."""

import itertools
import pathlib
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from episodic_trainer.core import pytree
from episodic_trainer.core.episodes import Episode
from episodic_trainer.core.errors import DataError, check_count
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.envs.spaces import dtype_bounds, with_action_start
from episodic_trainer.formats.dataset import ENV_FACTS, Dataset, chain, common_path
from episodic_trainer.formats.io.blame import blame
from episodic_trainer.formats.tf_agents import specs
from episodic_trainer.formats.tf_agents.steps import FIRST, MID, StepLayout, Steps, Stream
from episodic_trainer.formats.tfrecord import record_files
from episodic_trainer.support.imports import gym

TITLE = 'TF-Agents TFRecords'
_STEP_KEY = re.compile(rb'\x0enext_step_type\x12|(\x0b2|\x18next_time_step)/step_type\x12')
_SAMPLE_RECORDS, _SAMPLE_BYTES = 1024, 16 << 20


def detect(path: pathlib.Path) -> bool:
    """Says whether `path` is a data file with a spec, such a spec, or steps that have lost theirs."""
    spec = specs.find(path)
    if spec is not None and record_files.peek(spec, 1) is not None:
        return True
    if (head := record_files.peek(path)) is None:
        data = specs.data_file(path)
        return data != path and record_files.peek(data, 1) is not None
    return spec is not None or path.suffix == specs.SUFFIX or bool(_STEP_KEY.search(head))


def open_files(paths: list[pathlib.Path], *, n_envs: int | None = None) -> Dataset:
    """Opens TF-Agents files.

    Args:
        paths: Data files, their specs, or both.
        n_envs: How many environments took turns, record by record. By default it is inferred.
    """
    n_envs = None if n_envs is None else check_count('n_envs', n_envs)
    shards = []
    for file in dict.fromkeys(map(specs.data_file, paths)):
        if not file.exists():
            raise DataError(f'{specs.sidecar(file)} describes {file.name}, which is missing.')
        spec = specs.load(file)
        with blame(file):
            shards.append(StepLayout(file, spec))
    groups = itertools.groupby(shards, lambda shard: shard.spec)
    return chain([_dataset(list(alike), n_envs) for _, alike in groups])


def _dataset(shards: list[StepLayout], n_envs: int | None) -> Dataset:
    layout = shards[0]
    facts: dict[str, Any] = {key: layout.spec.facts[key] for key in ENV_FACTS if key in layout.spec.facts}
    with blame(layout.file):
        facts['env_wrappers'] = tuple(facts.get('env_wrappers', ()))
        facts['metadata'] = dict(layout.spec.facts.get('metadata', {}))
        dataset: Dataset = Dataset(
            path=common_path([shard.file for shard in shards]),
            format=f'TF-Agents ({"trajectories" if layout.next_observation is None else "transitions"})',
            read=lambda: (with_action_start(each, dataset.action_space) for each in _read(shards, n_envs)),
            observation_space=_space(layout, layout.observation),
            action_space=_discrete_if_bounded(_space(layout, layout.action)),
            **facts,
        )
    return dataset


def _space(layout: StepLayout, paths: PyTree) -> Any:
    if isinstance(paths, dict):
        return gym.spaces.Dict({key: _space(layout, child) for key, child in paths.items()})
    if isinstance(paths, tuple):
        return gym.spaces.Tuple([_space(layout, child) for child in paths])
    if count := layout.count_values(paths):
        return gym.spaces.Discrete(count)
    leaf = layout.spec.columns[paths]
    one_step: Any = (0,) * len(layout.outer_shape) + (...,)
    bounds = layout.spec.bounds.get(paths, dtype_bounds(leaf.dtype))
    low, high = (np.broadcast_to(np.asarray(bound, leaf.dtype), leaf.shape)[one_step] for bound in bounds)
    return gym.spaces.Box(low, high, low.shape, leaf.dtype.type)


def _discrete_if_bounded(space: Any) -> Any:
    """Reads one bounded integer as discrete actions, wherever they start."""
    if not isinstance(space, gym.spaces.Box) or space.shape or space.dtype.kind not in 'iu':
        return space
    low, high = int(space.low), int(space.high)
    is_bounded = high < min(dtype_bounds(space.dtype)[1], np.iinfo(np.int32).max) and high - low < 2**31
    return gym.spaces.Discrete(high - low + 1, start=low) if is_bounded else space


def _read(shards: list[StepLayout], n_envs: int | None) -> Iterator[Episode]:
    streams: list[Stream] = []
    turn = 0
    for shard in shards:
        reader = record_files.RecordReader(shard.file)
        sample, batches = _look_ahead(shard.spec.read(reader))
        if sample and not _continues(streams, shard, sample[0]):
            for stream in streams:
                yield from stream.finish()
            streams, turn = [Stream(shard) for _ in range(_count_envs(shard, sample, n_envs))], 0
        for stream in streams:
            stream.layout = shard
        for records in batches:
            if not streams:
                yield from _windows(shard, records)
                continue
            if shard.outer_shape:
                records = {key: np.concatenate(rows) for key, rows in records.items()}
            count, size = len(streams), len(records[shard.step_type])
            for offset in range(min(count, size)):
                steps = {key: rows[offset::count] for key, rows in records.items()}
                yield from streams[(turn + offset) % count].add(steps)
            turn += size
        if reader.is_cut_off:
            for stream in streams:
                yield from stream.finish(only_whole=True)
            streams = []
            reader.warn_if_cut_off('episodes')
    for stream in streams:
        yield from stream.finish()


def _look_ahead(batches: Iterator[Steps]) -> tuple[list[Steps], Iterator[Steps]]:
    """Returns enough records to see how they are arranged, and all records. An error waits for its turn."""
    sample: list[Steps] = []
    count = size = 0
    try:
        while count < _SAMPLE_RECORDS and size < _SAMPLE_BYTES and (batch := next(batches, None)):
            sample.append(batch)
            count += len(next(iter(batch.values())))
            size += sum(rows.nbytes for rows in batch.values())
    except DataError as error:
        batches = _fail(error)
    return sample, itertools.chain(sample, batches)


def _fail(error: Exception) -> Iterator[Steps]:
    yield from ()
    raise error


def _count_envs(layout: StepLayout, sample: list[Steps], n_envs: int | None) -> int:
    """Returns how many environments take turns, or 0 if each record is a run of steps in time."""
    types = np.concatenate([batch[layout.step_type] for batch in sample])
    following = np.concatenate([batch[layout.next_step_type] for batch in sample]).reshape(types.shape)
    if layout.outer_shape and not n_envs:
        along_time = (types[:, 1:] == following[:, :-1]).all() and (types != MID).any()
        return 0 if along_time and layout.outer_shape != (1,) else layout.outer_shape[0]
    if n_envs or layout.spec.facts.get('whole_episodes'):  # Our files hold one episode after another.
        return n_envs or 1
    # N environments that start together give N FIRST steps, and then each step follows the Nth before it.
    count = int(np.argmax(types != FIRST))
    return count if count > 1 and (types[count:] == following[:-count]).all() else 1


def _windows(layout: StepLayout, records: Steps) -> Iterator[Episode]:
    """Nothing says that one window carries on from another, so no episode spans two."""
    stream = Stream(layout)
    for index in range(len(records[layout.step_type])):
        yield from stream.add(pytree.take(records, index))
        yield from stream.finish()


def _continues(streams: list[Stream], shard: StepLayout, first_records: Steps) -> bool:
    """Says whether `shard` carries on a recording: it starts mid-episode, and has the next number."""
    if not streams or (first_records[shard.step_type][: len(streams)] == FIRST).all():
        return False
    before, after = (re.split(r'([0-9]+)', str(each.file)) for each in (streams[0].layout, shard))
    if len(before) != len(after) or before[::2] != after[::2]:
        return False
    steps = [int(new) - int(old) for old, new in zip(before[1::2], after[1::2], strict=True)]
    return [step for step in steps if step] == [1]
