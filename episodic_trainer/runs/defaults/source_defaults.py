"""What a run that starts from another's weights takes from that run's config: its model and its scaling."""

import contextlib
import inspect
import pathlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from episodic_trainer.config.active import bind, written_values
from episodic_trainer.config.bindings import Config, Reference, references
from episodic_trainer.core import pytree
from episodic_trainer.core.errors import UsageError
from episodic_trainer.networks.models import architectures
from episodic_trainer.runs.defaults.clone_defaults import MODEL_FN, OWN_MODELS
from episodic_trainer.runs.defaults.described import Described
from episodic_trainer.runs.folder.run_folder import RunFolder, settings
from episodic_trainer.runs.folder.saved_states import home_of, saved_part, saved_states
from episodic_trainer.support.archive import Path

_NORMALIZE = 'KerasNetwork.normalize_inputs'
_CHOSEN_BY_DATA = ('hidden_sizes', 'n_layers', 'n_filters', 'picture_encoder', 'detached')
_PARTS = {
    'convnet.picture_encoder': Reference('@Keypoints()'),
    'Keypoints.backbone': Reference('@pretrained_resnet'),
}
_DETAILS = (
    r'(Keypoints|pretrained_resnet)\.\w+|Horizons\.(?!byte_)\w+'
    r'|(\w+/)?(FlowMatching|GaussianMixture)\.(?!mean|std)\w+|target_chunk\.length|target_return\.discount'
    r'|implicit_q_extras\.(n|discount)'
)
_CONFIGS = {'robot_recipe': 'robot', 'offline_recipe': 'offline'}  # No other's model fits their weights.
_WORDS = 'open_dataset.action_words'


@contextlib.contextmanager
def following_source(experiment: Described, output_dir: Path | None, is_open: bool) -> Iterator[None]:
    """Surrounds the binding of defaults, so that what the config leaves open is as in `init_from`.

    `is_open` says whether the data is to decide the model and the heads.
    """
    given = written_values()
    old = _source_config(experiment.init_from, output_dir)
    if old and experiment.data is not None and is_open and MODEL_FN not in given:
        _check_recipe(old, experiment)
        bind((_model(old) | _plain_heads(old, experiment)).without(given).values)
    yield
    if old:
        defaults = Config(values=written_values()).without(given).values
        bind(_scaling(old, defaults, experiment).without(given).values)


def _source_config(init_from: Any, output_dir: Path | None) -> Config | None:
    """Returns the source's bindings. A run that has begun has what it took, and needs the source no more."""
    if not isinstance(init_from, str):
        return None
    source = pathlib.Path(init_from).expanduser()
    others = [] if source.exists() else sorted(pathlib.Path('runs').glob('*'))
    for folder in map(RunFolder, [output_dir] if output_dir else others):
        if folder.checkpoints.files() and folder.config.is_file():
            own = folder.read_config()
            if own.plain_values().get('Experiment.init_from') == init_from:
                return Config.from_plain_texts(settings(own))
    if not source.exists():
        saved_states(source)  # It says what is missing.
    with contextlib.suppress(UsageError):
        return Config.from_plain_texts(saved_part(source, 'settings'))
    home = RunFolder(home_of(source))
    is_own = home.config.is_file() and home.path != source.parent  # A copy may lie beside another's config.
    return Config.from_plain_texts(settings(home.read_config())) if is_own else None


def _check_recipe(old: Config, experiment: Described) -> None:
    theirs, recipe = _CONFIGS.get(str(old.referent('Experiment.data_recipe'))), experiment.data_recipe
    ours = _CONFIGS.get(getattr(recipe, '__name__', ''))
    if theirs and theirs != ours and (ours or recipe is None):
        advice = f'in place of {ours}' if ours else 'too'
        raise UsageError(
            f'{experiment.init_from} was trained by the config {theirs}. Give that config {advice}.'
        )


