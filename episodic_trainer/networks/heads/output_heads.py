"""The two ends of every model: its inputs and its masked heads."""

import math
from typing import Any

from episodic_trainer.config.registry import configurable
from episodic_trainer.core.errors import UsageError
from episodic_trainer.core.head_kinds import UnknownKind
from episodic_trainer.core.pytree import PyTree, is_container
from episodic_trainer.core.signatures import NOISE, STATE, HeadSignature, NetworkSignature, signature_leaves
from episodic_trainer.networks.heads.activations import ActionCandidates, HeadActivation, get_activation
from episodic_trainer.networks.heads.feature_head import BuiltHead, FeatureHead
from episodic_trainer.networks.lazy_keras import Tensor, keras, own_layers


@configurable
def make_inputs(input_signature: PyTree) -> PyTree:
    """Returns a `keras.Input` for each leaf of `input_signature`, in the same nesting and dtypes.

    Args:
        input_signature: A pytree of `TensorSignature`s, usually `signature.input`.
    """
    structure, leaves = signature_leaves(input_signature, 'input_signature')
    return structure.unflatten(keras.Input(leaf.shape, dtype=leaf.dtype.name) for leaf in leaves)


@configurable
def make_output_heads(
    hidden: PyTree,
    signature: NetworkSignature,
    output_activation: PyTree = None,
    zero_init: PyTree = False,
    *,
    noise: Tensor = None,
) -> tuple[PyTree, PyTree]:
    """Gives each head a Dense layer, its mask and its activation.

    The Dense layer acts on the last axis, so a head keeps any leading axes, of space or time, that it
    shares with its hidden tensor. Other axes of the hidden tensor are flattened.

    Args:
        hidden: The last hidden tensor, for all heads or for each. If a recurrent network gives one for each
            head, that under 'state' is the next state itself.
        signature: The network's signature.
        output_activation: For all heads or for each: a Keras activation or a `HeadActivation`. `None` stands
            for the one that the signature states, or else for none.
        zero_init: For all heads or for each: whether the Dense layer starts at zero.
        noise: The model's input 'noise', if a head takes it.

    Returns:
        The heads, and the `keras.Input`s of their masks, both nested like `signature.output`.
    """
    if not isinstance(signature, NetworkSignature):
        raise UsageError('make_output_heads takes the whole NetworkSignature, whose mask modes it needs.')
    structure = signature.output_structure
    activations = structure.broadcast(output_activation, 'output_activation', default=None)
    zero = structure.broadcast(zero_init, 'zero_init', default=False)
    heads, masks = [], []
    for index, features in enumerate(structure.broadcast(hidden, 'hidden')):
        head = signature.heads[index]
        if head.path == STATE and signature.is_recurrent and is_container(hidden):
            activation, logits = HeadActivation(), features
        else:
            given = _stated_activation(head) if activations[index] is None else activations[index]
            activation = get_activation(given, structure.label('output_activation', index))
            if zero[index] and isinstance(activation, ActionCandidates):
                raise UsageError(
                    f'The candidates of {head} would stay equal if zero-initialised; turn that off.'
                )
            if isinstance(activation, FeatureHead):
                activation, logits = _build(activation, head, features, noise)
            else:
                activation.check(head)
                logits = activation.prepare(_dense(features, activation.logits_shape(head), zero[index]))
        masks.append(mask_input(head))
        heads.append(finish_head(logits, masks[-1], head, activation))
    return structure.unflatten(heads), structure.unflatten(masks)


def mask_input(head: HeadSignature) -> Tensor:
    """Returns the `keras.Input` for a head's mask."""
    return keras.Input(head.mask.shape, dtype=head.mask.dtype.name)


def finish_head(logits: Tensor, mask: Tensor, head: HeadSignature, activation: HeadActivation) -> Tensor:
    """Applies a head's mask and activation."""
    return own_layers.Activate(activation)(own_layers.AddMask(head.mask_mode)([logits, mask]))


def _stated_activation(head: HeadSignature) -> HeadActivation | None:
    if isinstance(head.stated, UnknownKind):
        raise UsageError(head.stated.reason)
    return head.stated if isinstance(head.stated, HeadActivation) else None


def _build(
    own: FeatureHead, head: HeadSignature, features: Tensor, noise: Tensor
) -> tuple[BuiltHead, Tensor]:
    """Returns the head with its layers, and its logits."""
    logits = keras.layers.Flatten(dtype='float32')(features)
    n_features = logits.shape[1]
    if (kind := own.output_kind()) and kind.takes_noise:
        if noise is None or len(noise.shape) != 2 or not (head.kind and head.kind.takes_noise):
            raise UsageError(
                f'{type(own).__name__} takes noise. State it in the signature, as with infer_signature('
                f"output=...), and add a vector to the input: {{'observation': input_observation, {NOISE!r}: "
                'input_noise}. A model of your own passes that input to make_output_heads(noise=...).'
            )
        logits = keras.layers.Concatenate(dtype='float32')([logits, own_layers.FreshNoise()(noise)])
    built = BuiltHead(own, n_features, logits.shape[1] - n_features, head.output.shape)
    built.check(head)
    return built, logits


def _dense(features: Tensor, shape: tuple[int, ...], zero_init: bool) -> Tensor:
    shared = tuple(features.shape[1:-1])
    if len(features.shape) < 2 or shape[: len(shared)] != shared or (shape == shared and len(shape) == 1):
        features, shared = keras.layers.Flatten()(features), ()
    options: dict[str, Any] = {'kernel_initializer': 'zeros'} if zero_init else {}
    logits = keras.layers.Dense(math.prod(shape[len(shared) :]), dtype='float32', **options)(features)
    return logits if logits.shape[1:] == shape else keras.layers.Reshape(shape, dtype='float32')(logits)
