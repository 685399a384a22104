"""Fake episodes and batches, for testing functions, models and learners without playing."""

import contextlib
from typing import Any

import numpy as np

from episodic_trainer.agents.choices import guess_kind
from episodic_trainer.config.registry import configurable
from episodic_trainer.core import pytree
from episodic_trainer.core.batches import Batch
from episodic_trainer.core.episodes import Episode
from episodic_trainer.core.errors import UsageError, check_count
from episodic_trainer.core.head_kinds import CategoricalKind, ValueKind
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.core.signatures import NOISE, STATE, HeadSignature, NetworkSignature, TensorSignature
from episodic_trainer.envs.make import make_env
from episodic_trainer.envs.spaces import action_facts, map_space, space_signature
from episodic_trainer.support.imports import gym


@configurable
def fake_episode(
    source: Any, *, length: int = 10, seed: int = 0, terminated: bool = True, solved: bool | None = None
) -> Episode:
    """Returns an episode of random steps.

    Its `agent_info` has 'value'. With discrete actions it also has 'qualities', 'action_histogram' and
    'legal_actions', and the actions and the histogram keep to the legal moves.

    Args:
        source: A Gymnasium environment or its id, of which only the spaces are read. Or a
            `NetworkSignature`, whose input gives the observations (and 'state', if it is recurrent). Its
            'policy', 'qualities' or only head gives the actions: continuous for a distribution over them,
            such as a Gaussian, and otherwise one per element; with no such head there are two.
        length: The number of steps.
        seed: The same seed gives the same episode.
        terminated: If false, the episode is truncated and has a `final_agent_info`.
        solved: By default, a coin toss.
    """
    length = check_count('length', length)
    rng = np.random.default_rng(check_count('seed', seed, minimum=0))
    count = length + 1  # The last row is about the final observation.
    agent_info: dict[str, PyTree] = {'value': rng.random(count, np.float32)}
    if isinstance(source, NetworkSignature):
        observations = pytree.tree_map(lambda leaf: _values(leaf, count, rng), source.input)
        if source.is_recurrent:
            agent_info[STATE] = observations.pop(STATE)
        if source.takes_noise:
            del observations[NOISE]
        if source.is_recurrent or source.takes_noise:
            observations = observations.get('observation', observations)
        action_signature = _action_signature(source)
        actions = _values(action_signature, count, rng)
        facts: dict[str, Any] = {'action_space_size': action_signature.n_values}
    else:
        observation_space, action_space = _spaces(source)
        observations, actions = _sample(observation_space, count, rng), _sample(action_space, count, rng)
        facts = action_facts(action_space)
    if n_actions := facts['action_space_size']:
        legal = _legal((count, n_actions), rng)
        legal[np.arange(count), actions - (facts.get('action_start') or 0)] = True
        agent_info['legal_actions'] = legal
        agent_info['action_histogram'] = _distribution(legal, rng)
        agent_info['qualities'] = rng.random(legal.shape, np.float32) * legal
    return Episode.from_arrays(
        observations,
        pytree.take(actions, slice(length)),
        rng.random(length),
        terminated=terminated,
        agent_info=pytree.take(agent_info, slice(length)),
        solved=bool(rng.integers(2)) if solved is None else solved,
        final_agent_info=None if terminated else pytree.take(agent_info, length),
        **facts,
    )


@configurable
def fake_batch(source: Any, batch_size: int, *, seed: int = 0) -> Batch:
    """Returns a batch of random rows that any of the built-in losses accepts.

    A 'loss' mask keeps or drops whole rows, and keeps the first. A 'legal' mask allows at least one
    element of each row, and the target keeps to those. Float targets lie in [0, 1], and sum to 1 along
    a last axis longer than 1.

    Args:
        source: A `NetworkSignature`. Or a Gymnasium environment or its id, which stands for a network
            from its observations to a 'value' `[1]` and a 'policy': `[A]` and 'legal' for `Discrete`
            actions, and otherwise like the action.
        batch_size: The number of rows.
        seed: The same seed gives the same batch.
    """
    size = check_count('batch_size', batch_size)
    rng = np.random.default_rng(check_count('seed', seed, minimum=0))
    if isinstance(source, NetworkSignature):
        signature = source
        inputs = pytree.tree_map(lambda leaf: _values(leaf, size, rng), signature.input)
    else:
        observation_space, action_space = _spaces(source)
        signature = _actor_critic(observation_space, action_space)
        leaves = signature.flatten_inputs(_sample(observation_space, size, rng))
        inputs = signature.input_structure.unflatten(leaves)
    targets, masks = zip(*(_target_and_mask(head, size, rng) for head in signature.heads), strict=True)
    heads = signature.output_structure
    return Batch(inputs, heads.unflatten(targets), heads.unflatten(masks)).for_signature(signature)


