"""Getting trained networks back out of runs, alone or with the experiment that their config describes."""

import contextlib
import pathlib
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from episodic_trainer.agents.policy import PolicyAgent
from episodic_trainer.agents.search.puct import PUCTAgent
from episodic_trainer.config.active import unbind
from episodic_trainer.config.bindings import Config
from episodic_trainer.config.files import load_config
from episodic_trainer.config.registry import configurable
from episodic_trainer.core import pytree
from episodic_trainer.core.errors import UsageError, check_count
from episodic_trainer.core.protocols import AGENT, Agent
from episodic_trainer.core.signatures import NetworkSignature
from episodic_trainer.networks.network import KerasNetwork
from episodic_trainer.networks.saved_network import NeedsModelFn, network_from_state
from episodic_trainer.runs.experiment import Experiment, Predictors
from episodic_trainer.runs.folder.run_folder import RunFolder
from episodic_trainer.runs.folder.saved_states import home_of, saved_part, saved_state, saved_states
from episodic_trainer.runs.saved_interface import with_settings
from episodic_trainer.runs.schedules.saved import at_saved_position
from episodic_trainer.runs.vitals.search import try_search
from episodic_trainer.support.archive import Path


@configurable
def load_network(
    run_dir: Path, name: str | None = None, *, best: bool = False, **options: Any
) -> KerasNetwork:
    """Returns a run's latest network, with its optimizer. It needs no config and runs no code from the files.

    Args:
        run_dir: A run's folder, any checkpoint under any name, or a file from `KerasNetwork.save`.
        name: Which network to load, if the run trained several.
        best: Whether to take the epoch with the best `Run.best_metric`, instead of the latest.
        **options: Arguments of `KerasNetwork` that were your own code, such as `model_fn` or `loss`.
    """
    return network_from_state(_completed_state(run_dir, name, best), **options)


def _completed_state(run_dir: Path, name: str | None, best: bool) -> dict[str, Any]:
    """Returns a network's state, with what the run's bindings say about acting on it."""
    state = saved_state(run_dir, name, best=best)
    signature = with_settings(
        NetworkSignature.from_state(state), _settings_in(pathlib.Path(run_dir)), name or ''
    )
    return state | {key: text for key, text in signature.get_state().items() if key == 'interface'}


def reopen_run(
    run_dir: Path, bindings: Iterable[str] = (), *, best: bool = False
) -> tuple[Experiment, Predictors]:
    """Loads the run's config, with `bindings` on top, and its latest predictor, or a dict of several."""
    states = saved_states(run_dir, best=best)
    load_run_config(pathlib.Path(run_dir), list(bindings))
    predictors: dict[str, Any] = {name: _network(name, state).predictor() for name, state in states.items()}
    with at_saved_position(run_dir):
        return Experiment(), predictors.get('', predictors)


class SavedAgent(NamedTuple):
    """What `saved_run_agent` returns: all that is needed to play a run's agent.

    Attributes:
        agent: The run's agent, with all exploration off.
        predictor: The predictor that it acts on, or a dict of them if the run trained several networks.
        experiment: The run's `Experiment`, whose `make_env` makes its environment.
    """

    agent: Agent
    predictor: Predictors
    experiment: Experiment


