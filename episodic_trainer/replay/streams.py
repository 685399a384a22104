"""Endless streams of samples, for learners other than the trainer."""

import collections
import concurrent.futures
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import optree

from episodic_trainer.config.registry import configurable
from episodic_trainer.core import pytree
from episodic_trainer.core.batches import ReplaySample, SampleInfo
from episodic_trainer.core.errors import check_count
from episodic_trainer.replay.sources import Source
from episodic_trainer.support.lazy_tensorflow import tf


@configurable
def replay_iterator(
    source: Source,
    batch_size: int,
    *,
    n_steps: int | None = None,
    prefetch: int = 0,
    device: str | Callable[[Any], Any] | None = None,
) -> Iterator[ReplaySample]:
    """Returns an endless iterator of samples from a buffer, a mixer or offline rows.

    Args:
        source: A buffer, a mixer, `OfflineRows` or a trainer's `source`. Rows that are added later are
            sampled too.
        batch_size: The number of rows in a batch.
        n_steps: If set, each sample holds this many batches, as `[n_steps, batch_size, ...]`.
        prefetch: How many samples a background thread prepares ahead. They do not see later additions and
            priorities.
        device: A TensorFlow device such as '/GPU:0' to get tensors there, or a function that places one
            array, such as `jax.device_put`. Keys stay in NumPy, because some libraries would cut them to 32
            bits.
    """
    check_count('batch_size', batch_size)
    place = functools.partial(_to_tensor, device) if isinstance(device, str) else device

    def next_sample() -> ReplaySample:
        sample = source.sample_with_info(batch_size, n_steps=n_steps)
        if place is None:
            return sample
        info, data = sample
        return ReplaySample(SampleInfo(info.key, *map(place, info[1:])), pytree.tree_map(place, data))

    if check_count('prefetch', prefetch, 0):
        return _prefetched(next_sample, int(prefetch))
    return (next_sample() for _ in itertools.count())


def _to_tensor(device: str, array: Any) -> Any:
    with tf.device(device):
        return tf.identity(array)


def _prefetched(next_sample: Callable[[], ReplaySample], depth: int) -> Iterator[ReplaySample]:
    thread = concurrent.futures.ThreadPoolExecutor(1)
    try:
        pending = collections.deque(thread.submit(next_sample) for _ in range(depth))
        while True:
            pending.append(thread.submit(next_sample))
            yield pending.popleft().result()
    finally:  # From a service, each queued draw could wait out its timeout.
        thread.shutdown(cancel_futures=True)


@configurable
def replay_dataset(
    source: Source,
    batch_size: int,
    *,
    n_steps: int | None = None,
    prefetch: int = 2,
    device: str | None = None,
) -> Any:
    """Returns `replay_iterator` as an endless `tf.data.Dataset`.

    The source must hold rows already: the first sample is taken now, for its shapes. As `tf.data` requires,
    lists become tuples and `None`s become empty tuples.

    Args:
        source: A buffer, a mixer, `OfflineRows` or a trainer's `source`. Rows that are added later are
            sampled too.
        batch_size: The number of rows in a batch.
        n_steps: If set, each sample holds this many batches, as `[n_steps, batch_size, ...]`.
        prefetch: How many samples `tf.data` prepares ahead. They do not see later additions and priorities.
        device: A TensorFlow device, such as '/GPU:0', to prefetch the samples to; `None` leaves them on the
            host.
    """
    elements = map(_as_dataset_element, replay_iterator(source, batch_size, n_steps=n_steps))
    first = next(elements)
    endless = itertools.chain([first], elements)
    specs = pytree.tree_map(lambda array: tf.TensorSpec(array.shape, array.dtype), first)
    dataset = tf.data.Dataset.from_generator(lambda: endless, output_signature=specs)
    if device is not None:
        return dataset.apply(tf.data.experimental.prefetch_to_device(device, max(prefetch, 1)))
    return dataset.prefetch(prefetch) if prefetch else dataset


def _as_dataset_element(tree: Any) -> Any:
    filled = optree.tree_map(lambda leaf: () if leaf is None else leaf, tree, none_is_leaf=True)
    return pytree.without_lists(filled)
