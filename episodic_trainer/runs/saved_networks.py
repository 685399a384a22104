"""Getting trained networks back out of runs."""

import pathlib
from typing import Any

from episodic_trainer.config.registry import configurable
from episodic_trainer.core.errors import UsageError
from episodic_trainer.networks.network import KerasNetwork
from episodic_trainer.networks.saved_network import network_from_state
from episodic_trainer.runs.checkpoints import KIND, Checkpoints, is_checkpoint
from episodic_trainer.support.archive import Path, read_archive


def saved_network(path: Path, name: str | None = None, *, best: bool = False) -> dict[str, Any]:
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
        fix = (
            'one network, so give no name'
            if '' in states
            else f'the networks {list(states)}: name one of them'
        )
        raise UsageError(f'{path} holds {fix}.')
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
    return network_from_state(saved_network(run_dir, name, best=best), **options)
