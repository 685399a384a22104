"""How a head's logits become its output, and the loss that goes with that."""

import math
from typing import Any, ClassVar

import numpy as np

from episodic_trainer.config.registry import configurable
from episodic_trainer.core.errors import UsageError, check_count, check_range
from episodic_trainer.core.head_kinds import (
    BernoulliKind,
    CandidateKind,
    CategoricalKind,
    HeadDescription,
    HeadKind,
    LinearKind,
    NormalKind,
    ValueKind,
)
from episodic_trainer.core.signatures import HeadSignature, TensorSignature
from episodic_trainer.networks.lazy_keras import Tensor, keras, look_up


class HeadActivation(HeadDescription):
    """The base class of what `output_activation` accepts. By itself it is linear, with squared error.

    A subclass keeps its constructor's arguments as attributes of the same names and keeps nothing
    else, which is how it is saved. Its `output_kind` tells agents how to act on the output.
    """

    limits_targets: ClassVar[bool] = False  # Whether `check_targets` has anything to check.

    def output_signature(self, target: TensorSignature) -> TensorSignature:
        """Returns the signature of the head's output, given that of its `target`."""
        return TensorSignature(target.shape)

    def logits_shape(self, head: HeadSignature) -> tuple[int, ...]:
        """Returns the shape of one row's logits for a `head`, which is one of `NetworkSignature.heads`."""
        return head.output.shape

    def check(self, head: HeadSignature) -> None:
        """Raises a `UsageError` if this activation does not fit the shapes or the mask mode of `head`."""
        if self.logits_shape(head) != head.output.shape and head.mask_mode != 'loss':
            raise UsageError(
                f"{type(self).__name__} works only with mask_mode='loss', but {head} has another."
            )

    def check_targets(self, head: HeadSignature, targets: np.ndarray) -> None:
        """Raises a `UsageError` for targets that `loss` would misread.

        It is called only if the class sets `limits_targets = True`, and the head uses this `loss`.

        Args:
            head: The head, which is one of `NetworkSignature.heads`.
            targets: The targets that are not masked out.
        """

    def prepare(self, dense: Tensor) -> Tensor:
        """Returns the logits before the mask, given `dense`, the symbolic output of the Dense layer."""
        return dense

    def activate(self, logits: Tensor) -> Tensor:
        """Returns the output for masked `logits`. Write it with `keras.ops`, so that it exports to Keras."""
        return logits

    def loss(self, target: Tensor, logits: Tensor) -> Tensor:
        """Returns a loss for each element of the target, or for each of its rows.

        Args:
            target: A batch of the head's targets.
            logits: A batch of its masked logits, before `activate`.
        """
        if target.shape[1:] != logits.shape[1:]:
            raise UsageError(
                f'squared error cannot compare a target {target.shape[1:]} with an output {logits.shape[1:]}'
            )
        return keras.ops.square(self.activate(logits) - target)


class NoActivation(HeadActivation):
    """A head known to be linear. The base class also marks users' own outputs, which may be anything."""

    def output_kind(self) -> HeadKind | None:
        return LinearKind()


class Elementwise(HeadActivation):
    """Any Keras activation, by name or as a function, with squared error."""

    def __init__(self, function: Any) -> None:
        self.function = function

    def get_config(self) -> dict[str, Any]:
        name = keras.activations.serialize(keras.activations.get(self.function))
        return super().get_config() | {'options': {'function': name}}

    def output_kind(self) -> HeadKind | None:
        return ValueKind((-1, 1)) if _library_name(keras.activations.get(self.function)) == 'tanh' else None

    def activate(self, logits: Tensor) -> Tensor:
        return keras.activations.get(self.function)(logits)


class Sigmoid(HeadActivation):
    """Independent probabilities, with binary cross-entropy."""

    limits_targets = True

    def output_kind(self) -> HeadKind | None:
        return BernoulliKind()

    def check_targets(self, head: HeadSignature, targets: np.ndarray) -> None:
        if targets.size and (targets.min() < 0 or targets.max() > 1):
            raise UsageError(
                f'The targets of {head} range from {targets.min():g} to {targets.max():g}, but binary '
                'cross-entropy needs them from 0 to 1. Scale them, or use another activation or loss.'
            )

    def activate(self, logits: Tensor) -> Tensor:
        return keras.activations.sigmoid(logits)

    def loss(self, target: Tensor, logits: Tensor) -> Tensor:
        return keras.ops.binary_crossentropy(target, logits, from_logits=True)


