"""Adversarial imitation on CartPole, without the environment's reward.

Usage: python examples/adversarial_imitation.py

A discriminator learns the chance D that a step is a demonstrator's, and Q-learning takes log D as its
reward. Both draw their rows from one `Mixer`.
"""

import functools

import numpy as np

import episodic_trainer as et

ENV = 'CartPole-v1'
DISCOUNT = 0.9
# Both networks have an output for each action, and a mask picks the one that was taken.
SIGNATURE = et.NetworkSignature(et.TensorSignature((4,)), et.TensorSignature((2,)))
ONE_HOT = np.eye(2, dtype=np.float32)


def discriminator_batch(sample: et.AdversarialSample) -> et.Batch:
    """Labels the demonstrator's steps 1, and the learner's 0."""
    theirs, ours = sample.demonstration.data, sample.discriminator.data
    taken = ONE_HOT[np.concatenate([theirs.action, ours.action])]
    labels = np.repeat([1.0, 0.0], len(ours.action))[:, None]
    return et.Batch(np.concatenate([theirs.observation, ours.observation]), labels * taken, taken)


def learner_batch(sample: et.AdversarialSample, judge: et.Predictor, frozen: et.Predictor) -> et.Batch:
    """Makes one-step Q-learning targets from the discriminator's reward."""
    steps = sample.learner.data
    rewards = np.log(judge.predict(steps.observation) + 1e-3)
    # It bootstraps through falls as well. Otherwise the reward's sign alone would say whether to fall.
    targets = rewards + DISCOUNT * frozen.predict(steps.next_observation).max(axis=1, keepdims=True)
    return et.Batch(steps.observation, targets, ONE_HOT[steps.action])


def main(seed: int = 0, n_rounds: int = 10) -> dict[str, float]:
    """Returns the mean return of random play, and of the learner after training."""
    demonstrations, replay = (et.UniformReplayBuffer(None, 100_000) for _ in range(2))
    for episode in et.play(ENV, et.BalancingAgent(), n_episodes=5, seed=seed):
        demonstrations.add(et.n_step_transitions(episode))
    mixer = et.Mixer(demonstrations, replay, seed=seed)

    with_sigmoid = functools.partial(et.mlp, output_activation='sigmoid')
    discriminator = et.KerasNetwork(SIGNATURE, model_fn=with_sigmoid, normalize_inputs=True, seed=seed)
    learner = et.KerasNetwork(SIGNATURE, normalize_inputs=True, seed=seed)
    random_episodes = et.play(ENV, et.RandomAgent(), n_episodes=20, seed=seed)
    for episode in random_episodes:
        replay.add(et.n_step_transitions(episode))
        for network in (discriminator, learner):
            network.observe_inputs(et.input_observation(episode))

    rng, explorer = np.random.default_rng(seed), et.PolicyAgent(epsilon=0.5)
    for _ in range(n_rounds):
        samples = [mixer.sample_adversarial(64) for _ in range(150)]
        discriminator.train(functools.partial(map, discriminator_batch, samples), len(samples))
        relabel = functools.partial(
            learner_batch, judge=discriminator.predictor(), frozen=learner.predictor()
        )
        learner.train(functools.partial(map, relabel, samples), len(samples))
        for episode in et.play(ENV, explorer, learner.predictor(), n_episodes=8, seed=rng.integers(2**31)):
            replay.add(et.n_step_transitions(episode))

    episodes = et.play(ENV, et.PolicyAgent(), learner.predictor(), n_episodes=10, seed=seed + 1)
    return {
        'random_return': et.summarize(random_episodes)['return_mean'],
        'learned_return': et.summarize(episodes)['return_mean'],
    }


if __name__ == '__main__':
    print(main())
