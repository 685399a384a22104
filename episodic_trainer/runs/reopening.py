"""Bringing back a finished run's experiment and network, to play them."""

from collections.abc import Iterable

from episodic_trainer.data.archive import Path
from episodic_trainer.data.signatures import NetworkSignature
from episodic_trainer.inference.predictor import Predictor
from episodic_trainer.networks.loading import NeedsModelFn, network_from_state
from episodic_trainer.runs.configs import load_config
from episodic_trainer.runs.experiment import Experiment
from episodic_trainer.runs.folder import RunFolder
from episodic_trainer.runs.loading import saved_network


def reopen_run(run_dir: Path, bindings: Iterable[str] = ()) -> tuple[Experiment, Predictor]:
    """Loads the run's config, with `bindings` on top, and its latest network."""
    state = saved_network(run_dir)
    load_config([str(RunFolder(run_dir).config)], bindings)
    experiment = Experiment()
    try:
        network = network_from_state(state)
    except NeedsModelFn:  # The config names the code that the checkpoint cannot hold.
        network = experiment.build_network(NetworkSignature(*state['signature']))
        network.set_state(state)
    return experiment, network.predictor()
