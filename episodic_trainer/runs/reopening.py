"""Bringing back a finished run's experiment and network, to play them."""

from collections.abc import Iterable
from typing import Any

from episodic_trainer.data.archive import Path
from episodic_trainer.data.signatures import NetworkSignature
from episodic_trainer.inference.predictor import Predictor
from episodic_trainer.networks.loading import NeedsModelFn, network_from_state
from episodic_trainer.runs.configs import load_config
from episodic_trainer.runs.experiment import Experiment
from episodic_trainer.runs.folder import RunFolder


def reopen_run(run_dir: Path, bindings: Iterable[str] = ()) -> tuple[Experiment, Any]:
    """Loads the run's config, with `bindings` on top, and its latest predictor, or a dict of several."""
    folder = RunFolder(run_dir)
    states = folder.read_checkpoint(('networks',))
    load_config([str(folder.config)], bindings)
    experiment = Experiment()
    predictors = {name: _predictor(experiment, name, state) for name, state in states.items()}
    return experiment, predictors.get('', predictors)


def _predictor(experiment: Experiment, name: str, state: dict[str, Any]) -> Predictor:
    try:
        network = network_from_state(state)
    except NeedsModelFn:  # The config names the code that the checkpoint cannot hold.
        network = experiment.build_network(NetworkSignature(*state['signature']), name)
        network.set_state(state)
    return network.predictor()
