"""What a training step does alike on every back end."""

import warnings
from typing import Any

import numpy as np
import optree

from episodic_trainer.core.batch_checks import Rows
from episodic_trainer.core.errors import UsageError
from episodic_trainer.networks.keras_private import schedules
from episodic_trainer.networks.lazy_keras import Tensor, keras


def flatten(rows: Rows) -> tuple[list[np.ndarray], Any]:
    """Returns the arrays, and their nesting, which can be hashed and has `unflatten`."""
    return optree.tree_flatten(rows)  # type: ignore[arg-type]


def padded_batches(rows: np.ndarray, n_batches: int, batch_size: int, copy: bool = False) -> np.ndarray:
    """Returns `[n_batches, batch_size, ...]`, so that a shorter chunk is not compiled for again."""
    if copy or len(rows) < n_batches * batch_size:
        padded = np.zeros((n_batches * batch_size, *rows.shape[1:]), rows.dtype)
        padded[: len(rows)] = rows
        rows = padded
    return rows.reshape(n_batches, batch_size, *rows.shape[1:])


def schedule_of(optimizer: Any) -> Any:
    """Returns a key for the schedules that a compiled step holds."""
    # A method, unlike a dataclass, can be hashed.
    return tuple((part, rate.__call__) for part, rate in schedules(optimizer).items())


def applied(optimizer: Any, gradients: list[Tensor], weights: list[Any]) -> list[tuple[Tensor, Any]]:
    """Returns the gradients to apply, each with its weight.

    Weights that only untrained heads use have `None`, and weight decay leaves them alone too.
    """
    if all(gradient is None for gradient in gradients):
        raise UsageError('The loss does not depend on any trainable weight, so nothing can be trained.')
    pairs = list(zip(gradients, weights, strict=True))
    if isinstance(getattr(optimizer, 'inner_optimizer', optimizer), keras.optimizers.MultiOptimizer):
        return [(keras.ops.zeros_like(w.value) if g is None else g, w) for g, w in pairs]  # It needs all.
    return [(gradient, weight) for gradient, weight in pairs if gradient is not None]


def warn_of_untrained(names: list[str]) -> None:
    """Names the variables outside the model that the loss would train."""
    if names:
        warnings.warn(
            f'The loss depends on weights outside the model, which are neither trained nor saved: '
            f'{", ".join(names[:4])}. To train them, make them Keras weights of a subclassed keras.Model. '
            'If they are meant to stay fixed, set trainable = False on them, or use ops.stop_gradient.',
            stacklevel=1,
        )
