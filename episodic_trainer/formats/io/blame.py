"""Turns whatever a parser raises into a message that says where the file is wrong."""

import contextlib
import errno
from collections.abc import Iterator

from episodic_trainer.core.errors import DataError, UsageError
from episodic_trainer.formats.io.archives import as_packed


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
        message = as_packed(error if is_ours else _explain(error))
        if is_ours and (isinstance(error.__cause__, ImportError) or as_packed(file) in message):
            if message != str(error):
                error.args = (message,)
            raise
        where = f'{file}, {place}' if place else file
        raise DataError(f'{as_packed(where)}: {message}') from error


def _explain(error: Exception) -> str:
    if isinstance(error, FileNotFoundError | PermissionError) and error.filename:
        return f'{error.filename} cannot be opened ({error.strerror}).'
    if isinstance(error, OSError) and error.errno == errno.ENOSPC:
        return 'there is no room to unpack it. Set TMPDIR to a folder on a larger disk.'
    if isinstance(error, NotImplementedError):
        return f'it uses something that cannot be read here ({error!s:.300}). Save it with default settings.'
    return (
        f'it cannot be read ({type(error).__name__}: {str(error).strip():.300}). '
        'If its own program opens it, save it again with default settings; if not, it is damaged or cut off.'
    )
