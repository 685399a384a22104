"""Targets that are bootstrapped afresh for each sample, from a target network."""

from collections.abc import Callable
from typing import Any

import numpy as np

from episodic_trainer.config.registry import configurable
from episodic_trainer.core import pytree
from episodic_trainer.core.batches import Batch
from episodic_trainer.core.errors import UsageError, check_choice, check_count, check_range
from episodic_trainer.core.players import from_seat
from episodic_trainer.core.protocols import Cloneable, require
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.core.signatures import HeadSignature

_KINDS = ('value', 'max', 'double', 'soft', 'sarsa')
_EXTRAS = ('return', 'discount', 'next_observation', 'known')


@configurable
class BootstrapTargets:
    """A `batch_transform` that replaces heads' targets by `return + discount * (the next state's value)`.

    It reads the trainer's `extras=bootstrap_extras`. A Q head needs `mask_action_taken`. In a game with
    'player_rewards', it serves only 'value' heads, with an element for each player on their last axis.

    Args:
        heads: For all heads or for each, how to get the next state's value from the target network's output:
            'value' (the output as it is), 'max' (its best legal action), 'double' (the action that the live
            network prefers), 'soft' (`temperature * logsumexp(Q / temperature)`), 'sarsa' (the recorded next
            action), or `None` to leave the head alone. A dict may leave heads out.
        period: The target network is a copy of the live one, taken every this many training steps. `None`
            stands for 100.
        polyak: In place of `period`: the target network moves this fraction of the way to the live one for
            each training step.
        temperature: The temperature in the formula for 'soft'. The other choices ignore it.
        next_input: A function from the dict of extras to the network's input. `None` uses their
            'next_observation'.

    Attributes:
        max_chunk_steps: The most training steps that the trainer may take between two calls.
    """

    def __init__(
        self,
        heads: PyTree = 'value',
        *,
        period: int | None = None,
        polyak: float | None = None,
        temperature: float = 1.0,
        next_input: Callable[[dict[str, Any]], PyTree] | None = None,
    ) -> None:
        if period is not None and polyak is not None:
            raise UsageError('Give BootstrapTargets either a period or a polyak rate, not both.')
        for kind in pytree.leaves(heads):
            check_choice('A value of heads', kind, _KINDS)
        self._heads, self._next_input = heads, next_input
        self._period = check_count('period', 100 if period is None else period)
        self._polyak = polyak if polyak is None else check_range('polyak', polyak, 1e-9, 1)
        self._temperature = check_range('temperature', temperature, 1e-9)
        self.max_chunk_steps = self._period if self._polyak is None else max(1, int(0.1 / self._polyak))
        self._network: Cloneable | None = None
        self._params: list[np.ndarray] | None = None
        self._updated_at = 0

    def __call__(self, batch: Batch, network: Cloneable) -> Batch:
        """Returns the batch with new targets. Rows with nothing to bootstrap from are masked out.

        Args:
            batch: Sampled rows or windows, whose `extras` come from `bootstrap_extras`.
            network: The network that is being trained. The target network follows it.
        """
        require(network, Cloneable, 'BootstrapTargets')
        signature, extras = network.signature, batch.extras
        if not isinstance(extras, dict) or not all(key in extras for key in _EXTRAS):
            raise UsageError('BootstrapTargets needs the trainer to have extras=bootstrap_extras.')
        if signature.is_recurrent and self._next_input is None:
            raise UsageError(
                'A recurrent network needs its next state too: give BootstrapTargets a next_input.'
            )
        structure, leading = signature.output_structure, extras['known'].shape
        kinds = structure.broadcast(self._heads, 'heads', default=None)
        if len(leading) > 1:  # Windows.
            extras = pytree.tree_map(lambda x: x.reshape(-1, *x.shape[len(leading) :]), extras)
        inputs = extras['next_observation'] if self._next_input is None else self._next_input(extras)
        outputs = structure.flatten(self._follow(network).predict(inputs))
        live = structure.flatten(network.predict(inputs)) if 'double' in kinds else outputs
        targets, masks = structure.flatten(batch.target), structure.flatten(batch.mask)
        for index, (head, kind) in enumerate(zip(signature.heads, kinds, strict=True)):
            if kind is None:
                continue
            if 'next_seat' in extras:
                _check_head_of_game(head, kind, extras['return'].shape[-1])
            _check_head(head, kind, masks[index])
            next_value = self._next_value(kind, outputs[index], live[index], extras)
            rows = (-1,) + (1,) * (next_value.ndim - 1)
            discount = extras['discount'].reshape(rows)
            if 'next_seat' in extras:
                return_ = extras['return'].reshape(len(discount), *rows[2:], -1)
                next_value = from_seat(next_value, -extras['next_seat'].astype(int).reshape(rows[:-1]))
            else:
                return_ = extras['return'].reshape(rows)
            fresh = return_ + discount * np.where(discount == 0, 0, next_value)
            targets[index] = np.broadcast_to(fresh, outputs[index].shape).reshape(leading + head.target.shape)
            masks[index] = masks[index] * extras['known'].reshape(leading + rows[1:])
        return batch.replace(target=structure.unflatten(targets), mask=structure.unflatten(masks))

    def _next_value(
        self, kind: str, output: np.ndarray, live: np.ndarray, extras: dict[str, Any]
    ) -> np.ndarray:
        """Returns the next state's value, with an axis of 1 in place of a Q head's actions."""
        if kind == 'value':
            return output
        if kind == 'sarsa':
            if 'next_action' not in extras:
                raise UsageError("'sarsa' needs the next action: set next_action=True on bootstrap_extras.")
            by_action = (len(output),) + (1,) * (output.ndim - 2) + (-1,)
            return np.take_along_axis(output, extras['next_action'].reshape(by_action), -1)
        scores = live if kind == 'double' else output
        if 'next_legal_actions' in extras:
            legal = extras['next_legal_actions'] != 0
            if legal.ndim > output.ndim:  # A flat head for MultiDiscrete actions.
                legal = legal.reshape(len(legal), -1)
            legal = np.expand_dims(legal, tuple(range(1, 1 + output.ndim - legal.ndim)))
            scores = np.where(legal | ~legal.any(-1, keepdims=True), scores, -np.inf)
        best = np.take_along_axis(output, scores.argmax(-1, keepdims=True), -1)
        if kind != 'soft':
            return best
        return best + self._temperature * np.log(
            np.exp((scores - best) / self._temperature).sum(-1, keepdims=True)
        )

    def _follow(self, network: Cloneable) -> Cloneable:
        """Returns the target network, brought up to date with the steps that `network` has taken."""
        if self._network is None:
            self._network = network.clone()
            if self._params is not None:  # Restored ones, to which the network adds any that they lack.
                self._network.params = self._params
                self._params = self._network.params
        before, now = self._params, network.n_steps
        if before is None or (
            self._polyak is None and now // self._period != self._updated_at // self._period
        ):
            self._params = network.params
        elif self._polyak is not None and now > self._updated_at:
            share = 1 - (1 - self._polyak) ** (now - self._updated_at)
            self._params = [
                old + share * (new - old) if new.dtype.kind == 'f' else new
                for old, new in zip(before, network.params, strict=True)
            ]
        self._updated_at = now
        if self._params is not None and self._params is not before:
            self._network.params = self._params
        return self._network

    def get_state(self) -> dict[str, Any]:
        return {'params': self._params, 'updated_at': self._updated_at}

    def set_state(self, state: dict[str, Any]) -> None:
        self._params = state['params'] and [np.array(each) for each in state['params']]
        self._updated_at, self._network = state['updated_at'], None


def _check_head_of_game(head: HeadSignature, kind: str, n_players: int) -> None:
    if kind != 'value' or head.output.shape[-1:] != (n_players,):
        raise UsageError(
            f"{head} cannot be bootstrapped as {kind!r} in a game with 'player_rewards', where the next "
            f"mover's value says nothing of the others'. Bootstrap a head of shape ({n_players},) as "
            "'value', and train Q-values with target_action_return."
        )


def _check_head(head: HeadSignature, kind: str, mask: np.ndarray) -> None:
    if head.mask_mode != 'loss' or head.target.shape != head.output.shape:
        raise UsageError(
            f"To bootstrap {head}, give it mask_mode='loss' and a target shaped like its output. For "
            'ActionValues, use QLearning.'
        )
    is_one_action = np.count_nonzero(mask, -1).max() <= 1
    if kind == 'value' and head.output.shape[-1:] > (1,) and is_one_action and mask.any():
        raise UsageError(f"To bootstrap the actions of {head}, choose 'max', 'double', 'soft' or 'sarsa'.")
    if kind != 'value' and not is_one_action:
        raise UsageError(
            f'The fresh target of {head} is for the action taken alone: give it mask_action_taken.'
        )
