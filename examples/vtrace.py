"""The V-trace actor-critic of IMPALA on CartPole, trained on windows that older policies played.

Usage: python examples/vtrace.py

The whole loss is a `batch_transform`. Cross-entropy is linear in its target, so with the target
`advantage * one_hot(action)` its gradient is the policy gradient.
"""

import functools

import numpy as np

import episodic_trainer as et

ENV = 'CartPole-v1'
DISCOUNT = 0.95
ENTROPY_BONUS = 0.2


def vtrace_targets(batch: et.Batch, network: et.KerasNetwork) -> et.Batch:
    """Replaces the targets of a batch of windows by those of V-trace under the current network."""
    ahead, taken = batch.extras['ahead'], batch.target['policy']
    observations = np.stack([batch.input, ahead['next_observation']])
    outputs = network.predict(observations.reshape(-1, observations.shape[-1]))
    values, next_values = outputs['value'].reshape(2, *batch.valid.shape)
    policy = outputs['policy'].reshape(2, *taken.shape)[0]

    now, then = (policy * taken).sum(axis=-1), (batch.extras['behaviour'] * taken).sum(axis=-1)
    ratios = np.divide(now, then, out=np.zeros_like(now), where=ahead['known'])  # Padding is not known.
    targets, advantages = et.vtrace(ahead['return'], ahead['discount'], values, next_values, ratios)
    entropy = -policy * np.log(policy + 1e-8)  # As a target, this gives the entropy's gradient.
    return batch.replace(
        target={
            'value': targets[..., None],
            'policy': advantages[..., None] * taken + ENTROPY_BONUS * entropy,
        }
    )


def make_trainer(signature: et.NetworkSignature, seed: int) -> et.SupervisedTrainer:
    """Returns a trainer that keeps the latest few hundred windows."""
    return et.SupervisedTrainer(
        signature,
        target={'value': et.target_return, 'policy': et.target_action},
        extras={
            'ahead': functools.partial(et.bootstrap_extras, discount=DISCOUNT),
            'behaviour': et.target_action_histogram,
        },
        transform=functools.partial(et.windows, length=16),
        batch_transform=vtrace_targets,
        batch_size=16,
        n_steps_per_epoch=48,
        max_chunk_steps=4,  # Ratios and values are computed once a chunk, so it must be short.
        replay_buffer_capacity=300,
        seed=seed,
    )


def main(seed: int = 0, n_epochs: int = 20) -> dict[str, float]:
    """Returns the mean return of the sampled policy in the first epoch, and after the last."""
    heads = {'value': et.TensorSignature((1,)), 'policy': et.TensorSignature((2,))}
    signature = et.NetworkSignature(et.TensorSignature((4,)), heads)
    model_fn = functools.partial(et.mlp, output_activation={'policy': 'softmax'}, output_zero_init=True)
    network = et.KerasNetwork(
        signature, model_fn=model_fn, loss_weights={'value': 0.5}, normalize_inputs=True, seed=seed
    )
    trainer, rng = make_trainer(signature, seed), np.random.default_rng(seed)

    def play() -> list[et.Episode]:
        actor = et.PolicyAgent(temperature=1.0)
        return et.play(ENV, actor, network.predictor(), n_episodes=10, seed=rng.integers(2**31))

    episodes = first = play()
    for _ in range(n_epochs):
        for episode in episodes:
            trainer.add_episode(episode)
        trainer.train_epoch(network)
        episodes = play()
    return {
        'first_return': et.summarize(first)['return_mean'],
        'last_return': et.summarize(episodes)['return_mean'],
    }


if __name__ == '__main__':
    print(main())
