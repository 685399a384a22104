"""An environment's `array_step` as a `Model`."""

from collections.abc import Generator, Sequence
from typing import Any

import numpy as np

from episodic_trainer.agents import choices
from episodic_trainer.agents.simulators.model import Outcome
from episodic_trainer.agents.simulators.steppers import ArrayStepper, Game
from episodic_trainer.core import pytree
from episodic_trainer.core.protocols import Request, Situation
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.envs.array_steps import ArrayStep, Steps, draws_luck
from episodic_trainer.envs.variables import layers


class ArrayModel:
    """Takes all its steps in one call, and knows no time limit. An info has only 'solved' and 'action_mask'.

    Attributes:
        array_step: The environment's, which is checked against its `step`.
    """

    def __init__(self, situation: Situation, array_step: ArrayStep) -> None:
        moves = choices.legal_moves(situation)
        self.array_step = array_step
        self._is_random = draws_luck(situation.env, array_step, choices.legal_actions(situation))
        self._stepper = ArrayStepper(array_step, Game(len(moves.everything), moves.start, 1, 1))

    def start(self, situation: Situation) -> np.ndarray:
        return np.array(layers(situation.env)[-1].array_state())

    def steps(self, situation: Situation, states: np.ndarray, actions: np.ndarray) -> Steps:
        """Is `step` without taking the arrays apart. The rewards are `[B, 1]`."""
        size = len(states)
        seeds = situation.rng.integers(2**63, size=size) if self._is_random else np.zeros(size, np.int64)
        return self._stepper.checked_step(states, actions, seeds)

    def step(
        self, situation: Situation, states: Sequence[Any], actions: Sequence[PyTree]
    ) -> Generator[Request, PyTree, list[Outcome]]:
        yield from ()
        steps = self.steps(situation, np.array(states), np.array(actions))
        # A plan is followed while the real observations have the very bytes that it foresaw.
        observations = pytree.tree_map(
            lambda rows, real: rows.astype(np.asarray(real).dtype), steps.observations, situation.observation
        )
        facts = {'solved': steps.solved, 'action_mask': steps.legal}
        facts = {name: rows for name, rows in facts.items() if rows is not None}
        ends = zip(steps.rewards[:, 0].tolist(), steps.terminated.tolist(), strict=True)
        return [
            Outcome(
                steps.states[row],
                pytree.take(observations, row),
                reward,
                terminated,
                False,
                {name: rows[row] for name, rows in facts.items()},  # type: ignore[index]
                steps.random is not None and steps.random[row],
            )
            for row, (reward, terminated) in enumerate(ends)
        ]
