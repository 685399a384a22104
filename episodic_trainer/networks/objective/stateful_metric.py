"""Keras's metrics that are not means over rows, such as RMSE and AUC."""

from typing import Any

import numpy as np

from episodic_trainer.core import pytree
from episodic_trainer.core.errors import UsageError
from episodic_trainer.core.protocols import Metrics
from episodic_trainer.core.signatures import HeadSignature
from episodic_trainer.networks.heads.activations import HeadActivation
from episodic_trainer.networks.lazy_keras import Tensor, keras
from episodic_trainer.networks.objective.terms import Quantity, align, counted_target, misfit


class StatefulMetric(Quantity):
    """A metric of one head that adds up over an epoch or a validation set. Masks are its sample weights.

    The state is kept here, once for training and once for evaluation, so heads and networks can share the
    user's object.
    """

    def __init__(self, name: str, metric: Any, head: HeadSignature, activation: HeadActivation) -> None:
        super().__init__(f'{head.path}/{name}' if head.path else name, str(head), is_loss=False)
        self.name, self.head, self._metric, self._activation = name, head, metric, activation
        self._from_logits = metric.get_config().get('from_logits', False)
        rng = np.random.default_rng(0)
        targets = rng.integers(0, 2, (3, 32, *head.target.shape)).astype(np.float32)
        outputs = rng.uniform(0.05, 0.95, (3, 32, *head.output.shape)).astype(np.float32)
        try:
            # Some, such as R2Score, make their variables when they first see rows.
            metric.update_state(*_as_columns(*map(keras.ops.convert_to_tensor, (targets[0], outputs[0]))))
            metric.reset_state()
            self._initial = [np.array(each.numpy()) for each in metric.variables]
            self._value_on(targets[0], outputs[0], None)
        except Exception as error:  # A user's metric may raise anything.
            raise misfit(f"metric '{name}'", head, error) from error
        shapes = [(32, *head.target.shape), (32,)]
        self._weight_rank = next((len(x) for x in shapes if self._obeys(x, targets, outputs)), 0)
        self._states = {
            training: [keras.Variable(each, dtype=each.dtype.name, trainable=False) for each in self._initial]
            for training in (False, True)
        }

    @property
    def variables(self) -> list[Any]:
        return [*self._states[False], *self._states[True]]

    def _value_on(self, target: np.ndarray, output: np.ndarray, weights: np.ndarray | None) -> list[float]:
        tensors = pytree.tree_map(keras.ops.convert_to_tensor, [target, output, weights])
        return list(self._result(self._updated(self._initial, *tensors)).values())

    def _obeys(self, shape: tuple[int, ...], targets: np.ndarray, outputs: np.ndarray) -> bool:
        """Says whether it takes weights of this shape, and ignores what has the weight 0."""
        rows = np.ones(shape, np.float32)
        rows[13:] = 0
        try:
            without = self._value_on(targets[0, :13], outputs[0, :13], None)
            pairs = [(without, self._value_on(targets[0], outputs[0], rows))]
            if targets.shape == outputs.shape and len(shape) > 1:
                kept = targets[2] > 0
                both = [[np.where(kept, x[0], x[index]) for x in (targets, outputs)] for index in (0, 1)]
                first, second = (self._value_on(target, output, targets[2]) for target, output in both)
                pairs.append((first, second))
            return all(np.allclose(*pair, rtol=1e-4, atol=1e-6, equal_nan=True) for pair in pairs)
        except Exception:  # It does not take them.
            return False

    def _updated(self, state: list[Any], target: Tensor, output: Tensor, weights: Tensor) -> list[Tensor]:
        options = {} if weights is None else {'sample_weight': keras.ops.cast(weights, self._metric.dtype)}
        return self._metric.stateless_update_state(state, *_as_columns(target, output), **options)

    def _result(self, state: list[Any]) -> Metrics:
        """A metric with several values, such as F1 for each class, reports each under a name of its own."""
        with keras.StatelessScope(list(zip(self._metric.variables, state, strict=True))):
            result = pytree.tree_map(lambda x: _as_numbers(x), self._metric.result())
        return {
            f'{self.key}/{path}' if path else self.key: x for path, x in pytree.named_leaves(result).items()
        }

    def reset(self, training: bool) -> None:
        for variable, value in zip(self._states[training], self._initial, strict=True):
            variable.assign(value)

    def update(self, target: Tensor, logits: Tensor, mask: Tensor, valid: Tensor, training: bool) -> None:
        ops, state = keras.ops, self._states[training]
        target, counts = counted_target(self.head, target, logits, mask, valid)
        output = ops.stop_gradient(logits if self._from_logits else self._activation.activate(logits))
        weights = None
        if counts is not None and self._weight_rank:
            if self.head.target.shape == self.head.output.shape:  # An illegal element may be -1e9.
                output = ops.where(align(counts, output) > 0, output, 0.0)
            like = target[(slice(None), *[0] * (len(target.shape) - self._weight_rank))]
            weights = ops.broadcast_to(align(counts, like), ops.shape(like))
        for variable, value in zip(state, self._updated(state, target, output, weights), strict=True):
            variable.assign(value)

    def result(self, training: bool) -> Metrics:
        return self._result(self._states[training])

    def check(self, mask: np.ndarray | None, valid: np.ndarray | None) -> None:
        """Refuses `[rows, ...]` of a mask, and padding, that the metric cannot obey."""
        weighs = mask is not None and self.head.mask_mode == 'loss'
        rows = mask.reshape(len(mask), -1) if mask is not None and weighs else np.ones((1, 1))
        if not self._weight_rank and ((rows != 1).any() or (valid is not None and not valid.all())):
            raise UsageError(
                f"The metric '{self.name}' of {self.head} does not obey sample_weight, so it would count "
                'what is masked or padded. Use sample_weight in its update_state.'
            )
        if 'int' in self._metric.dtype and (rows % 1).any():
            raise UsageError(
                f"The metric '{self.name}' of {self.head} counts in whole numbers, but the head's mask has "
                "fractions. Give the metric dtype='float32'."
            )
        if self._weight_rank == 1 and (rows != rows[:, :1]).any():
            raise UsageError(
                f"The metric '{self.name}' of {self.head} takes one weight for each row, so the head's "
                'mask must be constant within each row.'
            )


def _as_columns(target: Tensor, output: Tensor) -> tuple[Tensor, Tensor]:
    """Some metrics refuse rows that are bare numbers."""
    are_numbers = len(target.shape) == len(output.shape) == 1
    return (target[:, None], output[:, None]) if are_numbers else (target, output)


def _as_numbers(result: Any) -> Any:
    """A result may be a variable, whose value holds only inside the scope."""
    return keras.ops.convert_to_numpy(keras.ops.convert_to_tensor(result)).tolist()
