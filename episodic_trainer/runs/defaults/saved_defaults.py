"""Keeping the defaults that a run took from its data, which may have grown since."""

from collections.abc import Collection

from episodic_trainer.config.active import unbind, written_values
from episodic_trainer.config.adjustments import is_learning_rate, names_in, owner
from episodic_trainer.config.bindings import Config, short_key
from episodic_trainer.config.files import load_config
from episodic_trainer.runs.folder.run_folder import RunFolder, settings


def saved_config(folder: RunFolder) -> Config | None:
    """Returns the config of a run that can be resumed."""
    return folder.read_config() if folder.checkpoints.files() and folder.config.is_file() else None


def keep_saved_defaults(folder: RunFolder, given: Collection[str]) -> None:
    """Puts those of a run that can be resumed in place of what has been bound beyond the keys `given`."""
    given = {*given, 'Run.n_epochs'}  # An earlier --epochs is no default to keep.
    defaults = written_values().keys() - set(given)
    if not (defaults and (saved := saved_config(folder))):
        return
    texts = settings(saved)
    kept, before = set(defaults), set[str]()
    while kept != before:  # What they refer to goes with them, and what that refers to.
        before, chosen = kept, {name for key in kept & texts.keys() for name in names_in(texts[key])}
        details = {key for key in texts if owner(key) in chosen and not is_learning_rate(key)}
        kept = (kept | details) - set(given)
    unbind(defaults)
    load_config((), [f'{key} = {value!r}' for key, value in saved.values.items() if short_key(key) in kept])
