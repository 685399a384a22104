"""How a loss reads a head, which decides how masks apply to it. Keras's are listed; a user's is tried out."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from episodic_trainer.core.signatures import HeadSignature
from episodic_trainer.networks.heads.activations import HeadActivation, Softmax
from episodic_trainer.networks.lazy_keras import Tensor, keras, own_layers

Measure = Callable[[Tensor, Tensor], Tensor]
"""Maps `(target, logits)` to a value for each element of the target, or for each of its rows."""


class LossForm(NamedTuple):
    """What masks and checks need to know of a loss or a metric."""

    is_elementwise: bool = False  # It is the mean of one value for each element.
    reads_labels: bool = False  # Its target is an index into the output.
    reads_scores: bool = False  # It takes an output of -1e9 to mean "left out".
    is_overlap: bool = False  # An element whose target and output are both 0 is as good as left out.


_KERAS_FORMS = {
    LossForm(is_elementwise=True): """
        binary_crossentropy binary_focal_crossentropy hinge huber log_cosh mean_absolute_error
        mean_absolute_percentage_error mean_squared_error mean_squared_logarithmic_error poisson squared_hinge
    """,
    LossForm(reads_labels=True): """
        categorical_generalized_cross_entropy sparse_categorical_crossentropy
        sparse_categorical_focal_crossentropy
    """,
    LossForm(reads_scores=True): 'categorical_hinge',
    LossForm(is_overlap=True): 'dice tversky',
    LossForm(): 'categorical_crossentropy categorical_focal_crossentropy cosine_similarity kl_divergence',
}


def options_of(loss: Any) -> dict[str, Any]:
    """Returns the keywords of a partial function, or the attributes of a loss object."""
    return getattr(loss, 'keywords', None) or getattr(loss, '__dict__', {})


def declared_form(loss: Any) -> LossForm | None:
    """Returns the form of one of Keras's own losses (an object, a function or a partial), or `None`."""
    is_keras_class = type(loss) is getattr(keras.losses, type(loss).__name__, None)
    function = getattr(loss, 'fn' if is_keras_class else 'func', loss)
    is_over_last_axis = options_of(loss).get('axis', -1) == -1
    for form, names in _KERAS_FORMS.items():
        if any(function is keras.losses.get(name) for name in names.split()):
            return form if is_over_last_axis else form._replace(is_elementwise=False)
    return None


def guessed_form(
    whole: Measure, by_element: Measure, head: HeadSignature, activation: HeadActivation
) -> LossForm:
    """Finds the form of a user's own loss by trying it, on whole rows and on single elements."""
    is_like_output = head.target.shape == head.output.shape
    return LossForm(
        is_elementwise=is_like_output and _is_mean_of(whole, by_element, head, activation),
        reads_labels=head.has_labels and _refuses_wrong_labels(whole, head, activation),
        reads_scores=head.mask_mode == 'legal' and _ignores_low_logits(whole, head),
    )


def _is_mean_of(whole: Measure, by_element: Measure, head: HeadSignature, activation: HeadActivation) -> bool:
    rng = np.random.default_rng(0)
    target = rng.uniform(0.1, 0.9, (5, *head.target.shape))
    logits = rng.uniform(0.1, 0.9, (5, *activation.logits_shape(head)))
    if isinstance(activation, Softmax):
        target /= target.sum(-1, keepdims=True)
    rows, elements = _try(whole, target, logits), _try(by_element, target, logits)
    if elements.shape != target.shape or not rows.any():
        return False
    first = rows.ndim if target.ndim == 1 else max(rows.ndim, 1)  # Rows of one number are its last axis.
    means = elements.mean(axis=tuple(range(first, elements.ndim)))
    return rows.shape == means.shape and np.allclose(rows, means, 1e-4)


def _refuses_wrong_labels(measure: Measure, head: HeadSignature, activation: HeadActivation) -> bool:
    logits = np.full((1, *activation.logits_shape(head)), 0.5)
    n_labels = head.output.shape[-1]
    targets = [np.full((1, *head.target.shape), label) for label in (-1, 0, n_labels - 1, n_labels)]
    values = [_try(measure, each, logits) for each in targets]  # A one-hot of a wrong label is all zeros.
    return [np.isfinite(each).all() and each.any() for each in values] == [False, True, True, False]


def _ignores_low_logits(measure: Measure, head: HeadSignature) -> bool:
    target, logits = np.zeros((1, *head.target.shape)), np.zeros((1, *head.output.shape))
    target.flat[0] = head.target.shape == head.output.shape
    logits.flat[-1] = own_layers.ILLEGAL
    return bool(np.abs(_try(measure, target, logits)).max() < 1e4)


def _try(measure: Measure, target: np.ndarray, logits: np.ndarray) -> np.ndarray:
    """Returns the values, or NaN if the function refuses these arguments."""
    tensors = [keras.ops.convert_to_tensor(each, 'float32') for each in (target, logits)]
    try:
        with warnings.catch_warnings(action='ignore'):  # Cross-entropy warns about rows of one element.
            return np.asarray(keras.ops.convert_to_numpy(measure(*tensors)))
    except Exception:  # A user's function may raise anything.
        return np.array(np.nan)
