"""Planning in a network that has learned what the environment does."""

from collections.abc import Generator, Sequence
from typing import Any

import numpy as np

from episodic_trainer.agents.choices import diverged
from episodic_trainer.agents.simulators.model import Outcome
from episodic_trainer.config.registry import configurable
from episodic_trainer.core import pytree
from episodic_trainer.core.errors import UsageError
from episodic_trainer.core.protocols import Request, Situation
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.core.signatures import NetworkSignature, without_text
from episodic_trainer.envs.spaces import map_space, space_bounds
from episodic_trainer.functions.episode_fields import one_hot
from episodic_trainer.support.imports import gym

_CHANGE, _NEXT = 'observation_change', 'next_observation'
_NOT_FINITE = 'The world model predicts NaN or infinity'


@configurable
class LearnedModel:
    """A planning model that steps a learned world model, and never the environment.

    The network takes `{'observation': ..., 'action': ...}`, with the action as `input_action` gives it. Its
    heads are 'reward' `[1]`, 'done' `[1]` (a probability; from 0.5 the episode ends), and either
    'observation_change' or 'next_observation'. If they have an axis of ensemble members first, the mean is
    used. Predicted observations are clipped to the observation space, and rounded if it has integers.

    The model is deterministic, for one player, and allows every action after the first. Without any
    predictor, it predicts no change and no reward.

    Args:
        network: The world model's key in the dict of predictors, or its name in `Experiment.networks`.
    """

    def __init__(self, *, network: str = 'model') -> None:
        self._network, self._key = network, f'learned_model/{network}'

    def start(self, situation: Situation) -> Any:
        if 'player' in situation.info:
            raise UsageError(
                "LearnedModel cannot tell whose move it is, so it cannot plan in a game with info['player']. "
                'Leave the model unset, to plan in the environment.'
            )
        if situation.signature is not None and self._key not in situation.memory:
            if self._network not in situation.signatures:
                raise UsageError(
                    f"LearnedModel needs a network named '{self._network}'. Give the predictors as "
                    f"{{'agent': ..., '{self._network}': ...}}, or in gin set Experiment.networks = "
                    f"('agent', '{self._network}')."
                )
            situation.memory[self._key] = _Layout(situation.env, situation.signatures[self._network])
        return without_text(situation.observation)

    def step(
        self, situation: Situation, states: Sequence[Any], actions: Sequence[PyTree]
    ) -> Generator[Request, PyTree, list[Outcome]]:
        if situation.signature is None:
            return [Outcome(state, state, 0.0, False, False, {}) for state in states]
        layout: _Layout = situation.memory[self._key]
        observations = layout.stack(states)
        encoded = np.array(actions)
        if layout.n_actions is not None:
            encoded = one_hot(encoded - layout.first_action, layout.n_actions)
        inputs = {'observation': layout.structure.unflatten(observations), 'action': encoded}
        outputs = yield Request(inputs, batched=True, network=self._network)
        if layout.is_ensemble:
            outputs = pytree.tree_map(lambda members: members.mean(1), outputs)
        following = layout.decode(outputs, observations)
        rewards, dones = outputs['reward'].ravel().tolist(), outputs['done'].ravel().tolist()
        if not np.isfinite(sum(rewards) + sum(dones)):
            raise diverged(_NOT_FINITE)
        return [
            Outcome(observation, observation, reward, done >= 0.5, False, {})
            for observation, reward, done in zip(following, rewards, dones, strict=True)
        ]


class _Layout:
    """Translates between an environment's spaces and a world model's inputs and heads."""

    def __init__(self, env: Any, signature: NetworkSignature) -> None:
        inputs, heads = (list(x) if isinstance(x, dict) else [] for x in (signature.input, signature.output))
        self._head = _CHANGE if _CHANGE in heads else _NEXT
        if set(inputs) != {'observation', 'action'} or not {self._head, 'reward', 'done'} <= set(heads):
            raise UsageError(
                "A world model needs the inputs 'observation' and 'action', and the heads 'reward', 'done' "
                f"and '{_CHANGE}' or '{_NEXT}', but its inputs are {inputs} and its heads {heads}."
            )
        if any(head.mask_mode != 'loss' for head in signature.heads):
            raise UsageError(
                "A world model's heads must have mask_mode='loss'. To learn a residual over the observation, "
                f"use the head '{_CHANGE}' with target_observation_change."
            )
        shapes = [signature.output[name].shape for name in ('reward', 'done')]
        self.is_ensemble = len(shapes[0]) == 2
        if shapes[0] != shapes[1] or shapes[0][self.is_ensemble :] != (1,):
            raise UsageError(
                f"A world model's 'reward' and 'done' must both be (1,), or (n_members, 1), not {shapes}."
            )
        self.structure = pytree.Structure(signature.input['observation'])
        spaces = map_space(lambda leaf: leaf, env.observation_space)
        self._spaces = self.structure.flatten(spaces, 'The observation space')
        self._bounds: list[Any] = [space_bounds(space) for space in self._spaces]
        leaves = self.structure.flatten(signature.output[self._head], f"The head '{self._head}'")
        for space, leaf in zip(self._spaces, leaves, strict=True):
            if leaf.shape[self.is_ensemble :] != (space.shape or (1,)):
                raise UsageError(f"The head '{self._head}' is {leaf}, which does not fit the space {space}.")
        if not isinstance(env.action_space, gym.spaces.Discrete | gym.spaces.Box):
            raise UsageError(f'LearnedModel needs Discrete or Box actions, but they are {env.action_space}.')
        self.n_actions = getattr(env.action_space, 'n', None)
        self.first_action = getattr(env.action_space, 'start', 0)

    def stack(self, observations: Sequence[PyTree]) -> list[np.ndarray]:
        """Returns the `[B, ...]` leaves of B observations."""
        if self.structure.paths == ['']:
            return [np.array(observations)]
        return [np.array(leaf) for leaf in zip(*map(self.structure.flatten, observations), strict=True)]

    def decode(self, outputs: PyTree, before: list[np.ndarray]) -> list[PyTree]:
        """Returns the B predicted observations."""
        leaves = []
        predicted = self.structure.flatten(outputs[self._head])
        for leaf, old, space, (low, high) in zip(predicted, before, self._spaces, self._bounds, strict=True):
            leaf = leaf.reshape(old.shape)
            if not np.isfinite(leaf).all():
                raise diverged(_NOT_FINITE)
            leaf = np.minimum(np.maximum(old + leaf if self._head == _CHANGE else leaf, low), high)
            leaves.append((leaf if space.dtype.kind == 'f' else np.rint(leaf)).astype(space.dtype))
        if self.structure.paths == ['']:
            return list(leaves[0])
        return [*map(self.structure.unflatten, zip(*leaves, strict=True))]
