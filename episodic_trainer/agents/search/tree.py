"""What `PUCTAgent` and `GumbelAgent` share: their options, and turning situations into compiled searches."""

import abc
import copy
import dataclasses
import functools
import math
from collections.abc import Generator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from episodic_trainer.agents import choices
from episodic_trainer.agents.search.estimates import Estimates
from episodic_trainer.agents.search.witness import note_search
from episodic_trainer.agents.simulators.latent_model import (
    REPRESENTATION,
    LatentModel,
    LatentStepper,
    check_network,
    latent_states,
)
from episodic_trainer.agents.simulators.model import EnvModel, Model, check_model, entry_point_of, first_state
from episodic_trainer.agents.simulators.steppers import (
    ArrayStepper,
    Game,
    ModelStepper,
    Oracle,
    Seats,
    Stepper,
)
from episodic_trainer.core import pytree
from episodic_trainer.core.errors import UsageError, check_count, check_range
from episodic_trainer.core.protocols import Decision, Request, Situation
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.core.signatures import STATE, NetworkSignature
from episodic_trainer.envs import array_steps
from episodic_trainer.envs.array_steps import ArrayStep, Steps
from episodic_trainer.envs.variables import layers
from episodic_trainer.support.imports import LazyModule

CACHE_SIZE = 1 << 25
_HEADS = ('value', 'policy', 'qualities', STATE)
_forest: Any = LazyModule('episodic_trainer.agents.search.forest')


