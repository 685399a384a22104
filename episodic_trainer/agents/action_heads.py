"""Which heads of a network choose actions, and in what space."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from episodic_trainer.agents import choices
from episodic_trainer.core import pytree
from episodic_trainer.core.errors import UsageError
from episodic_trainer.core.head_kinds import (
    ActionValueKind,
    BernoulliKind,
    CategoricalKind,
    HeadKind,
    NormalKind,
    ValueKind,
)
from episodic_trainer.core.interface import Interface
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.core.signatures import STATE, HeadSignature, NetworkSignature, TensorSignature
from episodic_trainer.envs.space_data import nested_space, space_from_data, space_to_data
from episodic_trainer.envs.spaces import leaf_spaces, space_tree
from episodic_trainer.support.imports import gym


class Part(NamedTuple):
    """One leaf of an action space, and the head that chooses in it.

    Attributes:
        kind: That of one step's output.
        n_steps: The length of the head's chunk; 0 if it has no axis of steps.
        chunk_kind: The kind that draws a whole chunk at once, for a head whose first axis is not the steps.
    """

    space: Any
    space_name: str
    head: str
    kind: HeadKind
    n_steps: int = 0
    chunk_kind: HeadKind | None = None

    def diverged(self, output: Any) -> UsageError:
        return choices.diverged(f"PolicyAgent cannot act on {output} from head '{self.head}'")


def acting_root(signature: NetworkSignature) -> str:
    """Returns 'policy', else 'qualities', else the only head. A nested action has its heads beneath that."""
    structure = signature.output_structure
    paths = [
        path
        for path, keys in zip(structure.paths, structure.keys, strict=True)
        if not (signature.is_recurrent and keys[0] == STATE)
    ]
    for root in ('policy', 'qualities'):
        if any(f'{path}/'.startswith(f'{root}/') for path in paths):
            return root
    if len(paths) != 1:
        raise UsageError(f'PolicyAgent cannot tell which of the heads {paths} to act on. Set its head=.')
    return paths[0]


def find_part(signature: NetworkSignature | None, path: str, space: Any) -> Part:
    """Returns how to act in an innermost space by the head at `path`, which must fit it."""
    name, needed = describe_space(space)
    if signature is None:
        return Part(space, name, path, NormalKind() if name == 'Box' else CategoricalKind())
    whole = choices.find_head(signature, path, 'PolicyAgent')
    head, n_steps, chunk_kind = one_step(signature, whole)
    kind = choices.guess_kind(head, needed if name == 'Box' else None)
    if name == 'MultiBinary' and head.output.shape == (*needed, 2):
        name, needed = 'MultiDiscrete', head.output.shape
    given = np.shape(kind.mode(np.ones(head.output.shape))) if name == 'Box' else head.output.shape
    if given != needed and (given, needed) != ((1,), ()):
        raise UsageError(
            f'To act in {space}, PolicyAgent needs a head that gives shape {needed}, but {head}, of '
            f'{type(kind).__name__}, gives {given}. Choose another with head=, or state its kind with '
            "kinds= in the network's signature."
        )
    return Part(space, name, path, kind, n_steps, chunk_kind)


def one_step(signature: NetworkSignature, head: HeadSignature) -> tuple[HeadSignature, int, HeadKind | None]:
    """Returns a head as it is for one step of its chunk, with a `Part`'s `n_steps` and `chunk_kind`."""
    if signature.horizons is None or head.path.partition('/')[0] != 'policy':
        return head, 0, None
    if not head.target.shape:
        raise UsageError(f'With horizons, {head} needs an axis of steps. Train it on target_chunk.')
    n_steps, target = head.target.shape[0], TensorSignature(head.target.shape[1:])
    n_extra = len(head.output.shape) - len(head.target.shape)  # As for a Gaussian's mean and deviation.
    if head.output.shape[0] != n_steps or (n_extra > 0 and head.output.shape[n_extra:] == head.target.shape):
        kind = choices.guess_kind(head, head.target.shape)
        return dataclasses.replace(head, output=target, target=target, kind=ValueKind()), n_steps, kind
    output = TensorSignature(head.output.shape[1:])
    return dataclasses.replace(head, output=output, target=target), n_steps, None


