"""Beam search for a way to solve a deterministic task."""

import warnings
from collections.abc import Generator
from typing import Any, NamedTuple

import numpy as np

from episodic_trainer.agents import choices
from episodic_trainer.agents.search.goal_table import GoalTable, goal_table
from episodic_trainer.agents.search.state_graph import NO_GOAL, GoalFn, check_goal_fn
from episodic_trainer.agents.search.state_space import Layer, StateSpace, first_of_new, merged
from episodic_trainer.agents.simulators.model import EnvModel, Model, check_model
from episodic_trainer.config.registry import configurable
from episodic_trainer.core import pytree
from episodic_trainer.core.errors import UsageError, check_count, check_range, wrong_value
from episodic_trainer.core.head_kinds import CategoricalKind
from episodic_trainer.core.protocols import Decision, Request, Situation
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.core.signatures import NetworkSignature
from episodic_trainer.envs.array_steps import is_close, steps_left

_NAME = 'BeamAgent'
_TINY = 1e-12
_FEWEST_STEPS = 32  # In one call of the model.


class _Found(NamedTuple):
    actions: list[int]
    solves: bool
    expansions: int


class _Step(NamedTuple):
    expected: PyTree  # The observation before it.
    action: int
    agent_info: dict[str, PyTree]
    gives_up: bool