class Softmax(HeadActivation):
    """A distribution over the last axis, with cross-entropy to a distribution or to an integer label."""

    def output_kind(self) -> HeadKind | None:
        return CategoricalKind()

    def check(self, head: HeadSignature) -> None:
        if head.output.shape[-1:] in ((), (1,)):
            raise UsageError(
                f'A softmax over the shape {head.output.shape} of {head} is always 1. Give output_activation '
                "for each head, as in {'policy': 'softmax'}, or use 'sigmoid'."
            )

    def activate(self, logits: Tensor) -> Tensor:
        return keras.activations.softmax(logits)

    def loss(self, target: Tensor, logits: Tensor) -> Tensor:
        return -keras.ops.sum(as_distribution(target, logits) * keras.ops.log_softmax(logits), -1)


def as_distribution(target: Tensor, output: Tensor) -> Tensor:
    """Returns `target` shaped like `output`, making labels one-hot."""
    if target.shape[1:] == output.shape[1:]:
        return target
    labels = keras.ops.reshape(keras.ops.cast(target, 'int32'), (-1, *output.shape[1:-1]))
    return keras.ops.one_hot(labels, output.shape[-1], dtype='float32')


@configurable
class Standardized(HeadActivation):
    """A linear head for targets far from unit scale. It predicts in the target's own units.

    The output is `mean + std * dense`, and the loss is `((output - target) / std) ** 2`, so the head learns
    as fast as the others and does not swamp them.

    Args:
        mean: The target's mean: one number, or one for each element.
        std: The target's standard deviation, above 0: one number, or one for each element.
    """

    def __init__(self, mean: Any = 0.0, std: Any = 1.0) -> None:
        self.mean, self.std = np.asarray(mean, float).tolist(), np.asarray(std, float).tolist()
        if not (np.isfinite(mean).all() and np.isfinite(std).all() and np.min(std) > 0):
            raise UsageError(
                f'Standardized needs a finite mean and a positive std, but got {mean} and {std}.'
            )

    def output_kind(self) -> HeadKind | None:
        return ValueKind()

    def prepare(self, dense: Tensor) -> Tensor:
        # The minimum changes nothing. It stops LiteRT's converter from folding the scale into the weights,
        # after which every predictor would need a conversion of its own.
        return keras.layers.Rescaling(self.std, self.mean, dtype='float32')(keras.ops.minimum(dense, 1e30))

    def loss(self, target: Tensor, logits: Tensor) -> Tensor:
        return super().loss(target, logits) / np.square(self.std, dtype=np.float32)


@configurable
class CategoricalValue(HeadActivation):
    """Predicts a number as the mean of a distribution over bins, and learns it by cross-entropy.

    Args:
        low: The value of the first bin. Lower targets are clipped to it.
        high: The value of the last bin. Higher targets are clipped to it.
        n_bins: The number of evenly spaced bins.
        sigma: With 0, the target's mass goes to its two neighbouring bins (two-hot). Otherwise it is spread
            by a normal distribution whose deviation is this many bin widths (HL-Gauss; 0.75 is usual).
    """

    def __init__(self, low: float, high: float, n_bins: int = 51, sigma: float = 0.0) -> None:
        self.low, self.high = check_range('low', low, -math.inf), check_range('high', high, -math.inf)
        self.n_bins, self.sigma = check_count('n_bins', n_bins, 2), check_range('sigma', sigma)
        if not -math.inf < low < high < math.inf:
            raise UsageError(f'CategoricalValue needs low < high, but got {low} and {high}.')

    def output_kind(self) -> HeadKind | None:
        return ValueKind((self.low, self.high))

    def logits_shape(self, head: HeadSignature) -> tuple[int, ...]:
        return (*head.output.shape, self.n_bins)

    def activate(self, logits: Tensor) -> Tensor:
        bins = np.linspace(self.low, self.high, self.n_bins, dtype=np.float32)
        return keras.ops.sum(keras.ops.softmax(logits) * bins, -1)

    def loss(self, target: Tensor, logits: Tensor) -> Tensor:
        ops = keras.ops
        place = (target[..., None] - self.low) * ((self.n_bins - 1) / (self.high - self.low))
        distance = np.arange(self.n_bins, dtype=np.float32) - ops.clip(place, 0, self.n_bins - 1)
        if self.sigma:
            scale = 1 / (self.sigma * math.sqrt(2))
            mass = ops.erf((distance + 0.5) * scale) - ops.erf((distance - 0.5) * scale)
            mass /= ops.sum(mass, -1, keepdims=True)
        else:
            mass = ops.relu(1 - ops.abs(distance))
        return -ops.sum(mass * ops.log_softmax(logits), -1)