def describe_space(space: Any) -> tuple[str, tuple[int, ...]]:
    """Returns the name of an innermost action space, and the shape that a head must give to act in it."""
    spaces = gym.spaces
    if isinstance(space, spaces.Discrete):
        return 'Discrete', (int(space.n),)
    if isinstance(space, spaces.MultiDiscrete):
        return 'MultiDiscrete', (*space.shape, int(space.nvec.max()))
    if isinstance(space, spaces.MultiBinary):
        return 'MultiBinary', space.shape
    if isinstance(space, spaces.Box):
        return 'Box', space.shape
    raise UsageError(
        'PolicyAgent acts in Discrete, MultiDiscrete, MultiBinary and Box spaces, and in Dicts and Tuples of '
        f'them, but not in {space}. Wrap the environment to use one of those, or write an agent of your own.'
    )


def choice_space(sizes: Any, start: Any = 0) -> Any:
    """Returns the space of one choice, or of an array of them."""
    if not np.ndim(sizes):
        return gym.spaces.Discrete(int(sizes), start=int(np.ravel(start)[0]))
    return gym.spaces.MultiDiscrete(sizes, start=np.broadcast_to(start, np.shape(sizes)).astype(int))


def implied_space(head: HeadSignature) -> Any:
    """Returns the space that one step of a head stands for, where nothing else is known."""
    kind, shape = head.kind, head.output.shape
    if isinstance(kind, ActionValueKind):
        if not kind.is_ordered:
            return choice_space(kind.sizes, kind.low)
        low, high = (np.broadcast_to(each, shape[:-1]).astype(np.float32) for each in (kind.low, kind.high))
        return gym.spaces.Box(low, high)
    is_choice = isinstance(kind, CategoricalKind) or head.mask_mode == 'legal' or head.path == 'qualities'
    if shape and is_choice:
        return choice_space(np.full(shape[:-1], shape[-1]))
    if isinstance(kind, BernoulliKind):
        return gym.spaces.MultiBinary(shape)
    mode = choices.guess_kind(head, head.target.shape).mode(np.ones(shape))
    return gym.spaces.Box(-np.inf, np.inf, np.shape(mode))


def action_space_of(signature: NetworkSignature, root: str) -> Any:
    """Returns the space that a signature states, or else that which the heads at `root` imply."""
    if signature.interface and signature.interface.actions:
        return space_from_data(signature.interface.actions)
    heads: PyTree = signature.output_structure.unflatten(signature.heads)
    is_nested = isinstance(heads, dict) and root in heads
    heads = heads[root] if is_nested else choices.find_head(signature, root, 'The policy')
    return nested_space(pytree.tree_map(lambda head: implied_space(one_step(signature, head)[0]), heads))


def with_action_space(signature: NetworkSignature, space: Any) -> NetworkSignature:
    """Returns a signature that states `space`, in those parts in which its heads can act."""
    interface = signature.interface or Interface()
    try:
        root = acting_root(signature)
        known = action_space_of(signature, root)
    except UsageError:
        return signature
    stated = leaf_spaces(space, root)

    def best(path: str, leaf: Any) -> Any:
        given = stated.get(path)
        is_choice = isinstance(leaf, gym.spaces.Discrete | gym.spaces.MultiDiscrete)
        if interface.actions and is_choice and isinstance(given, gym.spaces.Box):
            return leaf  # Files state a Box for classes, too.
        try:
            return find_part(signature, path, given).space
        except UsageError:
            return leaf

    leaves = [best(*pair) for pair in leaf_spaces(known, root).items()]
    merged = nested_space(pytree.Structure(space_tree(known)).unflatten(leaves))
    return signature.with_interface(actions=space_to_data(merged))