def _spaces(source: Any) -> tuple[Any, Any]:
    if isinstance(source, str):
        with contextlib.closing(make_env(source)) as env:
            return _spaces(env)
    if not hasattr(source, 'observation_space') or not hasattr(source, 'action_space'):
        raise UsageError(
            f'source must be a NetworkSignature, a Gymnasium environment or its id, but it is {source!r:.80}.'
        )
    return source.observation_space, source.action_space


def _actor_critic(observation_space: Any, action_space: Any) -> NetworkSignature:
    policy, mask_mode = space_signature(action_space), 'loss'
    if isinstance(action_space, gym.spaces.Discrete):
        policy, mask_mode = TensorSignature((policy.n_values,)), 'legal'
    output = {'value': TensorSignature((1,)), 'policy': policy}
    return NetworkSignature(space_signature(observation_space), output, {'policy': mask_mode})


def _action_signature(signature: NetworkSignature) -> TensorSignature:
    heads = {head.path: head for head in signature.heads}
    only = signature.heads[0] if len(heads) == 1 and 'value' not in heads else None
    head = heads.get('policy') or heads.get('qualities') or only
    if head is not None and head.target.dtype.kind == 'f' and not isinstance(head.kind, CategoricalKind):
        kind = guess_kind(head, head.target.shape)
        if not isinstance(kind, ValueKind):
            return head.target
    return TensorSignature((), np.int64, head.output.shape[-1] if head and head.output.shape else 2)


def _sample(space: Any, count: int, rng: np.random.Generator) -> PyTree:
    """Returns `count` stacked elements of a space, leaving its own generator alone."""

    def sample_leaf(leaf: Any) -> np.ndarray:
        batched = gym.vector.utils.batch_space(leaf, count)
        batched.seed(int(rng.integers(2**31)))
        return batched.sample().astype(leaf.dtype, copy=False)

    return map_space(sample_leaf, space)


def _values(leaf: TensorSignature, count: int, rng: np.random.Generator) -> np.ndarray:
    shape = (count, *leaf.shape)
    if leaf.dtype.kind == 'f':
        return rng.standard_normal(shape).astype(leaf.dtype)
    limit = leaf.n_values or (2 if leaf.dtype.kind == 'b' else min(256, np.iinfo(leaf.dtype).max + 1))
    return (leaf.start + rng.integers(limit, size=shape)).astype(leaf.dtype)


def _legal(shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """Returns booleans of which at least one is true along the last axis."""
    scores = rng.random(shape)
    return (scores > 0.3) | (scores == scores.max(axis=-1, keepdims=True))


def _distribution(legal: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    weights = rng.uniform(0.1, 1.0, legal.shape) * legal
    return (weights / weights.sum(axis=-1, keepdims=True)).astype(np.float32)


def _target_and_mask(
    head: HeadSignature, size: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    output, target = head.output.shape, head.target
    legal = _legal((size, *output), rng) if head.mask_mode == 'legal' else np.ones((size, *output), bool)
    if target.dtype.kind in 'iu' and output and head.has_labels:
        legal[..., 0] |= ~legal[..., : target.n_values].any(axis=-1)
        values = _distribution(legal, rng)[..., : target.n_values].argmax(axis=-1)
    elif target.shape != output:
        values = rng.random((size, *target.shape))
    elif output and output[-1] > 1:
        values = _distribution(legal, rng)
    else:
        values = rng.random(legal.shape) * legal
    if target.dtype.kind != 'f' and values.dtype.kind == 'f':  # One-hot rows, or flags.
        one_hot = target.shape == output and output and output[-1] > 1
        values = (values == values.max(axis=-1, keepdims=True)) if one_hot else values > 0.5
        values = values * (target.n_values != 1)
    if head.mask_mode == 'loss':
        kept = (rng.random(size) > 0.25) | (np.arange(size) == 0)
        mask = head.conform_mask(kept, 'mask', (size,)).copy()
    else:
        mask = legal if head.mask_mode == 'legal' else rng.standard_normal(legal.shape, np.float32)
    return values.reshape(size, *target.shape).astype(target.dtype), mask
