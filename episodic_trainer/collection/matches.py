"""Playing an agent against an opponent, which is how strength in a game is measured."""

import dataclasses
from collections.abc import Generator
from typing import Any

from episodic_trainer.collection.play import EnvFn, check_agent, iter_episodes
from episodic_trainer.collection.rollout import ask
from episodic_trainer.config.registry import configurable
from episodic_trainer.core.episodes import Episode
from episodic_trainer.core.errors import UsageError, check_count
from episodic_trainer.core.players import signed_discount
from episodic_trainer.core.protocols import Agent, Decision, Request, Situation
from episodic_trainer.core.pytree import PyTree


@configurable
def play_match(
    env_fn: EnvFn | str,
    agent: Agent,
    opponent: Agent,
    predictor: Any = None,
    *,
    seed: int = 0,
    n_episodes: int = 2,
    first_episode: int = 0,
    n_envs: int = 16,
    default_max_steps: int | None = None,
) -> list[Episode]:
    """Plays games of two players, in which `agent` is player 0 and player 1 by turns.

    Each episode's `return_` is from the agent's side, `solved` says whether that is above 0, and
    `info['player']` is the agent's side. The opponent plays without a network. The other arguments are
    those of `iter_episodes`.
    """
    check_agent(agent, 'agent')
    check_agent(opponent, 'opponent')
    n_episodes, seed = check_count('n_episodes', n_episodes), check_count('seed', seed, 0)
    episodes: list[Any] = [None] * n_episodes
    first_episode = check_count('first_episode', first_episode, 0)
    for start in range(min(2, n_episodes)):
        first, side = divmod(first_episode + start, 2)
        pair, n = _Pair(agent, opponent, side), len(episodes[start::2])
        games = iter_episodes(
            env_fn,
            pair,
            predictor,
            seed=2 * seed + side,
            n_episodes=n,
            first_episode=first,
            n_envs=n_envs,
            default_max_steps=default_max_steps,
        )
        episodes[start::2] = [_from_side(game, side) for game in games]
    return episodes


@dataclasses.dataclass
class _Pair:
    agent: Agent
    opponent: Agent
    side: int

    def act(self, situation: Situation) -> Generator[Request, PyTree, Decision]:
        player = situation.info.get('player')
        if player not in (0, 1):
            raise UsageError(
                f"A match needs a game whose info['player'] is 0 or 1, but it is {player!r}. "
                'For one player, use play and no opponent.'
            )
        agent = self.agent
        if player != self.side:
            agent, memory = self.opponent, situation.memory.setdefault('opponent', {})
            situation = dataclasses.replace(situation, signature=None, signatures={}, memory=memory)
        action, _ = yield from ask(agent, situation)
        return action, {}  # The two may record different things.


def _from_side(episode: Episode, side: int) -> Episode:
    steps = episode.transition_batch
    return_ = float(signed_discount(1.0, side, steps.agent_info['player']) @ steps.reward) + 0.0  # Not -0.0.
    return dataclasses.replace(
        episode, return_=return_, solved=return_ > 0, info=episode.info | {'player': side}
    )
