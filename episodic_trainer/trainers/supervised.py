"""The trainer."""

import functools
import itertools
import math
import secrets
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, cast

import numpy as np

from episodic_trainer.config.registry import configurable
from episodic_trainer.config.scopes import current_scope, in_scope
from episodic_trainer.core import pytree
from episodic_trainer.core.batches import Batch, chunk_length
from episodic_trainer.core.errors import UsageError, check_count, check_range
from episodic_trainer.core.protocols import Learner, Metrics, Stateful, TrainsOnChunks
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.core.signatures import NetworkSignature, differences
from episodic_trainer.functions.inputs import input_observation
from episodic_trainer.functions.targets import target_solved
from episodic_trainer.replay.buffer import MAX_CAPACITY, HierarchicalReplayBuffer
from episodic_trainer.replay.mixer import Mixer
from episodic_trainer.replay.service.client import ReplayService
from episodic_trainer.replay.sources import Source
from episodic_trainer.support.archive import Path, Saveable
from episodic_trainer.trainers.buffers import Buffer, check_given_buffer
from episodic_trainer.trainers.demonstrations import Demonstrations
from episodic_trainer.trainers.levels import Level, bucket_of, check_levels, is_held_out
from episodic_trainer.trainers.row_maker import RowMaker, prepared
from episodic_trainer.trainers.sampler import (
    counted_inputs,
    draw_prioritized,
    scan,
    scan_length,
    transformed,
    with_masks,
)

Method = TypeVar('Method', bound=Callable[..., Any])

_PRIORITY_CHUNK = 8
_SAMPLING, _TRAINING = range(2)  # Separate streams of randomness, so that `sample` does not disturb training.


