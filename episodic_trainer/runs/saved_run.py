"""Bringing back a run's experiment and networks, with the code that its config names."""

import pathlib
from collections.abc import Iterable
from typing import Any

from episodic_trainer.config.files import load_config
from episodic_trainer.core.protocols import Predicts
from episodic_trainer.core.signatures import NetworkSignature
from episodic_trainer.networks.network import KerasNetwork
from episodic_trainer.networks.saved_network import NeedsModelFn, network_from_state
from episodic_trainer.runs.experiment import Experiment, Predictors
from episodic_trainer.runs.run_folder import RunFolder
from episodic_trainer.runs.saved_networks import saved_network
from episodic_trainer.support.archive import Path


def reopen_run(
    run_dir: Path, bindings: Iterable[str] = (), *, best: bool = False
) -> tuple[Experiment, Predictors]:
    """Loads the run's config, with `bindings` on top, and its latest predictor, or a dict of several."""
    folder = RunFolder(run_dir)
    states = folder.checkpoints.read(('networks',), best=best)
    load_config([str(folder.config)], bindings)
    predictors: dict[str, Predicts] = {
        name: _network(name, state).predictor() for name, state in states.items()
    }
    return Experiment(), predictors.get('', predictors)


def reopen_network(
    run_dir: Path, name: str | None = None, bindings: Iterable[str] = (), *, best: bool = False
) -> KerasNetwork:
    """Returns what `load_network` does. Only a model of the user's own code needs the config to be read."""
    state = saved_network(run_dir, name, best=best)
    load_config((), bindings)
    try:
        return network_from_state(state)
    except NeedsModelFn:
        if not (config := pathlib.Path(run_dir, 'config.gin')).is_file():
            raise
    load_config([str(config)], bindings)
    return _network(name or '', state)


def _network(name: str, state: dict[str, Any]) -> KerasNetwork:
    try:
        return network_from_state(state)
    except NeedsModelFn:  # The config names the code that the checkpoint cannot hold.
        network = Experiment().build_network(NetworkSignature.from_state(state), name)
        network.set_state(state)
        return network
