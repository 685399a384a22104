"""The trainer."""

import contextlib
import dataclasses
import itertools
import secrets
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import numpy as np

from episodic_trainer.config.own_config import present_surroundings
from episodic_trainer.config.registry import configurable
from episodic_trainer.core.batches import Batch
from episodic_trainer.core.errors import UsageError, check_count, check_range
from episodic_trainer.core.hooks import HookGroup
from episodic_trainer.core.protocols import (
    BucketedStore,
    Evaluates,
    HasSignature,
    Metrics,
    NormalizesInputs,
    ReplayStore,
    ScannableStore,
    SharedStore,
    Stateful,
    Trains,
    TrainsOnChunks,
    provides,
    require,
)
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.core.signatures import NetworkSignature, differences, misfits
from episodic_trainer.functions.inputs import input_observation
from episodic_trainer.functions.targets import target_solved
from episodic_trainer.replay.buffer import HierarchicalReplayBuffer
from episodic_trainer.replay.mixer import Mixer
from episodic_trainer.replay.options import MAX_CAPACITY, BufferOptions
from episodic_trainer.replay.sources import Source, StoreSource
from episodic_trainer.support.archive import Path, Saveable
from episodic_trainer.support.held_signals import held_signals
from episodic_trainer.support.versions import check_version
from episodic_trainer.trainers.buffers import check_given_buffer
from episodic_trainer.trainers.demonstrations import Demonstrations
from episodic_trainer.trainers.file_rows import LEAN_VERSION, FileRows
from episodic_trainer.trainers.ingest import Ingest, Level, check_levels
from episodic_trainer.trainers.probe import Probe
from episodic_trainer.trainers.row_maker import RowMaker
from episodic_trainer.trainers.sampler import Sampler, counted_inputs, cut, scan, spread

_STATE_VERSION = 2
_SAMPLING, _TRAINING = range(2)  # Separate streams of randomness, so that `sample` does not disturb training.


