"""A trained network as something to call once a step, outside any run."""

import contextlib
import types
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from episodic_trainer.agents.action_heads import acting_root, action_space_of
from episodic_trainer.agents.policy import PolicyAgent
from episodic_trainer.core import pytree
from episodic_trainer.core.errors import UsageError, check_count
from episodic_trainer.core.interface import Interface
from episodic_trainer.core.protocols import Predicts, Situation
from episodic_trainer.core.pytree import PyTree


class Policy:
    """Gives an action for each observation of one episode at a time, exactly as `PolicyAgent` would.

    It keeps the history, the action chunk, the recurrent state and the noise. `load_policy` makes one from a
    run or an export.

    Args:
        predictor: The network or predictor to act on.
        temperature: The temperature for sampling actions, as in `PolicyAgent`. With `None`, a head that takes
            noise gets it at 1, and any other head gives its most likely action.
        seed: The seed of the noise and of any sampling; `None` for a random one.
        head: The path of the head to act on. By default it is the one that the run's agent used, else
            'policy', else 'qualities', else the only head.
        action_space: A Gymnasium space, in place of the one that the network was saved with.
        input: A function that turns one observation into the network's input. A network that was trained with
            an input function of your own needs it.

    Attributes:
        action_space: The Gymnasium space of its actions. Bounds that are not known are infinite.
        action_words: If a table had words for the actions, `action_words[action]` is the word.
        n_planned: How many actions of the present chunk are left. Until they are played, new observations do
            not change the actions.
    """

    def __init__(
        self,
        predictor: Predicts,
        *,
        temperature: float | None = None,
        seed: int | None = 0,
        head: str | None = None,
        action_space: Any = None,
        input: Callable[[Any], PyTree] | None = None,
    ) -> None:
        self.predictor, self._input = predictor, input
        signature = predictor.signature
        interface = signature.interface or Interface()
        if interface.own_input and input is None:
            raise UsageError(
                f"The network's input was made by the function {interface.own_input}, and a saved network "
                'holds no code. Give input=, a function that turns one observation into that input.'
            )
        if interface.own_prepare and input is None:
            warnings.warn(
                f'The data went through the function {interface.own_prepare} before training. If that '
                'changed the observations, give input=, a function that does the same to one. If not, give '
                'input=lambda observation: observation.',
                stacklevel=3,
            )
        if (head := head or interface.head) is None:
            head = acting_root(signature)
            if head == 'value' or interface.is_estimate:
                raise UsageError(
                    'The network only estimates a value, so it cannot act alone. Play it with its search, by '
                    'saved_run_agent. If its head does give actions, give head= and action_space=.'
                )
        self.action_space = action_space_of(signature, head) if action_space is None else action_space
        self.action_words = list(interface.words)
        self._agent = PolicyAgent(head=head, temperature=temperature, epsilon=0.0)
        self._rng = np.random.default_rng(None if seed is None else check_count('seed', seed, 0))
        self.reset()

    def reset(self, seed: int | None = None) -> None:
        """Begins an episode.

        Args:
            seed: Restarts the policy's randomness from this seed. With `None`, its random stream continues.
        """
        if seed is not None:
            self._rng = np.random.default_rng(check_count('seed', seed, 0))
        env = types.SimpleNamespace(action_space=self.action_space)
        self._situation = Situation(env, None, {}, self._rng, self.predictor.signature)
        self._playing = self._agent.begin(self._situation, self._input, is_checked=True)

    @property
    def n_planned(self) -> int:
        return self._playing.n_planned

    def act(self, observation: PyTree, info: Mapping[str, Any] | None = None) -> Any:
        """Returns the action for the episode's next observation.

        Args:
            observation: One observation, without a batch axis. Keys that the network does not take are
                ignored.
            info: The dict that came with it, if that holds the legal moves, as in `{'action_mask': mask}`.
        """
        if not isinstance(info, Mapping | None):
            raise UsageError(f"info must be a dict, such as {{'action_mask': mask}}, but it is {info!r:.80}.")
        self._situation.observation, self._situation.info = observation, dict(info or {})
        with contextlib.closing(self._agent.act(self._situation)) as asking:
            outputs = None
            try:
                while True:
                    request = asking.send(outputs)
                    batch = pytree.tree_map(
                        lambda leaf: np.asarray(leaf)[None], (request.input, request.masks)
                    )
                    outputs = pytree.take(self.predictor.predict(*batch), 0)
            except StopIteration as stop:
                return stop.value[0]
