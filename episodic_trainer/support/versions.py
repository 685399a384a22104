"""The check that every stored format makes of its version, before it reads anything else."""

from episodic_trainer.core.errors import DataError


class VersionError(DataError):
    """A file in a format version that this release does not know. It need not be damaged."""


def check_version(what: object, version: object, newest: int) -> None:
    """Refuses `what`, a path or a description, unless its `version` is from 1 to `newest`."""
    if version not in range(1, newest + 1):
        raise VersionError(
            f'{what} has format version {version!r:.20}, but this episodic_trainer reads up to version '
            f'{newest}. Upgrade episodic_trainer.'
        )
