"""Heads that own layers, and whose loss sees the features, the target and noise."""

import abc
from typing import Any

from episodic_trainer.core.errors import UsageError
from episodic_trainer.core.head_kinds import HeadKind, SampledKind
from episodic_trainer.core.signatures import HeadSignature
from episodic_trainer.networks.heads.activations import HeadActivation
from episodic_trainer.networks.lazy_keras import Tensor, keras
from episodic_trainer.networks.precision import default_dtype_policy


class FeatureHead(HeadActivation, abc.ABC):
    """A head with layers of its own in place of the Dense layer, as flow matching needs.

    A subclass defines `make_layers`, `forward` and `feature_loss`. Its noise is sampled anew at each training
    step. Otherwise it is the network's input 'noise', so that predictions are deterministic. A head that
    needs no noise overrides `output_kind`.
    """

    def output_kind(self) -> HeadKind | None:
        return SampledKind()

    @abc.abstractmethod
    def make_layers(self, n_features: int, output_shape: tuple[int, ...]) -> Any:
        """Returns a new, built `keras.Model`. It is trained, cloned, saved and exported with the network.

        Args:
            n_features: The length of the feature vector that the head receives.
            output_shape: The shape of one row of the head's output.
        """

    @abc.abstractmethod
    def forward(self, layers: Any, features: Tensor, noise: Tensor) -> Tensor:
        """Returns the head's output. Write it with `keras.ops`, so that it exports to Keras.

        Args:
            layers: The model that `make_layers` returned.
            features: `[B, n_features]`: the network's last hidden layer, flattened.
            noise: `[B, n_noise]` standard normal numbers; `None` if the head takes no noise.
        """

    @abc.abstractmethod
    def feature_loss(self, layers: Any, features: Tensor, target: Tensor, noise: Tensor) -> Tensor:
        """Returns a loss for each element of the target, or for each of its rows.

        Args:
            layers: The model that `make_layers` returned.
            features: `[B, n_features]`: the network's last hidden layer, flattened.
            target: The head's `[B, ...]` targets.
            noise: `[B, n_noise]` standard normal numbers; `None` if the head takes no noise.
        """


class BuiltHead(HeadActivation):
    """A `FeatureHead` with its layers, as an ordinary head whose logits are the features, then the noise."""

    def __init__(self, head: Any, n_features: int, n_noise: int, shape: tuple[int, ...]) -> None:
        self.head = head if isinstance(head, FeatureHead) else FeatureHead.from_config(head)
        self.n_features, self.n_noise, self.shape = n_features, n_noise, tuple(shape)
        with default_dtype_policy('float32'):
            self.layers = self.head.make_layers(n_features, self.shape)
        if not isinstance(self.layers, keras.Model) or not self.layers.built:
            raise UsageError(
                f'{type(self.head).__name__}.make_layers must return a built model, such as '
                f'keras.Model(inputs, outputs), but it returned {self.layers!r:.80}.'
            )

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        config['options']['head'] = self.head.get_config()
        del config['options']['layers']
        return config

    def output_kind(self) -> HeadKind | None:
        return self.head.output_kind()

    def logits_shape(self, head: HeadSignature) -> tuple[int, ...]:
        return (self.n_features + self.n_noise,)

    def check(self, head: HeadSignature) -> None:
        if head.mask_mode != 'loss' or head.output.shape != self.shape:
            raise UsageError(
                f"{type(self.head).__name__} works only with mask_mode='loss', and not in an ensemble. "
                f'Change {head}.'
            )
        self.head.check(head)

    def activate(self, logits: Tensor) -> Tensor:
        return self.head.forward(self.layers, *self._split(logits))

    def loss(self, target: Tensor, logits: Tensor) -> Tensor:
        features, noise = self._split(logits)
        return self.head.feature_loss(self.layers, features, target, noise)

    def _split(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        return logits[:, : self.n_features], logits[:, self.n_features :] if self.n_noise else None
