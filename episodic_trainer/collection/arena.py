"""Playing every pair of several players, to rate them."""

import itertools
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from episodic_trainer.collection.elo import fit_elo, independent_games, margin
from episodic_trainer.collection.matches import Contestant, game_score, play_seats
from episodic_trainer.collection.play import EnvFn, check_agent, check_env_fn
from episodic_trainer.config.registry import configurable
from episodic_trainer.core.episodes import Episode
from episodic_trainer.core.errors import UsageError, check_choice, check_count, wrong_value
from episodic_trainer.core.players import PLAYER_REWARDS
from episodic_trainer.core.protocols import Agent
from episodic_trainer.envs.make import close_env
from episodic_trainer.envs.variables import digest, env_name
from episodic_trainer.support.imports import gym
from episodic_trainer.support.seeds import derived_seed, seeded_globals


@configurable
def play_arena(
    env_fn: EnvFn | str,
    players: Mapping[str, Agent | tuple[Agent, Any]],
    *,
    n_games: int = 100,
    random_opening: int | None = None,
    anchor: str | None = None,
    seed: int = 0,
    n_envs: int = 128,
    default_max_steps: int | None = None,
    on_match: Callable[[dict[str, Any]], object] | None = None,
) -> dict[str, Any]:
    """Plays a match between each pair of players, and returns their Elo ratings with 95% intervals.

    The result has 'anchor', 'random_opening', 'players' (best first) and 'matches', as plain data.

    Args:
        env_fn: A function that makes the game, or its id. The game must give `info['player']`, and with three
            or more players also `info['player_rewards']`.
        players: Two or more players by name. Each is an agent or an `(agent, predictor)` pair, whose
            predictor may also be a network or a dict of them.
        n_games: The number of games for each pair, rounded up so that every seat is played equally often.
        random_opening: The most random moves before a game. By default 4, if the actions are `Discrete`.
        anchor: The name of the player whose rating is 0. By default the first.
        seed: The seed of the environments, the openings and the agents.
        n_envs: How many games to play at once, sharing network calls.
        default_max_steps: If the game has no time limit, it is truncated after this many moves.
        on_match: A function that is called with each entry of 'matches' as soon as that match ends.
    """
    if not isinstance(players, Mapping) or len(players) < 2 or not all(isinstance(k, str) for k in players):
        raise wrong_value('players', 'a dict of two or more, by name', players)
    names, contestants = list(players), [_contestant(*each) for each in players.items()]
    zero = 0 if anchor is None else names.index(check_choice('anchor', anchor, names))
    env_fn, n_games, seed = (
        check_env_fn(env_fn),
        check_count('n_games', n_games),
        check_count('seed', seed, 0),
    )
    env = env_fn()
    n_seats = count_seats(env, env.reset(seed=0)[1])
    close_env(env)
    if random_opening is None:
        random_opening = 4 if isinstance(env.action_space, gym.spaces.Discrete) else 0
    random_opening = check_count('random_opening', random_opening, 0)
    options: dict[str, Any] = {
        'random_opening': random_opening,
        'n_envs': n_envs,
        'default_max_steps': default_max_steps,
    }

    points, matches = np.zeros((len(names), len(names))), []
    for i, j in itertools.combinations(range(len(names)), 2):
        try:
            with seeded_globals(own_seed := derived_seed(seed, i, j)):
                result = _play_pair(
                    env_fn, contestants[i], contestants[j], n_seats, n_games, seed=own_seed, **options
                )
        except UsageError as error:
            raise type(error)(f'In the match of {names[i]} and {names[j]}: {error}') from error
        matches.append({'player': names[i], 'opponent': names[j]} | result)
        points[i, j], points[j, i] = result['independent_games'] * np.array(
            [result['score'], 1 - result['score']]
        )
        if on_match is not None:
            on_match(matches[-1])
    rated = _rated(names, points, zero, matches)
    return {'anchor': names[zero], 'random_opening': random_opening, 'players': rated, 'matches': matches}


def _contestant(name: str, player: Any) -> Contestant:
    agent, predictor = player if isinstance(player, tuple) and len(player) == 2 else (player, None)
    return Contestant(check_agent(agent, f"The agent of '{name}'"), predictor)


def _play_pair(
    env_fn: EnvFn, one: Contestant, other: Contestant, n_seats: int, n_games: int, **options: Any
) -> dict[str, Any]:
    """Plays rounds, each of which is one opening from every seat, and counts them from the side of `one`."""
    # Among three or more, one against all the others is no even match, so each takes that part.
    pairings = [(one, other)] if n_seats == 2 else [(one, other), (other, one)]
    n_rounds = -(-n_games // (n_seats * len(pairings)))
    played = [play_seats(env_fn, *each, n_episodes=n_rounds * n_seats, **options) for each in pairings]
    scores = np.reshape([[*map(game_score, games)] for games in played], (-1, n_rounds, n_seats))
    scores = np.hstack([scores[0], *(1 - scores[1:])])
    rounds = [
        tuple(_course(game) for games in played for game in games[start : start + n_seats])
        for start in range(0, n_rounds * n_seats, n_seats)
    ]
    return {
        'games': scores.size,
        'won': int((scores > 0.5).sum()),
        'drawn': int((scores == 0.5).sum()),
        'lost': int((scores < 0.5).sum()),
        'score': float(scores.mean()),
        'independent_games': independent_games(scores, rounds),
    }


def count_seats(env: Any, info: Mapping[str, Any]) -> int:
    """Returns how many play a game whose reset gave `info`, and refuses an environment that is none."""
    if 'player' not in info:
        raise UsageError(
            f"{env_name(env)} gives no info['player'], so it is not a game of turns for several players. "
            'For a task of one player, use evaluate.'
        )
    return len(info.get(PLAYER_REWARDS, (0, 0)))


def _course(game: Episode) -> Hashable:
    steps = game.transition_batch
    return tuple(digest([steps.observation, steps.action, steps.reward]))


def _rated(names: list[str], points: np.ndarray, zero: int, matches: list[Any]) -> list[dict[str, Any]]:
    ratings, covariance = fit_elo(points, {zero: 0.0})
    order, rows = np.argsort(-ratings, kind='stable').tolist(), []
    for index, following in itertools.zip_longest(order, order[1:]):
        name, elo, error = names[index], float(ratings[index]), margin(covariance, index, zero)
        own = [each for each in matches if name in (each['player'], each['opponent'])]
        scores = [each['score'] if each['player'] == name else 1 - each['score'] for each in own]
        is_last = following is None
        rows.append(
            {
                'name': name,
                'elo': elo,
                'low': elo - error,
                'high': elo + error,
                'lead': None if is_last else elo - float(ratings[following]),
                'lead_margin': None if is_last else margin(covariance, index, following),
                'score': float(np.mean(scores)),
                'games': sum(each['games'] for each in own),
            }
        )
    return rows
