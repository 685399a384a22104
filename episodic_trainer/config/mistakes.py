"""Turning what gin raises about a config into a message that names the mistake and its fix."""

import contextlib
import inspect
import pathlib
import re
import tokenize
import traceback
import warnings
from collections.abc import Iterator

import gin

from episodic_trainer.config.gin_internals import bindings, registered_names
from episodic_trainer.core.errors import UsageError, suggestion


@contextlib.contextmanager
def explained(text: str, name: str, file: pathlib.Path | None) -> Iterator[None]:
    """Returns a context for reading the config `text`, which messages call `name`."""
    try:
        yield
    except UsageError as error:
        raise UsageError(str(error).partition('\n  In file')[0]) from None
    except (SyntaxError, tokenize.TokenError) as error:
        raise UsageError(_syntax_message(error, text, name, file)) from None
    except KeyError as error:
        if not (clash := re.search(r"Ambiguous selector '(.*?)', matches (\[.*?\])", str(error))):
            raise
        raise UsageError(
            f"'{clash[1]}' is the name of each of {clash[2]}. Rename yours, or write one of those in full."
            f'\n  In {name}'
        ) from None
    except (ValueError, TypeError, ImportError) as error:
        if not isinstance(error, ImportError) and _is_from_a_module(error):
            raise
        cause, _, place = str(error).partition('\n')
        where = place if file and place else f'  In {name}'
        raise UsageError(f'{cause}{_hint(cause)}\n{where}') from None


def _is_from_a_module(error: Exception) -> bool:
    """Says whether an imported module raised the error, so that its traceback is what the user needs."""
    return any(frame.f_code.co_name == '<module>' for frame, _ in traceback.walk_tb(error.__traceback__))


@contextlib.contextmanager
def noting_dropped_arguments() -> Iterator[None]:
    """Warns if a binding replaces a `kwargs` dict with one that lacks some of its keys."""
    before = {key: values['kwargs'] for key, values in bindings().items() if 'kwargs' in values}
    yield
    for key, old in before.items():
        new = bindings()[key]['kwargs']
        if isinstance(old, dict) and isinstance(new, dict) and old.keys() - new.keys():
            dropped = {name: value for name, value in old.items() if name not in new}
            warnings.warn(
                f'The new {key[1].rpartition(".")[2]}.kwargs replaces the whole dict, and so drops '
                f'{dropped}. Repeat the arguments that should stay.',
                stacklevel=1,
            )


def _syntax_message(error: Exception, text: str, name: str, file: pathlib.Path | None) -> str:
    cause = re.sub(r'malformed node or string.*\s*', '', error.args[0])
    line = ''
    if isinstance(error, SyntaxError) and error.lineno:
        line = f', line {error.lineno}: {(error.text or "").strip():.200}'
        if error.filename and error.filename != name and error.filename.endswith('.py'):
            return f'{error.filename}{line}\n{cause}\n  Imported by {name}'
    advice = (
        'A binding is Name.parameter = value. Put text in quotes, write a function as @name, and give '
        'numbers without arithmetic.'
    )
    if file and file.suffix != '.gin':
        advice = 'If this is no gin config: episode files go after --data, and a config imports modules.'
    elif not file and (bare := re.fullmatch(r'([\w./]+)\s*=\s*([A-Za-z_/~.][^\'"]*)', text)):
        advice += f'\nThe shell removes one pair of quotes, so text needs two: "{bare[1]}=\'{bare[2]}\'"'
    return f'{name}{line if file else ""}\n{cause}\n{advice}'


def _hint(message: str) -> str:
    """Suggests the fix for one of gin's complaints."""
    quoted = [name.strip('@()').rpartition('/')[2] for name in re.findall(r" '([^']*)'", message)]
    if 'parameter named' in message:
        return suggestion(quoted[1], inspect.signature(gin.get_configurable(quoted[0])).parameters)
    if message.startswith('No configurable matching'):
        return (
            f'{suggestion(quoted[0], registered_names())}\n  A function of your own needs @gin.configurable '
            "above it, and 'import its_module' in the config.\n  An environment's arguments go in one dict, "
            "as in python_env.kwargs = {'size': 9}."
        )
    if 'unhashable' in message:
        return ". A list cannot be a dict's key: put keys that vary together in round brackets."
    return ''
