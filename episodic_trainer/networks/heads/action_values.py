"""A head for Q-learning with actions of any kind."""

import math
from typing import Any

import numpy as np

from episodic_trainer.config.registry import configurable
from episodic_trainer.core.errors import UsageError, check_count
from episodic_trainer.core.head_kinds import ActionValueKind
from episodic_trainer.core.signatures import HeadSignature, TensorSignature
from episodic_trainer.networks.heads.activations import Standardized
from episodic_trainer.networks.lazy_keras import Tensor, keras


@configurable
class ActionValues(Standardized):
    """A head for Q-learning: the value of each choice for each element of an action, in units of reward.

    Its output is `[*action shape, largest size]`, and its target is `target_return_and_action`. An action's
    value is the mean over its elements, so the best action is found element by element, however many there
    are. The head learns the state's value separately from the choices' advantages.

    Args:
        sizes: How many choices there are: a number, or an array shaped like the action.
        low: The first choice, for all elements or for each.
        high: The last choice, for all elements or for each. The others are evenly spaced between `low` and
            `high`. `None` gives steps of 1.
        degree: For choices that are quantities: the advantage is then a polynomial of this degree from `low`
            to `high`, so that each choice learns from its neighbours. `None` learns each choice separately.
        mean: The typical value, around which the outputs start. It is one number.
        std: The typical spread of the values, as one number. Errors are measured in this unit.
    """

    def __init__(
        self,
        sizes: Any,
        low: Any = 0,
        high: Any = None,
        degree: int | None = None,
        mean: float = 0.0,
        std: float = 1.0,
    ) -> None:
        super().__init__(mean, std)
        counts = np.vectorize(lambda size: check_count('sizes', size))(sizes)
        try:
            lows = np.broadcast_to(low, counts.shape).astype(float)
            highs = lows + counts - 1 if high is None else np.broadcast_to(high, counts.shape).astype(float)
        except ValueError:
            raise UsageError(f'low and high must be numbers, or shaped like sizes: {counts.shape}.') from None
        if not (np.isfinite(highs - lows).all() and (lows <= highs).all()):
            raise UsageError(f'ActionValues needs finite bounds with low ≤ high, but got {low} and {high}.')
        self.sizes, self.low, self.high = counts.tolist(), lows.tolist(), highs.tolist()
        self.degree = degree if degree is None else check_count('degree', degree)

    def output_kind(self) -> ActionValueKind:
        return ActionValueKind(self.sizes, self.low, self.high, self.degree is not None)

    def output_signature(self, target: TensorSignature) -> TensorSignature:
        return TensorSignature((*np.shape(self.sizes), int(np.max(self.sizes))))

    def logits_shape(self, head: HeadSignature) -> tuple[int, ...]:
        return (1 + np.size(self.sizes) * (self.degree or int(np.max(self.sizes))),)

    def check(self, head: HeadSignature) -> None:
        needed = (1 + np.size(self.sizes),), self.output_signature(head.target).shape, 'loss'
        if (head.target.shape, head.output.shape, head.mask_mode) != needed:
            raise UsageError(
                f"ActionValues with sizes={self.sizes} needs the target {needed[0]} and no 'legal' mask, but "
                f'{head} has {head.target.shape}, and the output {head.output.shape}. Train it on '
                'target_return_and_action, and pass it in infer_signature(output=...).'
            )

    def activate(self, logits: Tensor) -> Tensor:
        ops, sizes = keras.ops, np.ravel(self.sizes)
        advantages = logits[:, 1:] - self.mean  # Which belongs to the state's value alone.
        if self.degree is None and sizes.min() == sizes.max():
            advantages = ops.reshape(advantages, (-1, len(sizes), int(sizes[0])))
            advantages -= ops.mean(advantages, -1, keepdims=True)
        else:
            advantages = ops.matmul(advantages, self._basis())
        shape = self.output_signature(TensorSignature(())).shape
        return ops.reshape(logits[:, :1] + ops.reshape(advantages, (-1, math.prod(shape))), (-1, *shape))

    def _basis(self) -> np.ndarray:
        """Returns the matrix from logits to advantages, whose mean is 0 in each element."""
        sizes = np.ravel(self.sizes)
        most, width = sizes.max(), self.degree or sizes.max()
        basis = np.zeros((len(sizes), width, len(sizes), most), np.float32)
        for index, size in enumerate(sizes):
            if self.degree is None:
                block = np.eye(width, size)
            else:  # Chebyshev's polynomials. Those that wiggle more learn more slowly.
                orders = np.arange(1, width + 1)[:, None]
                block = np.cos(orders * np.arccos(np.linspace(-1, 1, size))) / orders
            block -= block.mean(-1, keepdims=True)
            basis[index, :, index] = block[:, np.minimum(np.arange(most), size - 1)]
        return basis.reshape(len(sizes) * width, -1)

    def loss(self, target: Tensor, logits: Tensor) -> Tensor:
        ops = keras.ops
        last, low, high = (
            np.ravel(x).astype(np.float32) for x in (np.subtract(self.sizes, 1), self.low, self.high)
        )
        places = ops.clip((target[:, 1:] - low) * (last / np.where(high > low, high - low, 1)), 0, last)
        taken = ops.one_hot(ops.cast(ops.round(places), 'int32'), int(last.max()) + 1)
        values = ops.sum(taken * ops.reshape(self.activate(logits), (-1, *taken.shape[1:])), -1)
        return ops.square((ops.mean(values, -1) - target[:, 0]) / self.std)
