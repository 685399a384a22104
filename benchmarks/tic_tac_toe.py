"""Plays a tic-tac-toe run against every line of play, as either side.

python benchmarks/tic_tac_toe.py RUN [--n_simulations 32] [--json]
"""

import argparse
import collections
import json

import episodic_trainer as et


def count_lines(agent, predictor, side):
    """Returns how many games end in each way when the opponent tries every legal move at every turn."""
    env, endings = et.in_a_row_env(), collections.Counter(won=0, drawn=0, lost=0)

    def explore(observation, info):
        ours, state = info['player'] == side, env.clone_state()
        if ours:
            actions = [et.decide(agent, env, observation, info, predictor)[0]]
        else:
            actions = info['action_mask'].nonzero()[0]
        for action in actions:
            env.restore_state(state)
            observation, reward, over, _, info = env.step(action)
            if over:
                endings['drawn' if not reward else 'won' if ours else 'lost'] += 1
            else:
                explore(observation, info)

    explore(*env.reset())
    return dict(endings)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.partition('\n')[0])
    parser.add_argument('run', metavar='RUN', help='a run of the config tic_tac_toe')
    parser.add_argument('--n_simulations', type=int, default=32, help='a move; 0 for the network alone')
    parser.add_argument('--json', action='store_true', help='print one JSON object')
    args = parser.parse_args(argv)
    try:
        agent = et.PolicyAgent()
        if args.n_simulations:
            agent = et.GumbelAgent(n_simulations=args.n_simulations, discount=1.0, root_noise=0.0)
        predictor = et.load_network(args.run).predictor()
        sides = {name: count_lines(agent, predictor, side) for side, name in enumerate(('first', 'second'))}
    except et.UsageError as error:
        parser.exit(2, f'{error}\n')
    if args.json:
        print(json.dumps({'lost': sum(each['lost'] for each in sides.values()), **sides}))
        return
    for name, endings in sides.items():
        print(f'Moving {name}: ' + ', '.join(f'{count} {ending}' for ending, count in endings.items()))


if __name__ == '__main__':
    main()
