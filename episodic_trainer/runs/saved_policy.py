"""`load_policy`: a run, a checkpoint or an export as something that acts."""

import os
import pathlib
from collections.abc import Callable, Iterable
from typing import Any

from episodic_trainer.agents.deployed import Policy
from episodic_trainer.config.active import bindings_set_aside
from episodic_trainer.core.errors import DataError, UsageError
from episodic_trainer.core.protocols import AGENT, Predicts
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.networks.export.export_files import is_export, load_predictor
from episodic_trainer.runs.folder.saved_states import saved_states
from episodic_trainer.runs.saved_run import reopen_network
from episodic_trainer.support.archive import Path


def load_policy(
    path: Path,
    name: str | None = None,
    *,
    best: bool = False,
    temperature: float | None = None,
    seed: int | None = 0,
    head: str | None = None,
    action_space: Any = None,
    input: Callable[[Any], PyTree] | None = None,
) -> Policy:
    """Returns a trained network as a `Policy`, with `reset()` and `act(observation)`.

    From a LiteRT or ONNX export it needs no TensorFlow. It neither reads nor changes the present config.

    Args:
        path: A run's folder, any checkpoint, or an export.
        name: Which network to load, if the run trained several. By default the one that its agents acted on.
        best: Whether to take a run's best epoch, instead of the latest.
        temperature: The temperature for sampling actions, as in `PolicyAgent`. With `None`, a head that takes
            noise gets it at 1, and any other head gives its most likely action.
        seed: The seed of the noise and of any sampling; `None` for a random one.
        head: The path of the head to act on. By default it is the one that the run's agent used, else
            'policy', else 'qualities', else the only head.
        action_space: A Gymnasium space, in place of the one that the network was saved with.
        input: A function that turns one observation into the network's input. A network that was trained with
            an input function of your own needs it.
    """
    with bindings_set_aside():
        predictor = acting_predictor(path, name, best=best)
        return Policy(
            predictor, temperature=temperature, seed=seed, head=head, action_space=action_space, input=input
        )


def acting_predictor(
    path: Path, name: str | None = None, *, best: bool = False, bindings: Iterable[str] = ()
) -> Predicts:
    """Returns the predictor of an export, or of a run's acting network. It may load the run's config."""
    path = pathlib.Path(path).expanduser()
    if not os.path.exists(path) and path.suffix != '.ckpt':
        raise DataError(f'There is no run, checkpoint or export at {path}.')
    if is_export(path):
        if best or name is not None:
            raise UsageError(f'{path} holds one network of one epoch. Choose those when you export it.')
        return load_predictor(path)
    if name is None and AGENT in saved_states(path, best=best):
        name = AGENT
    return reopen_network(path, name, bindings, best=best).predictor()
