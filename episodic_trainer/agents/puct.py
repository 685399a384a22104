"""PUCT tree search for one player, in copies of the environment.

The search handles one node at a time, where NumPy's overhead would outweigh its work, so it keeps
its statistics in lists of floats.
"""

import math
import pickle
from collections.abc import Generator, Sequence
from typing import Any

import numpy as np

from episodic_trainer.agents import choosing
from episodic_trainer.agents.copying import copy_env
from episodic_trainer.data.config import configurable
from episodic_trainer.data.errors import DivergenceError, UsageError, check_count, check_range
from episodic_trainer.data.imports import gym
from episodic_trainer.data.protocols import Decision, Request, Situation
from episodic_trainer.data.pytree import PyTree


class _Node:
    """A state of the environment. Its lists have an entry for each legal action.

    Attributes:
        env: An environment in this state, which is never stepped.
        reward: What the step into this state earned.
        value: The network's estimate; 0 if the state is terminal.
        actions: The legal actions; none if the episode ends here.
        priors: The network's probabilities.
        visits: How many simulations took each action.
        qualities: Their mean discounted returns.
        children: Where each action leads: a node, a `_Chance`, or `None` if it is untried.
    """

    __slots__ = ('actions', 'children', 'env', 'priors', 'qualities', 'reward', 'value', 'visits')

    def __init__(self, env: Any, reward: float) -> None:
        self.env, self.reward, self.value = env, reward, 0.0
        self.actions: Sequence[int] = ()

    def open(self, actions: Sequence[int], priors: list[float]) -> None:
        self.actions, self.priors = actions, priors
        self.visits = [0] * len(actions)
        self.qualities = [0.0] * len(actions)
        self.children: list[_Node | _Chance | None] = [None] * len(actions)


class _Chance:
    """The outcomes seen of an action whose step drew random numbers: each once, and as often as drawn."""

    def __init__(self) -> None:
        self.distinct: dict[bytes, _Node] = {}
        self.drawn: list[_Node] = []


@configurable
class PUCTAgent:
    """Plans each move by tree search, guided by the heads 'value' `[1]` and 'policy' `[A]` (probabilities).

    A simulation descends by the largest `Q + exploration · prior · √N / (1 + n)`, where Q is scaled to
    [0, 1] by the extremes in the tree, so that one setting suits any scale of reward. It ends in a new
    state, worth its predicted value, or 0 if it is terminal. Random steps are sampled repeatedly.

    It records the root's 'value', and `[A]` 'qualities', 'action_histogram' (the shares of the visits)
    and 'legal_actions'. An untried action's quality is the root's value, and an illegal one's is 0.

    Args:
        n_simulations: Simulations for each move. Each costs at most one network call.
        discount: Should be the one that the value head is trained with.
        exploration: The weight of the priors against the returns found. Where every step is rewarded,
            a longer line looks better to an untrained network, and below about 3 the search follows
            its first line rather than comparing moves.
        root_noise: The share of Dirichlet noise in the root's priors.
        root_noise_alpha: That noise's concentration; smaller is spikier.
        temperature: The move is drawn in proportion to `visits ** (1 / temperature)`; 0 takes the most
            visited.
    """

    def __init__(
        self,
        *,
        n_simulations: int = 16,
        discount: float = 0.99,
        exploration: float = 4.0,
        root_noise: float = 0.0,
        root_noise_alpha: float = 1.0,
        temperature: float = 0.0,
    ) -> None:
        self._n_simulations = check_count('n_simulations', n_simulations)
        self._discount = check_range('discount', discount, high=1)
        self._exploration = check_range('exploration', exploration)
        self._root_noise = check_range('root_noise', root_noise, high=1)
        self._root_noise_alpha = check_range('root_noise_alpha', root_noise_alpha, low=1e-6)
        self._temperature = check_range('temperature', temperature)

    def act(self, situation: Situation) -> Generator[Request, PyTree, Decision]:
        if 'puct_model' not in situation.memory:
            situation.memory['puct_model'] = _Model(situation)
        model: _Model = situation.memory['puct_model']
        rng, n_actions = situation.rng, model.n_actions

        root = _Node(copy_env(situation.env, rng), reward=0.0)
        yield from model.evaluate(root, situation.observation, situation.info)
        if self._root_noise:
            noise = rng.dirichlet([self._root_noise_alpha] * len(root.actions)).tolist()
            root.priors = [p + self._root_noise * (x - p) for p, x in zip(root.priors, noise, strict=True)]
        yield from self._search(root, model, rng)

        shares = [visits / self._n_simulations for visits in root.visits]
        value = sum(share * quality for share, quality in zip(shares, root.qualities, strict=True))
        qualities = [q if visits else value for q, visits in zip(root.qualities, root.visits, strict=True)]
        chances = choosing.sharpen(shares, self._temperature)
        if not self._temperature:  # Among the most visited, the best.
            best = max(q for q, chance in zip(qualities, chances, strict=True) if chance)
            ties = [chance * (q == best) for q, chance in zip(qualities, chances, strict=True)]
            chances = choosing.sharpen(ties, 0.0)
        return root.actions[choosing.draw(chances, rng)], {
            'value': np.float32(value),
            'qualities': choosing.per_action(qualities, root.actions, n_actions),
            'action_histogram': choosing.per_action(shares, root.actions, n_actions),
            'legal_actions': choosing.per_action([1] * len(shares), root.actions, n_actions) > 0,
        }

    def _search(
        self, root: _Node, model: '_Model', rng: np.random.Generator
    ) -> Generator[Request, PyTree, None]:
        discount, low, high = self._discount, math.inf, -math.inf
        for _ in range(self._n_simulations):
            # Scaling the bonus up to the range of Q is the same as scaling Q down to [0, 1].
            exploration = self._exploration * (high - low if high > low else 1.0)
            node, path = root, []
            while node.actions:
                index = _select(node, exploration, rng)
                child, unseen = node.children[index], None
                if type(child) is not _Node:
                    child, unseen = model.step(node, index)
                path.append((node, index, child.reward))
                node = child
                if unseen:
                    yield from model.evaluate(node, *unseen)
                    break
            return_ = node.value
            for node, index, reward in reversed(path):
                return_ = reward + discount * return_
                node.visits[index] += 1
                quality = node.qualities[index] + (return_ - node.qualities[index]) / node.visits[index]
                node.qualities[index] = quality
                if quality < low:
                    low = quality
                if quality > high:
                    high = quality