def _model(old: Config) -> Config:
    """Returns the source's model, if it is one of ours, apart from its heads' activations."""
    model = old.referent(MODEL_FN) if MODEL_FN in old else 'mlp'
    parts = {key: x for key, x in _PARTS.items() if old.expand(old.values.get(key)) == x}
    if model == 'towers' and old.referent('Experiment.data_recipe') == 'offline_recipe':
        return _values(old, rf'(critic/)?(mlp|convnet)\.(?!output_)\w+|{_DETAILS}') | parts
    if model not in OWN_MODELS:
        return Config()
    parameters = inspect.signature(getattr(architectures, model)).parameters
    unset = {f'{model}.{name}': parameters[name].default for name in _CHOSEN_BY_DATA if name in parameters}
    own = _values(old, rf'{model}\.(?!output_)\w+|{_DETAILS}').values
    kept = Config(values={**unset, **own, **parts, MODEL_FN: Reference(f'@{model}')})
    # Only a head that the new network has can be detached, so that is left to its defaults.
    return kept.without([f'{model}.detached'] if own.get(f'{model}.detached') else [])


def _plain_heads(old: Config, experiment: Described) -> dict[str, Any]:
    """Returns the statistics of the source's `Standardized` policy, which keep a mixture out of its place."""
    if not (found := _values(old, r'policy(_\d+)?/Standardized\.(mean|std)').values):
        return {}
    leaves = pytree.named_leaves(next(experiment.stored_episodes()).transition_batch.action)
    shapes = {f'policy_{i}' if path else 'policy': x.shape[1:] for i, (path, x) in enumerate(leaves.items())}
    return {
        key: value for key, value in found.items() if shapes.get(key.partition('/')[0]) == np.shape(value)
    }


def _scaling(old: Config, now: Mapping[str, Any], experiment: Described) -> Config:
    """Returns the source's scaling of the inputs, and its values for what the data's defaults have set."""
    kept = dict(_values(old, r'(\w+/)?KerasNetwork\.(normalize_inputs|input_clip)').values)
    if _NORMALIZE in now:
        kept[_NORMALIZE] = _overlaid(now[_NORMALIZE], kept.get(_NORMALIZE, False))
    statistics = r'(\w+/(Standardized|GaussianMixture|FlowMatching)|ActionValues)\.(mean|std)'
    for key, value in _values(old, statistics).values.items():
        if key in now and np.shape(now[key]) == np.shape(value):
            kept[key] = value
    return Config(values=kept | _classes(old, now, experiment))


def _classes(old: Config, now: Mapping[str, Any], experiment: Described) -> dict[str, Any]:
    """Returns the source's numbering of the actions, of which the new data may lack some."""
    if _WORDS in now and isinstance(known := old.expand(old.values.get(_WORDS)), list | tuple):
        words = list(dict.fromkeys([*known, *now[_WORDS]]))
        return {_WORDS: words} | {key: len(words) for key in now.keys() & {'target_action.n_actions'}}
    kept: dict[str, Any] = {}
    for key, size in _values(
        old, r'target_action\.n_actions|\w+/target_action_part\.n_values'
    ).values.items():
        start_key = key.rpartition('.')[0] + '.start'
        start, new_start = old.expand(old.values.get(start_key)) or 0, now.get(start_key) or 0
        is_within = size and now.get(key) and start <= new_start and new_start + now[key] <= start + size
        if is_within and next(experiment.stored_episodes()).action_space_size is None:
            kept |= {key: size, start_key: start} if start else {key: size}
    return kept


def _overlaid(new: Any, old: Any) -> Any:
    """Returns the old option for each input that had one, and the new option for the others."""
    if not isinstance(old, dict):
        return old
    if not isinstance(new, dict):
        return new
    return {key: _overlaid(value, old[key]) if key in old else value for key, value in new.items()}


def _values(config: Config, pattern: str) -> Config:
    """Returns the bindings whose keys match, and whose values are data and so name no code."""
    found = {key: config.expand(value) for key, value in config.values.items() if re.fullmatch(pattern, key)}
    return Config(values={key: value for key, value in found.items() if not any(references(value))})
