"""A network that also learns what actions do to its own latent state, and the loss that teaches it that."""

from collections.abc import Callable, Sequence
from typing import Any

from episodic_trainer.config.registry import configurable
from episodic_trainer.core import pytree
from episodic_trainer.core.batches import Batch
from episodic_trainer.core.errors import UsageError, check_count, check_range
from episodic_trainer.core.signatures import NetworkSignature, TensorSignature
from episodic_trainer.functions.unrolls import NOBODY
from episodic_trainer.networks.heads.activations import HeadActivation
from episodic_trainer.networks.heads.log_value import LogCategoricalValue
from episodic_trainer.networks.heads.output_heads import (
    finish_head,
    make_inputs,
    make_output_heads,
    mask_input,
)
from episodic_trainer.networks.keras_private import producer
from episodic_trainer.networks.lazy_keras import Tensor, keras, own_layers
from episodic_trainer.networks.models.blocks import dense_layers, input_features, join
from episodic_trainer.networks.models.entry_points import with_entry_points
from episodic_trainer.networks.models.graph import Graph, build_graph


@configurable
def latent_network(
    signature: NetworkSignature,
    *,
    latent_size: int = 32,
    hidden_sizes: Sequence[int] = (128,),
    activation: Any = 'silu',
    encoder: Callable[[NetworkSignature], Any] | None = None,
    value_activation: HeadActivation | str | None = None,
) -> Any:
    """A model with the heads 'value' and 'policy', and the three entry points that `LatentModel` plans by.

    Args:
        signature: The network's signature, with just the heads 'value' and 'policy'.
        latent_size: The length of a latent state, which is layer-normalised.
        hidden_sizes: The widths of the dense layers in each entry point.
        activation: The activation of those layers.
        encoder: `convnet`, `resnet` or `mlp`, in place of the representation's dense layers.
        value_activation: The head activation of the value and the reward. By default `LogCategoricalValue()`.
    """
    shapes = {head.path: head.output.shape for head in signature.heads}
    if signature.is_recurrent or {k: len(x) for k, x in shapes.items()} != {'value': 1, 'policy': 1}:
        raise UsageError(
            "latent_network needs just the heads 'value' and 'policy', each a vector, and no recurrent "
            f'state, but the heads are {shapes}.'
        )
    latent = TensorSignature((check_count('latent_size', latent_size),))
    numbers = LogCategoricalValue() if value_activation is None else value_activation

    def dense(features: Tensor) -> Tensor:
        return dense_layers(features, hidden_sizes, activation)

    prediction = NetworkSignature(latent, signature.output, signature.mask_mode, signature.target)
    given = make_inputs(latent)
    heads, masks = make_output_heads(dense(given), prediction, {'value': numbers, 'policy': 'softmax'}, True)
    predict = build_graph(lambda _: keras.Model((given, masks), heads), prediction)

    representation = NetworkSignature(signature.input, latent)
    if encoder is None:
        inputs = signature.input_structure.flatten(nested := make_inputs(signature.input))
        features = keras.layers.Dense(latent_size)(dense(join(input_features(signature, nested).values())))
    else:
        inputs, features = _encoded(build_graph(encoder, representation))
    first, mask = _normalized(features), mask_input(representation.heads[0])
    head = finish_head(first, mask, representation.heads[0], HeadActivation())
    represent = Graph(keras.Model([*inputs, mask], [head]))

    masks = [mask_input(head) for head in signature.heads]
    pairs = zip(predict.activations, predict.logits_of([first, *masks]), strict=True)
    whole = Graph(keras.Model([*inputs, *masks], [own_layers.Activate(each)(x) for each, x in pairs]))
    entry_points = {
        'representation': (representation, represent),
        'dynamics': _dynamics(latent, shapes['policy'], shapes['value'], dense, numbers),
        'prediction': (prediction, predict),
    }
    return with_entry_points(signature, whole, entry_points)


def _normalized(latent: Tensor) -> Tensor:
    """It learns no scale, which the consistency loss would shrink."""
    return keras.layers.LayerNormalization(center=False, scale=False)(latent)


def _encoded(graph: Graph) -> tuple[list[Tensor], Tensor]:
    """Returns the inputs of a model with one head, and that head before its mask."""
    masking = producer(graph.logits_model.outputs[0])
    if not isinstance(masking, own_layers.AddMask):
        raise UsageError('The encoder must be mlp, convnet, resnet, or a model_fn for one plain output.')
    return graph.inputs, masking.input[0]


