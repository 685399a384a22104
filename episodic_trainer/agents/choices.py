"""What the agents share: legal moves, reading heads, and exploring."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from episodic_trainer.core.errors import DivergenceError, UsageError, suggestion
from episodic_trainer.core.head_kinds import (
    ActionValueKind,
    BernoulliKind,
    CategoricalKind,
    HeadKind,
    LinearKind,
    NormalKind,
    ValueKind,
)
from episodic_trainer.core.protocols import Situation
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.core.signatures import HeadSignature, NetworkSignature
from episodic_trainer.envs.legal_moves import LegalMoves
from episodic_trainer.support.imports import gym


def legal_moves(situation: Situation) -> LegalMoves:
    """Returns the episode's reader of legal moves."""
    moves = situation.memory.get('legal_moves')
    if moves is None:
        moves = situation.memory['legal_moves'] = LegalMoves(situation.env.action_space, situation.env)
    return moves


def legal_actions(situation: Situation) -> np.ndarray | None:
    """Returns the legal moves in a situation as booleans, or `None` if the environment does not give them.

    They are shaped like a policy head: `[A]` for `Discrete(A)` actions, and `[*shape, largest size]` for
    `MultiDiscrete` ones. For `MultiBinary` they are `[*shape, 2]`. Element i stands for the action
    `action_space.start + i`.
    """
    return legal_moves(situation).present(situation.observation, situation.info)


def allowed_actions(legal: np.ndarray | None, n_actions: int) -> Sequence[int]:
    """Returns the indices of the legal moves, of which there must be at least one."""
    if legal is None:
        return range(n_actions)
    allowed = legal.nonzero()[0].tolist()
    if not allowed:
        raise no_action()
    return allowed


def no_action() -> UsageError:
    """Returns the refusal of a state that has no move."""
    return UsageError(
        'The environment allows no action, but the episode has not terminated. '
        'Terminate it there, or allow a move that passes.'
    )


def allowed_parts(legal: np.ndarray) -> list[Sequence[int]]:
    """Returns the `allowed_actions` of each element of a `MultiDiscrete` action."""
    return [allowed_actions(row, len(row)) for row in legal.reshape(-1, legal.shape[-1])]


def from_indices(indices: list[int], space: Any) -> np.ndarray:
    """Returns the `MultiDiscrete` or `MultiBinary` action that has these indices for its elements."""
    return np.array(indices, space.dtype).reshape(space.shape) + getattr(space, 'start', 0)


def find_head(signature: NetworkSignature, path: str, agent: str) -> HeadSignature:
    """Returns the head at `path`, which must be there."""
    paths = signature.output_structure.paths
    if path not in paths:
        actual = 'one unnamed head' if paths == [''] else f'the heads {paths}'
        raise UsageError(
            f"{agent} needs a head named '{path}', but the network has {actual}.{suggestion(path, paths)}"
        )
    return signature.heads[paths.index(path)]


def check_head(
    signature: NetworkSignature, path: str, agent: str, *shapes: tuple[int, ...], carries_state: bool = False
) -> HeadSignature:
    """Returns a head to plan by, which must have one of the `shapes`."""
    if signature.is_recurrent and not carries_state:
        raise UsageError(f'{agent} cannot plan with a recurrent network. Use GumbelAgent or PUCTAgent.')
    head = find_head(signature, path, agent)
    if head.output.shape not in shapes:
        raise UsageError(f'{agent} needs {head} to have shape {shapes[0]}, not {head.output.shape}.')
    return head


def count_actions(space: Any, agent: str) -> int:
    """Returns the size of an action space, which must be `Discrete`."""
    if not isinstance(space, gym.spaces.Discrete):
        raise UsageError(f'{agent} needs Discrete actions, but they are {space}. Use ShootingAgent.')
    return int(space.n)


def diverged(symptom: str) -> DivergenceError:
    """Returns the refusal of NaN or infinity from a network."""
    return DivergenceError(
        f'{symptom}. Check the observations and rewards for NaN and infinity, or train with a lower learning '
        'rate.'
    )


