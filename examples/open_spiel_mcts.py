"""OpenSpiel's own MCTSBot is the planner, and this library only the trainer and the predictor.

Usage: python examples/open_spiel_mcts.py [--game tic_tac_toe] [--epochs 10]
"""

import argparse
import functools

import numpy as np
from open_spiel.python.algorithms import mcts

import episodic_trainer as et


class NetworkEvaluator(mcts.Evaluator):
    """Answers MCTSBot's two questions about a state, in a game of two players without chance."""

    def __init__(self, observe, predictor):
        self._observe, self._predictor = observe, predictor

    def _predict(self, state):
        masks = {'policy': np.array([state.legal_actions_mask()], bool)}
        return self._predictor.predict(self._observe(state)[None], masks)

    def evaluate(self, state):
        value = self._predict(state)['value'].item()  # From the mover's side.
        return [value, -value] if state.current_player() == 0 else [-value, value]

    def prior(self, state):
        policy = self._predict(state)['policy'][0].tolist()
        return [(action, policy[action]) for action in state.legal_actions()]


def self_play(bot, game, observe, random):
    """Plays a game with OpenSpiel alone, and returns it as an Episode."""
    state, steps = game.new_initial_state(), []
    while not state.is_terminal():
        visits, mover = np.zeros(game.num_distinct_actions()), state.current_player()
        for child in bot.mcts_search(state).children:
            visits[child.action] = child.explore_count
        action = random.choice(len(visits), p=visits / visits.sum())
        info = {'action_histogram': visits, 'legal_actions': state.legal_actions_mask(), 'player': mover}
        observation = observe(state)
        state.apply_action(action)
        steps.append((observation, action, state.rewards()[mover], info))
    observations, actions, rewards, infos = map(list, zip(*steps, strict=True))
    return et.Episode.from_arrays(observations, actions, rewards, agent_info=infos)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.partition('\n')[0])
    parser.add_argument('--game', default='tic_tac_toe', help='one for two players, without chance')
    parser.add_argument('--epochs', type=int, default=10)
    parser.add_argument('--games_per_epoch', type=int, default=40)
    args = parser.parse_args(argv)

    env_fn = functools.partial(et.open_spiel_env, args.game)
    env, random = env_fn(), np.random.RandomState(0)
    signature = et.NetworkSignature(
        input=et.space_signature(env.observation_space),
        output={'value': et.TensorSignature((1,)), 'policy': et.TensorSignature((env.action_space.n,))},
        mask_mode={'policy': 'legal'},
    )
    trainer = et.SupervisedTrainer(
        signature,
        target={'value': et.target_return, 'policy': et.target_action_histogram},
        mask={'policy': et.mask_legal_actions},
        n_steps_per_epoch=100,
        seed=0,
    )
    heads = {'output_activation': {'value': 'tanh', 'policy': 'softmax'}, 'output_zero_init': True}
    network = et.KerasNetwork(signature, model_fn=functools.partial(et.mlp, **heads), seed=0)

    for epoch in range(1, args.epochs + 1):
        bot = mcts.MCTSBot(
            env.game,
            uct_c=2,
            max_simulations=32,
            evaluator=NetworkEvaluator(env.observe, network.predictor()),
            solve=False,  # A solved root would stop the search before its visits mean anything.
            random_state=random,
            child_selection_fn=mcts.SearchNode.puct_value,
            dirichlet_noise=(0.25, 1.0),
        )
        for _ in range(args.games_per_epoch):
            trainer.add_episode(self_play(bot, env.game, env.observe, random))
        loss = trainer.train_epoch(network)['loss']
        games = et.play_match(env_fn, et.PolicyAgent(), et.RandomAgent(), network.predictor(), n_episodes=200)
        margin = et.summarize(games)['return_mean']
        print(f'Epoch {epoch}: loss {loss:.3f}; the network alone averages {margin:+.2f} against random play')
    return margin


if __name__ == '__main__':
    main()