class TreeSearch(abc.ABC):
    """A tree search, but for its rule. `PUCTAgent` describes the arguments."""

    # An agent that an earlier release pickled has none of these.
    _value_width, _winning_reward, _n_quick, _quick_share = 0.0, math.nan, 0, 0.0
    reuses_subtree, cache_size, _epsilon, _longest_hold = False, CACHE_SIZE, 0.0, 1

    def __init__(
        self,
        n_simulations: int,
        discount: float,
        model: Model | None,
        *,
        value_range: Sequence[float] | None,
        winning_reward: float | None,
        reuse_subtree: bool,
        n_quick_simulations: int | None,
        quick_share: float,
        cache_size: int,
    ) -> None:
        self._n_simulations = check_count('n_simulations', n_simulations)
        self._discount = check_range('discount', discount, high=1)
        self._model = check_model(model, may_be_latent=True)
        if isinstance(model, LatentModel) and (reuse_subtree or winning_reward is not None):
            raise UsageError(
                'A LatentModel only estimates what follows, so it proves nothing, and no real state is one '
                'that it has searched. Leave winning_reward and reuse_subtree unset.'
            )
        if value_range is not None:
            if np.shape(value_range) != (2,) or not -math.inf < value_range[0] < value_range[1] < math.inf:
                raise UsageError(f'value_range must be (lowest, highest), but it is {value_range!r:.80}.')
            self._value_width = float(value_range[1] - value_range[0])
        if winning_reward is not None:
            self._winning_reward = check_range('winning_reward', winning_reward, low=1e-30)
        check_range('quick_share', quick_share, high=1)
        if n_quick_simulations is not None:
            self._n_quick = min(check_count('n_quick_simulations', n_quick_simulations), self._n_simulations)
            self._quick_share = float(quick_share)
        self.reuses_subtree, self.cache_size = bool(reuse_subtree), check_count('cache_size', cache_size, 0)

    @abc.abstractmethod
    def _rule(self) -> dict[str, Any]:
        """Returns the fields of `records.TREE` that say how actions are chosen."""

    @property
    def plans_in_latents(self) -> bool:
        """Whether its planning model is a `LatentModel`, which `search_observed` needs."""
        return type(self._model) is LatentModel

    @property
    def holds_moves(self) -> bool:
        """Whether it explores by repeating random moves, as `longest_hold` asks."""
        return self._longest_hold > 1 and self._epsilon > 0

    def for_play(self, n_simulations: int | None = None) -> Self:
        """Returns a copy that plays as well as it can: with no noise, random moves or quick searches.

        Args:
            n_simulations: The copy's number of simulations for each move; `None` keeps the present one.
        """
        agent = copy.copy(self)
        vars(agent).update(_root_noise=0.0, _temperature=0.0, _epsilon=0.0, _quick_share=0.0)
        if n_simulations is not None:
            agent._n_simulations = check_count('n_simulations', n_simulations)
        return agent

    def act(self, situation: Situation) -> Generator[Request, PyTree, Decision]:
        """Searches from `situation`, and returns the action and the `agent_info` to record.

        Called directly, it requests one state at a time. `play` instead runs the searches of all its episodes
        together, so that they share calls of the network.
        """
        (decision,), _ = yield from self.search_together([situation], _OneAtATime())
        return decision

    def search_together(
        self, situations: Sequence[Situation], oracle: Oracle
    ) -> Generator[Request, PyTree, tuple[list[Decision], Any]]:
        """Searches from several situations at once. The collectors call this in place of `act`.

        It returns a decision for each situation, and the last compiled search that ran.

        Args:
            situations: The situations, which all use the same network.
            oracle: The collector's object through which the searches call that network.
        """
        groups: dict[tuple[Game, ArrayStep | None], list[int]] = {}
        memories = [*map(self._memory, situations)]
        for index, (situation, memory) in enumerate(zip(situations, memories, strict=True)):
            groups.setdefault((memory.game, self.planning_step(situation.env)), []).append(index)
        decisions: list[Any] = [None] * len(situations)
        for (game, step), indices in groups.items():
            own = [memories[index] for index in indices]
            members = [situations[index] for index in indices]
            stepper, roots, limits = yield from self._roots(game, step, oracle, members, own)
            search = self.new_search(game, stepper, oracle, members[0].signature)
            kept = [*map(self._kept, own, members)] if self.reuses_subtree else None
            seeds = np.array([memory.next_seed() for memory in own])
            held = search.recurrence and search.recurrence.held(members)
            actions, info = yield from search.run(roots, seeds, np.array(limits), kept, held)
            for row, (index, action) in enumerate(zip(indices, actions.tolist(), strict=True)):
                if self.holds_moves:
                    action = self._explore(action, info['legal_actions'][row], own[row], members[row].rng)
                decisions[index] = action, {key: rows[row] for key, rows in info.items()}
                if search.recurrence:
                    decisions[index][1][STATE] = search.recurrence.unpack(held[row])
                    members[row].memory[STATE] = search.recurrence.unpack(search.memories[row])
                if kept:
                    own[row].kept = self, len(members[row].actions), search.subtree(row)
        return decisions, search

    def search_observed(
        self,
        game: Game,
        oracle: Oracle,
        signature: NetworkSignature | None,
        observations: PyTree,
        legal: np.ndarray,
        seeds: np.ndarray,
    ) -> Generator[Request, PyTree, dict[str, np.ndarray]]:
        """Searches from stored observations, in latent states, and returns their stacked `agent_info`.

        `LatentReanalysis` calls this.

        Args:
            game: What `describe_game` returned.
            oracle: The collector's object through which the searches call the network.
            signature: The network's signature.
            observations: A pytree of `[B, ...]` observations.
            legal: `[B, n_actions]` booleans: the legal moves at each observation.
            seeds: `[B]` integers, which seed the searches.
        """
        check_network(signature, game)
        latents = yield from oracle.ask(observations, REPRESENTATION)
        players = np.zeros(len(seeds), np.int64)  # All that it records is from the mover's side.
        roots = root_steps(latent_states(latents, players), latents, legal, players)
        search = self.new_search(game, LatentStepper(game, oracle, signature), oracle, signature)
        return (yield from search.run(roots, seeds, np.full(len(seeds), array_steps.NO_LIMIT), None))[1]

    def _explore(self, action: int, legal: np.ndarray, memory: '_Memory', rng: np.random.Generator) -> int:
        if memory.epsilon is None:
            memory.epsilon = self._epsilon * max(0.0, rng.uniform(-1, 1))
        if not (memory.n_held and legal[memory.held]):
            memory.n_held = 0
            if rng.random() >= memory.epsilon:
                return action
            memory.held = int(rng.choice(legal.nonzero()[0]))
            memory.n_held = min(int(1 / (1 - rng.random())), self._longest_hold)
        memory.n_held -= 1
        return memory.game.first_action + memory.held

    def _kept(self, memory: '_Memory', situation: Situation) -> Any:
        agent, n_played, subtree = memory.kept
        return subtree.after(situation.actions[n_played:]) if agent is self else None

    def planning_step(self, env: Any) -> ArrayStep | None:
        """Returns the `array_step` of `env` if the search would plan with it, and otherwise `None`."""
        return array_steps.array_step_of(env) if type(self._model) is EnvModel else None

    def new_search(
        self, game: Game, stepper: Stepper, oracle: Oracle, signature: NetworkSignature | None
    ) -> Any:
        """Returns a compiled search with this agent's settings, for the collectors to run.

        Args:
            game: What `describe_game` returned.
            stepper: The object that simulates steps for a batch of states.
            oracle: The collector's object through which the searches call the network.
            signature: The network's signature; `None` when playing without one.
        """
        note_search(self)
        settings = self._rule() | {
            'n_simulations': self._n_simulations,
            'discount': self._discount,
            'value_width': self._value_width,
            'winning_reward': self._winning_reward,
            'n_quick': min(self._n_quick, self._n_simulations),
            'quick_share': self._quick_share,
        }
        below = entry_point_of(self._model, signature)
        estimates = [
            signature and _estimates(_Same(signature), game, type(self).__name__, entry_point)
            for entry_point in (below, below if self.plans_in_latents else None)
        ]
        return _forest.Search(settings, game, stepper, oracle, *estimates)

    def describe_game(self, action_space: Any, seats: Seats) -> Game:
        """Returns the numbers of actions and players, which searches must share to run together.

        Args:
            action_space: The environment's action space, which must be `Discrete`.
            seats: The numbering of the episode's players, which is made from the `info` of its reset.
        """
        n_actions = choices.count_actions(action_space, type(self).__name__)
        return Game(n_actions, int(action_space.start), seats.n_players, seats.n_values)

    def _memory(self, situation: Situation) -> '_Memory':
        if 'tree_search' not in situation.memory:
            seats = Seats(situation.info)
            game = self.describe_game(situation.env.action_space, seats)
            situation.memory['tree_search'] = _Memory(game, seats, first_seed(situation.rng))
        return situation.memory['tree_search']

    def _roots(
        self,
        game: Game,
        step: ArrayStep | None,
        oracle: Oracle,
        situations: list[Situation],
        memories: list['_Memory'],
    ) -> Generator[Request, PyTree, tuple[Stepper, Steps, list[int]]]:
        """Returns a stepper, the present states in its form, and the steps that are left in each."""
        stepper: Stepper
        size = len(situations)
        observations: PyTree = [each.observation for each in situations]
        legal = _stack_legal([*map(choices.legal_actions, situations)], game.n_actions)
        if legal is not None and not legal.any(1).all():
            raise choices.no_action()
        seats = [memory.seats for memory in memories]
        players = [own.of(each.info) for own, each in zip(seats, situations, strict=True)]
        limits = [array_steps.NO_LIMIT] * size
        if self.plans_in_latents:
            firsts = yield from oracle.follow([*map(self._model.start, situations)])
            observations = np.array([latent for latent, _ in firsts])
            states = latent_states(observations, np.array(players))
            stepper = LatentStepper(game, oracle, situations[0].signature)
        elif step is None:
            firsts = yield from oracle.follow([first_state(self._model, each) for each in situations])
            states = np.fromiter(firsts, object, size)
            # A model may make up a name for a player, which the episode's own seats must not keep.
            readers = [*zip(map(choices.legal_moves, situations), map(copy.copy, seats), strict=True)]
            stepper = ModelStepper(self._model, game, oracle, situations, readers)
        else:
            array_steps.draws_luck(situations[0].env, step, None if legal is None else legal[0])
            states = np.array([layers(each.env)[-1].array_state() for each in situations])
            observations = pytree.stack([*map(pytree.without_lists, observations)])
            stepper = ArrayStepper(step, game)
            limits = [max(1, array_steps.steps_left(each.env)) for each in situations]
        return stepper, root_steps(states, observations, legal, np.array(players)), limits


