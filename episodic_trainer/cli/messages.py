"""What the command line makes of errors and warnings."""

import os
import re
import sys
from types import TracebackType

from episodic_trainer.config.active import written_values
from episodic_trainer.config.bindings import Config
from episodic_trainer.core.errors import DataError
from episodic_trainer.support.imports import is_users_code, tqdm
from episodic_trainer.support.text import printable

_GIN_CONTEXT = re.compile(
    r"\n\s*(In call to configurable '(\w+)'|Gin had values bound|Caller supplied|Caller had).*"
)
_GYMNASIUM_WARNING = re.compile(r'\x1b\[\d+m(?:WARN: )?(.*)\x1b\[0m', re.DOTALL)
_READER_OPTION = re.compile(
    r'\b(columns|shapes|decimal|date_order|discrete_actions|closing_row|action_offset|reward_offset)='
    r"(\{.*?\}|'.'|'\w+'|\w+)"
)


def is_unfilled_call(error: Exception) -> bool:
    """Says whether gin called something without an argument that it needs."""
    return isinstance(error, TypeError) and 'No values supplied by Gin' in str(error)


def error_message(error: Exception) -> str:
    """Returns the message without gin's trail of calls, and with what to change in terms of bindings."""
    names = [name for _, name in _GIN_CONTEXT.findall(str(error)) if name]
    text = _GIN_CONTEXT.sub('', str(error))
    if isinstance(error, DataError):
        text += _option_advice(text)
    elif is_unfilled_call(error) and names and re.search(r"Gin or caller for arguments: \['episode'", text):
        text += f'\n  A function of episodes takes no parentheses: write @{names[0]}.'
    if names and _is_suspect(names[0], text):
        text += f'\n  Check the bindings of {names[0]}.'
    return _printable(f'Error: {text}')


def _is_suspect(innermost: str, text: str) -> bool:
    """Says whether the innermost call has bindings, and the message blames no bound function already."""
    config = str(Config(values=written_values()))
    blamed = any(re.search(rf'[@./]{name}\b', config) for name in re.findall(r' \(([A-Za-z_]\w+)\)', text))
    return innermost not in text and f'{innermost}.' in config and not blamed


def _option_advice(text: str) -> str:
    """Spells as a flag the option that a reader's message gives as a Python argument."""
    option = _READER_OPTION.search(text)
    return f'\n  As a flag: --gin_param "open_dataset.{option[1]}={option[2]}"' if option else ''


def from_users_code(traceback: TracebackType | None) -> TracebackType | None:
    """Drops the frames that lead up to the user's own code. A traceback with none of it stays whole."""
    rest = traceback
    while rest is not None:
        file = rest.tb_frame.f_code.co_filename
        if os.path.isfile(file) and is_users_code(file):
            return rest
        rest = rest.tb_next
    return traceback


def _printable(message: str) -> str:
    """Keeps text that came from a file from controlling the terminal."""
    return '\n'.join(map(printable, message.split('\n')))


def print_warning(message: str) -> None:
    """Prints a warning as a plain line that does not tear a progress bar."""
    if coloured := _GYMNASIUM_WARNING.fullmatch(message):
        message = coloured[1]
    tqdm.tqdm.write(_printable(f'Warning: {message}{_option_advice(message)}'), file=sys.stderr)