def _in_own_scope(method: Method) -> Method:
    """Re-enters the gin scope of the trainer's making: a function's bindings are looked up at each call."""

    @functools.wraps(method)
    def scoped(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._scope:
            return method(self, *args, **kwargs)
        with in_scope(self._scope):
            return method(self, *args, **kwargs)

    return cast(Method, scoped)


@configurable
class SupervisedTrainer(Saveable):
    """Maps episodes to rows in a replay buffer, and trains a network on batches drawn from it.

        trainer.add_episode(episode)            # any number of times
        metrics = trainer.train_epoch(network)  # and repeat

    Args:
        network_signature: The network's.
        input: A pytree of functions `episode -> [T, ...]`.
        target: Another, for the heads. `None` leaves a head untrained.
        mask: Per head, `(episode, target) -> [T, ...]`. `None` is the neutral mask, which takes no memory.
        weight: For all heads or per head, `episode -> [T]`: a factor on each row's loss.
        extras: A pytree of `episode -> [T, ...]`, kept for `batch_transform`.
        prepare: `episode -> episode`, before all those functions. It may return a list of episodes instead.
        transform: `Batch -> Batch`, on each episode's rows before they are stored.
        batch_transform: `(Batch, network) -> Batch`, on each chunk of batches as it is drawn.
        batch_size: Rows in a training step.
        n_steps_per_epoch: Steps in `train_epoch`.
        max_draws_per_row: If set, epochs are shortened so that the rows drawn never exceed this many
            for each row added.
        max_chunk_steps: The most steps between two draws, which bounds how stale priorities and
            `batch_transform` get. By default 8 with priorities, and otherwise up to 256.
        replay_buffer: A buffer or a `ReplayService` to use instead of making one. It brings its own options,
            and needs one level for each of `replay_buffer_sampling_hierarchy`.
        replay_buffer_capacity: The most rows held.
        replay_buffer_sampling_hierarchy: Its levels: each an attribute of the episode, a key of its
            `info`, or a function of it.
        replay_buffer_eviction, replay_buffer_directory, replay_buffer_memory_limit,
        replay_buffer_compression, priority_exponent: See `HierarchicalReplayBuffer`.
        importance_exponent: With priorities, β: a number, or a function of the steps taken.
        priority_fn: Maps the rows' losses to their new priorities. By default they are the losses.
        demonstrations: Episodes to mix into the batches.
        validation_fraction: About this share of episodes is kept out of training, for `validate`.
        seed: Of the draws.

    Attributes:
        replay_buffer: The training rows, each a dict of the fields of `Batch`.
        validation_buffer: The held-out rows.
        source: What batches are drawn from: the replay buffer, or a `Mixer` of it and the demonstrations.
    """

    _archive_kind = 'trainer'

    def __init__(
        self,
        network_signature: NetworkSignature,
        *,
        input: PyTree = input_observation,
        target: PyTree = target_solved,
        mask: PyTree = None,
        weight: PyTree = None,
        extras: PyTree = None,
        prepare: Callable[[Any], Any] | None = None,
        transform: Callable[[Batch], Batch] | None = None,
        batch_transform: Callable[[Batch, Any], Batch] | None = None,
        batch_size: int = 64,
        n_steps_per_epoch: int = 1000,
        max_draws_per_row: float | None = None,
        max_chunk_steps: int | None = None,
        replay_buffer: Buffer | None = None,
        replay_buffer_capacity: int = 1_000_000,
        replay_buffer_sampling_hierarchy: Sequence[Level] = (),
        replay_buffer_eviction: str = 'fullest',
        replay_buffer_directory: Path | None = None,
        replay_buffer_memory_limit: int = 0,
        replay_buffer_compression: str | None = None,
        priority_exponent: float | None = None,
        importance_exponent: float | Callable[[int], float] = 0.4,
        priority_fn: Callable[[np.ndarray], np.ndarray] | None = None,
        demonstrations: Demonstrations | None = None,
        validation_fraction: float = 0.0,
        seed: int | None = None,
    ) -> None:
        if not isinstance(network_signature, NetworkSignature):
            raise UsageError(f'A trainer needs a NetworkSignature, but got {network_signature!r:.80}.')
        hooks = {
            'prepare': prepare,
            'transform': transform,
            'batch_transform': batch_transform,
            'priority_fn': priority_fn,
        }
        for name, hook in hooks.items():
            if isinstance(hook, type) or not (hook is None or callable(hook)):
                raise UsageError(
                    f'{name} must be a function, but it is {hook!r:.80}. In gin: @function, or @Class().'
                )
        self.signature, self._scope = network_signature, current_scope()
        self._rows = RowMaker(network_signature, input, target, mask, weight, extras, transform)
        self._prepare, self._batch_transform, self._priority_fn = [prepare], batch_transform, priority_fn
        self.batch_size = check_count('batch_size', batch_size)
        self.n_steps_per_epoch = check_count('n_steps_per_epoch', n_steps_per_epoch)
        self._max_draws = max_draws_per_row
        if max_draws_per_row is not None:
            check_range('max_draws_per_row', max_draws_per_row, 1e-9)
        self._max_chunk = None if max_chunk_steps is None else check_count('max_chunk_steps', max_chunk_steps)
        self._levels = check_levels(replay_buffer_sampling_hierarchy)
        if replay_buffer is not None:
            check_given_buffer(
                replay_buffer,
                len(self._levels),
                replay_buffer_capacity=(replay_buffer_capacity, 1_000_000),
                replay_buffer_eviction=(replay_buffer_eviction, 'fullest'),
                replay_buffer_directory=(replay_buffer_directory, None),
                replay_buffer_memory_limit=(replay_buffer_memory_limit, 0),
                replay_buffer_compression=(replay_buffer_compression, None),
                priority_exponent=(priority_exponent, None),
            )
            replay_buffer_capacity = replay_buffer.capacity
            priority_exponent = replay_buffer.priority_exponent
        self._is_prioritized, self._beta = priority_exponent is not None, importance_exponent
        if not callable(importance_exponent):
            check_range('importance_exponent', importance_exponent, 0, 1)
        self._validation_fraction = check_range('validation_fraction', validation_fraction, 0, 0.99)
        self._seed = secrets.randbits(63) if seed is None else check_count('seed', seed, 0)
        self._counts = dict.fromkeys(('episodes', 'epochs', 'steps', 'samples', 'observed'), 0)
        self._observed: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

        def new_buffer(capacity: int, exponent: float | None) -> HierarchicalReplayBuffer:
            return HierarchicalReplayBuffer(
                None,
                capacity,
                len(self._levels),
                self._seed,
                eviction=replay_buffer_eviction,
                priority_exponent=exponent,
                directory=replay_buffer_directory,
                memory_limit=replay_buffer_memory_limit,
                compression=replay_buffer_compression,
            )

        check_count('replay_buffer_capacity', replay_buffer_capacity)
        if replay_buffer is None:
            replay_buffer = new_buffer(replay_buffer_capacity, priority_exponent)
        self.replay_buffer: Buffer = replay_buffer
        self.validation_buffer = new_buffer(replay_buffer_capacity, None)
        self.source: Source = self.replay_buffer
        self._parts: dict[str, Any] = {'replay': self.replay_buffer, 'validation': self.validation_buffer}
        functions = [
            *self._rows.functions,
            *hooks.values(),
            demonstrations and getattr(demonstrations, 'prepare_others', None),
        ]
        self._insertion_hooks = [
            each for each in functions if isinstance(each, Stateful) and each is not batch_transform
        ]
        if demonstrations is not None:
            self._mix_in(demonstrations, new_buffer(MAX_CAPACITY, priority_exponent))
        self._parts |= {
            f'hook {i}': each for i, each in enumerate(f for f in functions if isinstance(f, Stateful))
        }

    def _mix_in(self, demonstrations: Demonstrations, buffer: HierarchicalReplayBuffer) -> None:
        if not isinstance(demonstrations, Demonstrations):
            raise UsageError(
                'demonstrations must be Demonstrations(episodes, mixing), or come from sqil or aquadem.'
            )
        demonstrations.mixing.plan(1, self.batch_size, np.random.default_rng(0))  # It may refuse that size.
        for episode in demonstrations.episodes:
            self._add(episode, [demonstrations.prepare, *self._prepare], buffer)
        self.source = Mixer(buffer, self.replay_buffer, demonstrations.mixing, seed=self._seed)
        self._prepare.insert(0, demonstrations.prepare_others)
        self._parts |= {'demonstrations': buffer, 'mixer': self.source}

    @_in_own_scope
    def add_episode(self, episode: Any) -> None:
        """Stores the episode's rows. After an error, the trainer is as it was."""
        hooks = self._insertion_hooks
        states = [hook.get_state() for hook in hooks] if hooks else []
        try:
            self._add(episode, self._prepare, None)
        except Exception:
            for hook, state in zip(hooks, states, strict=True):
                hook.set_state(state)
            raise
        self._counts['episodes'] += 1

    def _add(self, episode: Any, rewrites: list[Any], buffer: Buffer | None) -> None:
        additions = []
        for each in prepared(episode, rewrites):
            bucket, rows = bucket_of(each, self._levels), self._rows.read(each)
            if buffer is None:  # All that `prepare` makes of one episode goes to one side.
                held_out = self._validation_fraction and is_held_out(rows, self._validation_fraction)
                buffer = self.validation_buffer if held_out else self.replay_buffer
            rows = self._rows.finish(rows)
            length = rows.valid.shape[1] if rows.valid is not None and rows.valid.ndim == 2 else 1
            if length > self.replay_buffer.capacity:
                raise UsageError(
                    f'A window of {length} steps is longer than the replay_buffer_capacity of '
                    f'{self.replay_buffer.capacity}. Raise the capacity, or shorten the windows.'
                )
            additions.append((vars(rows), bucket))
        if buffer is None:
            return
        try:
            if additions and self._parts.get('demonstrations') and not buffer.n_added:
                self._parts['demonstrations'].check(additions[0][0])  # The two will be joined into batches.
            buffer.add_all(additions)
        except UsageError as error:
            if not str(error).startswith('rows'):
                raise
            raise UsageError(
                f'{error} The first episode, demonstration or restored trainer fixes which masks, weights '
                'and extras rows have, and their shapes and dtypes: make the functions give the same every '
                'time.'
            ) from None

    @_in_own_scope
    def sample(self, batch_size: int | None = None, *, network: Any = None) -> Batch:
        """Draws a batch as training does. Given a `network`, it applies `batch_transform` too."""
        size = self.batch_size if batch_size is None else check_count('batch_size', batch_size)
        batch = self._draw(1, size, np.random.default_rng([self._seed, _SAMPLING, self._counts['samples']]))
        self._counts['samples'] += 1
        return with_masks(self.signature, batch if network is None else self._transformed(batch, network))

    def _draw(self, n_batches: int, batch_size: int, rng: np.random.Generator) -> Batch:
        if not self._is_prioritized:
            return Batch(**self.source.draw_rows(n_batches, batch_size, rng))
        beta = self._beta(self._counts['steps']) if callable(self._beta) else self._beta
        return draw_prioritized(self.signature, self.source, (n_batches, batch_size), beta, rng)

    def _transformed(self, batch: Batch, network: Any) -> Batch:
        return transformed(self.signature, batch, self._batch_transform, network)

    @_in_own_scope
    def train_epoch(self, network: Learner) -> Metrics:
        """Takes `n_steps_per_epoch` steps, and returns their mean metrics; none if no draws are allowed."""
        self._check_network(network)
        if isinstance(self.replay_buffer, ReplayService):
            self.replay_buffer.wait_for_rows()
        if not len(self.replay_buffer):
            held_out = ' All episodes so far went to validation.' if len(self.validation_buffer) else ''
            raise UsageError(f'Cannot train: the replay buffer is empty. Call add_episode first.{held_out}')
        self._feed_statistics(network)
        n_steps, capacity = self.n_steps_per_epoch, self._chunk_capacity()
        if self._max_draws is not None:
            allowed = int(self._max_draws * self.replay_buffer.n_added) // self.batch_size
            n_steps = max(0, min(n_steps, allowed - self._counts['steps']))
        keys: list[np.ndarray] = []

        def chunks() -> Iterator[Batch]:
            for number, start in enumerate(range(0, n_steps, capacity)):
                rng = np.random.default_rng([self._seed, _TRAINING, self._counts['epochs'], number])
                n_batches = min(capacity, n_steps - start)
                chunk = self._draw(n_batches, self.batch_size, rng)
                keys[:] = [] if chunk.info is None else [chunk.info.key]
                self._counts['steps'] += n_batches
                yield self._transformed(chunk, network)

        def update_priorities(losses: np.ndarray) -> None:
            priorities = np.abs(losses) + 1e-6 if self._priority_fn is None else self._priority_fn(losses)
            self.source.update_priorities(keys[0], priorities)

        def batches() -> Iterator[Batch]:
            for chunk in (with_masks(self.signature, chunk) for chunk in chunks()):
                for start in range(0, chunk.size, self.batch_size):
                    yield Batch(**pytree.take(vars(chunk), slice(start, start + self.batch_size)))

        if isinstance(network, TrainsOnChunks):
            feedback = update_priorities if self._is_prioritized else None
            metrics = network.train_chunks(chunks(), self.batch_size, capacity, feedback)
        else:
            metrics = network.train(batches, n_steps) if n_steps else {}
        self._counts['epochs'] += 1
        return metrics

    def _check_network(self, network: Learner) -> None:
        signature = getattr(network, 'signature', self.signature)
        if signature is not self.signature and (
            different := differences(self.signature.describe(), signature.describe())
        ):
            raise UsageError(f"The network's signature is not the trainer's: {different}.")
        if self._is_prioritized and not isinstance(network, TrainsOnChunks):
            raise UsageError(
                f'Priorities need a per-row loss, which {type(network).__name__} does not report. Use a '
                'KerasNetwork, give it a train_chunks method, or remove priority_exponent.'
            )

    def _chunk_capacity(self) -> int:
        """Returns a length that splits an epoch evenly, within every limit."""
        n_steps = self.n_steps_per_epoch
        hooks = getattr(self._batch_transform, 'functions', [self._batch_transform])
        limit = min(
            chunk_length(self.batch_size * self.replay_buffer.row_bytes),
            self._max_chunk or (_PRIORITY_CHUNK if self._is_prioritized else n_steps),
            *(getattr(hook, 'max_chunk_steps', n_steps) for hook in hooks),
        )
        if isinstance(self.replay_buffer, ReplayService):
            limit = min(limit, self.replay_buffer.batches_within_tolerance(self.batch_size))
        return math.ceil(n_steps / math.ceil(n_steps / limit))

    def _feed_statistics(self, network: Any) -> None:
        """Shows a network that normalises its inputs the training rows that it has not seen."""
        n_seen = getattr(network, 'n_observed_inputs', None)
        if n_seen is None:
            return
        since = self._observed.get(network, self._counts['observed']) if n_seen else 0
        demonstrations = (
            scan(self._parts['demonstrations']) if 'demonstrations' in self._parts and not since else ()
        )
        n_added, unseen = self.replay_buffer.snapshot(scan_length(self.replay_buffer.row_bytes), since)
        for batch in itertools.chain((Batch(**rows) for rows in unseen), demonstrations):
            network.observe_inputs(counted_inputs(batch))
        self._observed[network] = self._counts['observed'] = n_added

    @_in_own_scope
    def validate(self, network: Learner) -> Metrics:
        """Returns the network's metrics on all the held-out rows; none if there are no such rows."""
        batches = (
            with_masks(self.signature, self._transformed(b, network)) for b in scan(self.validation_buffer)
        )
        return network.evaluate(batches) if len(self.validation_buffer) else {}

    def statistics(self) -> dict[str, int]:
        """Returns how many episodes and rows have arrived, and where the rows are."""
        buffer = self.replay_buffer
        sizes = buffer.bucket_sizes() if self._levels else {}
        held = buffer.statistics()
        counts = {
            'episodes': self._counts['episodes'],
            'rows': held['rows'],
            'evicted': held['added'] - held['rows'],
        }
        if self._validation_fraction:
            counts['validation_rows'] = len(self.validation_buffer)
        if sizes:
            counts['buckets'] = len(sizes)
        if len(sizes) <= 16:
            counts |= dict(
                sorted((f'bucket/{"/".join(map(str, path))}', size) for path, size in sizes.items())
            )
        return counts

    def get_state(self) -> dict[str, Any]:
        parts = {name: part.get_state() for name, part in self._parts.items()}
        return {
            'signature': self.signature.describe(),
            'seed': self._seed,
            'counts': dict(self._counts),
            'parts': parts,
        }

    def set_state(self, state: dict[str, Any]) -> None:
        if different := differences(self.signature.describe(), state['signature']):
            raise UsageError(f'The saved trainer has another signature: {different}.')
        if list(state['parts']) != list(self._parts):
            raise UsageError(
                f'The saved trainer has the parts {list(state["parts"])}, but this one has '
                f'{list(self._parts)}. Give it the same demonstrations and hooks.'
            )
        for name, part in self._parts.items():
            part.set_state(state['parts'][name])
        self._seed, self._counts = state['seed'], dict(state['counts'])
        self._observed.clear()
