"""Playing an agent against an opponent, which is how strength in a game is measured."""

import dataclasses
from collections.abc import Generator
from typing import Any, NamedTuple

import numpy as np

from episodic_trainer.collection.play import EnvFn, check_agent, iter_episodes
from episodic_trainer.collection.requests import Answerer, on_behalf
from episodic_trainer.collection.rollout import ask
from episodic_trainer.config.registry import configurable
from episodic_trainer.core.episodes import Episode
from episodic_trainer.core.errors import UsageError, check_count
from episodic_trainer.core.players import PLAYER_REWARDS, signed_discount
from episodic_trainer.core.protocols import AGENT, Agent, Decision, Predicts, Situation
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.core.signatures import NetworkSignature

OPPONENT = 'opponent'
"""Among the networks of a match, the name of the opponent's."""


class Contestant(NamedTuple):
    """An agent, with what answers its requests: a predictor or a network, a dict of them, or nothing."""

    agent: Agent
    predictor: Predicts | dict[str, Predicts] | None = None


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
    random_opening: int = 0,
) -> list[Episode]:
    """Returns games in which `agent` takes each seat in turn, and `opponent` takes all the other seats.

    Each episode's `return_` is the agent's, `solved` says whether that is higher than every other player's,
    and `info['player']` is the agent's seat.

    Args:
        env_fn: A function that makes the game, or its id. The game must give `info['player']`, and with three
            or more players also `info['player_rewards']`.
        agent: The agent whose results are reported.
        opponent: The agent that it plays against.
        predictor: The agent's predictor or network, in which case the opponent has none. Or a dict
            `{'agent': ..., 'opponent': ...}`, in which either entry may be left out, or be a dict of that
            side's networks.
        seed: The seed of the environments, the openings and both agents.
        n_episodes: How many games to play, over all seats.
        first_episode: The number of the first game, to continue a seed's games from there.
        n_envs: How many games to play at once, sharing network calls.
        default_max_steps: If the game has no time limit, it is truncated after this many moves.
        random_opening: Each game begins after a random number of random legal moves, from 0 up to this. Each
            opening is played once from every seat, so that its advantage cancels out.
    """
    ours, theirs = predictor, None
    if isinstance(predictor, dict) and any(isinstance(each, dict) for each in predictor.values()):
        if not predictor.keys() <= {AGENT, OPPONENT}:
            raise UsageError(
                f"With a dict of networks for a side, predictor may have only the keys '{AGENT}' and "
                f"'{OPPONENT}', but it has {list(predictor)}. Put the others in their side's dict."
            )
        ours, theirs = predictor.get(AGENT), predictor.get(OPPONENT)
    elif isinstance(predictor, dict) and OPPONENT in predictor:
        given = {name: each for name, each in predictor.items() if each is not None}
        ours, theirs = given if given.keys() - {OPPONENT} else None, given.get(OPPONENT)
    return play_seats(
        env_fn,
        Contestant(agent, ours),
        Contestant(opponent, theirs),
        seed=seed,
        n_episodes=n_episodes,
        first_episode=first_episode,
        random_opening=random_opening,
        n_envs=n_envs,
        default_max_steps=default_max_steps,
    )


def play_seats(
    env_fn: EnvFn | str,
    ours: Contestant,
    theirs: Contestant,
    *,
    seed: int,
    n_episodes: int,
    first_episode: int = 0,
    random_opening: int = 0,
    whole_rounds: bool = False,
    **options: Any,
) -> list[Episode]:
    """Is `play_match` for contestants. `whole_rounds` adds games until each seat has had as many."""
    sides = _Side(ours, AGENT), _Side(theirs, OPPONENT)
    n_episodes, seed = check_count('n_episodes', n_episodes), check_count('seed', seed, 0)
    first_episode = check_count('first_episode', first_episode, 0)

    def play_all(n_seats: int) -> list[Episode]:
        episodes: list[Any] = [None] * (n_episodes + whole_rounds * (-n_episodes % n_seats))
        for start in range(min(n_seats, len(episodes))):
            first, seat = divmod(first_episode + start, n_seats)
            games = iter_episodes(
                env_fn,
                _Table(*sides, seat, n_seats),
                _networks(*sides),
                seed=seed if random_opening else n_seats * seed + seat,
                n_episodes=len(episodes[start::n_seats]),
                first_episode=first,
                random_opening=random_opening,
                **options,
            )
            episodes[start::n_seats] = [_from_seat(game, seat) for game in games]
        return episodes

    try:
        return play_all(2)
    except _MoreSeats as found:  # Asking beforehand would reset the environment once more than is played.
        n_seats = found.n_seats
    return play_all(n_seats)