@configurable
class BeamAgent:
    """Searches for a solution one depth at a time, keeping the `width` best new states, and then plays it.

    A move's score is the logarithm of the head 'policy', plus `decay` times the score of the move before it.
    Moves are ranked by their score, minus `weight` times the head 'steps_to_go' in the state that they leave.
    So only the states that are kept need the network, which gets each depth in one call. Without a policy,
    all new states are ranked by their own 'steps_to_go', and without a network they are kept in order.

    States are told apart as in `BestFirstAgent`, and none is kept twice. After a search that fails, the agent
    walks to the best state that it found. There it calls the environment's `give_up()`, or searches again if
    there is no such method. It also searches again whenever an observation is not the one that it expected.

    It records 'expansions' (a search's count on its first step, and 0 on the others) and 'legal_actions'.

    Args:
        width: The most states that are kept at one depth.
        max_depth: The depth at which a search fails, unless the environment's time limit comes first.
        decay: From 0 to 1: how much the earlier moves count in a move's score. With 1 the score is the log
            probability of the whole path, and with 0 that of the move alone.
        weight: The factor on 'steps_to_go' in the ranking. With 0 the policy alone decides.
        goal_radius: The search ends at any state within this many moves of the goal. Those states are found
            beforehand by a search from the goal, so every move must have one that undoes it.
        goal_options: For `goal_radius`: the `options` with which the environment's `reset` starts at the
            goal; `{'goal': True}` by default.
        is_goal: A function that says whether an `Outcome` is a goal, as in `BestFirstAgent`.
        model: The planning model; `None` plans in copies of the environment.
    """

    def __init__(
        self,
        *,
        width: int = 256,
        max_depth: int = 1000,
        decay: float = 1.0,
        weight: float = 0.0,
        goal_radius: int = 0,
        goal_options: dict[str, Any] | None = None,
        is_goal: GoalFn | None = None,
        model: Model | None = None,
    ) -> None:
        self._width, self._max_depth = check_count('width', width), check_count('max_depth', max_depth)
        self._decay, self._weight = check_range('decay', decay, 0, 1), check_range('weight', weight)
        self._radius, self._goal_options = check_count('goal_radius', goal_radius, 0), goal_options
        self._is_goal, self._model = check_goal_fn(is_goal), check_model(model)
        if not isinstance(goal_options, dict | None):
            raise wrong_value('goal_options', 'a dict of options for reset', goal_options)
        if goal_radius and type(self._model) is not EnvModel:
            raise UsageError('goal_radius searches the environment itself. Leave it at 0, or give no model.')

    def act(self, situation: Situation) -> Generator[Request, PyTree, Decision]:
        memory = situation.memory
        if 'beam_gave_up' in memory:  # An agent is also asked about a truncated episode's last state.
            return memory['beam_gave_up']
        plan = memory.get('beam_plan')
        if not plan or not is_close(plan[-1].expected, situation.observation):
            plan = memory['beam_plan'] = yield from self._plan(situation)
        step, env = plan.pop(), getattr(situation.env, 'unwrapped', situation.env)
        if step.gives_up and hasattr(env, 'give_up'):
            env.give_up()
            memory['beam_gave_up'] = step.action, step.agent_info | {'expansions': 0}
        return step.action, step.agent_info

    def _plan(self, situation: Situation) -> Generator[Request, PyTree, list[_Step]]:
        """Returns the steps to come, last first."""
        n_actions = choices.count_actions(situation.env.action_space, _NAME)
        choices.allowed_actions(choices.legal_actions(situation), n_actions)
        space = StateSpace(situation, self._model, self._is_goal)
        here, table = space.start(situation), None
        if self._radius:
            table = goal_table(situation, self._is_goal, self._radius, self._goal_options)
        depth = min(self._max_depth, max(steps_left(situation.env), 1))
        found = yield from self._search(space, here, table, situation.signature, depth)
        if found.solves:
            situation.memory['beam_saw_goal'] = True
        elif space.has_unmarked_ending and 'beam_saw_goal' not in situation.memory:
            warnings.warn(NO_GOAL.format(agent=_NAME), stacklevel=1)
        plan: list[_Step] = []
        first = choices.legal_moves(situation).start
        for number, action in enumerate(found.actions, 1):
            agent_info = {'expansions': 0 if plan else found.expansions, 'legal_actions': here.legal[0]}
            gives_up = number == len(found.actions) and not found.solves
            plan.append(_Step(pytree.take(here.observations, 0), first + action, agent_info, gives_up))
            here = yield from space.step(here.states, np.array([action]))
            if here.terminated[0]:  # With luck in the steps, that may come sooner than it did.
                break
        return plan[::-1]

    def _search(
        self, space: StateSpace, beam: Layer, table: GoalTable | None, signature: Any, max_depth: int
    ) -> Generator[Request, PyTree, _Found]:
        n_actions, first_legal = beam.legal.shape[1], int(beam.legal[0].argmax())
        if table and (near := table.nearest(beam.keys)) and near[1]:
            return _Found(table.way_from(space, beam, near[1]), True, 0)
        has_policy = self._check_heads(signature, n_actions)
        seen, scores, expansions = beam.keys, np.zeros(1, np.float32), 0
        trail: list[np.ndarray] = []  # At each depth, the move to each state: parent * n_actions + action.

        def way(*last: int) -> list[int]:
            """Returns the actions that end with a move from the beam, or else lead to its first state."""
            moves = [*last]
            for earlier in trail[::-1]:
                moves.append(earlier[moves[-1] // n_actions if moves else 0])
            return [int(move) % n_actions for move in moves[::-1]]

        for _ in range(max_depth):
            moves, scores = yield from self._ranked_moves(
                beam, scores, signature, has_policy, space.has_masks
            )
            expansions += min(len(beam.keys), self._width)
            room, parts = self._width if has_policy else len(moves), []
            while room and len(moves):  # Moves are tried from the best down, until the beam is full.
                tried, moves = np.split(moves, [room + room // 4 + _FEWEST_STEPS])
                children = yield from space.step(beam.states.take(tried // n_actions, 0), tried % n_actions)
                if children.is_goal.any():
                    return _Found(way(tried[children.is_goal.argmax()]), True, expansions)
                rows = np.flatnonzero(~children.terminated)
                if table and (near := table.nearest(children.keys[rows])):
                    rest = table.way_from(space, children.take([row := rows[near[0]]]), near[1])
                    return _Found(way(tried[row]) + rest, True, expansions)
                rows = rows[first_of_new(children.keys[rows], seen)[:room]]
                seen, room = merged(seen, children.keys[rows]), room - len(rows)
                parts += [(children.take(rows), tried[rows])] * bool(len(rows))
            if not parts:
                break
            beam, moves = pytree.concatenate(parts)
            scores = scores.ravel()[moves]
            trail.append(moves)
        return _Found(way() or [first_legal], False, expansions)

    def _ranked_moves(
        self, beam: Layer, scores: np.ndarray, signature: Any, has_policy: bool, has_masks: bool
    ) -> Generator[Request, PyTree, tuple[np.ndarray, np.ndarray]]:
        """Returns the legal moves from a beam, best first, and the `[B, A]` scores of all."""
        legal = beam.legal
        outputs: PyTree = None
        if signature is not None:
            masks = choices.head_masks(signature, legal[0] if has_masks else None)
            outputs = yield Request(beam.observations, pytree.tree_map(lambda _: legal, masks), batched=True)
        to_go = np.zeros((len(legal), 1), np.float32)
        if outputs is not None and (self._weight or not has_policy):
            to_go = outputs['steps_to_go'].reshape(-1, 1)
        policy = _probabilities(signature, outputs['policy'], legal) if has_policy else np.zeros(legal.shape)
        if not np.isfinite(policy.sum() + to_go.sum()):
            raise choices.diverged('The network gave BeamAgent NaN or infinity')
        if not has_policy:
            best = to_go[:, 0].argsort(kind='stable')[: self._width]
            return np.arange(legal.size).reshape(legal.shape)[best][legal[best]], policy
        scores = self._decay * scores[:, None] + np.log(policy + _TINY)
        moves = np.flatnonzero(legal)
        return moves[(self._weight * to_go - scores).ravel()[moves].argsort()], scores

    def _check_heads(self, signature: NetworkSignature | None, n_actions: int) -> bool:
        """Checks the heads that the search reads, and says whether a policy is among them."""
        if signature is None:
            return False
        paths = signature.output_structure.paths
        has_policy = 'policy' in paths or 'steps_to_go' not in paths
        if has_policy:
            choices.check_head(signature, 'policy', _NAME, (n_actions,))
        if self._weight or not has_policy:
            choices.check_head(signature, 'steps_to_go', _NAME, (1,), ())
        return has_policy


def _probabilities(signature: NetworkSignature, outputs: np.ndarray, legal: np.ndarray) -> np.ndarray:
    kind = choices.guess_kind(choices.find_head(signature, 'policy', _NAME), None)
    if type(kind) is not CategoricalKind:
        rows = zip(outputs, legal | ~legal.any(1, keepdims=True), strict=True)
        return np.array([choices.priors(kind, *row) for row in rows], np.float32)
    if outputs.min() < 0 or abs(outputs.sum() / len(outputs) - 1) > 0.01:
        raise UsageError(
            "BeamAgent needs probabilities from 'policy'. Set output_activation={'policy': 'softmax'}."
        )
    return outputs
