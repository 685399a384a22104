"""PUCT, the tree search of AlphaZero."""

import itertools
import math
from collections.abc import Generator

import numpy as np

from episodic_trainer.agents.search.tree import Tree, TreeNode
from episodic_trainer.agents.simulators.model import Model, check_model
from episodic_trainer.config.registry import configurable
from episodic_trainer.core.errors import check_count, check_range
from episodic_trainer.core.head_kinds import sample_index, sharpen
from episodic_trainer.core.protocols import Decision, Request, Situation
from episodic_trainer.core.pytree import PyTree


@configurable
class PUCTAgent:
    """Plans each move by tree search, guided by the heads 'value' `[1]` and 'policy' `[A]`.

    A simulation descends by the largest `Q + exploration · prior · √N / (1 + n)`, where Q is scaled to
    [0, 1] by the extremes in the tree, so that one setting suits any scale of reward. It ends in a new
    state, whose value is predicted, or 0 if it is terminal. Random steps are sampled repeatedly.
    The priors are the policy's probabilities, or its softmax if it is declared to be of `ValueKind`.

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
        temperature: The move is sampled in proportion to `visits ** (1 / temperature)`; 0 takes the most
            visited.
        model: What to plan with; by default the environment.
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
        model: Model | None = None,
    ) -> None:
        self._n_simulations = check_count('n_simulations', n_simulations)
        self._discount = check_range('discount', discount, high=1)
        self._exploration = check_range('exploration', exploration)
        self._root_noise = check_range('root_noise', root_noise, high=1)
        self._root_noise_alpha = check_range('root_noise_alpha', root_noise_alpha, low=1e-6)
        self._temperature = check_range('temperature', temperature)
        self._model = check_model(model)

    def act(self, situation: Situation) -> Generator[Request, PyTree, Decision]:
        tree, rng = Tree(situation, self._model, self._discount, 'PUCTAgent'), situation.rng
        yield from tree.start()
        root = tree.root
        if self._root_noise:
            noise = rng.dirichlet([self._root_noise_alpha] * len(root.actions)).tolist()
            root.priors = [p + self._root_noise * (x - p) for p, x in zip(root.priors, noise, strict=True)]

        def select(node: TreeNode) -> int:
            # Scaling the bonus up to the range of Q is the same as scaling Q down to [0, 1].
            spread = tree.high - tree.low if tree.high > tree.low else 1.0
            return _select(node, self._exploration * spread, rng)

        for _ in range(self._n_simulations):
            yield from tree.simulate(select)

        shares = [visits / self._n_simulations for visits in root.visits]
        value = sum(share * quality for share, quality in zip(shares, root.qualities, strict=True))
        qualities = [q if visits else value for q, visits in zip(root.qualities, root.visits, strict=True)]
        chances = sharpen(shares, self._temperature)
        if not self._temperature:  # Among the most visited, the best.
            best = max(q for q, chance in zip(qualities, chances, strict=True) if chance)
            ties = [chance * (q == best) for q, chance in zip(qualities, chances, strict=True)]
            chances = sharpen(ties, 0.0)
        action = tree.first_action + root.actions[sample_index(chances, rng)]
        return action, tree.agent_info(value, qualities, shares)


def _select(node: TreeNode, exploration: float, rng: np.random.Generator) -> int:
    """Returns the index of the action to simulate. An untried one counts as good as the best tried."""
    visits, qualities = node.visits, node.qualities
    total = sum(visits)
    bonus = exploration * math.sqrt(total + 1)
    untried = max(itertools.compress(qualities, visits)) if total and 0 in visits else 0.0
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
