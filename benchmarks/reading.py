"""Measures how fast episode files are read, and whether memory grows with their size.

Run it with `python benchmarks/reading.py`. It needs the `formats` extra and Minari, and takes about a minute.
"""

import base64
import functools
import json
import pathlib
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator

import gymnasium as gym
import h5py
import lz4.frame
import minari
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage

from episodic_trainer.core.episodes import Episode
from episodic_trainer.formats.read import read_episodes
from episodic_trainer.formats.write import write_episodes

VECTOR = gym.spaces.Box(-np.inf, np.inf, (16,), np.float32)
IMAGE = gym.spaces.Box(0, 255, (84, 84, 3), np.uint8)
WIDE = gym.spaces.Box(-np.inf, np.inf, (64,), np.float32)

# A child's own high-water mark. On Linux `ru_maxrss` would include its parent's.
MEASURE_MEMORY = """
import pathlib, resource, sys
from episodic_trainer.formats.read import read_episodes
for episode in read_episodes(sys.argv[1]):
    pass
status = pathlib.Path('/proc/self/status')
if status.exists():
    print(int(status.read_text().split('VmHWM:')[1].split()[0]) * 1024)
else:
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""


def play(count: int, length: int, space: gym.spaces.Box) -> Iterator[Episode]:
    rng = np.random.default_rng(0)
    for _ in range(count):
        observations = rng.uniform(0, 40, (length + 1, *space.shape)).astype(space.dtype)
        yield Episode.from_arrays(
            observations, rng.integers(4, size=length), rng.random(length), action_space_size=4
        )


def columns(number: int, episode: Episode) -> dict[str, np.ndarray]:
    steps = episode.transition_batch
    return {
        'eps_id': np.full(len(episode), number),
        'obs': steps.observation,
        'new_obs': steps.next_observation,
        'actions': steps.action,
        'rewards': steps.reward,
        'terminateds': steps.done,
    }


def save_with_minari(episodes: Iterable[Episode], path: pathlib.Path, space: gym.Space, storage: str) -> None:
    writer = MinariStorage.new(path, space, gym.spaces.Discrete(4), data_format=storage)
    writer.update_metadata({'dataset_id': 'benchmark-v0', 'minari_version': minari.__version__})
    writer.get_size = lambda: 0.0  # Minari would list the whole folder after every episode.
    writer.update_episodes(
        EpisodeBuffer(
            observations=episode.observations(),
            actions=(steps := episode.transition_batch).action,
            rewards=steps.reward,
            terminations=steps.done,
            truncations=np.zeros_like(steps.done),
        )
        for episode in episodes
    )


def save_rllib_json(episodes: Iterable[Episode], path: pathlib.Path) -> None:
    with path.open('w') as file:
        for number, episode in enumerate(episodes):
            batch = {
                name: base64.b64encode(lz4.frame.compress(pickle.dumps(rows))).decode()
                if rows.ndim > 1
                else rows.tolist()
                for name, rows in columns(number, episode).items()
            }
            print(json.dumps({'type': 'SampleBatch', **batch}), file=file)


def save_rllib_parquet(episodes: Iterable[Episode], path: pathlib.Path) -> None:
    path.mkdir()
    for number, episode in enumerate(episodes):
        table = pa.table(
            {name: list(rows) if rows.ndim > 1 else rows for name, rows in columns(number, episode).items()}
        )
        pyarrow.parquet.write_table(table, path / f'{number}.parquet')


def flat_arrays(episodes: Iterable[Episode]) -> dict[str, np.ndarray]:
    steps = [episode.transition_batch for episode in episodes]
    names = {'observations': 'observation', 'actions': 'action', 'rewards': 'reward', 'terminals': 'done'}
    return {name: np.concatenate([getattr(each, field) for each in steps]) for name, field in names.items()}


def save_d4rl(episodes: Iterable[Episode], path: pathlib.Path) -> None:
    arrays = flat_arrays(episodes)
    with h5py.File(path, 'w') as file:
        file.update(arrays, timeouts=np.zeros_like(arrays['terminals']))


def save_npz(episodes: Iterable[Episode], path: pathlib.Path) -> None:
    with path.open('wb') as file:
        np.savez(file, **flat_arrays(episodes))


def save_csv(episodes: Iterable[Episode], path: pathlib.Path) -> None:
    observations, actions, rewards, ends = flat_arrays(episodes).values()
    table = {f'observation_{index}': column for index, column in enumerate(observations.T)}
    table |= {'episode': np.cumsum(ends) - ends, 'action': actions, 'reward': rewards, 'terminated': ends}
    pyarrow.csv.write_csv(pa.table(table), path)


def best_seconds(*readers: Callable[[], Iterable[object]]) -> list[float]:
    """Times the readers in turn, opening included, so that a disturbance hits them alike."""
    times = np.empty((5, len(readers)))
    for index in np.ndindex(times.shape):
        start = time.perf_counter()
        for _ in readers[index[1]]():
            pass
        times[index] = time.perf_counter() - start
    return times.min(axis=0).tolist()


def compare_with_minari(folder: pathlib.Path) -> None:
    print(f'{"Minari, steps per second":42}{"ours":>12}{"Minari":>12}{"ratio":>8}   (at least 1)')
    for storage in ('hdf5', 'arrow', 'parquet'):
        for kind, space, count, length in [
            ('vectors', VECTOR, 300, 20),
            ('vectors', VECTOR, 100, 1000),
            ('JPEG', IMAGE, 10, 100),
        ]:
            path = folder / f'{storage}_{kind}_{length}'
            save_with_minari(play(count, length, space), path, space, storage)
            ours, theirs = best_seconds(
                functools.partial(read_episodes, path),
                lambda path=path: minari.MinariDataset(path).iterate_episodes(),
            )
            name, steps = f'{storage}, {count} episodes of {length} {kind}', count * length
            print(f'  {name:40}{steps / ours:12,.0f}{steps / theirs:12,.0f}{theirs / ours:8.2f}')


def time_tf_agents(folder: pathlib.Path) -> None:
    print(f'\n{"TF-Agents, steps per second":42}{"ours":>12}{"required":>12}{"ratio":>8}')
    for format in ('tf_agents', 'tf_agents_transitions'):
        path = folder / f'{format}.tfrecord'
        write_episodes(play(500, 200, VECTOR), path, format=format)
        speed = 500 * 200 / best_seconds(functools.partial(read_episodes, path))[0]
        print(f'  {format:40}{speed:12,.0f}{100_000:12,}{speed / 100_000:8.2f}')


def time_small_tables(folder: pathlib.Path) -> None:
    print(f'\n{"CSV, steps per second":42}{"1,000 files":>12}{"one file":>12}{"ratio":>8}   (under 8)')
    for length in (20, 100):
        one, many = folder / f'one_{length}.csv', folder / f'many_{length}'
        many.mkdir()
        save_csv(play(1000, length, VECTOR), one)
        header, *rows = one.read_text().splitlines(keepends=True)
        for index in range(1000):
            (many / f'{index}.csv').write_text(header + ''.join(rows[index * length : (index + 1) * length]))
        apart, together = best_seconds(*(functools.partial(read_episodes, path) for path in (many, one)))
        name, steps = f'episodes of {length} steps', 1000 * length
        print(f'  {name:40}{steps / apart:12,.0f}{steps / together:12,.0f}{apart / together:8.2f}')


def measure_memory(folder: pathlib.Path) -> None:
    print(f'\n{"Peak memory in MB":42}{"1× data":>12}{"10× data":>12}{"ratio":>8}   10× on disk')
    savers = {
        'Minari HDF5': write_episodes,
        'Minari Arrow': functools.partial(save_with_minari, space=WIDE, storage='arrow'),
        'TF-Agents': functools.partial(write_episodes, format='tf_agents'),
        'RLlib JSON': save_rllib_json,
        'RLlib Parquet': save_rllib_parquet,
        'D4RL': save_d4rl,
        'npz': save_npz,
        'CSV': save_csv,
    }
    for name, save in savers.items():
        peaks = []
        for count in (50, 500):
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                path = pathlib.Path(scratch, 'data')
                save(play(count, 1000, WIDE), path)
                size = sum(file.stat().st_size for file in path.parent.rglob('*'))
                peaks.append(int(subprocess.check_output([sys.executable, '-c', MEASURE_MEMORY, path])) / 1e6)
        print(f'  {name:40}{peaks[0]:12.0f}{peaks[1]:12.0f}{peaks[1] / peaks[0]:8.2f}   {size / 1e6:.0f}')


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary:
        for part in (compare_with_minari, time_tf_agents, time_small_tables, measure_memory):
            part(pathlib.Path(temporary))


if __name__ == '__main__':
    main()
