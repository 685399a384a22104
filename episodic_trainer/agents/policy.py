"""Acting on the network's word alone."""

import dataclasses
import math
from collections.abc import Callable, Generator, Sequence
from typing import Any

import numpy as np

from episodic_trainer.agents import choices
from episodic_trainer.agents.action_heads import Part, acting_root, describe_space, find_part
from episodic_trainer.agents.observing import Observer, is_wrapped
from episodic_trainer.config.registry import configurable
from episodic_trainer.core import pytree
from episodic_trainer.core.errors import check_range
from episodic_trainer.core.head_kinds import BernoulliKind, HeadKind, sample_index
from episodic_trainer.core.players import PLAYER_REWARDS
from episodic_trainer.core.protocols import Decision, Request, Situation
from episodic_trainer.core.pytree import PyTree, Structure
from episodic_trainer.core.signatures import NOISE, STATE, TensorSignature
from episodic_trainer.envs.spaces import leaf_spaces, space_tree, subspaces


@dataclasses.dataclass(slots=True)
class Playing:
    """What a `PolicyAgent` keeps through one episode.

    Attributes:
        parts: One for each leaf of the action.
        nesting: That of the action, if it has any.
        observer: Makes the input, unless that is the observation as it comes.
        convert: Is applied to each observation first.
        n_played: How many steps one answer of the network serves for.
        heads: Its latest outputs by path; for the heads that give chunks, those of the chunk being played.
        n_planned: How many steps of that chunk are left.
    """

    parts: list[Part]
    nesting: Structure | None
    observer: Observer | None = None
    convert: Callable[[Any], PyTree] | None = None
    is_wrapped: bool = False
    is_recurrent: bool = False
    takes_noise: bool = False
    n_played: int = 1
    heads: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    n_planned: int = 0


