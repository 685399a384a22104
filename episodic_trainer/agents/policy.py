"""Acting on the network's word alone."""

import math
from collections.abc import Generator, Sequence
from typing import Any, NamedTuple

import numpy as np

from episodic_trainer.agents import choices
from episodic_trainer.config.registry import configurable
from episodic_trainer.core import pytree
from episodic_trainer.core.errors import UsageError, check_range
from episodic_trainer.core.head_kinds import (
    BernoulliKind,
    CategoricalKind,
    HeadKind,
    NormalKind,
    sample_index,
)
from episodic_trainer.core.players import PLAYER_REWARDS
from episodic_trainer.core.protocols import Decision, Request, Situation
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.core.signatures import NOISE, STATE, NetworkSignature
from episodic_trainer.support.imports import gym


class _Setup(NamedTuple):
    """What holds for a whole episode: the action space, and the head that chooses in it."""

    space: Any
    space_name: str
    head: str
    kind: HeadKind
    recurrent: bool = False
    takes_noise: bool = False

    def diverged(self, output: Any) -> UsageError:
        return choices.diverged(f"PolicyAgent cannot act on {output} from head '{self.head}'")


@configurable
class PolicyAgent:
    """Acts on one head of the network, without search.

    | Action space     | Head                  | Action                                                   |
    |------------------|-----------------------|----------------------------------------------------------|
    | `Discrete(A)`    | `[A]`                 | Sampled from p^(1/T); for action values, softmax(q/T)    |
    | `MultiDiscrete`  | `[*shape, most]`      | The same for each element                                |
    | `MultiBinary`    | `[*shape]`            | The same, from each element's probability of 1           |
    |                  | `[*shape, 2]`         | As for `MultiDiscrete`                                   |
    | `Box`            | Of any kind           | The kind's `sample`, or at T = 0 its `mode`, clipped     |

    A `Gaussian` head gives N(mean, (T · deviation)²), and a head that takes noise gets N(0, T²).

    It records 'value' and 'qualities' if there are such heads, and for a recurrent network the 'state'
    that it held before the step. With `Discrete` actions it also records 'legal_actions', and as
    'action_histogram' the probabilities that the action was sampled with.

    Args:
        head: The head's path. By default 'policy', else 'qualities', else the only head.
        temperature: T above. At 0 the best action is taken, and ties are broken at random.
        epsilon: The chance of a uniformly random legal action instead.
    """

    def __init__(self, *, head: str | None = None, temperature: float = 0.0, epsilon: float = 0.0) -> None:
        self._head = head
        self._temperature = check_range('temperature', temperature)
        self._epsilon = check_range('epsilon', epsilon, high=1)

    def act(self, situation: Situation) -> Generator[Request, PyTree, Decision]:
        signature, memory = situation.signature, situation.memory
        if 'policy_setup' not in memory:
            memory['policy_setup'] = self._set_up(situation.env.action_space, signature)
        setup: _Setup = memory['policy_setup']
        discrete = setup.space_name == 'Discrete'
        moves = choices.legal_moves(situation)
        legal = moves.present(situation.observation, situation.info)

        agent_info: dict[str, PyTree] = {}
        if signature is None:
            heads = _untrained_heads(setup, situation.info)
        else:
            carried = {}
            if setup.recurrent:
                if STATE not in memory:
                    zeros = pytree.tree_map(lambda x: np.zeros(x.shape, x.dtype), signature.input[STATE])
                    memory[STATE] = zeros
                carried[STATE] = agent_info[STATE] = memory[STATE]
            if setup.takes_noise:
                noise = situation.rng.standard_normal(signature.input[NOISE].shape, np.float32)
                carried[NOISE] = self._temperature * noise
            input = {'observation': situation.observation, **carried} if carried else situation.observation
            outputs = yield Request(input, choices.head_masks(signature, legal))
            if setup.recurrent:
                memory[STATE] = pytree.tree_map(np.array, outputs[STATE])
            structure = signature.output_structure
            heads = dict(zip(structure.paths, structure.flatten(outputs), strict=True))
        if 'value' in heads:
            value = heads['value']
            is_number = value.shape == (1,) and PLAYER_REWARDS not in situation.info
            agent_info['value'] = value[0] if is_number else value
        if 'qualities' in heads:
            agent_info['qualities'] = heads['qualities']

        output, rng = heads[setup.head], situation.rng
        if discrete:
            n_actions = len(output)
            allowed, scores = choices.allowed_actions(legal, n_actions), output.tolist()
            chances = self._chances([scores[action] for action in allowed], setup)
            if self._epsilon:
                chances = [(1 - self._epsilon) * p + self._epsilon / len(allowed) for p in chances]
            agent_info['action_histogram'] = choices.per_action(chances, allowed, n_actions)
            agent_info['legal_actions'] = np.ones(n_actions, bool) if legal is None else legal
            return moves.start + allowed[sample_index(chances, rng)], agent_info
        if self._epsilon and rng.random() < self._epsilon:
            return choices.random_action(situation, legal), agent_info
        if setup.space_name == 'MultiDiscrete':
            options = [*map(range, moves.sizes)] if legal is None else choices.allowed_parts(legal)
            return self._factored_action(output, options, setup, rng), agent_info
        if setup.space_name == 'Box':
            return self._continuous_action(output, setup, rng), agent_info
        return self._binary_action(output, legal, setup, rng), agent_info

    def _set_up(self, space: Any, signature: NetworkSignature | None) -> _Setup:
        name, needed = _describe_space(space)
        if signature is None:
            return _Setup(space, name, 'policy', NormalKind() if name == 'Box' else CategoricalKind())
        head = choices.find_head(signature, self._head_path(signature), 'PolicyAgent')
        kind = choices.guess_kind(head, needed if name == 'Box' else None)
        if name == 'MultiBinary' and head.output.shape == (*needed, 2):
            name, needed = 'MultiDiscrete', head.output.shape
        given = np.shape(kind.mode(np.ones(head.output.shape))) if name == 'Box' else head.output.shape
        if given != needed:
            raise UsageError(
                f'To act in {space}, PolicyAgent needs a head that gives shape {needed}, but {head}, of '
                f'{type(kind).__name__}, gives {given}. Choose another with head=, or state its kind with '
                "kinds= in the network's signature."
            )
        return _Setup(space, name, head.path, kind, signature.is_recurrent, signature.takes_noise)

    def _head_path(self, signature: NetworkSignature) -> str:
        if self._head is not None:
            return str(self._head)
        structure = signature.output_structure
        paths = [
            path
            for path, keys in zip(structure.paths, structure.keys, strict=True)
            if not (signature.is_recurrent and keys[0] == STATE)
        ]
        for path in ('policy', 'qualities'):
            if path in paths:
                return path
        if len(paths) != 1:
            raise UsageError(f'PolicyAgent cannot tell which of the heads {paths} to act on. Set its head=.')
        return paths[0]

    def _chances(self, scores: Sequence[float], setup: _Setup) -> list[float]:
        """Turns one choice's outputs into the probabilities to sample it with."""
        if not math.isfinite(sum(scores)):
            raise setup.diverged(scores)
        return setup.kind.probabilities(scores, self._temperature)

    def _binary_action(
        self, output: np.ndarray, legal: np.ndarray | None, setup: _Setup, rng: np.random.Generator
    ) -> np.ndarray:
        if np.isnan(output).any():
            raise setup.diverged(output.tolist())
        action = BernoulliKind().sample(output, rng, self._temperature).astype(setup.space.dtype)
        if legal is None:
            return action
        pairs = zip(action.ravel().tolist(), choices.allowed_parts(legal), strict=True)
        return choices.from_indices([bit if bit in each else each[0] for bit, each in pairs], setup.space)

    def _factored_action(
        self, output: np.ndarray, options: Sequence[Sequence[int]], setup: _Setup, rng: np.random.Generator
    ) -> np.ndarray:
        rows, indices = output.reshape(-1, output.shape[-1]).tolist(), []
        for row, allowed in zip(rows, options, strict=True):
            chances = self._chances([row[index] for index in allowed], setup)
            indices.append(allowed[sample_index(chances, rng)])
        return choices.from_indices(indices, setup.space)

    def _continuous_action(self, output: np.ndarray, setup: _Setup, rng: np.random.Generator) -> np.ndarray:
        space, kind = setup.space, setup.kind
        if not np.isfinite(output).all():
            raise setup.diverged(output.tolist())
        action = kind.sample(output, rng, self._temperature) if self._temperature else kind.mode(output)
        if space.dtype.kind != 'f':
            action = np.rint(action)
        return np.asarray(np.minimum(np.maximum(action, space.low), space.high), space.dtype)


def _describe_space(space: Any) -> tuple[str, tuple[int, ...]]:
    """Returns the name of an action space, and the shape that a head must give to act in it."""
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
        f'PolicyAgent acts in Discrete, MultiDiscrete, MultiBinary and Box spaces, but not in {space}. '
        'Wrap the environment to use one of those, or write an agent of your own.'
    )


def _untrained_heads(setup: _Setup, info: dict[str, Any]) -> dict[str, np.ndarray]:
    """Returns what a zero-initialised network would: no value, and no preference among actions."""
    shape = _describe_space(setup.space)[1]
    n_values = len(info[PLAYER_REWARDS]) if PLAYER_REWARDS in info else 1
    heads = {'value': np.zeros(n_values, np.float32), 'policy': np.full(shape, 0.5, np.float32)}
    if setup.space_name == 'Discrete':
        heads['qualities'] = np.zeros(shape, np.float32)
    elif setup.space_name == 'Box':
        heads['policy'] = np.stack([np.zeros(shape, np.float32), np.ones(shape, np.float32)])
    return heads
