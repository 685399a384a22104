"""`evaluate --data`: scores a policy's actions against recorded ones."""

import argparse
import itertools
import json
import pathlib
from typing import Any

from episodic_trainer.agents.deployed import Policy
from episodic_trainer.agents.observing import is_wrapped
from episodic_trainer.cli.env_flag import given_keys
from episodic_trainer.cli.tables import table
from episodic_trainer.config.active import Arguments, bind, is_bound, unbind
from episodic_trainer.config.files import load_config
from episodic_trainer.config.scopes import scope
from episodic_trainer.core.episodes import Episode
from episodic_trainer.core.errors import UsageError, counted
from episodic_trainer.core.protocols import AGENT, Predicts
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.formats.read import open_dataset
from episodic_trainer.networks.export.export_files import is_export
from episodic_trainer.runs.experiment import Experiment
from episodic_trainer.runs.read_columns import check_columns
from episodic_trainer.runs.saved_policy import acting_predictor
from episodic_trainer.runs.saved_run import load_run_config
from episodic_trainer.runs.vitals.comparison import Scores, compare, dimensions
from episodic_trainer.runs.vitals.provenance import Provenance
from episodic_trainer.trainers.row_maker import EpisodeFunctions
from episodic_trainer.trainers.supervised import SupervisedTrainer

_TITLES = {
    'new': "Not in the run's data",
    'held_out': 'Held out of training',
    'trained': 'Trained on',
    'taken': "In the run's data, trained on or held out",
    'unknown': 'All',
}


def score_on_data(args: argparse.Namespace, limit: int | None) -> None:
    if args.env or args.gif:
        raise UsageError('--data scores recorded episodes and plays none. Leave out --env and --gif, or it.')
    path = pathlib.Path(args.run).expanduser()
    predictor = acting_predictor(path, best=args.best, bindings=args.gin_param)
    has_config = _load_reading_options(args, path, predictor)
    name, signature = AGENT if Arguments(Experiment).networks else '', predictor.signature
    has_own_input = bool(signature.interface and signature.interface.own_input)
    if has_own_input and (signature.horizons or not has_config):
        raise UsageError(
            "The network's input was made by a function of your own, which evaluate can apply only to a run "
            'with its config and without horizons. Score it in Python, with load_policy(..., input=).'
        )
    policy = Policy(predictor, seed=args.seed, input=(lambda row: row) if has_own_input else None)
    provenance = Provenance(path, signature, name) if has_config else None
    dataset, groups = open_dataset(args.data), dict[str, Scores]()
    if has_config:
        check_columns(path, dataset)
    n_played = 1
    for index, episode in enumerate(itertools.islice(dataset, limit)):
        try:
            inputs = _own_inputs(episode, name, is_wrapped(signature)) if has_own_input else None
            comparison = compare(policy, episode, observations=inputs)
        except UsageError as error:
            hint = '' if has_config or args.inputs else ' If it was trained with --inputs, give them here.'
            raise UsageError(f'Episode {index} of {dataset.path}: {error}{hint}') from None
        group = provenance.group(episode) if provenance else 'unknown'
        if group not in groups:
            groups[group] = Scores(dimensions(policy, dataset.columns.get('action', ())))
        groups[group].add(comparison)
        n_played = comparison.n_played
    result = {
        'n_episodes': sum(each.n_episodes for each in groups.values()),
        'n_played': n_played,
        'is_sampled': signature.takes_noise,
        'groups': {key: groups[key].result() for key in _TITLES if key in groups},
    }
    print(json.dumps(result) if args.json else _text(result))


def _load_reading_options(args: argparse.Namespace, path: pathlib.Path, predictor: Predicts) -> bool:
    """Loads the run's config, if there is one, so that the data is read as the run's was."""
    has_config = not is_export(path) and load_run_config(path, args.gin_param)
    if not has_config:
        load_config((), args.gin_param)
    unbind({'open_dataset.split'} - given_keys(args.gin_param))  # The others are the ones to score.
    if args.inputs:
        bind({'open_dataset.inputs': args.inputs})
    interface = predictor.signature.interface
    if interface and interface.words and not is_bound('open_dataset.action_words'):
        bind({'open_dataset.action_words': list(interface.words)})
    return has_config


def _own_inputs(episode: Episode, name: str, is_wrapped: bool) -> PyTree:
    with scope(name):
        inputs = EpisodeFunctions('input', Arguments(SupervisedTrainer).input).arrays(episode, {})
    return inputs['observation'] if is_wrapped else inputs


def _text(result: dict[str, Any]) -> str:
    groups, n_played = result['groups'], result['n_played']
    read = counted(result['n_episodes'], 'episode')
    if groups.keys() & {'unknown', 'taken'}:
        lines = [f'Read {read}. There is no telling which of them the network was trained on.']
    else:
        lines = [
            f'Read {read}. The run was trained on {groups.get("trained", {}).get("n_episodes", 0):,} of them.'
        ]
    for key, group in groups.items():
        counts = f'{counted(group["n_episodes"], "episode")}, {counted(group["n_steps"], "step")}'
        rows = [
            (
                each['name'],
                'accuracy' if 'accuracy' in each['policy'] else 'mean absolute error',
                *map(_figure, (each['policy'], each['repeat'])),
            )
            for each in group['dimensions']
        ]
        lines += ['', f'{_TITLES[key]}: {counts}', table(('', 'measure', 'policy', 'repeating'), rows)]
    lines += ['', 'The policy saw the recorded observations in turn, so its errors could not add up.']
    if n_played > 1:
        lines.append(
            f'It plans {n_played} steps at a time, so "repeating" holds the last action before each plan.\n'
            "Where it is shown, each episode's first plan is left out of both."
        )
    else:
        lines.append(
            '"Repeating" plays the last step\'s action. Where it is shown, first steps are left out.'
        )
    if result['is_sampled']:
        lines.append('Its actions are samples, so another right way of doing the task counts as an error.')
    return '\n'.join(lines)


def _figure(measures: dict[str, float] | None) -> str:
    if measures is None:
        return '-'
    return (
        f'{measures["accuracy"]:.1%}' if 'accuracy' in measures else f'{measures["mean_absolute_error"]:.4g}'
    )