def seat_returns(episode: Episode) -> np.ndarray:
    """Returns each player's return in a game, as `[P]`."""
    steps = episode.transition_batch
    if PLAYER_REWARDS in steps.agent_info:
        return steps.agent_info[PLAYER_REWARDS].sum(0)
    return np.array(
        [signed_discount(1.0, seat, steps.agent_info['player']) @ steps.reward for seat in (0, 1)]
    )


def game_score(episode: Episode) -> float:
    """Returns the agent's score in a match's game: 1, 0.5 or 0 against each other seat, averaged."""
    returns, seat = seat_returns(episode), episode.info['player']
    return float(0.5 + 0.5 * np.sign(returns[seat] - np.delete(returns, seat)).mean())


class _MoreSeats(Exception):
    """The first position has shown that the game is not for two."""

    def __init__(self, n_seats: int) -> None:
        self.n_seats = n_seats


class _Side:
    """A contestant, who sees only its own networks. Among both sides', they are 'name' and 'name/model'."""

    def __init__(self, contestant: Contestant, name: str) -> None:
        self._agent, self._name = check_agent(contestant.agent, name), name
        own = Answerer(contestant.predictor)
        self.signature, self._signatures = own.signature, own.signatures
        named = (
            contestant.predictor if isinstance(contestant.predictor, dict) else {AGENT: contestant.predictor}
        )
        self.networks: dict[str, Any] = {}
        if self.signature is not None:
            self.networks = {f'{name}/{key}': each for key, each in named.items() if key != AGENT}
            self.networks[name] = named.get(AGENT, next(iter(named.values())))

    def decide(self, situation: Situation, memory: dict[str, Any]) -> Generator[Any, Any, Decision]:
        own = dataclasses.replace(
            situation, signature=self.signature, signatures=self._signatures, memory=memory
        )
        thinking = ask(self._agent, own)
        return on_behalf(thinking, self._name) if self.networks else thinking


@dataclasses.dataclass
class _NoNetwork:
    """Stands for the agent's network where only the opponent has one."""

    signature: NetworkSignature

    def predict(self, inputs: PyTree, masks: PyTree = None) -> PyTree:
        raise UsageError(
            f"The agent asked the network, but only the opponent has one. Add the key '{AGENT}'."
        )


def _networks(ours: _Side, theirs: _Side) -> dict[str, Any] | None:
    if ours.signature is None and theirs.signature is not None:
        return {AGENT: _NoNetwork(theirs.signature)} | theirs.networks
    return ours.networks | theirs.networks or None


@dataclasses.dataclass
class _Table:
    """An agent that hands each move to the side whose turn it is."""

    ours: _Side
    theirs: _Side
    seat: int
    n_seats: int

    def act(self, situation: Situation) -> Generator[Any, Any, Decision]:
        player, memory = situation.info.get('player'), situation.memory
        n_seats = len(situation.info.get(PLAYER_REWARDS, (0, 0)))
        if n_seats > 2 == self.n_seats:
            raise _MoreSeats(n_seats)
        if n_seats != self.n_seats:
            raise UsageError(
                f"A match needs info['{PLAYER_REWARDS}'] to have a number for each of two or more players, "
                f'as many at every step, but it is {situation.info.get(PLAYER_REWARDS)!r}.'
            )
        if player not in range(n_seats):
            seats = '0 or 1' if n_seats == 2 else f'from 0 to {n_seats - 1}'
            raise UsageError(
                f"A match needs a game whose info['player'] is {seats}, but it is {player!r}. For one "
                f"player, use play and no opponent. A game for three or more gives info['{PLAYER_REWARDS}']."
            )
        if player == self.seat:
            action, _ = yield from self.ours.decide(situation, memory)
        else:  # Each of its seats remembers by itself.
            action, _ = yield from self.theirs.decide(situation, memory.setdefault(f'seat {player}', {}))
        return action, {}  # The two may record different things.


def _from_seat(episode: Episode, seat: int) -> Episode:
    returns = seat_returns(episode)
    return dataclasses.replace(
        episode,
        return_=float(returns[seat]) + 0.0,  # Not -0.0.
        solved=bool(returns[seat] > np.delete(returns, seat).max()),
        info=episode.info | {'player': seat},
    )
