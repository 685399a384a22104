"""Which of a model's weights are trained. A user may change that at any time, and a checkpoint holds it."""

from typing import Any

import numpy as np

from episodic_trainer.networks import keras_private

Flags = list[bool]
"""For each weight in turn, its `trainable` and then its layer's, on which batch normalisation goes."""


class Trainable:
    """Reads, saves and restores the flags of one model."""

    def __init__(self, model: Any) -> None:
        layers = keras_private.all_layers(model)
        owners = {id(weight): layer for layer in layers for weight in keras_private.own_weights(layer)}
        self._holders = [each for weight in model.weights for each in (weight, owners[id(weight)])]
        self._first: Flags | None = None
        self._has_trained = False

    def read(self) -> Flags:
        return [each.trainable for each in self._holders]

    def write(self, flags: Flags) -> None:
        """Sets the flags. Those of another model are passed over, since its weights will be refused."""
        if len(flags) == len(self._holders):
            for holder, flag in zip(self._holders, flags, strict=True):
                keras_private.set_own_trainable(holder, bool(flag))

    def begin(self, *, training: bool) -> None:
        """Notes the flags that the user's program began with, before anything else changes them."""
        self._first = self._first or self.read()
        self._has_trained |= training

    def get_state(self) -> dict[str, Any]:
        return {'now': np.array(self.read(), bool), 'first': np.array(self._first or self.read(), bool)}

    @staticmethod
    def saved(state: dict[str, Any]) -> Flags | None:
        """Returns the flags in a network's state. Older files have none."""
        return state['trainable']['now'].tolist() if 'trainable' in state else None

    def resumed(self, own: Flags, state: dict[str, Any]) -> Flags:
        """Returns the flags to go on with: the saved ones, unless the user has chosen the `own` ones anew."""
        saved = self.saved(state)
        if self._has_trained or saved is None or saved == own or len(saved) != len(own):
            return own
        self._first = self._first or own
        return np.where(self._first != state['trainable']['first'], own, saved).tolist()
