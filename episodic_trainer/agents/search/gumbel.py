"""Gumbel search (Danihelka et al., 2022), which improves on the network with very few simulations."""

from collections.abc import Sequence
from typing import Any

from episodic_trainer.agents.search.tree import CACHE_SIZE, TreeSearch
from episodic_trainer.agents.simulators.model import Model
from episodic_trainer.config.registry import configurable
from episodic_trainer.core.errors import check_count, check_range

_TIE_BREAK = 1e-9


@configurable
class GumbelAgent(TreeSearch):
    """Plans each move by Gumbel search, which improves on the network with very few simulations.

    It uses the same heads as `PUCTAgent`. At the root it samples candidate actions from the policy without
    replacement, shares the simulations among them, and repeatedly drops the worse half. The last one left is
    played.

    Below the root, visits follow the improved policy, `softmax(log prior + σ(Q))`. There σ(Q) is
    `(50 + the most visits) · value_scale · Q`, with Q scaled to [0, 1] by the extremes among the node's
    actions. An untried action's Q is completed by an estimate of the state's value.

    It records the improved policy as 'action_histogram', the completed 'qualities', their mean under that
    policy as 'value', and 'legal_actions'.

    Args:
        n_simulations: The number of simulations for each move. Each costs at most one row of a network call.
        n_candidates: The most actions that are considered at the root.
        discount: The discount for each step, from 0 to 1. Use the one that the value head is trained with.
        value_scale: The weight of the returns found against the priors.
        root_noise: The scale of the Gumbel noise. 1 explores as the policy does; use 0 to evaluate.
        epsilon: The chance of playing a uniformly random legal move instead. The search's results are still
            recorded.
        longest_hold: Above 1, such a random move is repeated while it is legal, for up to this many steps: k
            or more with the chance 1/k. That could cut every episode short, so half of the episodes then make
            no random move, and each of the others samples its own chance, from 0 to `epsilon`.
        model: The planning model; `None` plans in copies of the environment.
        value_range: The lowest and highest value, such as `(-1, 1)` in a game. Q is then scaled by these, so
            that small differences stay small.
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
        n_candidates: int = 16,
        discount: float = 0.99,
        value_scale: float = 0.1,
        root_noise: float = 1.0,
        epsilon: float = 0.0,
        longest_hold: int = 1,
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
        self._n_candidates = check_count('n_candidates', n_candidates)
        self._value_scale = check_range('value_scale', value_scale)
        self._root_noise = check_range('root_noise', root_noise)
        self._epsilon = check_range('epsilon', epsilon, high=1)
        self._longest_hold = check_count('longest_hold', longest_hold)

    def _rule(self) -> dict[str, Any]:
        return {
            'is_gumbel': True,
            'n_candidates': min(self._n_candidates, self._n_simulations),
            'value_scale': self._value_scale,
            'root_noise': max(self._root_noise, _TIE_BREAK),
            'epsilon': self._epsilon if self._longest_hold == 1 else 0.0,
        }
