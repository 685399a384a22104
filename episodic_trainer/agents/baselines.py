"""Agents that need no network: a baseline, and a source of demonstrations."""

import numpy as np

from episodic_trainer.agents import choices
from episodic_trainer.config.registry import configurable
from episodic_trainer.core.errors import UsageError, check_range
from episodic_trainer.core.protocols import Decision, Situation
from episodic_trainer.support.imports import gym


@configurable
class RandomAgent:
    """Takes random legal actions, in any action space.

    With A discrete actions it records 'action_histogram' and 'legal_actions', both `[A]`.
    """

    def act(self, situation: Situation) -> Decision:
        space, moves = situation.env.action_space, choices.legal_moves(situation)
        legal = moves.present(situation.observation, situation.info)
        if not isinstance(space, gym.spaces.Discrete):
            return choices.random_action(situation, legal), {}
        n_actions = int(space.n)
        allowed = choices.allowed_actions(legal, n_actions)
        histogram = choices.per_action([1 / len(allowed)] * len(allowed), allowed, n_actions)
        action = moves.start + allowed[int(situation.rng.random() * len(allowed))]
        return action, {'action_histogram': histogram, 'legal_actions': histogram > 0}


@configurable
class BalancingAgent:
    """A linear controller that keeps CartPole's pole up and its cart near the middle.

    It records 'action_histogram' and 'legal_actions', both `[2]`.

    Args:
        epsilon: The chance of a random action in place of the controller's.
    """

    def __init__(self, *, epsilon: float = 0.0) -> None:
        self._epsilon = check_range('epsilon', epsilon, high=1)

    def act(self, situation: Situation) -> Decision:
        if np.shape(situation.observation) != (4,) or getattr(situation.env.action_space, 'n', None) != 2:
            raise UsageError(f'BalancingAgent plays only CartPole, not {situation.env}. Use another agent.')
        position, velocity, angle, spin = situation.observation.tolist()
        push_right = 0.1 * position + 0.3 * velocity + 4 * angle + spin > 0
        chance = 1 - self._epsilon / 2 if push_right else self._epsilon / 2
        legal = choices.legal_actions(situation)
        if legal is None:
            legal = np.ones(2, bool)
        elif len(allowed := choices.allowed_actions(legal, 2)) == 1:
            chance = allowed[0]
        histogram = np.array([1 - chance, chance], np.float32)
        action = int(situation.env.action_space.start) + int(situation.rng.random() < chance)
        return action, {'action_histogram': histogram, 'legal_actions': legal}
