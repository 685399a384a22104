"""Small versioned JSON files in a run's folder, which the run can do without."""

import json
import pathlib
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from episodic_trainer.support.archive import replacing
from episodic_trainer.support.versions import VersionError, check_version

T = TypeVar('T')


class JsonRecord(NamedTuple):
    """The file `<name>.json`, which holds `{"version": version, name: content}`.

    Attributes:
        if_damaged: What then happens to its content, as in 'are not shown'.
    """

    name: str
    version: int
    if_damaged: str

    def write(self, folder: pathlib.Path, content: Any) -> None:
        """Writes the file, unless it is not there yet and there is nothing to say."""
        path = folder / f'{self.name}.json'
        if content or path.exists():
            with replacing(path) as file:
                file.write(json.dumps({'version': self.version, self.name: content}, indent=1).encode())

    def read(self, folder: pathlib.Path, parse: Callable[[Any], T]) -> T | None:
        """Returns `parse(content)`; `None` if the file is missing or, with a warning, damaged."""
        path = folder / f'{self.name}.json'
        try:
            record = json.loads(path.read_bytes())
            check_version(path, record['version'], self.version)
            return parse(record[self.name])
        except VersionError:
            raise
        except (ValueError, KeyError, TypeError, OverflowError):
            warnings.warn(
                f'{path} is damaged, so the {self.name} that it held {self.if_damaged}.', stacklevel=1
            )
        except FileNotFoundError:
            pass
        return None
