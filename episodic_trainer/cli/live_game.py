"""One game that is played a move at a time, with an agent's opinion at hand and moves to take back."""

from typing import Any, NamedTuple

import numpy as np

from episodic_trainer.agents import choices
from episodic_trainer.agents.policy import PolicyAgent
from episodic_trainer.collection.arena import count_seats
from episodic_trainer.collection.requests import Answerer
from episodic_trainer.collection.rollout import ask
from episodic_trainer.core.errors import UsageError
from episodic_trainer.core.players import PLAYER_REWARDS, signed_discount
from episodic_trainer.core.protocols import Agent, Decision
from episodic_trainer.envs.legal_moves import LegalMoves
from episodic_trainer.runs.experiment import Predictors
from episodic_trainer.support.imports import gym


class View(NamedTuple):
    """What an agent thinks of a position, from the mover's side. What it does not record is empty.

    Attributes:
        shares: By move, its share of the search, or the policy's probability if there is no search.
        results: By move, the expected return, for those that were tried.
        value: The position's.
    """

    shares: dict[int, float]
    results: dict[int, float]
    value: float | None


class LiveGame:
    """A game in `env`, whose seats count from 0 in the order in which their players first move.

    Attributes:
        seed: Of the reset and the agent. `rewind` reads it.
        moves: The actions so far.
        observation: The latest.
    """

    def __init__(self, env: Any, agent: Agent, predictor: Predictors, seed: int) -> None:
        self.env, self.seed, self._agent, self._answerer = env, seed, agent, Answerer(predictor)
        self.moves: list[int] = []
        self.n_seats = count_seats(env, env.reset(seed=seed)[1])
        if not isinstance(env.action_space, gym.spaces.Discrete):
            raise UsageError(f'A person can play only Discrete actions, but they are {env.action_space}.')
        self._legal = LegalMoves(env.action_space, env)
        self.rewind(0)

    def rewind(self, n_moves: int) -> None:
        """Goes back to the position after so many moves, by playing them again, which any game allows."""
        moves, self.moves, self.is_over = self.moves[:n_moves], [], False
        self.observation, self._info = self.env.reset(seed=self.seed)
        self._players: list[Any] = []
        self._returns, self._memory = np.zeros(self.n_seats), dict[str, Any]()
        self._decision: Decision | None = None
        for action in moves:
            self.play(action)

    @property
    def seat(self) -> int:
        """That of the player to move."""
        if (player := self._info['player']) not in self._players:
            self._players.append(player)
        return self._players.index(player)

    def legal_moves(self) -> list[int]:
        """Returns the actions that may be played."""
        if self.is_over:
            return []
        legal = self._legal.present(self.observation, self._info)
        return [self._legal.start + i for i in choices.allowed_actions(legal, len(self._legal.everything))]

    def play(self, action: int) -> None:
        """Makes a move, for whoever's turn it is."""
        if not hasattr(self._agent, 'for_play'):  # It may remember, so it sees every position.
            self._decide()
        seat = self.seat
        self.observation, reward, terminated, truncated, self._info = self.env.step(action)
        self._returns += self._info.get(PLAYER_REWARDS, signed_discount(float(reward), seat, np.arange(2)))
        self.moves.append(action)
        self.is_over, self._decision = bool(terminated or truncated), None

    def returns(self, seat: int) -> tuple[float, list[float]]:
        """Returns the return of a seat so far, and those of the others."""
        returns = self._returns.tolist()
        if PLAYER_REWARDS in self._info:
            waiting = [player for player in range(self.n_seats) if player not in self._players]
            returns = [returns[player] for player in (*self._players, *waiting)]
        return returns.pop(seat), returns

    def choice(self) -> int:
        """Returns the move that the agent would make."""
        return int(self._decide()[0])

    def view(self) -> View:
        """Returns what the agent thinks of the position."""
        info = self._decide()[1]
        if type(self._agent) is PolicyAgent:  # Greedy, it records only which move came first.
            info = self._ask(PolicyAgent(temperature=1.0, epsilon=0.0), dict(self._memory_before))[1]

        def by_move(key: str) -> dict[int, float]:
            moves = self.legal_moves() if key in info else []
            return {move: float(np.ravel(info[key][move - self._legal.start])[0]) for move in moves}

        shares, results = by_move('action_histogram'), by_move('qualities')
        tried = {move: result for move, result in results.items() if shares.get(move) != 0}
        return View(shares, tried, float(np.ravel(info['value'])[0]) if 'value' in info else None)

    def _decide(self) -> Decision:
        if self._decision is None:
            if hasattr(self._agent, 'for_play'):  # It has not seen every position, so it starts afresh.
                self._memory = {}
            self._memory_before = dict(self._memory)
            self._decision = self._ask(self._agent, self._memory)
        return self._decision

    def _ask(self, agent: Agent, memory: dict[str, Any]) -> Decision:
        answerer, rng = self._answerer, np.random.default_rng([self.seed, len(self.moves)])
        situation = answerer.situation(self.env, self.observation, self._info, rng, memory)
        return answerer.finish(ask(agent, situation))
