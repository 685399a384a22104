"""Turns whatever a parser raises into a message that says where the file is wrong."""

import contextlib
from collections.abc import Iterator

from episodic_trainer.core.errors import DataError, UsageError


@contextlib.contextmanager
def blame(file: object, place: str = '') -> Iterator[None]:
    """Re-raises any error as a `DataError` that starts with the file and the place in it.

    Blocks may be nested: an error that names its file already passes through as it is.

    Args:
        file: The file or folder that is being read.
        place: The episode or line, if known.
    """
    try:
        yield
    except Warning:  # Raised only where the user has asked for warnings to be errors.
        raise
    except Exception as error:
        is_ours = isinstance(error, UsageError)
        if is_ours and (isinstance(error.__cause__, ImportError) or str(file) in str(error)):
            raise
        where = f'{file}, {place}' if place else file
        raise DataError(f'{where}: {error if is_ours else _explain(error)}') from error


def _explain(error: Exception) -> str:
    if isinstance(error, FileNotFoundError | PermissionError) and error.filename:
        return f'{error.filename} cannot be opened ({error.strerror}).'
    return (
        f'it cannot be read ({type(error).__name__}: {str(error).strip():.300}). '
        'It is damaged or cut off; copy or record it again.'
    )
