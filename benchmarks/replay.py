"""Times the replay buffer against cpprb and against itself at larger sizes, and weighs it when full.

Usage: python benchmarks/replay.py [sample] [images] [prioritized] [scaling] [adding] [memory]

A row is 16 + 1 + 4 floats unless it is an image. Our buffers have two levels and are filled with episodes
of 1,000 rows that go to the leaves at random, so their leaves differ in size and lie mixed in memory.
cpprb's are flat, and are built and called as its documentation shows. The sides take turns, and each
figure is the median of its rounds.
"""

import functools
import itertools
import sys
import tracemalloc
from collections.abc import Callable
from typing import Any

import cpprb
import numpy as np
from timing import Work, race

import episodic_trainer as et

FLOATS = {
    'input': et.TensorSignature((16,)),
    'value': et.TensorSignature((1,)),
    'policy': et.TensorSignature((4,)),
}
IMAGES = {'input': et.TensorSignature((32, 32, 3), np.uint8)}
MILLION, BATCH, ALPHA, ROUNDS = 1_000_000, 256, 0.6, 21


def random_rows(signature: dict[str, Any], n: int) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    return {name: rng.uniform(0, 255, (n, *s.shape)).astype(s.dtype) for name, s in signature.items()}


def leaf_paths(n_leaves: int) -> Any:
    """Yields every leaf once, and then leaves at random. A fifth of them are solved."""
    rng = np.random.default_rng(0)
    for number in itertools.count():
        leaf = number if number < n_leaves else int(rng.integers(n_leaves))
        yield leaf % 5 == 0, leaf