def _dynamics(
    latent: TensorSignature,
    action_shape: tuple[int, ...],
    value_shape: tuple[int, ...],
    dense: Callable[[Tensor], Tensor],
    numbers: Any,
) -> tuple[NetworkSignature, Any]:
    taken = {'latent': latent, 'action': TensorSignature(action_shape)}
    n_movers = 1 + max(2, *value_shape)  # One value may serve two players.
    events = {'reward': TensorSignature(value_shape), 'next_mover': TensorSignature((n_movers,))}
    labels = {'next_mover': TensorSignature(())}
    signature = NetworkSignature(taken, {'latent': latent, **events}, target=labels)
    inputs = make_inputs(taken)
    hidden = dense(join([inputs['latent'], inputs['action']]))
    activations = {'reward': numbers, 'next_mover': 'softmax'}
    heads, masks = make_output_heads(
        hidden, NetworkSignature(taken, events, target=labels), activations, True
    )
    changed = keras.layers.Add()([inputs['latent'], keras.layers.Dense(*latent.shape)(hidden)])
    head = signature.heads[signature.output_structure.paths.index('latent')]
    mask = mask_input(head)
    following = finish_head(_normalized(changed), mask, head, HeadActivation())
    return signature, keras.Model((inputs, {'latent': mask, **masks}), {'latent': following, **heads})


@configurable
def unrolled_loss(model: Any, batch: Batch, gradient_scale: float = 0.5) -> dict[str, Tensor]:
    """MuZero's `loss_fn`, for windows that have `unroll_extras`. It gives each loss for each window.

    The first observation's latent is taken through the window's actions. At every step it must predict the
    'value' and 'policy' targets, the 'reward' and the 'next_mover'. With 'consistency' it must also be near
    the latent of the real observation there.

    After a termination the state is absorbing: whatever the action, its value and reward are 0 and it has
    ended. Steps after a truncation add no loss.

    Args:
        model: A model with the entry points that `LatentModel` describes.
        batch: Windows of two or more steps, with `unroll_extras` as their extras.
        gradient_scale: The factor on the gradient that each step passes to the one before.
    """
    ops, extras, scale = keras.ops, batch.extras, check_range('gradient_scale', gradient_scale, high=1)
    is_extras = isinstance(extras, dict) and {'action', 'reward', 'next_mover'} <= extras.keys()
    if batch.valid is None or batch.valid.shape[1] < 2 or not is_extras:
        raise UsageError('It needs extras=unroll_extras, and transform=windows with a length of 2 or more.')
    represent, dynamics, predict = map(model.entry_point, ('representation', 'dynamics', 'prediction'))
    is_real, length = ops.cast(batch.valid, 'float32'), batch.valid.shape[1]
    is_padding = ops.equal(ops.max(extras['action'], -1), 0)  # Burn-in is not valid either, but has actions.
    ends = is_real * ops.cast(ops.equal(extras['next_mover'], NOBODY), 'float32')
    # After a termination, the zeros that pad a window are an absorbing state's targets.
    is_known = ops.where(is_padding, ops.max(ends, 1, keepdims=True), is_real)
    # There the actions are those of other windows, which were sampled at random.
    others = ops.stack([ops.roll(extras['action'][:, 0], step + 1, 0) for step in range(length)], 1)
    actions = ops.where(is_padding[..., None], others, extras['action'])

    latents, events = [represent(pytree.tree_map(lambda x: x[:, 0], batch.input))], []
    for step in range(length - 1):
        latent = scale * latents[-1] + (1 - scale) * ops.stop_gradient(latents[-1]) if step else latents[0]
        outputs = dynamics.logits({'latent': latent, 'action': actions[:, step]})
        latents.append(outputs['latent'])
        events.append(outputs)
    imagined = ops.stack(latents, 1)
    observed = represent(batch.input, training=False)[:, 1:]
    gaps = ops.square(imagined[:, 1:] - ops.stop_gradient(observed))

    happened = {name: extras[name][:, :-1] for name in ('reward', 'next_mover')}
    losses = dynamics.losses(happened, pytree.tree_map(lambda *each: ops.stack(each, 1), *events))
    masks = batch.mask | {'value': ops.where(is_padding[..., None], 1.0, batch.mask['value'])}
    losses |= predict.losses(batch.target, predict.logits(imagined, masks), masks)
    counted = {
        'value': is_known,
        'policy': is_real,
        'reward': is_known[:, :-1],
        'next_mover': is_known[:, :-1],
        'consistency': is_real[:, 1:],
    }
    losses['consistency'] = ops.mean(gaps, tuple(range(2, len(gaps.shape))))
    return {name: ops.mean(losses[name] * steps, 1) for name, steps in counted.items()}