@configurable
class SupervisedTrainer(Saveable):
    """Turns episodes into rows in a replay buffer, and trains a network on batches sampled from it.

    ```python
    trainer.add_episode(episode)  # Any number of times.
    metrics = trainer.train_epoch(network)  # And repeat.
    ```

    The functions that it is given return one row for each of an episode's T steps.

    Args:
        network_signature: The signature of the network to train. Every row is checked against it.
        input: A pytree of functions `episode -> [T, ...]`, nested like the signature's input.
        target: A pytree of functions `episode -> [T, ...]`, with one for each head. `None` leaves a head
            untrained.
        mask: For all heads or for each, a function `(episode, target) -> [T, ...]`. `None` masks nothing, and
            takes no memory.
        weight: For all heads or for each, a function `episode -> [T]` that gives a factor on each row's loss.
        extras: A pytree of functions `episode -> [T, ...]`. Their results are stored with the rows, for
            `batch_transform` or the network's `loss_fn`.
        prepare: A function `episode -> episode` that runs before all the others. It may return a list of
            episodes instead.
        transform: A function `Batch -> Batch`, which is called on each episode's rows before they are stored.
        batch_transform: A function `(Batch, network) -> Batch`, which is called on each sampled chunk of
            batches and on the validation rows. It must keep the rows in order.
        batch_size: The number of rows in a training step.
        n_steps_per_epoch: The number of training steps in `train_epoch`.
        max_draws_per_row: If set, epochs are shortened so that at most this many rows are sampled for each
            row added.
        max_chunk_steps: The most training steps whose batches are sampled at once, which bounds how stale
            priorities and `batch_transform` get. By default 8 with priorities, and otherwise up to 256.
        replay_buffer: A buffer, a `ReplayService` or a `ReplayStore` of your own, to use instead of making
            one. It brings its own options, and needs one level for each of
            `replay_buffer_sampling_hierarchy`.
        replay_buffer_capacity: The most rows that the whole buffer holds, over all buckets.
        replay_buffer_sampling_hierarchy: The levels that split the rows into buckets, such as `('solved',)`.
            Each is an attribute of the episode, a key of its `info`, or a function of it. At each level, all
            keys are sampled equally often.
        replay_buffer_eviction: Which row a full buffer drops: 'fullest' drops the oldest row of the fullest
            bucket (chosen level by level), and 'oldest' the oldest of all.
        replay_buffer_directory: A folder in which to keep the rows in scratch files; `None` keeps them in
            memory.
        replay_buffer_memory_limit: With a directory, the rows stay in memory until they exceed this many
            bytes.
        replay_buffer_compression: 'lz4' compresses, in memory, each leaf that takes 256 bytes a row or more,
            such as a picture. `None` compresses nothing.
        priority_exponent: α of prioritized replay: a bucket's rows are sampled in proportion to
            `priority ** α`. `None` samples them uniformly.
        importance_exponent: β of the importance weights that correct for priorities: a number, or a function
            of the training steps taken, such as a `LinearSchedule`.
        priority_fn: Maps an array of the rows' losses to their new priorities. `None` gives
            `abs(loss) + 1e-6`.
        demonstrations: Episodes to mix into the batches, from `Demonstrations`, `sqil` or `aquadem`.
        validation_fraction: About this fraction of the episodes is kept out of training, for `validate`. The
            choice depends on an episode's content, and not on the seed.
        max_validation_rows: If set, `validate` uses at most this many rows, spread evenly over the held-out
            ones.
        seed: The seed for sampling batches; `None` for a random one.

    Attributes:
        replay_buffer: The training rows, each a dict of the fields of `Batch`.
        validation_buffer: The held-out rows.
        source: What batches are sampled from: the replay buffer, or a `Mixer` of it and the demonstrations.
        probe: What a `Run` reads to measure how the training goes.
        file_rows: How a `Run` keeps the rows of added episodes out of its checkpoints.
        demonstration_rows: The same for the demonstrations, if there are any.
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
        replay_buffer: ReplayStore | None = None,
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
        max_validation_rows: int | None = None,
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
        if not isinstance(demonstrations, Demonstrations | None):
            raise UsageError(
                'demonstrations must be Demonstrations(episodes, mixing), or come from sqil or aquadem.'
            )
        self.signature = network_signature
        self._own_scope = present_surroundings()  # For the hooks, whose bindings are read at each call.
        self.batch_size = check_count('batch_size', batch_size)
        self.n_steps_per_epoch = check_count('n_steps_per_epoch', n_steps_per_epoch)
        self._max_draws = max_draws_per_row
        if max_draws_per_row is not None:
            check_range('max_draws_per_row', max_draws_per_row, 1e-9)
        self._priority_fn = priority_fn
        self._levels = check_levels(replay_buffer_sampling_hierarchy)
        validation_fraction = check_range('validation_fraction', validation_fraction, 0, 0.99)
        self._max_validated = max_validation_rows
        if max_validation_rows is not None:
            check_count('max_validation_rows', max_validation_rows)
        self._seed = secrets.randbits(63) if seed is None else check_count('seed', seed, 0)
        self._counts = dict.fromkeys(('episodes', 'epochs', 'steps', 'samples', 'observed'), 0)
        self._observed: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

        options = BufferOptions(
            check_count('replay_buffer_capacity', replay_buffer_capacity),
            replay_buffer_eviction,
            priority_exponent,
            replay_buffer_directory,
            replay_buffer_memory_limit,
            replay_buffer_compression,
        )
        own: dict[str, HierarchicalReplayBuffer] = {}
        if replay_buffer is None:
            replay_buffer = own['replay'] = self._new_buffer(options)
        else:
            options = check_given_buffer(replay_buffer, len(self._levels), options)
        self.replay_buffer: ReplayStore = replay_buffer
        self.validation_buffer = self._new_buffer(options, priority_exponent=None)
        self.source: Source = (
            replay_buffer if isinstance(replay_buffer, Source) else StoreSource(replay_buffer, seed)
        )
        self._parts: dict[str, Stateful] = {'replay': replay_buffer, 'validation': self.validation_buffer}

        rows = RowMaker(network_signature, input, target, mask, weight, extras, transform)
        self._ingest = Ingest(rows, [prepare], self._levels, validation_fraction)
        own = own and own | {'validation': self.validation_buffer}
        self.file_rows = FileRows(self._ingest, own, self._own_scope)
        is_prioritized = options.priority_exponent is not None
        self._sampler = Sampler(
            network_signature, batch_transform, max_chunk_steps, is_prioritized, importance_exponent
        )
        if demonstrations is not None:
            self._mix_in(demonstrations, self._new_buffer(options, capacity=MAX_CAPACITY))
        functions = [*rows.functions, *hooks.values(), demonstrations and demonstrations.prepare_others]
        self._hooks = HookGroup([*functions, *self._levels, importance_exponent])
        self._hooks_of_version_1 = HookGroup(functions)
        heads = network_signature.output_structure
        self.probe = Probe(
            input,
            dict(zip(heads.paths, heads.broadcast(target, 'target'), strict=True)),
            extras,
            prepare,
            transform,
            batch_transform,
            demonstrations is not None,
            self._own_scope,
        )

    def _new_buffer(self, options: BufferOptions, **changes: Any) -> HierarchicalReplayBuffer:
        arguments = vars(options) | changes
        return HierarchicalReplayBuffer(None, hierarchy_depth=len(self._levels), seed=self._seed, **arguments)

    def _mix_in(self, demonstrations: Demonstrations, buffer: HierarchicalReplayBuffer) -> None:
        demonstrations.mixing.plan(1, self.batch_size, np.random.default_rng(0))  # It may refuse that size.
        rows, prepare = self._ingest.row_maker, self._ingest.prepare
        ingest = Ingest(rows, [demonstrations.prepare, *prepare], self._levels)
        self.demonstration_rows = FileRows(ingest, {'demonstrations': buffer}, self._own_scope)
        with self.demonstration_rows.noting():
            for episode in demonstrations.episodes:
                ingest.add(episode, buffer, buffer)
        self.source = mixer = Mixer(buffer, self.source, demonstrations.mixing, seed=self._seed)
        self._parts |= {'demonstrations': buffer, 'mixer': mixer}
        self._ingest = dataclasses.replace(
            self._ingest, prepare=[demonstrations.prepare_others, *prepare], demonstrations=buffer
        )
        self.file_rows.ingest = self._ingest

    def add_episode(self, episode: Any) -> None:
        """Checks and stores the rows of an `episode`. After an error, the trainer is unchanged.

        It takes an `Episode`, a `CompressedEpisode`, or any object with the fields that its functions read.
        """
        if self._own_scope is contextlib.nullcontext:  # Even that costs a hundredth of this call.
            self._ingest.add(episode, self.replay_buffer, self.validation_buffer)
        else:
            with self._own_scope():
                self._ingest.add(episode, self.replay_buffer, self.validation_buffer)
        self._counts['episodes'] += 1

    def sample(self, batch_size: int | None = None, *, network: Any = None) -> Batch:
        """Returns a batch that is sampled as in training. It does not affect the batches that training gets.

        Args:
            batch_size: The number of rows; `None` for the trainer's own `batch_size`.
            network: If given, `batch_transform` is applied too, with this network.
        """
        size = self.batch_size if batch_size is None else check_count('batch_size', batch_size)
        rng = np.random.default_rng([self._seed, _SAMPLING, self._counts['samples']])
        with self._own_scope():
            batch = self._sampler.sample(self.source, (1, size), self._counts['steps'], rng)
            self._counts['samples'] += 1
            if network is not None:
                batch = self._sampler.transformed(batch, network)
        return self._sampler.with_masks(batch)

    def train_epoch(self, network: Trains) -> Metrics:
        """Trains the `network` for `n_steps_per_epoch` steps, and returns their mean metrics.

        `max_draws_per_row` may shorten the epoch. If it allows no step at all, the result is empty.
        """
        self._check_network(network)
        store, sampler = self.replay_buffer, self._sampler
        if provides(store, SharedStore):
            store.wait_for_rows()
        if not len(self.replay_buffer):
            held_out = ' All episodes so far went to validation.' if len(self.validation_buffer) else ''
            raise UsageError(f'Cannot train: the replay buffer is empty. Call add_episode first.{held_out}')
        for watch in self._ingest.row_maker.illegal_targets:
            watch.warn()
        if provides(network, NormalizesInputs):
            with held_signals:
                self._feed_statistics(network)
        n_steps = self.n_steps_per_epoch
        chunk_steps = sampler.chunk_steps(self.replay_buffer, self.batch_size, n_steps)
        if self._max_draws is not None:
            allowed = int(self._max_draws * self.replay_buffer.n_added) // self.batch_size
            n_steps = max(0, min(n_steps, allowed - self._counts['steps']))
        keys: list[np.ndarray] = []
        self.probe.trained = None
        epoch = self._counts['epochs']
        self._counts['epochs'] += 1  # Even if it is cut short, or the next would sample the same rows.

        def chunks() -> Iterator[Batch]:
            for number, start in enumerate(range(0, n_steps, chunk_steps)):
                held_signals.deliver()
                rng = np.random.default_rng([self._seed, _TRAINING, epoch, number])
                n_batches = min(chunk_steps, n_steps - start)
                chunk = sampler.sample(self.source, (n_batches, self.batch_size), self._counts['steps'], rng)
                keys[:] = [] if chunk.info is None else [chunk.info.key]
                self._counts['steps'] += n_batches
                chunk = sampler.transformed(chunk, network)
                if start + n_batches == n_steps:
                    self.probe.keep_trained(chunk, n_steps * self.batch_size)
                yield chunk

        def update_priorities(losses: np.ndarray) -> None:
            priorities = np.abs(losses) + 1e-6 if self._priority_fn is None else self._priority_fn(losses)
            self.source.update_priorities(keys[0], priorities)

        def batches() -> Iterator[Batch]:
            for chunk in map(sampler.with_masks, chunks()):
                for batch in cut(chunk, self.batch_size):
                    held_signals.deliver()
                    yield batch

        with self._own_scope(), held_signals:
            if isinstance(network, TrainsOnChunks):
                feedback = update_priorities if sampler.is_prioritized else None
                metrics = network.train_chunks(chunks(), self.batch_size, chunk_steps, feedback)
            else:
                metrics = network.train(batches, n_steps) if n_steps else {}
        return metrics

    def _check_network(self, network: object) -> None:
        signature = network.signature if provides(network, HasSignature) else self.signature
        if different := differences(self.signature.describe(), signature.describe()):
            raise UsageError(f"The network's signature is not the trainer's: {different}.")
        if getattr(network, 'has_loss_fn', False) and (unused := self._ingest.row_maker.unused_masks):
            warnings.warn(
                f'{unused[0]} never reaches the loss_fn: only a head with a target gets a mask. Give it one.',
                stacklevel=3,
            )
        if isinstance(network, TrainsOnChunks):
            return
        require(network, Trains, 'train_epoch')
        if self._sampler.is_prioritized:
            raise UsageError(
                f'Priorities need a per-row loss, which {type(network).__name__} does not report. Use a '
                'KerasNetwork, give it a train_chunks method, or remove priority_exponent.'
            )

    def _feed_statistics(self, network: NormalizesInputs) -> None:
        """Shows a network that normalises its inputs the training rows that it has not seen."""
        n_seen = network.n_observed_inputs
        if n_seen is None:
            return
        since = self._observed.get(network, self._counts['observed']) if n_seen else 0
        n_added, batches = scan(require(self.replay_buffer, ScannableStore, 'Normalising inputs'), since)
        if self._ingest.demonstrations is not None and not since:
            batches = itertools.chain(batches, scan(self._ingest.demonstrations)[1])
        for batch in batches:
            network.observe_inputs(counted_inputs(batch))
        self._observed[network] = self._counts['observed'] = n_added

    def validate(self, network: Evaluates) -> Metrics:
        """Returns the metrics of the `network` on the held-out rows, or an empty dict if there are none."""
        if not len(self.validation_buffer):
            return {}
        require(network, Evaluates, 'Validation')
        n_rows = min(len(self.validation_buffer), self._max_validated or MAX_CAPACITY)
        batches = self.probe.keeping_held_out(
            (self._sampler.transformed(batch, network) for batch in spread(self.validation_buffer, n_rows)),
            n_rows,
        )
        if getattr(network, 'needs_whole_batches', False):
            batches = (batch for chunk in batches for batch in cut(chunk, self.batch_size))
        with self._own_scope():
            return network.evaluate(map(self._sampler.with_masks, batches))

    def statistics(self) -> dict[str, int]:
        """Returns counts of the 'episodes' added, the 'rows' held and the rows 'evicted'.

        Where they apply, it also has 'validation_rows', the number of 'buckets', and the size of each bucket
        if there are at most 16.
        """
        store = self.replay_buffer
        sizes = cast(BucketedStore, store).bucket_sizes() if self._levels else {}
        n_added = store.n_added  # Read first, so that rows which others add meanwhile never count as evicted.
        n_rows = len(store)
        counts = {'episodes': self._counts['episodes'], 'rows': n_rows, 'evicted': max(0, n_added - n_rows)}
        if self._ingest.validation_fraction:
            counts['validation_rows'] = len(self.validation_buffer)
        if sizes:
            counts['buckets'] = len(sizes)
        if len(sizes) <= 16:
            named = {f'bucket/{"/".join(map(str, path))}': size for path, size in sizes.items()}
            counts |= sorted(named.items())
        return counts

    def get_state(self, *, leaving_out: FileRows | None = None) -> dict[str, Any]:
        """Returns the saved state: the buffers, the counters and the state of the hooks.

        Args:
            leaving_out: For a run's checkpoints: the trainer's `file_rows`, to leave out the rows that can be
                made again from files. `None` includes every row.
        """
        lean = leaving_out.lean_states() if leaving_out else {}
        return {
            'version': LEAN_VERSION if lean else _STATE_VERSION,
            'signature': self.signature.describe(),
            'seed': self._seed,
            'counts': dict(self._counts),
            'hooks': self._hooks.get_state(),
            'parts': {name: lean.get(name) or part.get_state() for name, part in self._parts.items()},
        }

    def set_state(self, state: dict[str, Any]) -> None:
        version = state.get('version', 1)
        check_version('The saved trainer', version, LEAN_VERSION)
        if version == LEAN_VERSION:
            raise UsageError(
                'The saved trainer lacks the rows that came from files. Resume its run with the same '
                'Experiment.data. For a state with all the rows, call save on the trainer of that run.'
            )
        if different := misfits(self.signature.describe(), state['signature']):
            raise UsageError(f'The saved trainer has another signature: {different}.')
        parts = dict(state['parts'])
        if version == 1:  # Its parts include the hooks that were given bare. Others keep their state.
            members = [parts.pop(name) for name in state['parts'] if name.startswith('hook ')]
            hooks = self._hooks_of_version_1.match({'members': members})
        else:
            hooks = self._hooks.match(state['hooks'])
        if list(parts) != list(self._parts):
            raise UsageError(
                f'The saved trainer has the parts {list(parts)}, but this one has {list(self._parts)}. '
                'Give it the same demonstrations.'
            )
        for part, own in [*zip(self._parts.values(), parts.values(), strict=True), *hooks]:
            part.set_state(own)
        self._seed, self._counts = state['seed'], dict(state['counts'])
        self._observed.clear()
