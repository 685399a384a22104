"""PUCT, the tree search of AlphaZero."""

from collections.abc import Sequence
from typing import Any

from episodic_trainer.agents.search.tree import CACHE_SIZE, TreeSearch
from episodic_trainer.agents.simulators.model import Model
from episodic_trainer.config.registry import configurable
from episodic_trainer.core.errors import check_range


@configurable
class PUCTAgent(TreeSearch):
    """Plans each move by PUCT, the tree search of AlphaZero, guided by the heads 'value' and 'policy'.

    With A discrete actions, 'value' has the shape `[1]` and 'policy' `[A]`. The priors are the policy's
    probabilities, or its softmax if its kind is `ValueKind`. Without that head they are uniform. Without
    'value', a state's value is the best of its legal 'qualities'.

    A simulation descends by the largest `Q + c · prior · √N / (1 + n)`. N counts the node's visits and n the
    action's, and c starts at `exploration` and grows slowly with N. The simulation ends in a new state, whose
    value is predicted, or is 0 if the state is terminal. Random steps are sampled repeatedly.

    Q is scaled to [0, 1] by the extremes among a node's value and its tried actions, so that one setting
    suits any scale of reward. An untried action has a Q of 0. While every value is 0, as without a network, Q
    is scaled over the whole tree instead, and an untried action is as good as the best tried one.

    It records the root's 'value', and `[A]` 'qualities', 'action_histogram' (each action's fraction of the
    visits) and 'legal_actions'. An untried action's quality is the root's value, and an illegal one's is 0.

    Args:
        n_simulations: The number of simulations for each move. Each costs at most one row of a network call.
        discount: The discount for each step, from 0 to 1. Use the one that the value head is trained with.
        exploration: The weight of the priors against the returns found. If every step is rewarded, a longer
            line looks better to an untrained network, and below about 3 the search then follows its first
            line instead of comparing moves.
        root_noise: The fraction of Dirichlet noise in the root's priors, from 0 to 1.
        root_noise_alpha: That noise's concentration. A smaller one puts the noise on fewer actions.
        temperature: The move is sampled in proportion to `visits ** (1 / temperature)`; 0 takes the most
            visited.
        model: The planning model; `None` plans in copies of the environment.
        value_range: The lowest and highest value, such as `(-1, 1)` in a game. Q is then scaled by these, so
            that small differences stay small, and an untried action has the node's value.
        winning_reward: The final reward that means a win, which nothing can improve on: 1 in most games. If
            it is set, proven wins, losses and draws are backed up, and a search ends once its root is proven.
        reuse_subtree: Whether a search starts from the last search's subtree under the moves that were played
            since. It then adds `n_simulations` more.
        n_quick_simulations: If set, a random `quick_share` of the moves get only this many simulations. The
            agent then records 'full_search', by which `weight_full_search` keeps those moves out of the
            policy's training.
        quick_share: The fraction of the moves that get a quick search.
        cache_size: The most bytes for caching the network's outputs by position; 32 MiB by default. 0 turns
            the cache off, which a network that answers at random needs.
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
        value_range: Sequence[float] | None = None,
        winning_reward: float | None = None,
        reuse_subtree: bool = False,
        n_quick_simulations: int | None = None,
        quick_share: float = 0.75,
        cache_size: int = CACHE_SIZE,
    ) -> None:
        super().__init__(
            n_simulations,
            discount,
            model,
            value_range=value_range,
            winning_reward=winning_reward,
            reuse_subtree=reuse_subtree,
            n_quick_simulations=n_quick_simulations,
            quick_share=quick_share,
            cache_size=cache_size,
        )
        self._exploration = check_range('exploration', exploration)
        self._root_noise = check_range('root_noise', root_noise, high=1)
        self._root_noise_alpha = check_range('root_noise_alpha', root_noise_alpha, low=1e-6)
        self._temperature = check_range('temperature', temperature)

    def _rule(self) -> dict[str, Any]:
        return {
            'is_gumbel': False,
            'exploration': self._exploration,
            'root_noise': self._root_noise,
            'noise_alpha': self._root_noise_alpha,
            'temperature': self._temperature,
        }
