"""Exploring for Q-learning, in bouts that get further than single random actions do."""

import dataclasses
import math
from collections.abc import Generator
from typing import Any

import numpy as np

from episodic_trainer.agents import choices
from episodic_trainer.agents.baselines import RandomAgent
from episodic_trainer.config.registry import configurable
from episodic_trainer.core import pytree
from episodic_trainer.core.episodes import EXPLORED
from episodic_trainer.core.errors import UsageError, check_range
from episodic_trainer.core.head_kinds import ActionValueKind
from episodic_trainer.core.protocols import Decision, Request, Situation
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.core.signatures import NetworkSignature
from episodic_trainer.support.imports import gym

_LONGEST_HOLD, _LONGEST_CURIOSITY = 100, 1000
_NEAR = 0.1  # The share of a quantity's range within which an action still counts as the best one.


@dataclasses.dataclass
class _Mood:
    """How one episode is explored.

    Attributes:
        is_restless: Whether coming back to an observation makes it curious.
        curious_until, holds_until: The steps at which the present bouts end.
        held: While actions are held, random scores for their choices; NaN for an element that is free.
        visited: The hashes of its observations.
    """

    kind: ActionValueKind
    epsilon: float
    noise: float
    is_restless: bool
    step: int = 0
    curious_until: int = 0
    holds_until: int = 0
    held: Any = None
    visited: set[int] = dataclasses.field(default_factory=set)


