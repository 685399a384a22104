"""A head for targets that have several right answers."""

import math
from typing import Any

import numpy as np

from episodic_trainer.config.registry import configurable
from episodic_trainer.core.errors import UsageError, check_count, check_range
from episodic_trainer.core.head_kinds import HeadKind, NormalMixtureKind, ValueKind
from episodic_trainer.core.signatures import HeadSignature, TensorSignature
from episodic_trainer.networks.heads.activations import Standardized
from episodic_trainer.networks.lazy_keras import Tensor, keras


@configurable
class GaussianMixture(Standardized):
    """A mixture of diagonal normal distributions, for targets that have several right answers.

    For a target of shape `(A,)` the output is `(K, 3, A)`: each component's probability (repeated), mean and
    standard deviation. The loss is the negative log density for each element, shifted so that its minimum is
    0. The components start apart, so this head may be zero-initialised.

    Args:
        n_components: K, the number of normal distributions.
        mean: The target's mean: one number, or one for each element.
        std: The target's standard deviation, above 0: one number, or one for each element.
        min_std: The smallest standard deviation of a component, as a fraction of `std`.
        only_mode: Whether to output just the mean of the most likely component, shaped like the target.
    """

    def __init__(
        self,
        n_components: int = 5,
        mean: Any = 0.0,
        std: Any = 1.0,
        min_std: float = 0.1,
        only_mode: bool = False,
    ) -> None:
        super().__init__(mean, std)
        self.n_components = check_count('n_components', n_components)
        self.min_std, self.only_mode = check_range('min_std', min_std, 1e-6), only_mode

    def output_kind(self) -> HeadKind | None:
        return ValueKind() if self.only_mode else NormalMixtureKind()

    def output_signature(self, target: TensorSignature) -> TensorSignature:
        return TensorSignature(target.shape if self.only_mode else (self.n_components, 3, *target.shape))

    def logits_shape(self, head: HeadSignature) -> tuple[int, ...]:
        return (self.n_components, 3, *head.target.shape)

    def check(self, head: HeadSignature) -> None:
        if head.output.shape != (needed := self.output_signature(head.target).shape):
            raise UsageError(
                f'GaussianMixture on the target {head.target.shape} needs the output {needed}, but {head} '
                f'has {head.output.shape}. Pass it in infer_signature(output=...), or set only_mode.'
            )
        super().check(head)

    def prepare(self, dense: Tensor) -> Tensor:
        return dense

    def activate(self, logits: Tensor) -> Tensor:
        ops, shape = keras.ops, logits.shape[3:]
        scores, means, stds = self._components(logits)
        centre, scale = self._statistics(shape)
        if self.only_mode:
            # Keras's argmax does not convert to LiteRT. The second step takes the first of equals.
            chosen = _is_largest(_is_largest(scores) * np.arange(self.n_components, 0, -1, dtype='float32'))
            return ops.reshape(centre + scale * ops.sum(chosen[..., None] * means, 1), (-1, *shape))
        chances = ops.softmax(scores)[..., None] * np.ones_like(scale)
        stacked = ops.stack([chances, centre + scale * means, scale * stds], 2)
        return ops.reshape(stacked, (-1, *logits.shape[1:]))

    def loss(self, target: Tensor, logits: Tensor) -> Tensor:
        ops = keras.ops
        scores, means, stds = self._components(logits)
        centre, scale = self._statistics(logits.shape[3:])
        target = (ops.reshape(target, (-1, 1, scale.size)) - centre) / scale
        costs = ops.sum(0.5 * ops.square((target - means) / stds) + ops.log(stds / self.min_std), -1)
        return -ops.logsumexp(ops.log_softmax(scores) - costs, 1) / scale.size

    def _components(self, logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the scores `[B, K]`, and the means and deviations `[B, K, A]` in standard units."""
        ops, size = keras.ops, math.prod(logits.shape[3:])
        logits = ops.reshape(logits, (-1, self.n_components, 3, size))
        # From the middle outwards, with alternating signs: 0, 1, -1, 2, -2...
        ranks = np.arange(self.n_components)[:, None]
        signs = (-1.0) ** (ranks + (ranks // 2) * np.arange(size))
        starts = (signs * ((ranks + 1) // 2) / self.n_components).astype(np.float32)
        stds = self.min_std + ops.softplus(logits[:, :, 2])
        return ops.mean(logits[:, :, 0], -1), logits[:, :, 1] + starts, stds

    def _statistics(self, shape: tuple[int, ...]) -> list[np.ndarray]:
        return [np.broadcast_to(np.float32(each), shape).ravel() for each in (self.mean, self.std)]


def _is_largest(rows: Tensor) -> Tensor:
    return keras.ops.cast(rows >= keras.ops.max(rows, 1, keepdims=True), 'float32')
