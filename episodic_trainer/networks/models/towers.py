"""A model whose heads do not all share their layers."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from episodic_trainer.config.registry import configurable
from episodic_trainer.core.errors import UsageError
from episodic_trainer.core.signatures import NetworkSignature
from episodic_trainer.networks.heads.output_heads import make_inputs, mask_input
from episodic_trainer.networks.lazy_keras import keras, own_layers
from episodic_trainer.networks.models.graph import Graph, build_graph


@configurable
def towers(
    signature: NetworkSignature, model_fns: Mapping[str | tuple[str, ...], Callable[[NetworkSignature], Any]]
) -> Any:
    """Returns a model of independent towers, each for some of the heads, as for an actor and its critic.

    Args:
        signature: The network's signature. Its output must be a dict.
        model_fns: For each key of that dict, or tuple of keys, the `model_fn` that builds those heads.
    """
    groups = {(keys,) if isinstance(keys, str) else tuple(keys): each for keys, each in model_fns.items()}
    named = [key for keys in groups for key in keys]
    if not isinstance(signature.output, dict) or sorted(named) != sorted(signature.output):
        raise UsageError(
            f'towers needs each key of the output once in model_fns, which has {named}, but the heads are '
            f'{list(signature.output_structure.paths)}.'
        )
    inputs = signature.input_structure.flatten(make_inputs(signature.input))
    masks = {head.path: mask_input(head) for head in signature.heads}
    heads = {}
    for keys, model_fn in groups.items():
        part = _with_heads(signature, keys)
        tower, paths = build_graph(model_fn, part), part.output_structure.paths
        logits = tower.logits_of([*inputs, *map(masks.get, paths)])
        for path, activation, each in zip(paths, tower.activations, logits, strict=True):
            heads[path] = own_layers.Activate(activation)(each)
    return Graph(keras.Model([*inputs, *masks.values()], [*map(heads.get, masks)]))


def _with_heads(signature: NetworkSignature, keys: Sequence[str]) -> NetworkSignature:
    trees = signature.output, signature.mask_mode, signature.target, signature.kinds
    output, mask_mode, target, kinds = ({key: tree[key] for key in keys} for tree in trees)
    return NetworkSignature(signature.input, output, mask_mode, target, kinds)