def ours(signature: dict[str, Any], n_rows: int, n_leaves: int, laps: float = 1, **options: Any) -> Any:
    buffer = et.HierarchicalReplayBuffer(signature, n_rows, 2, seed=0, **options)
    rows, paths = random_rows(signature, min(1000, n_rows // n_leaves)), leaf_paths(n_leaves)
    while buffer.n_added < laps * n_rows:
        buffer.add(rows, next(paths))
    return buffer


def theirs(signature: dict[str, Any], n_rows: int, kind: Any = cpprb.ReplayBuffer, **options: Any) -> Any:
    fields = {name: {'shape': s.shape, 'dtype': s.dtype} for name, s in signature.items()}
    buffer, rows = kind(n_rows, fields, **options), random_rows(signature, 1000)
    for _ in range(n_rows // 1000):
        buffer.add(**rows)
        buffer.on_episode_end()
    return buffer


def repeated(call: Callable[[], Any], count: int = 200) -> Work:
    def work() -> None:
        for _ in range(count):
            call()

    return work, count


def sampling(buffer: Any) -> Work:
    return repeated(functools.partial(buffer.sample, BATCH))


def reprioritizing(buffer: Any) -> Work:
    """Draws a batch with its importance weights, and gives its rows new priorities."""
    errors = itertools.cycle(np.random.default_rng(0).exponential(size=(101, BATCH)))

    def our_step() -> None:
        info, _ = buffer.sample_with_info(BATCH)
        et.importance_weights(info, 0.4)
        buffer.update_priorities(info.key, next(errors))

    def their_step() -> None:
        buffer.update_priorities(buffer.sample(BATCH, beta=0.4)['indexes'], next(errors))

    return repeated(our_step if isinstance(buffer, et.HierarchicalReplayBuffer) else their_step, 50)


def sample() -> None:
    buffer, peer = ours(FLOATS, MILLION, 50), theirs(FLOATS, MILLION)
    race('Sample 256 of 1M rows in 50 leaves', sampling(buffer), {'cpprb': sampling(peer)}, ROUNDS)
    chunks = [repeated(functools.partial(each.sample, 256 * 64), 5) for each in (buffer, peer)]
    race('The same for a chunk of 256 batches of 64', chunks[0], {'cpprb': chunks[1]}, ROUNDS)


def images() -> None:
    buffer, peer = ours(IMAGES, 100_000, 50), theirs(IMAGES, 100_000)
    race('Sample 256 of 100,000 32×32×3 images', sampling(buffer), {'cpprb': sampling(peer)}, ROUNDS)


def prioritized() -> None:
    peer = {'cpprb': reprioritizing(theirs(FLOATS, MILLION, cpprb.PrioritizedReplayBuffer, alpha=ALPHA))}
    for n_leaves in 1, 50:
        work = reprioritizing(ours(FLOATS, MILLION, n_leaves, priority_exponent=ALPHA))
        race(f'Sample 256 of 1M rows by priority and update them (leaves: {n_leaves})', work, peer, ROUNDS)


def scaling() -> None:
    for name, work, exponent in ('Uniform', sampling, None), ('Prioritized', reprioritizing, ALPHA):
        sizes = {'base': (MILLION, 50), '10M rows': (10 * MILLION, 50), '10,000 leaves': (MILLION, 10_000)}
        sides = {key: work(ours(FLOATS, *size, priority_exponent=exponent)) for key, size in sizes.items()}
        race(f'{name} draws from 1M rows in 50 leaves', sides.pop('base'), sides, ROUNDS)


def adding() -> None:
    for levels in (), ('solved',), ('solved', 'level'):
        add_episodes(levels)


def add_episodes(levels: tuple[str, ...], capacity: int = 100_000) -> None:
    """Ours starts from the episode, and cpprb from the rows that ours has still to compute and check."""
    signature = et.NetworkSignature(FLOATS['input'], {name: FLOATS[name] for name in ('value', 'policy')})
    targets = {
        'value': functools.partial(et.target_return, discount=0.99),
        'policy': et.target_action_histogram,
    }
    trainer = et.SupervisedTrainer(
        signature, target=targets, replay_buffer_capacity=capacity, replay_buffer_sampling_hierarchy=levels
    )
    rng, played = np.random.default_rng(0), []
    for solved, level in itertools.islice(leaf_paths(50), 250):
        steps = rng.random((101, 16), np.float32), rng.integers(4, size=100), rng.normal(size=100)
        info = {'action_histogram': rng.random((100, 4), np.float32)}
        played.append(et.Episode.from_arrays(*steps, agent_info=info, solved=solved, info={'level': level}))
    functions = {'input': et.input_observation, **targets}
    finished = itertools.cycle([{name: f(each) for name, f in functions.items()} for each in played])
    episodes, peer = itertools.cycle(played), theirs(FLOATS, capacity)
    for _ in range(2 * capacity // 100):
        trainer.add_episode(next(episodes))
    race(
        f'add_episode of 100 steps into a full buffer with the hierarchy {levels}',
        repeated(lambda: trainer.add_episode(next(episodes))),
        {"cpprb's add of the finished rows": repeated(lambda: peer.add(**next(finished)))},
        ROUNDS,
    )


def memory() -> None:
    print("Bytes a row that a full buffer takes beyond the rows' own:")
    for n_rows, n_leaves, laps, eviction in (
        (MILLION, 50, 1, 'fullest'),
        (2**18 + 1, 1, 3, 'fullest'),
        (300_007, 50, 5, 'fullest'),
        (300_007, 50, 5, 'oldest'),
        (MILLION, 10_000, 2, 'fullest'),
        (MILLION, 10_000, 2, 'oldest'),
    ):
        tracemalloc.start()
        buffer = ours(FLOATS, n_rows, n_leaves, laps, eviction=eviction)
        buffer.sample(1)
        extra = tracemalloc.get_traced_memory()[0] / n_rows - buffer.row_bytes
        tracemalloc.stop()
        print(
            f'  {extra:6.1f} for {n_rows:,} rows in {n_leaves:,} leaves, filled {laps}×, {eviction} evicted'
        )


CASES = {case.__name__: case for case in (sample, images, prioritized, scaling, adding, memory)}


def main() -> None:
    for case in CASES.values():
        case()


if __name__ == '__main__':
    if unknown := set(sys.argv[1:]) - set(CASES):
        sys.exit(f'There is no case {min(unknown)!r}. The cases are: {", ".join(CASES)}.')
    for name in sys.argv[1:] or CASES:
        CASES[name]()