class SearchOrder(NamedTuple):
    """Stands in for all the requests of one move, so that whoever answers can run many searches at once."""

    agent: TreeSearch
    situation: Situation
    network: str | None = None


def tree_search_of(agent: Any) -> TreeSearch | None:
    """Returns the tree search that makes an agent's moves, unless its `act` is anything more than that."""
    return agent.act.__self__ if getattr(agent.act, '__func__', None) is TreeSearch.act else None


def root_steps(
    states: np.ndarray, observations: PyTree, legal: np.ndarray | None, players: np.ndarray
) -> Steps:
    """Returns the present states as a search takes them: as `Steps` that earned nothing and go on."""
    return Steps(states, observations, np.zeros(len(states)), np.zeros(len(states), bool), legal, players)


def first_seed(rng: np.random.Generator) -> int:
    """Returns the seed of an episode's first search. Each later one adds 1."""
    return int(rng.random() * 2**53) << 9


def _stack_legal(masks: list[np.ndarray | None], n_actions: int) -> np.ndarray | None:
    if all(mask is None for mask in masks):
        return None
    return np.array([np.ones(n_actions, bool) if mask is None else mask for mask in masks])


@dataclasses.dataclass
class _Memory:
    """What an episode keeps between searches.

    Attributes:
        kept: The last one's agent, time and tree.
        epsilon: Its chance of beginning to hold a move.
        held, n_held: The index of that move, and for how many more steps.
    """

    game: Game
    seats: Seats
    seed: int
    kept: tuple[Any, int, Any] = (None, 0, None)
    epsilon: float | None = None
    held: int = 0
    n_held: int = 0

    def next_seed(self) -> int:
        self.seed += 1
        return self.seed - 1