def guess_kind(head: HeadSignature, action_shape: tuple[int, ...] | None) -> HeadKind:
    """Returns the kind by which to act on a head: its own, and a guess only where that leaves it open.

    No other code reads a kind from a name or a shape. When sampling, the guessed kinds refuse a negative
    probability or standard deviation.

    Args:
        head: One of a network's heads.
        action_shape: That of a continuous action, or `None` for a choice among discrete ones.
    """
    kind = head.kind
    if action_shape is None:
        # A linear policy may be fitted probabilities, and sigmoids may be a policy or chances of winning.
        is_open = isinstance(kind, BernoulliKind) or (isinstance(kind, LinearKind) and head.path == 'policy')
        if kind is not None and not is_open:
            return kind
        return ValueKind() if head.path == 'qualities' else CategoricalKind()
    if isinstance(kind, ActionValueKind):
        return kind
    if kind is not None and not isinstance(kind, ValueKind | CategoricalKind | BernoulliKind):
        return kind
    # Plain numbers that are trained on one action, but hold two, get their meaning from the user's loss.
    is_open = kind is None or head.target.shape == action_shape
    return NormalKind() if is_open and head.output.shape == (2, *action_shape) else ValueKind()


def priors(kind: HeadKind, output: np.ndarray, legal: np.ndarray | None) -> list[float]:
    """Returns the `[A]` probabilities that a policy head's output stands for."""
    if type(kind) is CategoricalKind:
        return output.tolist()
    allowed = allowed_actions(legal, len(output))
    return per_action(kind.probabilities(output[allowed].tolist(), 1.0), allowed, len(output)).tolist()


def head_masks(signature: NetworkSignature, legal: np.ndarray | None) -> PyTree:
    """Returns a request's masks: `legal` for each 'legal' head that has an element per action."""
    if legal is None:
        return None
    masks = [
        legal if head.mask_mode == 'legal' and head.output.shape == legal.shape else None
        for head in signature.heads
    ]
    return signature.output_structure.unflatten(masks) if any(m is not None for m in masks) else None


def per_action(values: Sequence[float], allowed: Sequence[int], n_actions: int) -> np.ndarray:
    """Returns `[A]` float32 with `values` at the `allowed` actions and 0 elsewhere."""
    if len(allowed) == n_actions:
        return np.array(values, np.float32)
    spread = np.zeros(n_actions, np.float32)
    spread[list(allowed)] = values
    return spread


def random_action(situation: Situation, legal: np.ndarray | None) -> PyTree:
    """Samples the action space with the episode's own randomness, leaving the environment's alone.

    `legal` holds the legal moves of a `MultiDiscrete` or `MultiBinary` space, if there are any.
    """
    if legal is not None:
        options = allowed_parts(legal)
        return from_indices(
            [each[int(situation.rng.random() * len(each))] for each in options], situation.env.action_space
        )
    if 'sampled_space' not in situation.memory:
        space = situation.memory['sampled_space'] = copy.deepcopy(situation.env.action_space)
        space.seed(int(situation.rng.integers(2**31)))
    return situation.memory['sampled_space'].sample()


def explore(action: PyTree, allowed: Sequence[PyTree], epsilon: float, rng: np.random.Generator) -> PyTree:
    """Returns `action`, or with probability `epsilon` any of those `allowed`."""
    return allowed[int(rng.random() * len(allowed))] if epsilon and rng.random() < epsilon else action


def search_info(
    value: float, qualities: list[float], histogram: list[float], allowed: Sequence[int], n_actions: int
) -> dict[str, PyTree]:
    """Returns a planner's `agent_info`, from lists that follow the `allowed` actions."""
    return {
        'value': np.float32(value),
        'qualities': per_action(qualities, allowed, n_actions),
        'action_histogram': per_action(histogram, allowed, n_actions),
        'legal_actions': per_action([1] * len(allowed), allowed, n_actions) > 0,
    }
