"""Drawing from demonstrations and from replay together."""

from collections.abc import Sized
from typing import Any, NamedTuple, Protocol

import numpy as np

from episodic_trainer.config.registry import configurable
from episodic_trainer.core import pytree
from episodic_trainer.core.batches import ReplaySample, SampleInfo
from episodic_trainer.core.errors import UsageError, check_count, check_range
from episodic_trainer.core.protocols import PrioritizedStore, provides
from episodic_trainer.replay.sources import Source, flat_priorities


class Mixing(Protocol):
    """A rule for which rows of which batches are demonstrations."""

    def plan(self, n_batches: int, batch_size: int, rng: np.random.Generator) -> tuple[int, np.ndarray]:
        """Lays out at least `n_batches` batches.

        Returns:
            How many demonstration rows to draw, and `[batches, batch_size]` indices into those rows
            followed by the replay rows. Each index appears once.
        """


def _plan(is_demonstration: np.ndarray) -> tuple[int, np.ndarray]:
    """Returns the plan that fills the marked places with demonstrations, and the rest with replay."""
    order = np.argsort(np.argsort(~is_demonstration, axis=None, kind='stable'))
    return int(is_demonstration.sum()), order.reshape(is_demonstration.shape)


@configurable
class FixedRatio:
    """A mixing rule: every batch has the same fraction of demonstration rows, which come first.

    Args:
        policy_rows: The number of replay rows for each demonstration row. The batch size must be a multiple
            of `policy_rows + 1`.
    """

    def __init__(self, policy_rows: int = 1) -> None:
        self._policy_rows = check_count('policy_rows', policy_rows, 0)

    def plan(self, n_batches: int, batch_size: int, rng: np.random.Generator) -> tuple[int, np.ndarray]:
        """Returns how many demonstration rows to sample, and the order in which to mix them with replay.

        The order is `[n_batches, batch_size]` indices into the demonstration rows followed by the replay
        rows.

        Args:
            n_batches: The number of batches to lay out.
            batch_size: The number of rows in each batch.
            rng: Unused by this rule.
        """
        share, rest = divmod(batch_size, self._policy_rows + 1)
        if rest:
            raise UsageError(
                f'A batch of {batch_size} cannot hold {self._policy_rows} policy rows for each demonstration '
                f'row. Make batch_size a multiple of {self._policy_rows + 1}.'
            )
        return _plan(np.tile(np.arange(batch_size) < share, (n_batches, 1)))


