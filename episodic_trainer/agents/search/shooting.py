"""Random shooting: try random sequences of actions, and take the first step of the best."""

import math
from collections.abc import Generator, Sequence
from typing import Any

import numpy as np

from episodic_trainer.agents import choices
from episodic_trainer.agents.simulators.model import Model, check_model
from episodic_trainer.config.registry import configurable
from episodic_trainer.core.errors import check_choice, check_count, check_range
from episodic_trainer.core.head_kinds import sample_index, sharpen
from episodic_trainer.core.players import mover, signed_discount
from episodic_trainer.core.protocols import Decision, Request, Situation
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.core.signatures import flatten_numbers
from episodic_trainer.support.imports import gym


@configurable
class ShootingAgent:
    """Plans each move by rollouts of uniformly random legal actions, in any action space.

    A rollout that does not terminate ends with the head 'value', if the network has one. With `Discrete`
    actions the rollouts are shared evenly among the first moves, and it records 'value' (the best
    quality), 'qualities', 'action_histogram' (all on the best) and 'legal_actions'. With others it takes
    the first action of the best rollout, and records that rollout's return as 'value'.

    Args:
        n_rollouts: Rollouts for each move. With `Discrete` actions, at least one for each legal move.
        horizon: The most steps in a rollout.
        discount: Should be the one that the value head is trained with.
        aggregate: A discrete move's quality is the 'mean' or the 'max' of its rollouts' returns. 'max'
            counts on luck and on a helpful opponent, so it suits deterministic tasks for one player.
        epsilon: The chance of playing a uniformly random legal move instead. What is recorded is the same.
        model: What to plan with; by default the environment.
    """

    def __init__(
        self,
        *,
        n_rollouts: int = 32,
        horizon: int = 10,
        discount: float = 0.99,
        aggregate: str = 'mean',
        epsilon: float = 0.0,
        model: Model | None = None,
    ) -> None:
        self._n_rollouts = check_count('n_rollouts', n_rollouts)
        self._horizon = check_count('horizon', horizon)
        self._discount = check_range('discount', discount, high=1)
        self._takes_mean = check_choice('aggregate', aggregate, ('mean', 'max')) == 'mean'
        self._epsilon = check_range('epsilon', epsilon, high=1)
        self._model = check_model(model)

    def act(self, situation: Situation) -> Generator[Request, PyTree, Decision]:
        space, rng = situation.env.action_space, situation.rng
        legal = choices.legal_actions(situation)
        if not isinstance(space, gym.spaces.Discrete):
            firsts = _random_actions(situation, [legal] * self._n_rollouts)
            returns = yield from self._roll_out(situation, firsts)
            action = choices.explore(firsts[returns.index(max(returns))], firsts, self._epsilon, rng)
            return action, {'value': np.float32(max(returns))}

        n_actions, start = int(space.n), int(space.start)
        allowed = choices.allowed_actions(legal, n_actions)
        firsts = [start + index for index in allowed] * max(1, self._n_rollouts // len(allowed))
        returns = yield from self._roll_out(situation, firsts)
        by_move = [returns[index :: len(allowed)] for index in range(len(allowed))]
        qualities = [sum(each) / len(each) if self._takes_mean else max(each) for each in by_move]
        value, chances = max(qualities), sharpen(qualities, 0.0)
        action = choices.explore(allowed[sample_index(chances, rng)], allowed, self._epsilon, rng)
        return start + action, choices.search_info(value, qualities, chances, allowed, n_actions)

    def _roll_out(
        self, situation: Situation, actions: Sequence[PyTree]
    ) -> Generator[Request, PyTree, list[float]]:
        """Returns the return of a rollout from each first action. They step together, to share calls."""
        players: set[Any] = set()
        read_legal = choices.legal_moves(situation).read
        first_mover = mover(situation.info, players)
        movers, returns = [first_mover] * len(actions), [0.0] * len(actions)
        weights = [1.0] * len(actions)  # The product of each rollout's signed discounts so far.
        running, states = list(range(len(actions))), [self._model.start(situation)] * len(actions)
        unfinished: dict[int, PyTree] = {}  # The last observations of those that end with a value.
        for steps_left in reversed(range(self._horizon)):
            outcomes = yield from self._model.step(situation, states, actions)
            stepped, running, states, masks = running, [], [], []
            for index, outcome in zip(stepped, outcomes, strict=True):
                returns[index] += weights[index] * outcome.reward
                if outcome.terminated:
                    continue
                next_mover = None if first_mover is None else mover(outcome.info, players)
                weights[index] *= signed_discount(self._discount, movers[index], next_mover)
                movers[index] = next_mover
                if outcome.truncated or not steps_left:
                    unfinished[index] = outcome.observation
                else:
                    running.append(index)
                    states.append(outcome.state)
                    masks.append(read_legal(outcome.observation, outcome.info))
            if not running:
                break
            actions = _random_actions(situation, masks)
        values = yield from _values(situation, list(unfinished.values()))
        for index, value in zip(unfinished, values, strict=True):
            returns[index] += weights[index] * value
        if not math.isfinite(sum(returns)):
            raise choices.diverged('ShootingAgent cannot plan with returns of NaN or infinity')
        return returns


def _values(situation: Situation, observations: list[PyTree]) -> Generator[Request, PyTree, list[float]]:
    signature = situation.signature
    if not observations or signature is None or 'value' not in signature.output_structure.paths:
        return [0.0] * len(observations)
    choices.check_head(signature, 'value', 'ShootingAgent', (1,), ())
    inputs = signature.input_structure
    leaves = zip(*(flatten_numbers(inputs, each, 'The observation') for each in observations), strict=True)
    outputs = yield Request(inputs.unflatten(map(np.array, leaves)), batched=True)
    return outputs['value'].ravel().tolist()


def _random_actions(situation: Situation, masks: list[np.ndarray | None]) -> list[PyTree]:
    """Returns a random action for each of some states, given their legal moves."""
    space, rng, spaces = situation.env.action_space, situation.rng, gym.spaces
    if isinstance(space, spaces.Discrete):
        n, start, uniforms = int(space.n), int(space.start), rng.random(len(masks)).tolist()
        if all(mask is None for mask in masks):
            return [start + int(u * n) for u in uniforms]
        options = [choices.allowed_actions(mask, n) for mask in masks]
        return [start + legal[int(u * len(legal))] for legal, u in zip(options, uniforms, strict=True)]
    if isinstance(space, spaces.Box) and space.dtype.kind == 'f' and space.is_bounded():
        return list(rng.uniform(space.low, space.high, (len(masks), *space.shape)).astype(space.dtype))
    return [choices.random_action(situation, mask) for mask in masks]
