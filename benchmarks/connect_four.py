"""Plays a Connect Four run against OpenSpiel's rollout MCTSBot, with each colour in half of the games.

python benchmarks/connect_four.py RUN [--n_games 200] [--n_simulations 100] [--json]
"""

import argparse
import functools
import json

import numpy as np

import episodic_trainer as et
from episodic_trainer.support.imports import import_extra


class RolloutBot:
    """MCTSBot with a UCT constant of 2, one random rollout for each simulation, and its solver on."""

    def __init__(self, n_simulations):
        self._mcts = import_extra('open_spiel.python.algorithms.mcts', 'open_spiel', 'This benchmark')
        self._game = import_extra('pyspiel', 'open_spiel', 'This benchmark').load_game('connect_four')
        self._n_simulations = n_simulations

    def state_of(self, env):
        state = self._game.new_initial_state()
        for move in env.moves:
            state.apply_action(move)
        return state

    def act(self, situation):
        state, random = self.state_of(situation.env), np.random.RandomState(situation.rng.integers(2**31))
        evaluator = self._mcts.RandomRolloutEvaluator(1, random)
        bot = self._mcts.MCTSBot(state.get_game(), 2, self._n_simulations, evaluator, random_state=random)
        return bot.step(state), {}


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.partition('\n')[0])
    parser.add_argument('run', metavar='RUN', help='a run of the config connect_four')
    parser.add_argument('--n_games', type=int, default=200)
    parser.add_argument('--n_simulations', type=int, default=100, help='ours; 0 for the network alone')
    parser.add_argument('--opponent_simulations', type=int, default=100)
    parser.add_argument('--seed', type=int, default=0)
    parser.add_argument('--json', action='store_true', help='print one JSON object')
    args = parser.parse_args(argv)
    env_fn = functools.partial(et.in_a_row_env, rows=6, columns=7, length=4, gravity=True)
    try:
        agent, opponent = et.PolicyAgent(), RolloutBot(args.opponent_simulations)
        if args.n_simulations:
            agent = et.PUCTAgent(
                n_simulations=args.n_simulations, discount=1.0, exploration=0.5, value_range=(-1, 1)
            )
        predictor = et.load_network(args.run).predictor()
        games = et.play_match(
            env_fn, agent, opponent, predictor, seed=args.seed, n_episodes=args.n_games, n_envs=100
        )
    except et.UsageError as error:
        parser.exit(2, f'{error}\n')
    points = np.array([(1 + game.return_) / 2 for game in games])
    result = {
        'score': points.mean(),
        **{name: int((points == worth).sum()) for name, worth in (('won', 1), ('drawn', 0.5), ('lost', 0))},
        **{
            f'score_{name}': points[side::2].mean()
            for side, name in enumerate(('first', 'second')[: len(games)])
        },
    }
    print(
        json.dumps(result) if args.json else '\n'.join(f'{name}: {value:g}' for name, value in result.items())
    )


if __name__ == '__main__':
    main()