@configurable
class PolicyAgent:
    """Acts on one head of the network, without search.

    At a temperature T above 0, it samples its action as follows.

    | Action space    | Head                     | Action                                                    |
    |-----------------|--------------------------|-----------------------------------------------------------|
    | `Discrete(A)`   | `[A]`                    | By `p ** (1 / T)`; for action values, by `softmax(q / T)` |
    | `MultiDiscrete` | `[*shape, largest size]` | The same for each element                                 |
    | `MultiBinary`   | `[*shape]`               | The same, from each element's probability of 1            |
    | `MultiBinary`   | `[*shape, 2]`            | As for `MultiDiscrete`                                    |
    | `Box`           | Of any kind              | The kind's `sample`, or at T = 0 its `mode`, clipped      |
    | `Dict`, `Tuple` | One for each leaf        | Each as above, from heads such as 'policy/arm'            |

    A `Gaussian` head gives N(mean, (T · deviation)²), and a head that takes noise gets N(0, T²). A network
    with `Horizons` is shown its history, and its action chunks are played out. Keys of the observation that
    the network does not take are ignored.

    It records 'value' and 'qualities' if there are such heads, and for a recurrent network the 'state' that
    it held before the step. With `Discrete` actions it also records 'legal_actions', and as
    'action_histogram' the probabilities that the action was sampled with.

    Args:
        head: The path of the head to act on. By default 'policy', else 'qualities', else the only head.
        temperature: T, at least 0. At 0 the best action is taken, and ties are broken at random. With `None`,
            a head that takes noise gets it at 1, and any other head gives its best action.
        epsilon: The chance of taking a uniformly random legal action instead.
    """

    def __init__(
        self, *, head: str | None = None, temperature: float | None = 0.0, epsilon: float = 0.0
    ) -> None:
        self._head = head
        self._temperature = 0.0 if temperature is None else check_range('temperature', temperature)
        self._noise = 1.0 if temperature is None else self._temperature
        self._epsilon = check_range('epsilon', epsilon, high=1)

    def begin(
        self, situation: Situation, convert: Callable[[Any], PyTree] | None = None, is_checked: bool = False
    ) -> Playing:
        """Sets up an episode, and returns what the agent keeps through it.

        The first `act` of an episode does this by itself. `Policy` calls it to give the options.

        Args:
            situation: The episode's situation, in whose `memory` the result is stored.
            convert: A function to apply to each observation before the network sees it.
            is_checked: Whether to check each observation against the network's signature.
        """
        signature, space = situation.signature, situation.env.action_space
        root = 'policy' if signature is None else acting_root(signature) if self._head is None else self._head
        nesting = None if subspaces(space) is None else Structure(space_tree(space))
        leaves = {str(root): space} if nesting is None else leaf_spaces(space, root)
        playing = Playing([find_part(signature, *pair) for pair in leaves.items()], nesting, convert=convert)
        if signature is not None:
            is_bare = type(signature.input) is TensorSignature and not isinstance(situation.observation, dict)
            has_scale = signature.interface and signature.interface.unit_pictures
            if is_checked or signature.horizons or has_scale or not is_bare:
                playing.observer, playing.is_wrapped = Observer(signature, is_checked), is_wrapped(signature)
                playing.is_recurrent, playing.takes_noise = signature.is_recurrent, signature.takes_noise
            if signature.horizons:
                lengths = [part.n_steps or 1 for part in playing.parts]
                playing.n_played = min(signature.horizons.n_played, *lengths)
        situation.memory['playing'] = playing
        return playing

    def act(self, situation: Situation) -> Generator[Request, PyTree, Decision]:
        signature, memory, rng = situation.signature, situation.memory, situation.rng
        playing: Playing = memory.get('playing') or self.begin(situation)
        input, observer, part = situation.observation, playing.observer, playing.parts[0]
        moves = choices.legal_moves(situation)
        legal = moves.present(input, situation.info)
        if observer:
            observer.see(playing.convert(input) if playing.convert else input)

        agent_info: dict[str, PyTree] = {}
        if signature is None:
            heads = _untrained_heads(playing.parts, situation.info)
        elif playing.n_planned and not playing.is_recurrent:
            heads = playing.heads
        else:
            if observer:
                input = {'observation': observer.input()} if playing.is_wrapped else observer.input()
            if playing.is_recurrent:
                if STATE not in memory:
                    zeros = pytree.tree_map(lambda x: np.zeros(x.shape, x.dtype), signature.input[STATE])
                    memory[STATE] = zeros
                input[STATE] = agent_info[STATE] = memory[STATE]
            if playing.takes_noise:
                input[NOISE] = self._noise * rng.standard_normal(signature.input[NOISE].shape, np.float32)
            outputs = yield Request(input, choices.head_masks(signature, legal))
            if playing.is_recurrent:
                memory[STATE] = pytree.tree_map(np.array, outputs[STATE])
            structure = signature.output_structure
            heads = dict(zip(structure.paths, structure.flatten(outputs), strict=True))
        if part.n_steps:
            heads = self._next_step(playing, heads, rng)
        if 'value' in heads:
            value = heads['value']
            is_number = value.shape == (1,) and PLAYER_REWARDS not in situation.info
            agent_info['value'] = value[0] if is_number else value
        if 'qualities' in heads:
            agent_info['qualities'] = heads['qualities']

        if part.space_name == 'Discrete' and playing.nesting is None:
            output = heads[part.head]
            n_actions = len(output)
            allowed, scores = choices.allowed_actions(legal, n_actions), output.tolist()
            chances = self._chances([scores[action] for action in allowed], part)
            if self._epsilon:
                chances = [(1 - self._epsilon) * p + self._epsilon / len(allowed) for p in chances]
            agent_info['action_histogram'] = choices.per_action(chances, allowed, n_actions)
            agent_info['legal_actions'] = np.ones(n_actions, bool) if legal is None else legal
            return moves.start + allowed[sample_index(chances, rng)], agent_info
        if self._epsilon and rng.random() < self._epsilon:
            return choices.random_action(situation, legal), agent_info
        if playing.nesting is None:
            return self._action(heads[part.head], legal, part, rng), agent_info
        actions = [self._action(heads[each.head], None, each, rng) for each in playing.parts]
        return playing.nesting.unflatten(actions), agent_info

    def _next_step(
        self, playing: Playing, heads: dict[str, np.ndarray], rng: np.random.Generator
    ) -> dict[str, np.ndarray]:
        """Returns `heads` with the next step of each chunk. They replace chunks that are used up."""
        if not playing.n_planned:
            playing.heads, playing.n_planned = {path: x.copy() for path, x in heads.items()}, playing.n_played
            for part in playing.parts:
                if part.chunk_kind:
                    playing.heads[part.head] = self._draw(part.chunk_kind, heads[part.head], rng)
        step = playing.n_played - playing.n_planned
        playing.n_planned -= 1
        return heads | {part.head: playing.heads[part.head][step] for part in playing.parts}

    def _action(
        self, output: np.ndarray, legal: np.ndarray | None, part: Part, rng: np.random.Generator
    ) -> Any:
        if part.space_name == 'Box':
            return self._continuous_action(output, part, rng)
        if part.space_name == 'MultiBinary':
            return self._binary_action(output, legal, part, rng)
        if part.space_name == 'Discrete':
            return int(part.space.start) + sample_index(self._chances(output.tolist(), part), rng)
        if legal is not None:
            return self._factored_action(output, choices.allowed_parts(legal), part, rng)
        sizes = part.space.nvec.ravel().tolist() if hasattr(part.space, 'nvec') else [2] * (output.size // 2)
        return self._factored_action(output, [*map(range, sizes)], part, rng)

    def _draw(self, kind: HeadKind, output: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return kind.sample(output, rng, self._temperature) if self._temperature else kind.mode(output)

    def _chances(self, scores: Sequence[float], part: Part) -> list[float]:
        """Turns one choice's outputs into the probabilities to sample it with."""
        if not math.isfinite(sum(scores)):
            raise part.diverged(scores)
        return part.kind.probabilities(scores, self._temperature)

    def _binary_action(
        self, output: np.ndarray, legal: np.ndarray | None, part: Part, rng: np.random.Generator
    ) -> np.ndarray:
        if np.isnan(output).any():
            raise part.diverged(output.tolist())
        action = BernoulliKind().sample(output, rng, self._temperature).astype(part.space.dtype)
        if legal is None:
            return action
        pairs = zip(action.ravel().tolist(), choices.allowed_parts(legal), strict=True)
        return choices.from_indices([bit if bit in each else each[0] for bit, each in pairs], part.space)

    def _factored_action(
        self, output: np.ndarray, options: Sequence[Sequence[int]], part: Part, rng: np.random.Generator
    ) -> np.ndarray:
        rows, indices = output.reshape(-1, output.shape[-1]).tolist(), []
        for row, allowed in zip(rows, options, strict=True):
            chances = self._chances([row[index] for index in allowed], part)
            indices.append(allowed[sample_index(chances, rng)])
        return choices.from_indices(indices, part.space)

    def _continuous_action(self, output: np.ndarray, part: Part, rng: np.random.Generator) -> np.ndarray:
        space = part.space
        if not np.isfinite(output).all():
            raise part.diverged(output.tolist())
        action = self._draw(part.kind, output, rng)
        if not space.shape:
            action = np.reshape(action, ())
        if space.dtype.kind != 'f':
            action = np.rint(action)
        return np.asarray(np.minimum(np.maximum(action, space.low), space.high), space.dtype)


def _untrained_heads(parts: list[Part], info: dict[str, Any]) -> dict[str, np.ndarray]:
    """Returns what a zero-initialised network would: no value, and no preference among actions."""
    heads = {'value': np.zeros(len(info[PLAYER_REWARDS]) if PLAYER_REWARDS in info else 1, np.float32)}
    for part in parts:
        shape = describe_space(part.space)[1]
        heads[part.head] = np.full(shape, 0.5, np.float32)
        if part.space_name == 'Box':
            heads[part.head] = np.stack([np.zeros(shape, np.float32), np.ones(shape, np.float32)])
        elif part.space_name == 'Discrete' and part.head == 'policy':
            heads['qualities'] = np.zeros(shape, np.float32)
    return heads
