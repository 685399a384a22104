"""Random shooting: try random sequences of actions, and take the first step of the best."""

from collections.abc import Generator, Sequence
from typing import Any

import numpy as np

from episodic_trainer.agents import choices
from episodic_trainer.agents.search.recurrence import Recurrence
from episodic_trainer.agents.search.witness import note_search
from episodic_trainer.agents.simulators.model import Model, check_model, entry_point_of, first_state
from episodic_trainer.config.registry import configurable
from episodic_trainer.core import pytree
from episodic_trainer.core.errors import check_choice, check_count, check_range
from episodic_trainer.core.head_kinds import sample_index, sharpen
from episodic_trainer.core.players import PLAYER_REWARDS, from_seat, mover, player_indices, signed_discount
from episodic_trainer.core.protocols import Decision, Request, Situation
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.core.signatures import STATE, NetworkSignature, flatten_numbers
from episodic_trainer.support.imports import gym


@configurable
class ShootingAgent:
    """Plans each move by rollouts of uniformly random legal actions, in any action space.

    A rollout that does not terminate bootstraps from the head 'value', if the network has one. With
    `Discrete` actions the rollouts are shared evenly among the first moves, and it records 'value' (the best
    quality), 'qualities', 'action_histogram' (all on the best) and 'legal_actions'. With others it takes the
    first action of the best rollout, and records that rollout's return as 'value'.

    In a game with 'player_rewards' it chooses by the return of the player to move, and 'value' holds every
    player's return from that choice, beginning with that player's.

    Args:
        n_rollouts: The number of rollouts for each move. With `Discrete` actions it is rounded down to a
            multiple of the number of legal moves, and each gets at least one.
        horizon: The most steps in a rollout.
        discount: The discount for each step, from 0 to 1. Use the one that the value head is trained with.
        aggregate: A discrete move's quality is the 'mean' or the 'max' of its rollouts' returns. 'max' counts
            on luck and on a helpful opponent, so it suits deterministic tasks for one player.
        epsilon: The chance of playing a uniformly random legal move instead. The search's results are still
            recorded.
        model: The planning model; `None` plans in copies of the environment.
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
        self._model = check_model(model, may_be_latent=True)

    def act(self, situation: Situation) -> Generator[Request, PyTree, Decision]:
        note_search(self)
        signature = situation.signature
        if signature is None or not signature.is_recurrent:
            return (yield from self._decide(situation))
        recurrence = Recurrence(signature, 'ShootingAgent')
        [input] = recurrence.inputs([situation.observation], recurrence.held([situation]))
        situation.memory[STATE] = pytree.tree_map(np.array, (yield Request(input))[STATE])
        action, agent_info = yield from self._decide(situation)
        return action, agent_info | {STATE: input[STATE]}

    def _decide(self, situation: Situation) -> Generator[Request, PyTree, Decision]:
        space, rng = situation.env.action_space, situation.rng
        legal = choices.legal_actions(situation)
        if not isinstance(space, gym.spaces.Discrete):
            firsts = _random_actions(situation, [legal] * self._n_rollouts)
            returns = yield from self._roll_out(situation, firsts)
            best = max(range(len(returns)), key=lambda index: _own(returns[index]))
            action = choices.explore(firsts[best], firsts, self._epsilon, rng)
            return action, {'value': np.float32(returns[best])}

        n_actions, start = int(space.n), int(space.start)
        allowed = choices.allowed_actions(legal, n_actions)
        firsts = [start + index for index in allowed] * max(1, self._n_rollouts // len(allowed))
        returns = yield from self._roll_out(situation, firsts)
        by_move = [returns[index :: len(allowed)] for index in range(len(allowed))]
        values = [sum(each) / len(each) if self._takes_mean else max(each, key=_own) for each in by_move]
        qualities = [*map(_own, values)]
        chances = sharpen(qualities, 0.0)
        best = sample_index(chances, rng)
        action = choices.explore(allowed[best], allowed, self._epsilon, rng)
        return start + action, choices.search_info(values[best], qualities, chances, allowed, n_actions)

    def _roll_out(
        self, situation: Situation, actions: Sequence[PyTree]
    ) -> Generator[Request, PyTree, list[Any]]:
        """Returns the return of a rollout from each first action. They step together, to share calls.

        A return is a float, or with 'player_rewards' it is `[P]`, from the first mover on.
        """
        players: set[Any] = set()
        n_players = len(situation.info.get(PLAYER_REWARDS, ()))  # 0 where one number serves for all.
        read_legal = choices.legal_moves(situation).read
        first_mover = _seat(situation.info, n_players) if n_players else mover(situation.info, players)
        movers = [first_mover] * len(actions)
        returns: list[Any] = [0.0] * len(actions)
        weights = [1.0] * len(actions)  # The product of each rollout's signed discounts so far.
        first, signature = (yield from first_state(self._model, situation)), situation.signature
        running, states = list(range(len(actions))), [first] * len(actions)
        unfinished: dict[int, PyTree] = {}  # The network's last inputs, for those that end with a value.
        recurrent = signature if signature is not None and signature.is_recurrent else None
        memories = dict.fromkeys(running, situation.memory.get(STATE))
        for steps_left in reversed(range(self._horizon)):
            outcomes = yield from self._model.step(situation, states, actions)
            stepped, running, states, masks, inputs = running, [], [], [], []
            for index, outcome in zip(stepped, outcomes, strict=True):
                reward = np.asarray(outcome.info[PLAYER_REWARDS], float) if n_players else outcome.reward
                returns[index] += weights[index] * reward
                if outcome.terminated:
                    continue
                if n_players:
                    next_mover = outcome.info.get('player')
                    weights[index] *= self._discount
                else:
                    next_mover = None if first_mover is None else mover(outcome.info, players)
                    weights[index] *= signed_discount(self._discount, movers[index], next_mover)
                movers[index] = next_mover
                seen = outcome.observation
                seen = {'observation': seen, STATE: memories[index]} if recurrent else seen
                if outcome.truncated or not steps_left:
                    unfinished[index] = seen
                else:
                    inputs.append(seen)
                    running.append(index)
                    states.append(outcome.state)
                    masks.append(read_legal(outcome.observation, outcome.info))
            if not running:
                break
            if recurrent:
                following = (yield _request(recurrent, inputs, None))[STATE]
                memories = {index: pytree.take(following, row) for row, index in enumerate(running)}
            actions = _random_actions(situation, masks)
        entry_point = entry_point_of(self._model, signature)
        values = yield from _values(signature, entry_point, list(unfinished.values()), n_players or 1)
        if n_players:
            values = from_seat(values, -player_indices([movers[i] for i in unfinished], n_players, 'info'))
        for index, value in zip(unfinished, values if n_players else values[:, 0].tolist(), strict=True):
            returns[index] += weights[index] * value
        if not np.isfinite(sum(returns)).all():
            raise choices.diverged('ShootingAgent cannot plan with returns of NaN or infinity')
        return list(from_seat(np.array(returns), first_mover)) if n_players else returns


def _seat(info: dict[str, Any], n_players: int) -> int:
    return player_indices(info.get('player'), n_players, 'info').item()


def _own(return_: Any) -> float:
    """Returns the first mover's part of a return."""
    return float(return_[0]) if type(return_) is np.ndarray else return_


def _values(
    signature: NetworkSignature | None, entry_point: str | None, inputs: list[PyTree], size: int
) -> Generator[Request, PyTree, np.ndarray]:
    """Returns `[N, size]` float64."""
    if signature is not None and entry_point is not None:
        signature = signature.entry_points[entry_point]
    if not inputs or signature is None or 'value' not in signature.output_structure.paths:
        return np.zeros((len(inputs), size))
    shapes: list[tuple[int, ...]] = [(1,), ()] if size == 1 else [(size,)]
    choices.check_head(signature, 'value', 'ShootingAgent', *shapes, carries_state=True)
    outputs = yield _request(signature, inputs, entry_point)
    return outputs['value'].reshape(-1, size).astype(np.float64)


def _request(signature: NetworkSignature, inputs: list[PyTree], entry_point: str | None) -> Request:
    structure = signature.input_structure
    leaves = zip(*(flatten_numbers(structure, each, 'The observation') for each in inputs), strict=True)
    return Request(structure.unflatten(map(np.array, leaves)), batched=True, entry_point=entry_point)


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