def _select(node: _Node, exploration: float, rng: np.random.Generator) -> int:
    """Returns the index of the action to simulate. An untried one counts as good as the best tried."""
    visits, qualities = node.visits, node.qualities
    bonus = exploration * math.sqrt(sum(visits) + 1)
    untried = max([q for q, n in zip(qualities, visits, strict=True) if n], default=0.0) if 0 in visits else 0
    best, best_score, ties = 0, -math.inf, 1
    for index, prior in enumerate(node.priors):
        n = visits[index]
        score = (qualities[index] if n else untried) + bonus * prior / (1 + n)
        if score > best_score:
            best, best_score, ties = index, score, 1
        elif score == best_score:
            ties += 1
            if rng.random() * ties < 1:
                best = index
    return best


class _Model:
    """Grows the tree: copies of the environment say what follows, and the network what it is worth."""

    def __init__(self, situation: Situation) -> None:
        space, signature = situation.env.action_space, situation.signature
        if not isinstance(space, gym.spaces.Discrete):
            raise UsageError(f'PUCTAgent needs Discrete actions, but they are {space}. Use PolicyAgent.')
        self.n_actions = int(space.n)
        self._signature, self._rng = signature, situation.rng
        self._player = situation.info.get('player')
        if signature is None:
            return
        if signature.is_recurrent:
            raise UsageError('PUCTAgent cannot plan with a recurrent network. Use PolicyAgent.')
        for path, shapes in (('value', [(1,), ()]), ('policy', [(self.n_actions,)])):
            shape = signature.heads[choosing.find_head(signature, path, 'PUCTAgent')].output.shape
            if shape not in shapes:
                raise UsageError(f"PUCTAgent needs head '{path}' to have shape {shapes[0]}, not {shape}.")

    def step(self, node: _Node, index: int) -> tuple[_Node, tuple[PyTree, dict[str, Any], bool] | None]:
        """Returns an action's outcome, and the arguments of `evaluate` if it has yet to be evaluated."""
        rng, chance = self._rng, node.children[index]
        # Where outcomes seldom repeat, most visits must go to known ones, or the tree would never deepen.
        if isinstance(chance, _Chance) and len(chance.distinct) ** 2 > 4 * node.visits[index]:
            return chance.drawn[int(rng.random() * len(chance.drawn))], None
        before = rng.bit_generator.state
        env = copy_env(node.env, rng)
        observation, reward, terminated, truncated, info = env.step(node.actions[index])
        child = new = _Node(env, float(reward))
        if chance is None and rng.bit_generator.state == before:
            node.children[index] = new
        else:
            if not isinstance(chance, _Chance):
                chance = node.children[index] = _Chance()
            child = chance.distinct.setdefault(pickle.dumps((observation, new.reward, terminated)), new)
            chance.drawn.append(child)
        return child, (observation, info, truncated) if child is new and not terminated else None

    def evaluate(
        self, node: _Node, observation: PyTree, info: dict[str, Any], truncated: bool = False
    ) -> Generator[Request, PyTree, None]:
        """Gives a state that is not terminal its value and, unless time is up, its actions."""
        if info.get('player') != self._player:
            raise UsageError("PUCTAgent plans for one player, but info['player'] changes between moves.")
        legal = choosing.legal_mask(info, self.n_actions) if info else None
        if self._signature is None:
            policy = [1.0] * self.n_actions
        else:
            outputs = yield Request(observation, choosing.head_masks(self._signature, legal))
            node.value, policy = outputs['value'].item(), outputs['policy'].tolist()
            if not math.isfinite(node.value + sum(policy)):
                raise DivergenceError(
                    f'PUCTAgent cannot plan with the value {node.value} and the policy {policy}. Check the '
                    'observations for NaN and infinity, or train with a lower learning rate.'
                )
            if min(policy) < 0:
                raise UsageError(
                    f"PUCTAgent needs probabilities from head 'policy', but got {policy}. "
                    'Give that head a softmax activation.'
                )
        if not truncated:
            actions = choosing.allowed_actions(legal, self.n_actions)
            if legal is not None:
                policy = [policy[action] for action in actions]
            total = sum(policy)
            node.open(actions, [p / total for p in policy] if total else [1 / len(policy)] * len(policy))
