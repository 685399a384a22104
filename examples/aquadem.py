"""AQuaDem: learn a few candidate actions from demonstrations, then Q-learning to choose among them.

Usage: python examples/aquadem.py

A point must reach the centre of a square. The demonstrator picks at random among three moves, and only
one of them leads there, so the demonstrations show what can be done but not what is best.
"""

import functools
from typing import Any

import gymnasium
import numpy as np

import episodic_trainer as et

N_CANDIDATES = 5
MAX_STEPS = 30


class Homing(gymnasium.Env):
    """The observation is a position and the action a velocity. Arriving at the centre earns 1."""

    observation_space = action_space = gymnasium.spaces.Box(-1, 1, (2,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.position = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        return self.position, {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.position = np.clip(self.position + 0.15 * np.clip(action, -1, 1), -1, 1)
        arrived = bool(np.linalg.norm(self.position) < 0.2)
        return self.position, float(arrived), arrived, False, {}


def moves(position: np.ndarray) -> np.ndarray:
    """Returns `[3, 2]`: towards the centre, and around it either way."""
    x, y = position / np.linalg.norm(position)
    return np.array([[-x, -y], [-y, x], [y, -x]])


class Wanderer:
    """The demonstrator."""

    def act(self, situation: et.Situation) -> tuple[np.ndarray, dict]:
        return situation.rng.choice(moves(situation.observation)), {}


class Quantized(gymnasium.ActionWrapper):
    """`Homing` with discrete actions: k stands for the k-th candidate at the current position."""

    def __init__(self, candidates: et.Predictor) -> None:
        super().__init__(Homing())
        self.action_space, self._candidates = gymnasium.spaces.Discrete(N_CANDIDATES), candidates

    def action(self, action: int) -> np.ndarray:
        return self._candidates.predict(self.unwrapped.position[None])[0, action]


def learn_candidates(demonstrations: list[et.Episode], seed: int) -> et.Predictor:
    """Returns a predictor from `[B, 2]` positions to `[B, N_CANDIDATES, 2]` actions."""
    head = et.ActionCandidates(N_CANDIDATES, temperature=0.1)
    signature = et.infer_signature(demonstrations[0], target=et.target_action, output=head)
    trainer = et.SupervisedTrainer(signature, target=et.target_action, n_steps_per_epoch=3000, seed=seed)
    for episode in demonstrations:
        trainer.add_episode(episode)
    network = et.KerasNetwork(signature, seed=seed)
    trainer.train_epoch(network)
    return network.predictor()


def learn_to_choose(demonstrations: list[et.Episode], candidates: et.Predictor, seed: int) -> et.Predictor:
    """Returns a predictor of each candidate's Q-value. A quarter of its batches are demonstrations."""
    signature = et.NetworkSignature(et.TensorSignature((2,)), et.TensorSignature((N_CANDIDATES,)))
    trainer = et.SupervisedTrainer(
        signature,
        target=et.target_action_return,
        mask=et.mask_action_taken,
        extras=functools.partial(et.bootstrap_extras, discount=0.8),
        batch_transform=et.BootstrapTargets('max'),
        demonstrations=et.aquadem(demonstrations, candidates, probability=0.25),
        n_steps_per_epoch=500,
        seed=seed,
    )
    network, rng = et.KerasNetwork(signature, seed=seed), np.random.default_rng(seed)
    play = functools.partial(et.play, lambda: Quantized(candidates), n_episodes=20, max_steps=MAX_STEPS)
    for _ in range(8):
        for episode in play(et.PolicyAgent(epsilon=0.5), network.predictor(), seed=rng.integers(2**31)):
            trainer.add_episode(episode)
        trainer.train_epoch(network)
    return network.predictor()


def main(seed: int = 0) -> dict[str, float]:
    """Returns how far a demonstrated move is from its nearest candidate, and the mean episode lengths."""
    play = functools.partial(et.play, n_episodes=100, max_steps=MAX_STEPS)
    demonstrations = play(Homing, Wanderer(), seed=seed)
    candidates = learn_candidates(demonstrations, seed)
    qualities = learn_to_choose(demonstrations, candidates, seed)

    episodes = play(lambda: Quantized(candidates), et.PolicyAgent(), qualities, seed=seed + 1)
    starts = np.array([et.input_observation(episode)[0] for episode in episodes])
    gaps = np.array([moves(start) for start in starts])[:, :, None] - candidates.predict(starts)[:, None]
    return {
        'candidate_error': float(np.linalg.norm(gaps, axis=-1).min(axis=-1).mean()),
        'demonstrator_steps': float(np.mean([len(episode) for episode in demonstrations])),
        'learned_steps': float(np.mean([len(episode) for episode in episodes])),
    }


if __name__ == '__main__':
    print(main())