class _Same:
    """Stands for an object, as a key that compares by identity."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: Any) -> bool:
        return self.value is other.value


@functools.lru_cache(16)
def _estimates(signature: _Same, game: Game, agent: str, entry_point: str | None) -> Estimates:
    return Estimates(signature.value, game, agent, entry_point)


class _OneAtATime:
    """An oracle that yields plain requests, for an agent or a loop of the user's own to pass on."""

    def evaluate(
        self, estimates: Estimates, steps: Steps, rows: np.ndarray
    ) -> Generator[Request, PyTree, tuple[Sequence[np.ndarray], np.ndarray]]:
        given, answers = steps.observations, []
        for row in rows.tolist():
            masks = estimates.masks(None if steps.legal is None else steps.legal[row])
            observation = given[row] if type(given) is list else pytree.take(given, row)
            answers.append((yield Request(observation, masks, entry_point=estimates.entry_point)))
        heads = [head for head in _HEADS if head in answers[0]]
        outputs = pytree.stack([{head: each[head] for head in heads} for each in answers])
        legal = None if steps.legal is None else steps.legal[rows]
        return estimates.read(outputs, legal, len(rows)), np.arange(len(rows))

    def ask(self, inputs: PyTree, entry_point: str) -> Generator[Request, PyTree, PyTree]:
        return (yield Request(inputs, batched=True, entry_point=entry_point))

    def follow(
        self, thoughts: list[Generator[Request, PyTree, Any]]
    ) -> Generator[Request, PyTree, list[Any]]:
        results = []
        for thought in thoughts:
            results.append((yield from thought))
        return results
