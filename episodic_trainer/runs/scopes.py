"""Gin scopes, which give each network of a run bindings of its own: `model/mlp.hidden_sizes = (64,)`."""

import contextlib
import re
from typing import Any

import gin

from episodic_trainer.data.batches import Batch
from episodic_trainer.data.errors import UsageError
from episodic_trainer.data.protocols import AGENT, Metrics, Network
from episodic_trainer.data.signatures import NetworkSignature
from episodic_trainer.runs.configs import is_bound
from episodic_trainer.trainers.supervised import SupervisedTrainer


def check_names(names: Any) -> list[str]:
    """Returns the names of a run's networks. A lone network has the name '', and no scope."""
    valid = isinstance(names, list | tuple) and all(
        isinstance(name, str) and re.fullmatch(r'[A-Za-z_]\w*', name) for name in names
    )
    if not valid or len(set(names)) < len(names) or (names and AGENT not in names):
        raise UsageError(
            f"Experiment.networks must be distinct names, one of them '{AGENT}' for the network that agents "
            f"act on, as in ('{AGENT}', 'model'), but it is {names!r}."
        )
    return list(names) or ['']


def scope(name: str) -> contextlib.AbstractContextManager[Any]:
    """Returns a context in which the bindings of the network `name` hold."""
    return gin.config_scope([name]) if name else contextlib.nullcontext()


def scoped(key: str) -> str:
    """Returns the binding that decides `Name.parameter` in the present scope."""
    own = f'{gin.current_scope_str()}/{key}'
    return own if gin.current_scope() and is_bound(own) else key


class ScopedTrainer(SupervisedTrainer):
    """Keeps the scope it was made in. Gin looks up a function's bindings only when it is called."""

    def __init__(self, network_signature: NetworkSignature, **options: Any) -> None:
        self._scope = gin.current_scope()
        super().__init__(network_signature, **options)

    def add_episode(self, episode: Any) -> None:
        with gin.config_scope(self._scope):
            super().add_episode(episode)

    def sample(self, batch_size: int | None = None, *, network: Any = None) -> Batch:
        with gin.config_scope(self._scope):
            return super().sample(batch_size, network=network)

    def train_epoch(self, network: Network) -> Metrics:
        with gin.config_scope(self._scope):
            return super().train_epoch(network)

    def validate(self, network: Network) -> Metrics:
        with gin.config_scope(self._scope):
            return super().validate(network)
