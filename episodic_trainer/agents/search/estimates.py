"""What a tree search takes from a network's heads: values, and priors if there are any."""

import functools

import numpy as np

from episodic_trainer.agents import choices
from episodic_trainer.agents.simulators.steppers import Game
from episodic_trainer.core.errors import UsageError
from episodic_trainer.core.head_kinds import CategoricalKind, LinearKind, ValueKind
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.core.signatures import NetworkSignature


class Estimates:
    """Reads the head 'value', or else the best of the legal 'qualities'; and 'policy', if it is there."""

    def __init__(self, signature: NetworkSignature, game: Game, agent: str) -> None:
        self._game, self._agent, self._structure = game, agent, signature.output_structure
        paths, per_action = self._structure.paths, (game.n_actions,)
        self._has_value = 'value' in paths or 'qualities' not in paths or game.n_values > 1
        if self._has_value:
            choices.check_head(signature, 'value', agent, (game.n_values,), *[()] * (game.n_values == 1))
        else:
            choices.check_head(signature, 'qualities', agent, per_action)
        self._kind = None
        if 'policy' in paths:
            self._kind = choices.guess_kind(choices.check_head(signature, 'policy', agent, per_action), None)
        self._masked = [
            head.mask_mode == 'legal' and head.output.shape == per_action for head in signature.heads
        ]
        self._names = None  # Those of the masked heads, in the form for which a predictor has its fast path.
        if all(len(keys) == 1 for keys in self._structure.keys):
            self._names = [path for path, is_masked in zip(paths, self._masked, strict=True) if is_masked]
        self._no_policy = np.empty((0, game.n_actions), np.float32)

    def masks(self, legal: np.ndarray | None) -> PyTree:
        """Returns the masks with which to ask about a batch."""
        if legal is None or not any(self._masked):
            return None
        if self._names is not None:
            return dict.fromkeys(self._names, legal)
        return self._structure.unflatten([legal if is_masked else None for is_masked in self._masked])

    def read(self, outputs: PyTree, legal: np.ndarray | None, size: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns float32 priors, `[B, A]` or with no rows, and `[B, n_values]` values."""
        n_actions, _, _, n_values = self._game
        if self._has_value:
            values = outputs['value']
        else:
            values = np.max(outputs['qualities'], 1, where=_allowed(legal), initial=-np.inf)
        policy = self._no_policy
        if self._kind is not None:
            policy = self._rows(outputs['policy'], size, n_actions)
            if type(self._kind) is not CategoricalKind:
                policy = self._probabilities(policy, np.broadcast_to(_allowed(legal), policy.shape))
        return policy, self._rows(values, size, n_values)

    def _rows(self, output: np.ndarray, size: int, width: int) -> np.ndarray:
        try:
            return np.ascontiguousarray(output, np.float32).reshape(size, width)
        except ValueError as error:
            raise UsageError(f'The network does not give the shapes of its signature: {error}.') from error

    def _probabilities(self, scores: np.ndarray, legal: np.ndarray) -> np.ndarray:
        if type(self._kind) in (ValueKind, LinearKind):
            scores = np.where(legal, scores, np.float32(-np.inf))
            with np.errstate(invalid='ignore'):
                return np.exp(scores - scores.max(1, keepdims=True))
        return np.array([*map(functools.partial(choices.priors, self._kind), scores, legal)], np.float32)  # type: ignore[arg-type]

    def refusal(self, policy: np.ndarray | None, value: np.ndarray) -> Exception | None:
        """Returns the error for one state's estimates, if they cannot be planned with."""
        priors = [] if policy is None else policy.tolist()
        if not np.isfinite(value.sum() + sum(priors)):
            both = f'the value {value.squeeze().tolist()}' + f' and the policy {priors}' * bool(priors)
            return choices.diverged(f'{self._agent} cannot plan with {both}')
        if min(priors, default=0) < 0:
            return UsageError(
                f"{self._agent} needs probabilities from head 'policy', but got {priors}. Give it a "
                "softmax activation, or for logits state kinds=ValueKind() in the network's signature."
            )
        return None


def _allowed(legal: np.ndarray | None) -> np.ndarray | bool:
    """A state that is cut off may allow nothing, and still needs a value."""
    return True if legal is None else legal | ~legal.any(1, keepdims=True)
