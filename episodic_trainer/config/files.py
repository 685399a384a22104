"""Finding, reading and comparing gin configs.

gin has no public way to list its bindings or to change how it reads files, so this module
reaches into `gin.config`.
"""

import contextlib
import copy
import inspect
import io
import pathlib
import re
import sys
import tokenize
import traceback
from collections.abc import Iterable, Iterator
from typing import Any

import gin

from episodic_trainer.config.gin_internals import read_bindings
from episodic_trainer.core.errors import UsageError, suggestion
from episodic_trainer.support.text import read_text

_PACKAGE = pathlib.Path(__file__).parent.parent
_TYPOGRAPHY = str.maketrans({'\xa0': ' ', '\u200b': None, '‘': "'", '’': "'", '“': '"', '”': '"', '−': '-'})


def shipped_configs() -> dict[str, pathlib.Path]:
    """Returns the configs that come with the package, by name."""
    folder = _PACKAGE / 'configs' if (_PACKAGE / 'configs').is_dir() else _PACKAGE.parent / 'configs'
    return {
        path.relative_to(folder).with_suffix('').as_posix(): path for path in sorted(folder.rglob('*.gin'))
    }


def find_config(name: str, beside: pathlib.Path | None = None) -> pathlib.Path:
    """Returns the file that `name` stands for: a path, also from the folder `beside`, or a shipped config."""
    for path in ([] if beside is None else [beside / name]) + [
        pathlib.Path(name),
        pathlib.Path(f'{name}.gin'),
    ]:
        if path.is_file():
            return path
    shipped, bare = shipped_configs(), name.removeprefix('configs/').removesuffix('.gin')
    if bare not in shipped:
        if '=' in name:
            raise UsageError(f'There is no config {name!r}. Quote each binding, after its own --gin_param.')
        if pathlib.Path(name, 'sweep.json').is_file():
            raise UsageError(
                f"{name} is a sweep's folder. Once it has ended, train {pathlib.Path(name, 'best.gin')}."
            )
        if (saved := pathlib.Path(name, 'config.gin')).is_file():
            raise UsageError(f"{name} is a run's folder. To resume it, give: {saved} --output_dir {name}")
        nearby = [path.name for path in (beside or pathlib.Path()).glob('*.gin')]
        hint = (
            ' To train on episode files, use --data.'
            if pathlib.Path(name).is_dir()
            else suggestion(bare, shipped) or suggestion(name, nearby)
        )
        alike = ', '.join(
            each for each in shipped if each.startswith('sweeps/') == bare.startswith('sweeps/')
        )
        raise UsageError(f"There is no config '{name}'.{hint}\nGive a .gin file, or one of: {alike}.")
    return shipped[bare]


def load_config(configs: Iterable[str] = (), bindings: Iterable[str] = ()) -> None:
    """Parses config files, by path or by name, and then single bindings. Later ones win.

    A config can `import` modules that lie beside it or in the working directory.
    """
    # A run's config.gin no longer lies beside the modules of the shipped config that it came from.
    folders = dict.fromkeys(['', *(str(path.parent.resolve()) for path in shipped_configs().values())])
    sys.path += [folder for folder in folders if folder not in sys.path]
    for name in configs:
        _parse_file(find_config(name), ())
    for binding in bindings:
        _parse(binding, f'--gin_param {binding!r}', ())
    for reference in gin.config.iterate_references(gin.config._CONFIG):
        name = '/'.join(reference.scopes)
        if reference.selector == 'gin.macro' and (name, 'gin.macro') not in gin.config._CONFIG:
            raise UsageError(f'The config uses %{name}, but never sets it. Add a line: {name} = ...')


def _parse_file(path: pathlib.Path, including: tuple[pathlib.Path, ...]) -> None:
    path = path.resolve()
    if path in including:
        raise UsageError(f'{path} includes itself, through {" and ".join(each.name for each in including)}.')
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    _parse(read_text(path), str(path), (*including, path))


def _parse(text: str, name: str, files: tuple[pathlib.Path, ...]) -> None:
    def include(included: str, *_: Any, **__: Any) -> None:
        _parse_file(find_config(included, files[-1].parent if files else None), files)

    source: Any = io.StringIO(as_typed(text).rstrip('\x1a') + '\n')
    source.name = name
    try:
        with _replaced(gin.config, 'parse_config_file', include):
            gin.parse_config(source)
    except UsageError as error:
        raise UsageError(str(error).partition('\n  In file')[0]) from None
    except (SyntaxError, tokenize.TokenError) as error:
        raise UsageError(_syntax_message(error, text, name, files)) from None
    except KeyError as error:
        if not (clash := re.search(r"Ambiguous selector '(.*?)', matches (\[.*?\])", str(error))):
            raise
        raise UsageError(
            f"'{clash[1]}' is the name of each of {clash[2]}. Rename yours, or write one of those in full."
            f'\n  In {name}'
        ) from None
    except (ValueError, ImportError) as error:
        if isinstance(error, ValueError) and _is_from_a_module(error):
            raise
        cause, _, place = str(error).partition('\n')
        where = f'\n{place}' if files else f'\n  In {name}'
        raise UsageError(f'{cause}{_hint(cause)}{where}') from None