@configurable
class Interleaved:
    """A mixing rule: half demonstrations and half replay, as in SQIL.

    One batch is sampled from each source, and their rows are dealt alternately into two batches.
    """

    def plan(self, n_batches: int, batch_size: int, rng: np.random.Generator) -> tuple[int, np.ndarray]:
        """Returns the number of demonstration rows and the order of all rows, as `FixedRatio.plan` does.

        Args:
            n_batches: The number of batches to lay out. An odd number is rounded up.
            batch_size: The number of rows in each batch.
            rng: Unused by this rule.
        """
        n_pairs = -(-n_batches // 2)
        pairs = np.concatenate(np.arange(2 * n_pairs * batch_size).reshape(2, n_pairs, batch_size), axis=1)
        dealt = pairs.reshape(n_pairs, batch_size, 2).swapaxes(1, 2)
        return n_pairs * batch_size, dealt.reshape(-1, batch_size)


@configurable
class WholeBatches:
    """A mixing rule: each batch is either all demonstrations or all replay.

    Args:
        probability: The chance that a batch consists of demonstrations.
    """

    def __init__(self, probability: float) -> None:
        self._probability = check_range('probability', probability, 0, 1)

    def plan(self, n_batches: int, batch_size: int, rng: np.random.Generator) -> tuple[int, np.ndarray]:
        """Returns the number of demonstration rows and the order of all rows, as `FixedRatio.plan` does.

        Args:
            n_batches: The number of batches to lay out.
            batch_size: The number of rows in each batch.
            rng: Decides which batches are demonstrations.
        """
        return _plan((rng.random((n_batches, 1)) < self._probability).repeat(batch_size, axis=1))


class AdversarialSample(NamedTuple):
    """Three batches of one size and nesting, for a step of adversarial imitation.

    Attributes:
        discriminator: Replay rows, for the discriminator to tell from the demonstrations.
        learner: Replay rows, for the policy's update.
        demonstration: Demonstration rows, for the discriminator.
    """

    discriminator: ReplaySample
    learner: ReplaySample
    demonstration: ReplaySample


@configurable
class Mixer(Source):
    """A source that mixes demonstration rows with replay rows. Both must have the same nesting.

    No sampled row is discarded: if the rule makes one batch too many, the next call returns it first. The
    keys of demonstration rows are negative, so that `update_priorities` can tell the two sources apart.

    Args:
        demonstrations: The source of demonstration rows. It must not be empty.
        replay: The source of the agent's own rows. It may be filled later.
        mixing: Which rows of each batch are demonstrations: `FixedRatio(k)`, `WholeBatches(p)`, or `None` for
            `Interleaved()`.
        seed: The seed of `sample` and `sample_with_info`; `None` for a random one.
    """

    def __init__(
        self, demonstrations: Source, replay: Source, mixing: Mixing | None = None, *, seed: int | None = None
    ) -> None:
        super().__init__(seed)
        for source in (demonstrations, replay):
            if not isinstance(source, Source) or isinstance(source, Mixer):
                raise UsageError(f'A mixer draws from buffers or OfflineRows(rows), but got {source!r:.80}.')
        if isinstance(demonstrations, Sized) and not len(demonstrations):
            raise UsageError('The demonstration set is empty. Add demonstrations before mixing them in.')
        self.demonstrations, self.replay = demonstrations, replay
        self.mixing = mixing or Interleaved()
        self._held_over: dict[int, ReplaySample] = {}  # By batch size.

    def _sample_demonstrations(self, n: int, rng: np.random.Generator) -> ReplaySample:
        info, data = self.demonstrations.draw(1, n, rng)
        return ReplaySample(info._replace(key=~info.key), data)

    def draw(self, n_batches: int, batch_size: int, rng: np.random.Generator) -> ReplaySample:
        n_wanted = n_batches * batch_size
        parts = [self._held_over[batch_size]] if batch_size in self._held_over else []
        n_held = len(parts[0].info.key) if parts else 0
        index = np.arange(n_held)
        if n_held < n_wanted:
            n_demonstrations, order = self.mixing.plan((n_wanted - n_held) // batch_size, batch_size, rng)
            if n_demonstrations < order.size:  # Replay first: if it is empty, no demonstration is spent.
                parts.append(self.replay.draw(1, order.size - n_demonstrations, rng))
            if n_demonstrations:
                parts.insert(n_held > 0, self._sample_demonstrations(n_demonstrations, rng))
            index = np.concatenate([index, n_held + order.ravel()])
        rows = pytree.tree_map(_join, *parts)
        self._held_over.pop(batch_size, None)
        if len(index) > n_wanted:
            self._held_over[batch_size] = pytree.take(rows, index[n_wanted:])
        return pytree.take(rows, index[:n_wanted])

    def sample_adversarial(self, batch_size: int, *, shared: bool = True) -> AdversarialSample:
        """Returns three unmixed batches, for a step of adversarial imitation.

        Args:
            batch_size: The number of rows in each of them.
            shared: Whether the discriminator and the learner get the same replay rows, or separate samples.
        """
        batch_size = check_count('batch_size', batch_size)
        first = self.replay.draw(1, batch_size, self._rng)
        second = pytree.tree_map(np.copy, first) if shared else self.replay.draw(1, batch_size, self._rng)
        return AdversarialSample(first, second, self._sample_demonstrations(batch_size, self._rng))

    def update_priorities(self, keys: Any, priorities: Any) -> None:
        """Passes each priority to the source of its row, if that source uses priorities.

        Args:
            keys: The rows' `SampleInfo.key`, which is negative for demonstrations.
            priorities: The new priority for each key, or one for all. They must be finite and not negative.
        """
        keys, priorities = flat_priorities(keys, priorities)
        for source, own_keys in ((self.demonstrations, ~keys), (self.replay, keys)):
            if not provides(source, PrioritizedStore) or source.priority_exponent is not None:
                source.update_priorities(own_keys[own_keys >= 0], priorities[own_keys >= 0])

    def get_state(self) -> dict[str, Any]:
        """Returns the mixer's own state, without its sources'."""
        return {'rng': self._rng.bit_generator.state, 'held_over': dict(self._held_over)}

    def set_state(self, state: dict[str, Any]) -> None:
        self._rng.bit_generator.state = state['rng']
        self._held_over = {
            size: ReplaySample(SampleInfo(*info), data) for size, (info, data) in state['held_over'].items()
        }


def _join(*columns: np.ndarray) -> np.ndarray:
    if len({np.shape(column)[1:] for column in columns}) > 1 or any(column is None for column in columns):
        shapes = [None if column is None else column.shape[1:] for column in columns]
        raise UsageError(
            f'Demonstration and replay rows must have the same shapes, but one leaf has {shapes}.'
        )
    return np.concatenate(columns)
