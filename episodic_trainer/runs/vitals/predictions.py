"""`predictions.json`: a few episodes' actions beside the policy's, which outlasts the data."""

import dataclasses
import itertools
import pathlib
import time
from collections.abc import Callable

from episodic_trainer.agents.deployed import Policy
from episodic_trainer.config.active import bound_value
from episodic_trainer.core import pytree
from episodic_trainer.core.episodes import Episode
from episodic_trainer.core.protocols import Predicts
from episodic_trainer.core.signatures import NetworkSignature
from episodic_trainer.formats.read import open_dataset
from episodic_trainer.runs.vitals.comparison import compare, dimensions
from episodic_trainer.runs.vitals.provenance import Provenance
from episodic_trainer.runs.vitals.record import Predictions, ShownActions, ShownEpisode

_N_EPISODES, _N_STEPS, _N_DIMENSIONS, _N_SEARCHED, _N_WORDS = 3, 240, 24, 200, 100


def keep_predictions(
    run_dir: pathlib.Path,
    epoch: int,
    name: str,
    signature: NetworkSignature,
    predictor: Callable[[], Predicts],
    seconds: float,
    has_held_out: bool,
) -> None:
    """Writes the file, for a run on files whose config is loaded. After `seconds` it makes do with fewer."""
    interface = signature.interface
    if not interface or not interface.actions or interface.own_input or interface.own_prepare:
        return
    provenance, end = Provenance(run_dir, signature, name), time.monotonic() + seconds
    if not provenance.files or ((kept := Predictions.read(run_dir)) and kept.epoch == epoch):
        return
    dataset = open_dataset(bound_value('Experiment.data') or provenance.files)
    found: dict[str, list[tuple[int, int, Episode]]] = {'held_out': [], 'trained': [], 'taken': []}
    for index, episode in enumerate(itertools.islice(dataset, _N_SEARCHED)):
        alike = found.get(provenance.group(episode), [])
        if len(alike) < _N_EPISODES:
            alike.append((index, len(episode), _beginning(episode)))
        if len(found['held_out' if has_held_out else 'trained']) == _N_EPISODES or time.monotonic() > end:
            break
    group = next(key for key, episodes in found.items() if episodes)
    policy = Policy(predictor())
    every, shown = dimensions(policy, dataset.columns.get('action', ())), []
    end = time.monotonic() + seconds
    for index, n_steps, episode in found[group]:
        predicted, demonstrated, *_ = compare(policy, episode)
        actions = [
            ShownActions(*dimension, *([float(f'{x:.6g}') for x in each] for each in (ours, theirs)))
            for dimension, ours, theirs in zip(
                every[:_N_DIMENSIONS], predicted.T, demonstrated.T, strict=False
            )
        ]
        shown.append(ShownEpisode(index, n_steps, actions))
        if time.monotonic() > end:
            break
    words = list(dataset.action_words)[:_N_WORDS]
    Predictions(epoch, group, len(every), words, shown).write(run_dir)


def _beginning(episode: Episode) -> Episode:
    steps = episode.transition_batch._replace(next_observation=None)
    return dataclasses.replace(
        episode, transition_batch=pytree.tree_map(lambda x: x[:_N_STEPS].copy(), steps)
    )
