"""Getting trained networks back out of runs, alone or with the experiment that their config describes."""

import pathlib
from collections.abc import Iterable
from typing import Any

from episodic_trainer.config.files import load_config
from episodic_trainer.config.registry import configurable
from episodic_trainer.core.errors import UsageError
from episodic_trainer.core.signatures import NetworkSignature
from episodic_trainer.networks.network import KerasNetwork
from episodic_trainer.networks.saved_network import NeedsModelFn, network_from_state
from episodic_trainer.runs.checkpoints import KIND, Checkpoints, is_checkpoint
from episodic_trainer.runs.experiment import Experiment, Predictors
from episodic_trainer.runs.run_folder import RunFolder
from episodic_trainer.support.archive import Path, read_archive


def _saved_state(path: Path, name: str | None = None, *, best: bool = False) -> dict[str, Any]:
    """Returns a network's state from a run's latest checkpoint, a checkpoint file or a `save`d file."""
    path = pathlib.Path(path)
    if not path.is_file() and not (path / 'network.ckpt').is_file():
        states = Checkpoints(path).read(('networks',), best=best)
    elif is_checkpoint(path):
        states = read_archive(path, KIND, ('networks',))
    else:
        states = {'': read_archive(path, 'network')}
    if name is None and len(states) == 1:
        return next(iter(states.values()))
    if name not in states:
        if '' in states:
            raise UsageError(f'{path} holds one network, so give no name.')
        raise UsageError(f'{path} holds the networks {list(states)}: name one of them.')
    return states[name]


@configurable
def load_network(
    run_dir: Path, name: str | None = None, *, best: bool = False, **options: Any
) -> KerasNetwork:
    """Returns a run's latest network, with its optimizer. It needs no config and runs no code from the files.

    Args:
        run_dir: A run's folder, one of its checkpoints, or a file from `KerasNetwork.save`.
        name: Which network, if the run trained several.
        best: Whether to take the epoch with the best `Run.best_metric`, instead of the latest.
        **options: Arguments of `KerasNetwork` that were your own code, such as `model_fn` or `loss`.
    """
    return network_from_state(_saved_state(run_dir, name, best=best), **options)


def reopen_run(
    run_dir: Path, bindings: Iterable[str] = (), *, best: bool = False
) -> tuple[Experiment, Predictors]:
    """Loads the run's config, with `bindings` on top, and its latest predictor, or a dict of several."""
    folder = RunFolder(run_dir)
    states = folder.checkpoints.read(('networks',), best=best)
    load_config([str(folder.config)], bindings)
    predictors: dict[str, Any] = {name: _network(name, state).predictor() for name, state in states.items()}
    return Experiment(), predictors.get('', predictors)


def reopen_network(
    run_dir: Path, name: str | None = None, bindings: Iterable[str] = (), *, best: bool = False
) -> KerasNetwork:
    """Returns what `load_network` does. Only a model of the user's own code needs the config to be read."""
    state = _saved_state(run_dir, name, best=best)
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
