"""`--env`: putting the environment that it names in the place of the config's."""

import argparse
import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from episodic_trainer.agents.baselines import RandomAgent
from episodic_trainer.cli.env_fit import network_misfit
from episodic_trainer.config.active import is_bound, unbind, written_values
from episodic_trainer.config.adjustments import names_in, owner
from episodic_trainer.config.bindings import Config, short_key
from episodic_trainer.config.files import load_config, written_bindings
from episodic_trainer.core import pytree
from episodic_trainer.core.errors import UsageError
from episodic_trainer.envs.make import close_env
from episodic_trainer.envs.names import ENV, NamedEnv, find_env
from episodic_trainer.envs.spaces import space_signature
from episodic_trainer.runs.experiment import Experiment, Predictors
from episodic_trainer.runs.vitals.search import unwrapped

_MAKERS = ('make_env', 'python_env', 'open_spiel_env', 'pettingzoo_env')
_N_VALUES = 'infer_signature.n_values'


def given_keys(bindings: Iterable[str]) -> set[str]:
    """Returns what these values of `--gin_param` set."""
    return {short_key(key) for key, _, _ in written_bindings((), bindings)}


def env_changes(env: NamedEnv, old: Config, given: set[str]) -> tuple[dict[str, Any], list[str]]:
    """Returns the values to bind, and the keys to drop because they describe the environment of `old`.

    Those `given` on the command line stay. Nothing changes if `old` names the same environment.
    """
    plain = Config(values={key: old.expand(value) for key, value in old.values.items()}).plain_values()
    if Config(values=env.bindings).plain_values().items() <= plain.items():
        return {}, []
    stale = set() if plain.get(ENV) is None else _about_the_env(old, given)
    dropped = sorted(stale - env.bindings.keys())
    view = {key: value for key, value in env.view.items() if key not in old or key in dropped}
    return env.bindings | view, dropped


def _about_the_env(config: Config, given: set[str]) -> set[str]:
    """Returns the keys of its arguments, its returns and its symmetries, and of what only those refer to."""
    owners, keys = {*_MAKERS, config.referent(ENV)}, {'Experiment.solved_threshold'}
    if any(kind in repr(config.expand(config.values.get('Run.goal'))) for kind in ('eval/', 'collect/')):
        keys.add('Run.goal')
    if config.referent('SupervisedTrainer.transform') == 'add_symmetries':
        keys.add('SupervisedTrainer.transform')
    used = {key: names_in(repr(value)) for key, value in config.plain_values().items()}
    while True:
        stale = {key for key in used if key in keys or owner(key) in owners} - given
        kept = {name for key in used.keys() - stale for name in used[key]}
        if not (orphans := {name for key in stale for name in used[key]} - kept - owners):
            return stale
        owners |= orphans


def use_env(args: argparse.Namespace, misfit: Callable[[Any], str] = lambda env: '') -> list[str]:
    """Binds `--env` over the loaded config, and tries a step in it. Returns the keys that it has dropped.

    Args:
        args: With `env` and `gin_param`.
        misfit: Says why an environment will not do, or returns ''. A game's plainer views are then tried.
    """
    env = find_env(args.env)
    given = given_keys(args.gin_param)
    values, dropped = env_changes(env, Config(values=written_values()), given)
    unbind(dropped)
    bind_env(values)
    view = [key for key in env.view if key in values]
    problem = _try(misfit)
    while problem and view:
        unbind([view.pop()])
        problem = _try(misfit) and problem
    if problem:
        raise UsageError(f"The environment '{args.env}' does not fit {problem}")
    if values and is_bound(_N_VALUES) and _N_VALUES not in given and not is_bound('SupervisedTrainer.input'):
        bind_env(_one_hot_ranges(_closed_env().observation_space))
    return [key for key in dropped if key not in values]


def _one_hot_ranges(space: Any) -> dict[str, Any]:
    """Returns the bindings that encode discrete observations, for a config that has the old environment's."""
    signature = space_signature(space)
    return {
        _N_VALUES: pytree.tree_map(lambda leaf: leaf.n_values, signature),
        'infer_signature.start': pytree.tree_map(lambda leaf: leaf.start, signature),
    }


def bind_env(values: Mapping[str, Any]) -> None:
    """Binds them as a part of the loaded config, so that they go when another takes its place."""
    load_config((), [str(Config(values=values))])


def _try(misfit: Callable[[Any], str]) -> str:
    """Refuses the config's environment if it cannot be made, or does not keep to Gymnasium's API."""
    list(Experiment().play(RandomAgent(), None, 0, n_episodes=1, max_steps=1, observers=()))
    return misfit(_closed_env())


def _closed_env() -> Any:
    env = Experiment().make_env()
    close_env(env)
    return env


def in_named_env(args: argparse.Namespace, experiment: Experiment, predictor: Predictors) -> Experiment:
    """Returns the loaded config's experiment, or with `--env` one in that environment, if it fits."""
    if args.env is None:
        return experiment
    agents = map(unwrapped, (experiment.agent, experiment.evaluation_agent))
    # An agent of the user's may show the network anything.
    is_direct = all(x is None or type(x).__module__.startswith('episodic_trainer.') for x in agents)
    use_env(args, lambda env: network_misfit(env, predictor) if is_direct else '')
    named = Experiment()  # The agents stay, with the values that their schedules had reached.
    return dataclasses.replace(experiment, env=named.env, solved_threshold=named.solved_threshold)