@configurable
def saved_run_agent(
    run_dir: Path, n_simulations: int | None = None, *, best: bool = False, bindings: Iterable[str] = ()
) -> SavedAgent:
    """Returns a run's agent with all exploration off. The run's config replaces any that was loaded.

    The agent is the first of `Experiment.evaluation_agent` and `Experiment.agent` that is a search, which
    means that it has the method `for_play(n_simulations)`. A run with no search plays as it was evaluated.

    Args:
        run_dir: A run's folder, or one of its checkpoints.
        n_simulations: The number of simulations for each move; `None` keeps the config's. With 0 the network
            plays alone. In a run with no search, any other number adds a `PUCTAgent`.
        best: Whether to take the epoch with the best `Run.best_metric`, instead of the latest.
        bindings: Lines of gin that override the run's config.
    """
    if n_simulations is not None:
        n_simulations = check_count('n_simulations', n_simulations, 0)
    load_config(inherit=False)
    experiment, predictor = reopen_run(run_dir, bindings, best=best)
    agents: list[Any] = [experiment.evaluation_agent, experiment.agent, n_simulations and PUCTAgent()]
    search = next((each for each in agents if hasattr(each, 'for_play')), None)
    if search is not None and n_simulations != 0:
        return SavedAgent(search.for_play(n_simulations), predictor, experiment)
    agent = experiment.evaluation_agent
    if agent is None or n_simulations == 0 or type(agent) is PolicyAgent:
        acting: Any = predictor[AGENT] if isinstance(predictor, dict) else predictor
        # The noise that picks a chunk of actions is no exploration.
        agent = PolicyAgent(temperature=None if acting.signature.horizons else 0.0, epsilon=0.0)
    return SavedAgent(agent, predictor, experiment)


def play_search_trial(run_dir: pathlib.Path, n_episodes: int, seed: int, bindings: Iterable[str]) -> None:
    """Plays a run's latest network with and without its search, and keeps the result in its folder."""
    experiment, predictor = reopen_run(run_dir, bindings)
    try_search(experiment, predictor, saved_part(run_dir, 'epoch'), n_episodes, seed).write(run_dir)


def reopen_network(
    run_dir: Path, name: str | None = None, bindings: Iterable[str] = (), *, best: bool = False
) -> KerasNetwork:
    """Returns what `load_network` does. Only a model of the user's own code needs the config to be read."""
    state, bindings = _completed_state(run_dir, name, best), list(bindings)
    load_config((), bindings)
    try:
        return network_from_state(state)
    except NeedsModelFn:
        if not load_run_config(pathlib.Path(run_dir), bindings):
            raise
    unbind(['KerasNetwork.devices'])  # There may be fewer here.
    return _network(name or '', state)


def load_run_config(path: pathlib.Path, bindings: list[str]) -> bool:
    """Loads the `config.gin` of a run or a checkpoint, or else its own bindings; `False` without either."""
    folder = RunFolder(home_of(path))
    is_copy = path.is_file() and folder.path == path.parent  # It may lie beside the config of another run.
    settings = _settings_in(path) if is_copy or not folder.config.is_file() else {}
    if folder.config.is_file() and not (settings and folder.config_changes(folder.read_config(), settings)):
        load_config([str(folder.config)], bindings, inherit=True)
        return True
    safe = {key: text for key, text in settings.items() if _names_no_code(key, text)}
    imports = [each for each in bindings if re.match(r'\s*(import|from)\s', each)]
    try:
        load_config((), [*imports, str(Config.from_plain_texts(safe)), *bindings])
    except UsageError as error:
        raise UsageError(
            f'{path} has no config.gin, and the bindings that it holds do not load by themselves: '
            f'{str(error).splitlines()[0]}\nName the modules that the run imported, as in '
            "--gin_param 'import my_module'."
        ) from None
    return bool(safe)


def _names_no_code(key: str, text: str) -> bool:
    """A checkpoint holds no imports, but `python_env` would import, and Gymnasium from 'module:Env-v0'."""
    if not re.fullmatch(r'[\w/.]+', key) or 'python_env' in key:
        return False
    values = pytree.leaves(Config.from_plain_texts({key: text}).values[key])
    return not any(isinstance(value, str) and ':' in value for value in values)


def _settings_in(path: pathlib.Path) -> dict[str, str]:
    """Returns the bindings that a checkpoint holds. A `save`d network has none, nor has an early best."""
    with contextlib.suppress(UsageError):
        return saved_part(path, 'settings')
    return {}


def _network(name: str, state: dict[str, Any]) -> KerasNetwork:
    try:
        return network_from_state(state)
    except NeedsModelFn:  # The config names the code that the checkpoint cannot hold.
        network = Experiment().build_network(NetworkSignature.from_state(state), name)
        network.set_state(state)
        return network