def _is_from_a_module(error: Exception) -> bool:
    """Says whether an imported module raised the error, so that its traceback is what the user needs."""
    return any(frame.f_code.co_name == '<module>' for frame, _ in traceback.walk_tb(error.__traceback__))


def _syntax_message(error: Exception, text: str, name: str, files: tuple[pathlib.Path, ...]) -> str:
    cause = re.sub(r'malformed node or string.*\s*', '', error.args[0])
    file, line = name, ''
    if isinstance(error, SyntaxError) and error.lineno:
        file, line = error.filename or name, f', line {error.lineno}: {(error.text or "").strip():.200}'
    if file != name and file.endswith('.py'):
        return f'{file}{line}\n{cause}\n  Imported by {name}'
    advice = (
        'A binding is Name.parameter = value. Put text in quotes, write a function as @name, and give '
        'numbers without arithmetic.'
    )
    if files and files[-1].suffix != '.gin':
        advice = 'If this is no gin config: episode files go after --data, and a config imports modules.'
    elif not files and (bare := re.fullmatch(r'([\w./]+)\s*=\s*([A-Za-z_/~.][^\'"]*)', text)):
        advice += f'\nThe shell removes one pair of quotes, so text needs two: "{bare[1]}=\'{bare[2]}\'"'
    return f'{name}{line if files else ""}\n{cause}\n{advice}'


def as_typed(text: str) -> str:
    """Undoes a word processor's quotes and spaces, but not inside strings that are quoted properly."""
    pieces = re.split(r"""('[^'\n]*'|"[^"\n]*"|#.*)""", text)
    return ''.join(piece if index % 2 else piece.translate(_TYPOGRAPHY) for index, piece in enumerate(pieces))


def _hint(message: str) -> str:
    """Suggests the name that one of gin's complaints is about."""
    quoted = [name.strip('@()').rpartition('/')[2] for name in re.findall(r" '([^']*)'", message)]
    registry = gin.config._REGISTRY
    if 'parameter named' in message:
        parameters = gin.config._get_cached_arg_spec(_signature_owner(registry.get_match(quoted[0]).wrapped))
        return suggestion(quoted[1], [*parameters.args, *parameters.kwonlyargs])
    if message.startswith('No configurable matching'):
        names = [selector.rpartition('.')[2] for selector, _ in registry.items()]
        return (
            f'{suggestion(quoted[0], names)}\n  A function of your own needs @gin.configurable above it, and '
            "'import its_module' in the config."
        )
    return ''


def _signature_owner(configurable: Any) -> Any:
    return inspect.unwrap(configurable.__init__ if inspect.isclass(configurable) else configurable)


@contextlib.contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def is_bound(key: str) -> bool:
    """Says whether the config sets `Name.parameter`."""
    try:
        gin.query_parameter(key)
    except ValueError:
        return False
    return True


def bound_value(key: str, default: Any = None) -> Any:
    """Returns what `Name.parameter` would be given, with its references resolved."""
    return copy.deepcopy(gin.query_parameter(key)) if is_bound(key) else default


def bind_default(key: str, value: str, *details: str) -> None:
    """Binds `key` to the gin expression `value` unless it is bound, and then likewise each 'key = value'."""
    if not is_bound(key):
        gin.parse_config(f'{key} = {value}')
        for detail in details:
            bind_default(*detail.split(' = ', 1))


def _bindings() -> Iterator[tuple[str, str, str, Any]]:
    for (scope, selector), parameters in gin.config._CONFIG.items():
        for parameter, value in parameters.items():
            yield scope, selector, parameter, value


def _key(scope: str, selector: str, parameter: str) -> str:
    if selector == 'gin.macro':
        return scope
    return f'{scope}/' * bool(scope) + f'{selector.rpartition(".")[2]}.{parameter}'


def unread_bindings(read_elsewhere: Iterable[tuple[str, str, str]] = ()) -> list[str]:
    """Returns the bindings that no call has used so far, here or in the workers."""
    reads = read_bindings().union(read_elsewhere)
    return [
        _key(scope, selector, parameter)
        for scope, selector, parameter, _ in _bindings()
        if not any(
            (called, name) == (selector, parameter) and (not scope or f'{within}/'.startswith(f'{scope}/'))
            for within, called, name in reads
        )
    ]


def unwritable_bindings() -> list[str]:
    """Returns the bindings that `gin.config_str` leaves out, because it cannot write their values."""
    return [_key(*key) for *key, value in _bindings() if not gin.config._is_literally_representable(value)]
