"""Our side of benchmarks/search.py, which starts it on this code and on an earlier release.

Usage: python our_search.py {mlp,conv} [--plain] [--no_cache]
"""

import argparse
import functools

from search_task import BOARD, KERNELS, N_ACTIONS, N_ENVS, N_SIMULATIONS, random_layers, serve

import episodic_trainer as et

RULES = {'rows': 6, 'columns': 7, 'length': 4, 'gravity': True, 'render_mode': None}
InARowEnv = type(et.in_a_row_env())  # Its module differs between the releases.


class PlainEnv(InARowEnv):
    """A subclass with a `step` of its own is stepped one state at a time, like any Python environment."""

    step = InARowEnv.step


def make_network(name: str) -> et.KerasNetwork:
    widths = [shape[-1] for shape in KERNELS[name]]
    if name == 'mlp':
        model_fn = functools.partial(et.mlp, hidden_sizes=widths)
    else:
        *filters, dense = widths
        model_fn = functools.partial(
            et.convnet, n_layers=len(filters), n_filters=filters[0], hidden_sizes=[dense]
        )
    heads = {'value': et.TensorSignature((1,)), 'policy': et.TensorSignature((N_ACTIONS,))}
    network = et.KerasNetwork(
        et.NetworkSignature(et.TensorSignature(BOARD), heads, mask_mode={'policy': 'legal'}),
        model_fn=functools.partial(model_fn, output_activation={'value': 'tanh', 'policy': 'softmax'}),
    )
    arrays = [array for layer in random_layers(name) for array in layer]
    for weight in network.model.weights:  # By shape, because Keras chooses the order of the heads.
        weight.assign(arrays.pop([array.shape for array in arrays].index(tuple(weight.shape))))
    return network


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument('network', choices=KERNELS)
    parser.add_argument('--plain', action='store_true')
    parser.add_argument('--no_cache', action='store_true')
    options = parser.parse_args()
    network = make_network(options.network)
    env_fn = functools.partial(PlainEnv if options.plain else et.in_a_row_env, **RULES)
    settings = {'cache_size': 0} if options.no_cache else {}

    def predict(boards, legal):
        outputs = network.predictor().predict(boards, {'policy': legal})
        return outputs['value'], outputs['policy']

    def prepare(seed, n_games):
        agent = et.GumbelAgent(n_simulations=N_SIMULATIONS, discount=1.0, **settings)
        predictor = network.predictor()  # A new one, so that no position is cached from an earlier round.

        def play():
            episodes = et.play(env_fn, agent, predictor, seed=seed, n_envs=N_ENVS, n_episodes=n_games)
            return sum(map(len, episodes))

        return play

    serve(predict, prepare)


if __name__ == '__main__':
    main()
