"""Activations for the heads that a config adds to a clone, chosen from their targets in the data."""

import dataclasses
from collections.abc import Iterable

import numpy as np

from episodic_trainer.config.active import Arguments
from episodic_trainer.config.bindings import Config, Reference
from episodic_trainer.core.episodes import Episode
from episodic_trainer.core.moments import RunningMoments
from episodic_trainer.runs.defaults.action_parts import statistics
from episodic_trainer.runs.defaults.clone_defaults import MODEL_FN, TARGET
from episodic_trainer.trainers.row_maker import EpisodeFunctions, prepared
from episodic_trainer.trainers.supervised import SupervisedTrainer


@dataclasses.dataclass
class _Targets:
    """What one head's targets have been so far."""

    moments: RunningMoments
    are_flags: bool = True
    are_one_hot: bool = True

    def add(self, rows: np.ndarray) -> None:
        rows = rows[np.isfinite(rows).reshape(len(rows), -1).all(axis=1)]  # A missing label may be NaN.
        self.moments.update(rows)
        self.are_flags &= bool(np.isin(rows, (0, 1)).all())
        self.are_one_hot &= rows.ndim > 1 and rows.shape[-1] > 1 and bool((rows.sum(axis=-1) == 1).all())


def with_further_heads(config: Config, given: Config, episodes: Iterable[Episode]) -> Config:
    """Adds an activation for each head that the defaults for cloning have left without one.

    One-hot targets get a softmax, other zeros and ones a sigmoid, and quantities `Standardized`, so that
    their units do not swamp the policy's loss. A head whose target is nested or a label is left as it is.

    Args:
        config: With those defaults. It must be bound, since the trainer's functions are called.
        given: What the user has set.
        episodes: Those of the data. They are read only if there is such a head.
    """
    key = f'{config.referent(MODEL_FN)}.output_activation'
    if key in given or key not in config:
        return config
    heads = dict(config.values[key])
    names = [name for name in config.expand(config.values[TARGET]) if name not in heads]
    if not (names := [name for name in names if str(name).isidentifier()]):  # Each becomes a gin scope.
        return config
    threshold = config.expand(config.values.get('Experiment.solved_threshold'))
    if threshold is not None:  # The data may have stated it only now.
        episodes = (dataclasses.replace(x, solved=bool((x.return_ or 0) >= threshold)) for x in episodes)
    for name, targets in _read_targets(names, episodes).items():
        if targets.are_flags:
            heads[name] = 'softmax' if targets.are_one_hot else 'sigmoid'
        else:
            heads[name] = Reference(f'@{name}/Standardized()')
            config = config.with_defaults(statistics(f'{name}/Standardized', targets.moments))
    return config | {key: heads}


def _read_targets(names: list[str], episodes: Iterable[Episode]) -> dict[str, _Targets]:
    trainer, seen = Arguments(SupervisedTrainer), dict[str, _Targets]()
    targets, prepare = trainer.target, trainer.prepare
    functions = EpisodeFunctions('target', {name: targets[name] for name in names})
    for episode in (each for stored in episodes for each in prepared(stored, [prepare])):
        for name, rows in functions.arrays(episode, {}).items():
            if isinstance(rows, np.ndarray) and rows.size and (rows.ndim > 1 or rows.dtype.kind == 'f'):
                so_far = seen.setdefault(name, _Targets(RunningMoments(rows.shape[1:])))
                if rows.shape[1:] == so_far.moments.mean.shape:  # The trainer explains any other shape.
                    so_far.add(rows)
    return seen
