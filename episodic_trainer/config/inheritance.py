"""What one call of `load_config` inherits from the calls before it."""

import contextlib
import warnings
from collections.abc import Iterator

from episodic_trainer.config import gin_internals
from episodic_trainer.config.active import key_text
from episodic_trainer.config.ownership import Key, ledger
from episodic_trainer.core.errors import UsageError, counted


class Layer:
    """The bindings that one call makes. The arguments are `load_config`'s."""

    def __init__(self, configs: list[str], inherit: bool | None) -> None:
        self._source = ' and '.join(map(str, configs)) or 'an earlier load_config'
        self._has_configs = bool(configs)
        self._loaded = ledger().loaded
        self._inherited = dict(self._loaded) if configs and inherit is None else {}
        if inherit is False:
            gin_internals.remove(self._loaded)
            self._loaded.clear()

    def note(self, key: Key) -> None:
        """Counts a binding that has just been made."""
        self._loaded[key] = self._source
        self._inherited.pop(key, None)

    def finish(self) -> None:
        if self._has_configs:
            ledger().inherited = self._inherited
        if self._inherited:
            warnings.warn(f'{self._source} inherits {_describe(self._inherited)}', stacklevel=3)


@contextlib.contextmanager
def naming_inherited() -> Iterator[None]:
    """Adds to a `UsageError` the bindings that an earlier config has left, as they are its likely cause."""
    try:
        yield
    except UsageError as error:
        loaded, inherited = ledger().loaded, ledger().inherited
        if not (left := {key: source for key, source in inherited.items() if loaded.get(key) == source}):
            raise
        first, newline, rest = str(error).partition('\n')
        message = f'{first} The cause may be that the config inherits {_describe(left)}{newline}{rest}'
        raise gin_internals.original_type(error)(message).with_traceback(error.__traceback__) from None


def _describe(inherited: dict[Key, str]) -> str:
    keys = [key_text(key) for key in inherited]
    listed = ', '.join(keys[:8]) + ', ...' * (len(keys) > 8)
    return (
        f'{counted(len(keys), "binding")} from {" and ".join(dict.fromkeys(inherited.values()))} ({listed}). '
        'Call load_config with inherit=False to drop them, or with inherit=True if they are meant to stay.'
    )