class _Stacked(HeadActivation):
    """A head whose output is several arrays shaped like the target, stacked on its first axis."""

    def check(self, head: HeadSignature) -> None:
        needed = self.output_signature(head.target)
        if head.output.shape != needed.shape or head.mask_mode == 'legal':
            raise UsageError(
                f'{type(self).__name__} on the target {head.target.shape} needs the output {needed.shape} '
                f"and no 'legal' mask, but {head} has {head.output.shape} and {head.mask_mode!r}. Give the "
                'signature both an output and a target, or pass this activation in '
                'infer_signature(output=...).'
            )


@configurable
class Gaussian(_Stacked):
    """A diagonal normal distribution, trained by its negative log density for each element.

    For an action of shape `(A,)` the output is `(2, A)`: the mean, then the standard deviation, which
    is `min_std + softplus(logit)`.

    Args:
        min_std: The smallest standard deviation, in the target's units.
    """

    def __init__(self, min_std: float = 1e-3) -> None:
        self.min_std = check_range('min_std', min_std)

    def output_kind(self) -> HeadKind | None:
        return NormalKind()

    def output_signature(self, target: TensorSignature) -> TensorSignature:
        return TensorSignature((2, *target.shape))

    def activate(self, logits: Tensor) -> Tensor:
        ops, spread = keras.ops, logits[:, 1:]
        softplus = ops.relu(spread) + ops.log(1 + ops.exp(-ops.abs(spread)))  # LiteRT's own overflows.
        return ops.concatenate([logits[:, :1], self.min_std + softplus], 1)

    def loss(self, target: Tensor, logits: Tensor) -> Tensor:
        ops = keras.ops
        mean, std = logits[:, 0], self.min_std + ops.softplus(logits[:, 1])
        return 0.5 * ops.square((target - mean) / std) + ops.log(std) + 0.5 * math.log(2 * math.pi)


@configurable
class ActionCandidates(_Stacked):
    """K proposals for a continuous action, as in AQuaDem: the output is `(K, A)` for a target `(A,)`.

    The loss is a soft minimum of the squared distances, `-temperature * log mean exp(-distance² /
    temperature)`, so each demonstrated action attracts only the candidates near it. Do not zero-initialise
    this head: equal candidates would stay equal.

    Args:
        n_candidates: K, the number of proposals.
        temperature: How soft the minimum is, in units of squared distance. Near 0, only the nearest candidate
            learns.
    """

    def __init__(self, n_candidates: int, temperature: float = 1e-3) -> None:
        self.n_candidates = check_count('n_candidates', n_candidates)
        self.temperature = check_range('temperature', temperature, 1e-12)

    def output_kind(self) -> HeadKind | None:
        return CandidateKind()

    def output_signature(self, target: TensorSignature) -> TensorSignature:
        return TensorSignature((self.n_candidates, *target.shape))

    def loss(self, target: Tensor, logits: Tensor) -> Tensor:
        ops = keras.ops
        distances = ops.sum(ops.square(logits - target[:, None]), tuple(range(2, len(logits.shape))))
        soft_minimum = ops.logsumexp(-distances / self.temperature, 1) - math.log(self.n_candidates)
        return -self.temperature * soft_minimum


def get_activation(activation: Any, what: str) -> HeadActivation:
    """Returns the kind of head that a name, a Keras activation or a `HeadActivation` stands for."""
    if isinstance(activation, HeadActivation):
        return activation
    if isinstance(activation, type):
        raise UsageError(
            f'{what} is the class {activation.__name__}; call it, as in @{activation.__name__}().'
        )
    function = look_up(keras.activations, activation, what, 'an activation')
    own_classes = {'linear': NoActivation, 'softmax': Softmax, 'softmax_v2': Softmax, 'sigmoid': Sigmoid}
    own_class = own_classes.get(_library_name(function))
    return own_class() if own_class else Elementwise(activation)


def _library_name(function: Any) -> str:
    """Returns the name of a function of Keras or of its back end, and '' for a user's own."""
    is_library = getattr(function, '__module__', '').startswith(('keras.', 'tensorflow.', 'jax.'))
    return getattr(function, '__name__', '') if is_library else ''
