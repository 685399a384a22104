"""Plays a run of an OpenSpiel game against rollout MCTS, from each seat in turn: alone, and with its search.

Usage: python benchmarks/against_mcts.py RUN [--n_games 200] [--n_rollouts 100]
"""

import argparse
from typing import Any

import numpy as np
from connect_four import RolloutBot

import episodic_trainer as et


class OpenSpielBot(RolloutBot):
    """The same bot, in an `open_spiel_env`."""

    def state_of(self, env: Any) -> Any:
        return env.unwrapped.state.clone()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument('run', metavar='RUN')
    parser.add_argument('--n_games', type=int, default=200)
    parser.add_argument('--n_rollouts', type=int, default=100)
    args = parser.parse_args()
    search, predictor, experiment = et.saved_run_agent(args.run)
    for name, agent in (('The network alone', et.PolicyAgent()), ('With its search', search)):
        bot = OpenSpielBot(args.n_rollouts)
        games = et.play_match(experiment.make_env, agent, bot, predictor, n_episodes=args.n_games)
        results = np.sign([game.return_ for game in games]).tolist()
        print(f'{name}: won {results.count(1)}, drew {results.count(0)}, lost {results.count(-1)}')


if __name__ == '__main__':
    main()
