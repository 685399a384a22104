"""What a tree search takes from a network's heads: values, and priors if there are any."""

import functools

import numpy as np

from episodic_trainer.agents import choices
from episodic_trainer.agents.search.recurrence import Recurrence
from episodic_trainer.agents.simulators.steppers import Game
from episodic_trainer.core.errors import UsageError
from episodic_trainer.core.head_kinds import CategoricalKind, LinearKind, ValueKind
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.core.signatures import STATE, NetworkSignature


class Estimates:
    """Reads the head 'value', or else the best of the legal 'qualities'; and 'policy', if it is there.

    Attributes:
        widths: Those of what `read` returns.
        need_legal: Whether that depends on the legal moves.
        entry_point: The one whose heads they are, if not the network's own.
        recurrence: That of a recurrent network, whose next states are then read too.
    """

    def __init__(self, signature: NetworkSignature, game: Game, agent: str, entry_point: str | None) -> None:
        signature = signature if entry_point is None else signature.entry_points[entry_point]
        self.entry_point = entry_point
        self.recurrence = Recurrence(signature, agent) if signature.is_recurrent else None
        check_head = functools.partial(choices.check_head, carries_state=True)
        self._game, self._agent, self._structure = game, agent, signature.output_structure
        paths, per_action = self._structure.paths, (game.n_actions,)
        self._has_value = 'value' in paths or 'qualities' not in paths or game.n_values > 1
        if self._has_value:
            check_head(signature, 'value', agent, (game.n_values,), *[()] * (game.n_values == 1))
        else:
            check_head(signature, 'qualities', agent, per_action)
        self._kind = None
        # A head with one element an action may be a policy under another name. It must not be ignored.
        known = ['value', 'qualities', *[STATE] * signature.is_recurrent]
        others = [head for head in signature.heads if head.path.partition('/')[0] not in known]
        if 'policy' in paths or any(head.output.shape == per_action for head in others):
            self._kind = choices.guess_kind(check_head(signature, 'policy', agent, per_action), None)
        self._masked = [
            head.mask_mode == 'legal' and head.output.shape == per_action for head in signature.heads
        ]
        self._names = None  # Those of the masked heads, in the form for which a predictor has its fast path.
        if all(len(keys) == 1 for keys in self._structure.keys):
            self._names = [path for path, is_masked in zip(paths, self._masked, strict=True) if is_masked]
        self.widths: tuple[int, ...] = 0 if self._kind is None else game.n_actions, game.n_values
        self.widths += (self.recurrence.size,) if self.recurrence else ()
        self._needs_no_softmax = self._kind is None or type(self._kind) is CategoricalKind
        self.need_legal = any(self._masked) or not (self._has_value and self._needs_no_softmax)

    def masks(self, legal: np.ndarray | None) -> PyTree:
        """Returns the masks with which to ask about a batch."""
        if legal is None or not any(self._masked):
            return None
        if self._names is not None:
            return dict.fromkeys(self._names, legal)
        return self._structure.unflatten([legal if is_masked else None for is_masked in self._masked])

    def read(self, outputs: PyTree, legal: np.ndarray | None, size: int) -> tuple[np.ndarray, ...]:
        """Returns float32 priors, `[B, A]` or else `[B, 0]`, `[B, n_values]` values, and any next states."""
        if self._has_value:
            values = outputs['value']
        else:
            values = np.max(outputs['qualities'], 1, where=_allowed(legal), initial=-np.inf)
        try:
            policy = np.asarray(() if self._kind is None else outputs['policy'], np.float32)
            policy = policy.reshape(size, self.widths[0])
            values = np.asarray(values, np.float32).reshape(size, self.widths[1])
        except ValueError as error:
            raise UsageError(f'The network does not give the shapes of its signature: {error}.') from error
        if not self._needs_no_softmax:
            policy = self._probabilities(policy, np.broadcast_to(_allowed(legal), policy.shape))
        return (policy, values, self.recurrence.pack(outputs[STATE])) if self.recurrence else (policy, values)

    def _probabilities(self, scores: np.ndarray, legal: np.ndarray) -> np.ndarray:
        if type(self._kind) in (ValueKind, LinearKind):
            scores = np.where(legal, scores, np.float32(-np.inf))
            with np.errstate(invalid='ignore'):
                return np.exp(scores - scores.max(1, keepdims=True))
        return np.array([*map(functools.partial(choices.priors, self._kind), scores, legal)], np.float32)  # type: ignore[arg-type]

    def refusal(self, policy: np.ndarray, value: np.ndarray) -> Exception | None:
        """Returns the error for one state's estimates, if they cannot be planned with."""
        priors = policy.tolist()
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