@configurable
class ExploringAgent:
    """An agent for Q-learning: it takes the best action by the `ActionValues` head 'qualities', or explores.

    It explores in three ways:

    - It repeats a random action for a random number of steps, usually few and sometimes up to 100.
    - It follows the head 'novelty', if there is one, to states that it has rarely seen.
    - It adds noise to actions that are quantities.

    Until the first reward has moved 'qualities' away from 0, it only explores. It records the best action's
    'value', any 'legal_actions', and 'explored', which says whether it took another action.

    Args:
        epsilon: The chance at each step of starting to repeat a random action. Each episode samples its own
            chance, from this down to a fiftieth of it, so that some episodes are nearly greedy.
        curiosity: At step t, the agent starts following 'novelty' with the chance `curiosity / t`. In a
            fraction `3 * curiosity` of episodes, it also starts exploring whenever an observation repeats.
        noise: The standard deviation of the noise, as a fraction of the action's range. Each episode samples
            its own, from this down to a tenth of it.
    """

    def __init__(self, *, epsilon: float = 0.2, curiosity: float = 0.1, noise: float = 0.25) -> None:
        self._epsilon = check_range('epsilon', epsilon, high=1)
        self._curiosity = check_range('curiosity', curiosity, high=1)
        self._noise = check_range('noise', noise)

    def act(self, situation: Situation) -> Generator[Request, PyTree, Decision]:
        legal, rng = choices.legal_actions(situation), situation.rng
        everything = choices.legal_moves(situation).everything
        # Every episode has this record, so that their rows mix even if only some have masks.
        info: dict[str, PyTree] = {}
        if everything is not None:
            info['legal_actions'] = everything if legal is None else legal
        if situation.signature is None:
            return RandomAgent().act(situation)[0], info | {'value': np.float32(0), EXPLORED: True}
        if 'mood' not in situation.memory:
            situation.memory['mood'] = self._new_mood(situation.signature, situation)
        mood: _Mood = situation.memory['mood']
        outputs = yield Request(situation.observation)
        scores = outputs['qualities']
        allowed = _allowed(scores, legal)
        best, value = allowed.argmax(-1), allowed.max(-1).sum() * scores.shape[-1] / scores.size
        if not math.isfinite(value):
            if legal is not None and not legal.any(-1).all():
                raise choices.no_action()
            raise choices.diverged(f'ExploringAgent cannot act on the values {scores.tolist()}')

        place = hash(tuple(np.asarray(leaf).tobytes() for leaf in pytree.leaves(situation.observation)))
        is_back = place in mood.visited
        mood.visited.add(place)
        self._begin_bouts(mood, is_back, scores.shape, rng)
        if mood.step <= mood.curious_until or not (value or scores.any()):
            # Where it has been before, novelty would lead it round the same circle.
            is_led = 'novelty' in outputs and not is_back and outputs['novelty'].any()
            scores = outputs['novelty'] if is_led else _random_scores(mood.kind, scores.shape, rng)
        if mood.step <= mood.holds_until:
            scores = np.where(np.isnan(mood.held), scores, mood.held)
        chosen = best if scores is outputs['qualities'] else _allowed(scores, legal).argmax(-1)
        if mood.kind.is_ordered:
            last = np.subtract(mood.kind.sizes, 1)
            chosen = np.rint(chosen + mood.noise * last * rng.standard_normal(last.shape)).clip(0, last)
            explored = np.mean(np.abs(chosen - best) - _NEAR * last) > 0
        else:
            explored = chosen is not best and (chosen != best).any()
        info |= {'value': value, EXPLORED: explored}
        return _action(chosen, mood.kind, situation.env.action_space), info

    def _new_mood(self, signature: NetworkSignature, situation: Situation) -> _Mood:
        head, space = choices.find_head(signature, 'qualities', 'ExploringAgent'), situation.env.action_space
        if not isinstance(head.kind, ActionValueKind) or signature.is_recurrent:
            raise UsageError(
                f'ExploringAgent needs {head} to be ActionValues, in a network that is not recurrent. For '
                'any other, use PolicyAgent with an epsilon.'
            )
        everything = choices.legal_moves(situation).everything
        sizes = head.kind.sizes if everything is None else everything.sum(-1).tolist()
        if head.output.shape[:-1] != space.shape or head.kind.sizes != sizes:
            raise UsageError(
                f'ExploringAgent cannot act in {space} by ActionValues with sizes={head.kind.sizes}. Set its '
                'sizes, low and high to fit, or let train --env choose them.'
            )
        rng = situation.rng
        epsilon, noise = self._epsilon / 50 ** rng.random(), self._noise / 10 ** rng.random()
        return _Mood(head.kind, epsilon, noise, rng.random() < 3 * self._curiosity)

    def _begin_bouts(
        self, mood: _Mood, is_back: bool, shape: tuple[int, ...], rng: np.random.Generator
    ) -> None:
        mood.step += 1
        is_bored = is_back and mood.is_restless
        if mood.step > mood.curious_until and (is_bored or rng.random() * mood.step < self._curiosity):
            mood.curious_until = mood.step + int(_LONGEST_CURIOSITY ** rng.random()) - 1
        if mood.step > mood.holds_until and rng.random() < mood.epsilon:
            mood.holds_until = mood.step + min(rng.zipf(2), _LONGEST_HOLD) - 1
            # Each element's part is easier to learn when only some of them change.
            ranks = rng.random((*shape[:-1], 1))
            scores = _random_scores(mood.kind, shape, rng)
            mood.held = np.where(ranks <= rng.choice(ranks.ravel()), scores, np.nan)


def _random_scores(kind: ActionValueKind, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    return rng.random(shape) * (np.arange(shape[-1]) < np.asarray(kind.sizes)[..., None])


def _allowed(scores: np.ndarray, legal: np.ndarray | None) -> np.ndarray:
    return scores if legal is None else np.where(legal, scores, -np.inf)


def _action(indices: np.ndarray, kind: ActionValueKind, space: Any) -> Any:
    if isinstance(space, gym.spaces.Discrete):
        return int(space.start) + int(indices)
    action = kind.action(indices)
    if isinstance(space, gym.spaces.Box):
        action = np.clip(action, space.low, space.high)
    return np.asarray(action if space.dtype.kind == 'f' else np.rint(action), space.dtype)
