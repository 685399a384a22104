"""A categorical head for numbers of any scale."""

import math

from episodic_trainer.config.registry import configurable
from episodic_trainer.core.errors import check_count, check_range
from episodic_trainer.core.head_kinds import HeadKind, ValueKind
from episodic_trainer.core.signatures import HeadSignature
from episodic_trainer.networks.heads.activations import CategoricalValue, HeadActivation
from episodic_trainer.networks.lazy_keras import Tensor, keras


@configurable
class LogCategoricalValue(HeadActivation):
    """A `CategoricalValue` of `sign(x) · log(1 + |x|)`, so that one setting suits large and small targets.

    The mean is taken on that scale too. So where a target varies widely by chance, the output lies nearer to
    0 than the target's plain mean.

    Args:
        limit: The largest magnitude that the head can output, in the target's units. Targets beyond it are
            clipped.
        n_bins: The number of bins, evenly spaced on the logarithmic scale.
        sigma: With 0, the target's mass goes to its two neighbouring bins (two-hot). Otherwise it is spread
            by a normal distribution whose deviation is this many bin widths (HL-Gauss; 0.75 is usual).
    """

    def __init__(self, limit: float = 20_000.0, n_bins: int = 51, sigma: float = 0.0) -> None:
        self.limit, self.n_bins = check_range('limit', limit, 1e-6, 1e30), check_count('n_bins', n_bins, 2)
        self.sigma = check_range('sigma', sigma)

    def _inner(self) -> CategoricalValue:
        return CategoricalValue(-math.log1p(self.limit), math.log1p(self.limit), self.n_bins, self.sigma)

    def output_kind(self) -> HeadKind | None:
        return ValueKind()

    def logits_shape(self, head: HeadSignature) -> tuple[int, ...]:
        return (*head.output.shape, self.n_bins)

    def activate(self, logits: Tensor) -> Tensor:
        ops, mean = keras.ops, self._inner().activate(logits)
        return ops.exp(ops.relu(mean)) - ops.exp(ops.relu(-mean))

    def loss(self, target: Tensor, logits: Tensor) -> Tensor:
        ops = keras.ops
        return self._inner().loss(ops.sign(target) * ops.log1p(ops.abs(target)), logits)
